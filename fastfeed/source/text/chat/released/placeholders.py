"""What release 67afed9 took for WhatsApp's placeholders."""

import re

LEFT_TO_RIGHT = "\u200e"

MEDIA = (
    "m[eéií]di[aeo]|medya|omitted|omess|omitid|omis$|ocult|weggelaten|ausgeschlossen|pominięt|jätetty|utelämna|udeladt|"
    "медиа|медіа|媒体|媒體|メディア|미디어|الوسائط"
)
ATTACHED = (
    "attached|allegat|adjunt|joint|angehängt|anexad|bijgevoegd|liitet|liittee|bifogad|załącz|ekli|terlampir|"
    "добавлен|添付|附件|첨부"
)
EDITED = (
    "edited|modificat|editad|editó|modifié|bearbeitet|bewerkt|muokat|redigera|edytowan|düzenlendi|"
    "измен|编辑|編輯|編集|수정"
)
WHOLE_MESSAGES = (
    "null",
    r"live location shared|(POLL|SONDAGGIO):\n.*(\n(OPTION|OPZIONE): .*)+",
    "This message was deleted|You deleted this message|Missed (voice|video) call|Waiting for this message",
    "Questo messaggio è stato eliminato|Hai eliminato questo messaggio|(Chiamata vocale|Videochiamata) persa",
    "Se eliminó este mensaje|Este mensaje fue eliminado|Eliminaste este mensaje",
    "(Llamada( de voz)?|Videollamada) perdida",
    "Ce message a été supprimé|Vous avez supprimé ce message|Appel (vocal|vidéo) manqué",
    "Diese Nachricht wurde gelöscht|Du hast diese Nachricht gelöscht|Verpasster (Sprach|Video)anruf",
    "Mensagem apagada|Es[st]a mensagem foi apagada|(Você apagou|Apagou) es[st]a mensagem",
    "Chamada de (voz|vídeo) perdida",
    "Dit bericht is verwijderd|(U hebt|Je hebt) dit bericht verwijderd",
    "Tämä viesti (on )?poistett(u|iin)|Poistit tämän viestin",
    "Данное сообщение удалено|Вы удалили данное сообщение",
    "此消息已删除|这条消息已被删除|此訊息已刪除",
    "このメッセージは削除されました|メッセージを削除しました|삭제된 메시지입니다",
    r"[^\W\d]+: https://maps\.google\.com/\?q=[-\d.,]+",
)

IN_BRACKETS = re.compile(r"<([^<>\n]{4,60})>(?:\n|$)")
IS_MEDIA = re.compile(MEDIA, re.IGNORECASE)
ATTACHMENT = re.compile(
    rf"(?:[^\n]+\.\w{{2,5}} ?\([^()\n]*(?:{ATTACHED})[^()\n]*\)|[A-Z]{{3}}-\d{{8}}-WA\d+\.\w* ?\([^()\n]+\))(?:\n|$)",
    re.IGNORECASE,
)
WAS_EDITED = re.compile(rf" ?(?:{LEFT_TO_RIGHT}<[^<>\n]+>|<[^<>\n]*(?:{EDITED})[^<>\n]*>)$", re.IGNORECASE)
IS_NOTICE = re.compile(rf"(?:{'|'.join(WHOLE_MESSAGES)})[.。]?")
IS_FILE_NAME = re.compile(r"[^\n]+\.\w{2,5}( •.*)?")


def without_placeholders(text: str, is_ios: bool, is_media: bool) -> str:
    """What the person wrote: a message, a caption, or nothing."""
    if text.endswith(">"):
        text = WAS_EDITED.sub("", text)
    if is_ios:
        if not (is_media or text.startswith(LEFT_TO_RIGHT)):
            return text
        caption = text.partition(LEFT_TO_RIGHT)[0].rstrip()
        return "" if LEFT_TO_RIGHT in text and IS_FILE_NAME.fullmatch(caption) else caption
    bare = text.lstrip(LEFT_TO_RIGHT)
    if (found := IN_BRACKETS.match(bare)) and IS_MEDIA.search(found[1]):
        return bare[found.end() :]
    if "(" in bare and (found := ATTACHMENT.match(bare)):
        return bare[found.end() :]
    return "" if IS_NOTICE.fullmatch(bare) else text
