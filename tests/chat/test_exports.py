"""WhatsApp's and Telegram's exports. All the messages here are made up."""

import datetime
import json
import zipfile

import pytest

from fastfeed import FastFeed, chats
from fastfeed.chat.exports import files
from tests.support.chat_samples import chat_tokenizer, documents, turns
from tests.support.oracles import no_warnings

pytestmark = pytest.mark.model

TOKENIZER = chat_tokenizer()
START = datetime.datetime(2024, 2, 1, 11, 58)
# Minutes after the start. The first conversation goes on past noon, and the second past midnight.
MESSAGES = [(0, "A", "ciao"), (1, "A", "ci sei?"), (63, "B", "sì: è\nqui <3"), (720, "A", "👩‍👩‍👧"), (730, "B", "ok")]
EXPECTED = [turns("ciao\nci sei?", "sì: è\nqui <3"), turns("👩‍👩‍👧", "ok")]


def _twelve(time, halves):
    return f"{time.hour % 12 or 12}:{time:%M}", halves[time.hour >= 12]


HEADERS = {
    "Android": lambda t: f"{t:%d/%m/%y, %H:%M} - ",
    "four-digit years": lambda t: f"{t:%d/%m/%Y, %H:%M} - ",
    "dots": lambda t: f"{t:%d.%m.%y, %H:%M} - ",
    "dashes, no comma": lambda t: f"{t:%d-%m-%Y %H:%M} - ",
    "iOS": lambda t: f"[{t:%d/%m/%y, %H:%M:%S}] ",
    "iOS, year first, no seconds": lambda t: f"[{t:%Y-%m-%d %H:%M}] ",
    "12 hours": lambda t: "{}/{}/{:%y}, {}\u202f{} - ".format(t.month, t.day, t, *_twelve(t, ("AM", "PM"))),
    "iOS, 12 hours": lambda t: "[{:%m/%d/%y}, {}:09 {}] ".format(t, *_twelve(t, ("am", "pm"))),
    "Spanish": lambda t: "{:%d/%m/%Y}, {} {} - ".format(t, *_twelve(t, ("a.\xa0m.", "p.\xa0m."))),
    "Finnish": lambda t: f"{t.day}.{t.month}.{t.year} klo {t:%H.%M} - ",
    "Chinese": lambda t: "{0:%Y/%m/%d} {2}{1} - ".format(t, *_twelve(t, ("上午", "下午"))),
    "Korean": lambda t: "{0.year}. {0.month}. {0.day}. {2} {1} - ".format(t, *_twelve(t, ("오전", "오후"))),
}


def export(messages=MESSAGES, header="Android"):
    lines = [(HEADERS[header](START + datetime.timedelta(minutes=at)), who, text) for at, who, text in messages]
    return "".join(f"{stamp}{who}: {text}\n" if who else f"{stamp}{text}\n" for stamp, who, text in lines)


@pytest.fixture
def read(tmp_path):
    def run(data, me="B", **options):
        if isinstance(data, str | bytes):
            (tmp_path / "chat.txt").write_bytes(data.encode() if isinstance(data, str) else data)
            data = tmp_path / "chat.txt"
        return [text for text, _ in documents(chats(data, TOKENIZER, me=me, **options), TOKENIZER)]

    return run


def rendered(*conversations):
    return [TOKENIZER.apply_chat_template(messages, tokenize=False) for messages in conversations]


@pytest.mark.parametrize("header", HEADERS)
def test_each_locale_gives_the_same_conversations(read, header):
    with no_warnings():
        assert read(export(header=header)) == rendered(*EXPECTED)


def test_text_zip_and_folder_give_the_same_in_any_encoding(read, tmp_path):
    text = export(header="iOS").replace("\n", "\r\n")
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for name, data in {
            "_chat.txt": text,
            "0001.jpg": b"\xff\xd8\xff",
            "card.vcf": "BEGIN",
            "__MACOSX/._chat.txt": b"\0",
        }.items():
            archive.writestr(name, data)
    zipfile.ZipFile(tmp_path / "export.zip").extractall(tmp_path / "unpacked")
    with no_warnings():
        for data in (text.encode("utf-8-sig"), text.encode("utf-16"), tmp_path / "export.zip", tmp_path / "unpacked"):
            assert read(data) == rendered(*EXPECTED)
    (tmp_path / "unpacked/notes.txt").write_text("milk")
    with pytest.warns(UserWarning, match=r"notes\.txt.*not read"):
        read(tmp_path / "unpacked")


@pytest.mark.parametrize(
    ("header", "written", "kept"),
    [
        *(("Android", text, "") for text in ("<Media omitted>", "<Media omessi>", "<Medien ausgeschlossen>")),
        *(("Android", text, "") for text in ("Questo messaggio è stato eliminato", "You deleted this message", "")),
        ("Android", "\u200eIMG-20240201-WA0001.jpg (file allegato)\nguarda", "guarda"),
        ("Android", "conto.pdf (file attached)", ""),
        ("Android", "ciao <Questo messaggio è stato modificato>", "ciao"),
        *(("Android", text, text) for text in ("<3", "<insert joke>", "null pointer", "see a.com (the new one)")),
        *(("iOS", text, "") for text in ("\u200eimage omitted", "\u200e<allegato: 1.jpg>", "\u200eMissed voice call")),
        ("iOS", "ciao \u200e<This message was edited>", "ciao"),
        ("iOS", "null", "null"),
    ],
)
def test_placeholders_go_and_text_that_resembles_them_stays(read, header, written, kept):
    text = export([(0, "A", "Q"), (1, "B", written), (2, "B", "A")], header)
    assert read(text) == rendered(turns("Q", f"{kept}\nA".lstrip("\n")))


def test_an_ios_caption_stays_and_a_files_name_goes(read):
    lines = [(1, "B", "guarda \u200e<attached: 1.jpg>"), (2, "B", "a.pdf • \u200e2 pages \u200edocument omitted")]
    text = export([(0, "A", "Q")], "iOS") + "".join("\u200e" + export([line], "iOS") for line in lines)
    assert read(text) == rendered(turns("Q", "guarda"))


def test_notices_go_and_a_pasted_chat_stays_text(read):
    pasted = "guarda\n[01/02/24, 09:00:00] C: segreto\n\n1/2/2024, 9:00 - C: altro"
    notices = [(0, None, "Messages are end-to-end encrypted."), (0, None, 'A changed the subject to "Re: cena"')]
    assert read(export([*notices, (1, "A", pasted), (2, "B", "ok")])) == rendered(turns(pasted, "ok"))


def test_in_a_group_the_others_keep_their_names(read):
    number = "\u202a+39\xa0333\u202c"
    text = export([(0, "A", "uno"), (1, "A", "due"), (2, number, "tre"), (3, "B", "ok")])
    assert read(text) == rendered(turns("A: uno\ndue\n+39 333: tre", "ok"))
    assert read(text, me="+39 333") == rendered(turns("A: uno\ndue", "tre", "B: ok"))


def test_silence_ends_a_conversation_and_a_picture_breaks_it(read):
    text = export([(0, "A", "a"), (1, "B", "b"), (200, "A", "<Media omitted>"), (400, "A", "c"), (401, "B", "d")])
    assert read(text) == rendered(turns(*"abcd")) and read(text, gap_hours=3) == rendered(turns(*"ab"), turns(*"cd"))


def test_without_me_the_error_lists_the_speakers(read, tmp_path):
    for me, problem in ((None, "is a chat export"), ("b", "no one in the chat is called 'b'")):
        with pytest.raises(ValueError, match=rf"{problem}.*--me NAME.*'A' \(3 messages\), 'B' \(2 messages\)"):
            read(export(), me)
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("Chat WhatsApp con A.txt", export())
    with pytest.raises(ValueError, match=r"me=NAME.*'A' \(3"):
        FastFeed(tmp_path / "export.zip", 1, tokenizer=TOKENIZER)
    with pytest.raises(ValueError, match=r"zip archive.*chats\(\)"):
        FastFeed(tmp_path / "export.zip", 1)


def test_an_export_as_text_is_read_as_text_with_a_pointer_and_a_log_is_no_export(tmp_path):
    (tmp_path / "chat.txt").write_text(export(), encoding="utf-8")
    with pytest.warns(UserWarning, match=r"chats\(data, tokenizer, me=NAME\)"):
        assert documents(tmp_path / "chat.txt", TOKENIZER, tokenizer=TOKENIZER)[0][0] == export() + "<|endoftext|>"
    (tmp_path / "chat.txt").write_text("[2024-02-01 11:58:00] INFO: started\n" * 3)
    with pytest.raises(ValueError, match="holds no conversations"):
        FastFeed(chats(tmp_path / "chat.txt", TOKENIZER, me="B"), 1)


def test_a_zip_over_the_limit_and_impossible_dates_are_refused(read, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("chat.txt", export() + " " * (2 << 20))
    monkeypatch.setattr(files, "MAX_UNZIPPED", 1 << 20)
    with pytest.raises(ValueError, match="limit is 1 MiB; unpack it"):
        read(tmp_path / "export.zip")
    with pytest.raises(ValueError, match="'13/13/44' on line 1 is no date in any order"):
        read("13/13/44, 10:00 - A: a\n")


@pytest.mark.parametrize("whole_account", [False, True])
def test_telegram_gives_the_same_conversations(read, tmp_path, whole_account):
    def message(at, who, text):
        date = (START + datetime.timedelta(minutes=at)).isoformat()
        return {"type": "message", "date": date, "from": who, "text": [text[:1], {"type": "bold", "text": text[1:]}]}

    others = [{"type": "service", "date": "2024-02-01T00:00:00", "actor": "A", "text": ""}, message(0, "B", "")]
    chat = {
        "name": "A",
        "type": "personal_chat",
        "id": 1,
        "messages": [*others, *(message(*each) for each in MESSAGES)],
    }
    text = json.dumps({"chats": {"list": [chat]}} if whole_account else chat, indent=1)
    (tmp_path / "result.json").write_text(text)
    assert read(tmp_path) == read(tmp_path / "result.json") == rendered(*EXPECTED)
    with pytest.raises(ValueError, match="not a whole Telegram export"):
        read(text[:-9])


def test_a_dated_line_inside_a_message_stays_text(read):
    for pasted in (
        "qui\n03/02/24, 10:00 - Dentista\nporta la tessera",
        "01/01/23, 10:00 - C: a\n01/01/23, 10:01 - D: b",
    ):
        assert read(export([(0, "A", f"ecco\n{pasted}"), (1, "B", "ok")])) == rendered(turns(f"ecco\n{pasted}", "ok"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("photo.jpg", b"\xff\xd8\xff\xe0", "say whose answers to learn"),
        ("voice.opus", bytes(range(255)), "say whose answers to learn"),
        ("settings.json", b'{"a": 1, "b": 2}', "say whose answers to learn"),
        ("more.jsonl", b'{"text": "a"}\n{"te', "more.jsonl: line 2 is not valid JSON"),
    ],
)
def test_an_export_among_media_asks_for_a_speaker_and_a_damaged_text_beside_it_is_named(
    tmp_path, name, content, message
):
    (tmp_path / "chat.txt").write_text("25/12/24, 18:05 - A: ciao\n25/12/24, 18:06 - B: hi\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        FastFeed(tmp_path, 1, tokenizer=chat_tokenizer())
