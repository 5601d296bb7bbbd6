"""What WhatsApp itself writes into a chat, in the languages where that is known. Each is a regular expression."""

LEFT_TO_RIGHT = "\u200e"  # iOS puts it before all of them

# Android's, in angle brackets
MEDIA = (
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
EDITED = (
    "this message was edited|questo messaggio è stato modificato|se editó este mensaje|ce message a été modifié|"
    "diese nachricht wurde bearbeitet|mensagem editada|es[st]a mensagem foi editada|dit bericht is bewerkt|"
    "tätä viestiä (on )?muokat(tu|tiin)|det(ta| här) meddelandet? har redigerats|bu mesaj düzenlendi|"
    "ta wiadomość została edytowana|pesan ini (telah )?diedit|сообщение изменено|"
    "这条消息已经过编辑|此消息已编辑|此訊息已編輯|このメッセージは編集されました|이 메시지는 수정되었습니다"
)
# Android's, in parentheses after the name of a file
ATTACHED = (
    "file (attached|allegato|terlampir)|archivo adjunto|fichier joint|datei angehängt|(arquivo|ficheiro) anexado|"
    "bestand bijgevoegd|tiedosto liitetty|tiedosto liitteenä|bifogad fil|fil bifogad|załączony plik|plik załączony|"
    "dosya ekli|файл добавлен|添付ファイル|ファイル添付済み|文件附件|附件檔案|파일 첨부됨"
)

# Whole messages
DELETED = (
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
MISSED_CALL = (
    "Missed (group )?(voice|video) call|(Chiamata vocale|Videochiamata) persa|"
    "(Llamada( de voz)?|Videollamada) perdida|Appel (vocal|vidéo) manqué|Verpasster (Sprach|Video)anruf|"
    "Chamada de (voz|vídeo) perdida"
)
WAITING = r"Waiting for this message(\. This may take a while)?"
LOCATION = (
    "live location shared|"
    "(?i:location|posizione|ubicación|localisation|position|standort|localização|locatie|sijainti|konum|lokasi)"
    r"\s?: https://maps\.google\.com/\?q=[-\d.,]+"
)
POLL = (
    r"(POLL|SONDAGGIO|ENCUESTA|SONDAGE|UMFRAGE|ENQUETE|PEILING)\s?:\n.*"
    r"(\n(OPTION|OPZIONE|OPCIÓN|OPÇÃO|OPTIE)\s?: .*)+"
)

# Parts of iOS's, which count only after its mark
IOS_MEDIA = r"\b(omitted|omess[aio]|omitid[ao]|omise?|absente?|weggelassen|ocultad[ao]|weggelaten)$"
IOS_DOCUMENT = "do[ck]ument"
IOS_CALL = (
    "^(silenced |group )?(voice|video) call|^(chiamata (vocale|di gruppo)|videochiamata|llamada|videollamada)|"
    "^(appel (vocal|vidéo)|sprachanruf|videoanruf|(chamada|ligação) de (voz|vídeo)|spraakoproep|video-oproep)"
)
IOS_NOTICE = (
    "end-to-end|de extremo a extremo|de bout en bout|ende-zu-ende|de ponta a ponta|"
    "security code|codice di sicurezza|código de segur|code de sécurité|sicherheitsnummer|"
    "disappearing messages|messaggi effimeri|mensajes temporales|messages éphémères|selbstlöschende nachrichten|"
    "(created|changed|deleted) (the |this )?(group|subject|settings)|changed their phone number|pinned a message|"
    r"joined using .{1,40} link|is a contact\.?$|(now|no longer) an admin|^you (un)?blocked this"
)
IOS_MEMBERSHIP = "(added|removed) .+|left|was added"  # after the name of whoever did it
