"""Remove what WhatsApp writes in place of a picture, a call or a deleted message.

iOS puts the invisible U+200E before all of it. Android does not, so there only a whole known phrase counts.
"""

# ruff: noqa: RUF001 (words in other scripts)

import re
from typing import NamedTuple

from fastfeed.chat.conversation import Reason
from fastfeed.chat.exports.sessions import left_out

IOS_MARK = "\u200e"
LEADING_MARKS = f"{IOS_MARK}\u200f"

NOTICE = left_out("line", "are WhatsApp's notices")
MEDIA = left_out("line", "stand for media or files")
DELETED = left_out("line", "stand for deleted messages")
CALL = left_out("line", "stand for calls")
LOCATION = left_out("line", "stand for locations")
POLL = left_out("line", "belong to polls")
NULL = Reason(
    "line",
    "say only 'null', which Android writes for calls and view-once media, and are left out",
    "to keep one that someone typed, add a full stop to it",
)
MARKED = Reason(
    "line",
    "begin with the invisible U+200E of iOS's notices, in words that are not known, and are left out",
    "to keep one that someone typed, delete that character",
)
CAPTION = Reason("caption", "lose the placeholder of their media", is_expected=True)
CUT_AT_MARK = Reason(
    "caption",
    "lose the words after an invisible U+200E, where iOS names the media",
    "if someone typed them, delete that character",
)

# WhatsApp's phrases are regular expressions, in the languages where they are known.
# Android writes these two in angle brackets.
_MEDIA = (
    "(media|image|video|audio|sticker|gif|document|(view once )?(video note|video message|voice message)) omitted|"
    "media omess[io]|(multimedia|archivo) omitido|médias omis|fichier omis|medien (ausgeschlossen|weggelassen)|"
    "mídia (oculta|omitida)|arquivo de mídia oculto|ficheiro não revelado|multimédia omitido|"
    "media (weggelaten|weggelaat|jätetty pois|jätettiin pois|utelämnat|har utelämnats|utelatt|tidak disertakan)|"
    "medier udeladt|mediefil udeladt|uten vedlegg|mitjans omesos|fitxers multimèdia omesos|conținut media omis|"
    "pominięto multimedia|pliki pominięto|média vynechán[ay]|médiá vynechané|média elhagyva|hiányzó médiafájl|"
    "medya (dahil edilmedi|atlanmış)|medijski zapis izostavljen|εξαίρεση πολυμέσων|"
    "без медиафайлов|файл пропущен|медіа пропущено|تم استبعاد الوسائط|رسانه حذف شد|המדיה לא נכללה|מדיה הושמטה|"
    "मीडिया के बिना|ไฟล์สื่อถูกลบ|สื่อถูกลบ|bỏ qua (tệp phương tiện|media)|"
    "省略多媒体文件|忽略多媒體檔|媒体文件已省略|媒體已略去|メディアなし|メディアは含まれていません|미디어 파일 제외됨"
)
_EDITED = (
    "this message was edited|questo messaggio è stato modificato|se editó este mensaje|ce message a été modifié|"
    "diese nachricht wurde bearbeitet|mensagem editada|es[st]a mensagem foi editada|dit bericht is bewerkt|"
    "tätä viestiä (on )?muokat(tu|tiin)|det(ta| här) meddelandet? har redigerats|bu mesaj düzenlendi|"
    "ta wiadomość została edytowana|pesan ini (telah )?diedit|сообщение изменено|"
    "这条消息已经过编辑|此消息已编辑|此訊息已編輯|このメッセージは編集されました|이 메시지는 수정되었습니다"
)
# Android writes this in parentheses, after a file's name.
_ATTACHED = (
    "file (attached|allegato|terlampir)|archivo adjunto|fichier joint|datei angehängt|(arquivo|ficheiro) anexado|"
    "bestand bijgevoegd|tiedosto liitetty|tiedosto liitteenä|bifogad fil|fil bifogad|załączony plik|plik załączony|"
    "dosya ekli|файл добавлен|添付ファイル|ファイル添付済み|文件附件|附件檔案|파일 첨부됨"
)

# These replace a whole message.
_DELETED = (
    "This message was deleted( by (an )?admin.*)?|You deleted this message( as admin)?|"
    "Questo messaggio è stato eliminato|Hai eliminato questo messaggio|"
    "Se eliminó este mensaje|Este mensaje fue eliminado|Eliminaste este mensaje|"
    "Ce message a été supprimé|Vous avez supprimé ce message|"
    "Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|"
    "Mensagem apagada|Es[st]a mensagem foi apagada|(Você apagou|Apagou) es[st]a mensagem|"
    "Dit bericht is verwijderd|(U hebt|Je hebt) dit bericht verwijderd|"
    "Tämä viesti (on )?poistett(u|iin)|Poistit tämän viestin|Данное сообщение удалено|Вы удалили данное сообщение|"
    "此消息已删除|这条消息已被删除|此訊息已刪除|"
    "このメッセージは削除されました|メッセージを削除しました|삭제된 메시지입니다"
)
_MISSED_CALL = (
    "Missed (group )?(voice|video) call|(Chiamata vocale|Videochiamata) persa|"
    "(Llamada( de voz)?|Videollamada) perdida|Appel (vocal|vidéo) manqué|Verpasster (Sprach|Video)anruf|"
    "Chamada de (voz|vídeo) perdida"
)
_WAITING = r"Waiting for this message(\. This may take a while)?"
_LOCATION = (
    "live location shared|"
    "(?i:location|posizione|ubicación|localisation|position|standort|localização|locatie|sijainti|konum|lokasi)"
    r"\s?: https://maps\.google\.com/\?q=[-\d.,]+"
)
_POLL = (
    r"(POLL|SONDAGGIO|ENCUESTA|SONDAGE|UMFRAGE|ENQUETE|PEILING)\s?:\n.*"
    r"(\n(OPTION|OPZIONE|OPCIÓN|OPÇÃO|OPTIE)\s?: .*)+"
)

# These count only after the invisible mark of iOS.
_IOS_MEDIA = r"\b(omitted|omess[aio]|omitid[ao]|omise?|absente?|weggelassen|ocultad[ao]|weggelaten)$"
_IOS_CALL = (
    "^(silenced |group )?(voice|video) call|^(chiamata (vocale|di gruppo)|videochiamata|llamada|videollamada)|"
    "^(appel (vocal|vidéo)|sprachanruf|videoanruf|(chamada|ligação) de (voz|vídeo)|spraakoproep|video-oproep)"
)
_IOS_NOTICE = (
    "end-to-end|de extremo a extremo|de bout en bout|ende-zu-ende|de ponta a ponta|"
    "security code|codice di sicurezza|código de segur|code de sécurité|sicherheitsnummer|"
    "disappearing messages|messaggi effimeri|mensajes temporales|messages éphémères|selbstlöschende nachrichten|"
    "(created|changed|deleted) (the |this )?(group|subject|settings)|changed their phone number|pinned a message|"
    r"joined using .{1,40} link|is a contact\.?$|(now|no longer) an admin|^you (un)?blocked this"
)

WHOLE_MESSAGE = re.compile(
    f"(?:(?P<deleted>{_DELETED})|(?P<call>{_MISSED_CALL})|(?P<waiting>{_WAITING})|(?P<location>{_LOCATION})"
    f"|(?P<poll>{_POLL}))[.。]?"
)
WHOLE_MESSAGE_REASONS = {"deleted": DELETED, "call": CALL, "waiting": NOTICE, "location": LOCATION, "poll": POLL}

ANDROID_EDIT_MARK = re.compile(rf" ?[{LEADING_MARKS}]?<(?:{_EDITED})[.。]?> *\Z", re.IGNORECASE)
ANDROID_MEDIA = re.compile(rf"< ?(?:{_MEDIA}) ?>", re.IGNORECASE)
ANDROID_FILE = re.compile(rf"(.+)\.\w{{1,8}} ?\((?:{_ATTACHED})\)", re.IGNORECASE)
ANDROID_OWN_FILE = re.compile(r"([A-Z]{3}-\d{8}-WA\d+)\.\w* ?\([^()]+\)")  # WhatsApp names it so in any language

IOS_EDIT_MARK = re.compile(rf" ?{IOS_MARK}<[^<>:\n]+> *\Z")
IOS_MEDIA = re.compile(rf"^<[^<>]+>$|{_IOS_MEDIA}", re.IGNORECASE)
IOS_DOCUMENT = re.compile("do[ck]ument", re.IGNORECASE)
IOS_CALL = re.compile(f"{_IOS_CALL}|^(?:{_MISSED_CALL})", re.IGNORECASE)
IOS_NOTICE = re.compile(_IOS_NOTICE, re.IGNORECASE)
IOS_MEMBERSHIP = re.compile("(added|removed) .+|left|was added")  # follows the name of whoever did it
IOS_FILE_NAME = re.compile(r"(.{1,255}\.\w{1,8})( • .{1,60})?")


class Stripped(NamedTuple):
    """A message without its placeholder."""

    text: str  # what the person wrote: a caption, or nothing
    reason: Reason  # is counted for each line that was removed
    caption_reason: Reason | None = None  # is counted once, if a line lost only a part


def strip_edit_mark(text: str, is_from_ios: bool) -> str:
    return (IOS_EDIT_MARK if is_from_ios else ANDROID_EDIT_MARK).sub("", text)


def strip_android(text: str) -> Stripped | None:
    """Returns None if the text holds no placeholder."""
    bare = text.lstrip(LEADING_MARKS).rstrip(" ")
    first, _, caption = bare.partition("\n")
    first = _plainly_spaced(first).rstrip(" ")
    if first.endswith(">") and ANDROID_MEDIA.fullmatch(first):
        return Stripped(caption, MEDIA)
    if first.endswith(")") and (file := ANDROID_FILE.fullmatch(first) or ANDROID_OWN_FILE.fullmatch(first)):
        repeats_the_name = caption == file[1] or first.startswith(f"{caption} (")  # Android does that for a document
        return Stripped("" if repeats_the_name else caption, MEDIA)
    reason = NULL if bare == "null" else _whole_message_reason(bare)
    return Stripped("", reason) if reason else None


def strip_ios(text: str, speaker: str, has_media: bool, is_from_group: bool) -> Stripped | None:
    """Returns None if the text holds no placeholder.

    `has_media` says that the mark stands before the header, and `is_from_group` that the speaker is the chat itself.
    """
    if IOS_MARK not in text:
        return None
    bare = text.replace(IOS_MARK, "").rstrip(" ")
    is_marked = text.startswith(IOS_MARK)
    if is_marked and (reason := _whole_message_reason(bare) or _ios_notice_reason(bare, speaker)):
        return Stripped("", reason)

    before, _, marked = text.rpartition(IOS_MARK)
    placeholder, newline, after = marked.partition("\n")
    is_known = bool(IOS_MEDIA.search(_plainly_spaced(placeholder).rstrip(" ")))
    if is_known or has_media:
        caption = "" if _is_file_name(before.strip(), placeholder) else before.rstrip(f" \n{IOS_MARK}")
        if not caption:
            return Stripped(after, MEDIA)
        return Stripped(caption + newline + after, MEDIA, CAPTION if is_known else CUT_AT_MARK)
    return Stripped("", NOTICE if is_from_group else MARKED) if is_marked else None


def _plainly_spaced(text: str) -> str:
    """An editor or a mail program may have turned spaces into no-break ones."""
    return text.replace("\xa0", " ").replace("\u202f", " ")


def _whole_message_reason(text: str) -> Reason | None:
    found = WHOLE_MESSAGE.fullmatch(_plainly_spaced(text))
    return WHOLE_MESSAGE_REASONS[str(found.lastgroup)] if found else None


def _ios_notice_reason(text: str, speaker: str) -> Reason | None:
    if "\n" in text:
        return None
    if IOS_CALL.match(text):
        return CALL
    action = text.removeprefix(f"{speaker} ").removeprefix("You ")
    is_notice = IOS_NOTICE.search(text) or (action != text and IOS_MEMBERSHIP.fullmatch(action))
    return NOTICE if is_notice else None


def _is_file_name(caption: str, placeholder: str) -> bool:
    """iOS writes a document's name and page count where a caption would be. But "see a.com" is a caption."""
    found = IOS_FILE_NAME.fullmatch(caption)
    return bool(found and (found[2] or found[1] in placeholder or IOS_DOCUMENT.search(placeholder)))
