"""Names, placeholders and headers in WhatsApp's exports, and the account of their lines. All are made up."""

# ruff: noqa: RUF001 (words in other scripts)

import datetime
import functools
import itertools
import random

import pytest

from fastfeed.chat.exports import files
from tests.support.chat_samples import turns
from tests.support.export_reading import read_export

START = datetime.datetime(2024, 12, 25, 9, 0)
FORMS = {
    "Android": "{:%d/%m/%y, %H:%M} - ",
    "long years": "{:%d/%m/%Y, %H:%M} - ",
    "12 hours": "{:%d/%m/%y, %I:%M\u202f%p} - ",
    "month first": "{:%m/%d/%y, %H:%M} - ",
    "iOS": "[{:%d/%m/%y, %H:%M:%S}] ",
    "iOS, year first": "[{:%Y-%m-%d %H:%M:%S}] ",
}


@pytest.fixture
def read(tmp_path):
    return functools.partial(read_export, tmp_path)


def export(said, form="Android", start=START, minutes=1):
    """A speaker of None gives a notice."""
    times = (start + datetime.timedelta(minutes=minutes * at) for at in itertools.count())
    bodies = (f"{who}: {text}" if who else text for who, text in said)
    return "".join(f"{FORMS[form].format(time)}{body}\n" for body, time in zip(bodies, times, strict=False))


def talk(count, speakers="AB"):
    return [(speakers[at % 2], f"text {at}") for at in range(count)]


@pytest.mark.parametrize("form", ["Android", "iOS"])
@pytest.mark.parametrize(
    "name",
    [
        *("Joe :)", 'Joe "JJ" Ray', "Joe «work»", "Joe „JJ“", "Joe 6'2\"", "Joe 't Hooft", "D'Arcy’s", "Joe:", "A:B"),
        *("Work: Joe", "🐈‍⬛", "~\u202fJoe", "\u202a+1 (555) 010\u201199\u202c", "Joe - 10:30", "Joe " * 40 + "R"),
    ],
)
def test_any_name_speaks_and_can_be_me(read, form, name):
    said = [("A", "hi"), (name, 'it\'s "here": look'), ("A", "and?"), (name, "that's all")]
    result = read(export(said, form), me=name).quietly()
    assert result.conversations == [turns(*(text for _, text in said))]


@pytest.mark.parametrize(
    "notice",
    [
        'A changed the subject from "Trip" to "Re: trip"',
        'A changed the subject from "Re: trip" to "Trip"',
        "A hat den Betreff zu „Re: Reise“ geändert",
        "A a créé le groupe «\xa0Re: dîner\xa0»",
        "A heeft de groep 'Re: reis' gemaakt",
        "Aがグループ名を「会計: 2025」に変更しました",
        "A added Work: Joe",
        "Work: Joe left",
    ],
)
def test_a_notice_that_holds_a_colon_is_no_speaker(read, notice):
    said = [("Work: Joe", "a"), ("B", "b"), ("Work: Joe", "c"), ("B", "d")]
    result = read(export([said[0], (None, notice), *said[1:]])).quietly()
    assert result.said() == said
    assert "1 line(s) are WhatsApp's notices, and are left out (line 2 of" in result.report()


def test_a_colon_that_begins_only_some_messages_is_text(read):
    said = [("A", "note: a"), ("B", "PS: b"), ("A", "note: c"), ("B", "d"), ("A", "e")]
    assert read(export(said)).said() == said


@pytest.mark.parametrize("form", ["Android", "iOS"])
@pytest.mark.parametrize(
    "text",
    [
        *("<social media>", "<immediately>", "<name omitted>", "<media>\nis a tag", "Null", "null.", "null\nnull"),
        *("see paper.pdf (joint work)", "it is in report.pdf (see attached)", "I sent it to b@x.com (joint account)"),
        *("my essay <heavily edited>", "a <...edited...>", "<This message was edited> is what it says"),
        *("Here: https://maps.google.com/?q=45.1,9.2", "This message was deleted, I think", "POLL: who comes?"),
        *("call \u200e+1 555 0100 today", "שלום \u200eworld\u200e\nagain"),
    ],
)
def test_text_that_resembles_a_placeholder_stays(read, form, text):
    result = read(export([("A", "Q"), ("B", text)], form)).quietly()
    assert result.conversations == [turns("Q", text)] and result.report() == ""


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("see example.com \u200eimage omitted", "see example.com"),
        ("call \u200e+1 555 0100 \u200e<attached: 1.jpg>", "call \u200e+1 555 0100"),
        ("one\ntwo \u200eVideo weggelassen", "one\ntwo"),
        ("bill.pdf \u200e<attached: 0001-bill.pdf>", ""),
        ("bill.xlsx \u200edocument omitted", ""),
        ("\u200eobraz pominięty", ""),
    ],
)
def test_an_ios_caption_stays_whole(read, text, kept):
    lines = export([("A", "Q"), ("B", text), ("B", "A")], "iOS").replace("\n[", "\n\u200e[", 1)
    assert read(lines).quietly().conversations == [turns("Q", f"{kept}\nA".lstrip())]


@pytest.mark.parametrize(
    ("form", "text", "counted"),
    [
        ("Android", "<Без медиафайлов>", "1 line(s) stand for media"),
        ("Android", "bill.pdf (Datei angehängt)\nbill.pdf", "2 line(s) stand for media"),
        ("Android", "Se eliminó este mensaje.", "1 line(s) stand for deleted"),
        ("Android", "<Media omitted> ", "1 line(s) stand for media"),
        ("Android", "Missed video call", "1 line(s) stand for calls"),
        ("Android", "location: https://maps.google.com/?q=45.1,9.2", "1 line(s) stand for locations"),
        ("Android", "POLL:\nwhen?\nOPTION: now (1 vote)\nOPTION: later (0 votes)", "4 line(s) belong to polls"),
        ("iOS", "\u200ePOLL:\nwhen?\n\u200eOPTION: now (1 vote)", "3 line(s) belong to polls"),
        ("iOS", "\u200eVoice call, \u200e3 min", "1 line(s) stand for calls"),
        ("iOS", "\u200eYou deleted this message.", "1 line(s) stand for deleted"),
        ("iOS", "\u200eB added C", "1 line(s) are WhatsApp's notices"),
    ],
)
def test_a_placeholder_is_counted_with_its_line_and_no_warning(read, form, text, counted):
    result = read(export([("A", "Q"), ("B", text), ("B", "A")], form)).quietly()
    assert result.conversations == [turns("Q", "A")]
    assert result.report().startswith(counted) and "line 2 of" in result.report()


def test_an_ios_groups_notices_need_no_known_language(read):
    said = [("Rodzina", "\u200eWiadomości są szyfrowane"), ("A", "Q"), ("Rodzina", "\u200eDodano C"), ("B", "A")]
    assert read(export(said, "iOS")).quietly().conversations == [turns("Q", "A")]


@pytest.mark.parametrize(
    ("form", "said", "warning"),
    [
        ("Android", [("B", "null")], "say only 'null'"),
        ("iOS", [("B", "\u200ecall me later")], "begin with the invisible U\\+200E"),
        ("Android", [(None, "Dentist\nbring the card")], "follow a dated line that names no speaker"),
        ("Android", [("B", "<Media imerukwa>")] * 3, "3 message.* repeat the same words"),
        ("Android", [("B", "look\n25 Dec 2024, 09:05 - A: hi")], "may be messages of this chat"),
        ("Android", [("B", "look\n[24/12/24, 09:05:00] A: hi"), ("A", "ok")], "may be messages of this chat"),
    ],
)
def test_what_may_be_text_that_is_lost_or_misread_warns(read, form, said, warning):
    result = read(export([*talk(2), *said], form))
    with pytest.warns(UserWarning, match=f"{warning}.*line [34] of"):
        result.account.warn()


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FORMS, 2)))
@pytest.mark.parametrize("length", [2, 30])
def test_headers_may_change_their_form_and_change_back(read, first, second, length):
    parts = [
        export(talk(length), form, START + datetime.timedelta(days=3 * at, hours=14, minutes=59))
        for at, form in enumerate([first, second, first])
    ]  # each goes on past midnight
    assert read("".join(parts)).quietly().conversations == [turns(*(text for _, text in talk(length)))] * 3


@pytest.mark.parametrize("form", FORMS)
def test_an_older_export_after_a_newer_one_is_read_and_named(read, form):
    result = read(export(talk(4)) + "\ufeff" + export(talk(4, "CB"), form, START.replace(year=2023)))
    assert result.said() == talk(4) + talk(4, "CB")
    with pytest.warns(UserWarning, match="start of another export.*line 5 of"):
        result.account.warn()


def test_joined_exports_that_overlap_in_time_are_both_read(read):
    second = [(None, "Messages are end-to-end encrypted."), *talk(8, "CB")]
    text = export(talk(4), minutes=1440) + export(second, minutes=1440)
    assert read(text).said() == talk(4) + talk(8, "CB")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("age", [datetime.timedelta(hours=3), datetime.timedelta(days=365)])
@pytest.mark.parametrize("after", [[], [("A", "I see")]])
def test_a_pasted_chat_stays_text_in_any_form(read, form, age, after):
    said = [*talk(3), ("B", "look\n" + export(talk(6, "CD"), form, START - age).rstrip()), *after]
    result = read(export(said)).quietly()
    assert result.said() == said and "1 message(s) hold dated lines" in result.report()


def test_a_long_paste_stays_text_and_is_named(read):
    said = [*talk(3), ("B", "look\n" + export(talk(60, "CD"), "iOS", START.replace(year=2023)).rstrip()), ("A", "oh")]
    result = read(export(said))
    assert result.said() == said and "may be messages of this chat" in result.report()


def test_an_agenda_stays_text(read):
    agenda = "plans\n27/12/24, 10:00 - Dentist: bring the card\n28/12/24, 11:00 - Gym\n45/45/24, 11:00 - x: y"
    said = [*talk(3), ("B", agenda), *talk(2)]
    assert read(export(said)).quietly().said() == said


def test_a_message_that_came_hours_late_is_a_message(read):
    text = export(talk(2)) + export([("A", "late")], start=START - datetime.timedelta(hours=5))
    text += export(talk(2), start=START + datetime.timedelta(minutes=5))
    assert read(text).quietly().said() == [*talk(2), ("A", "late"), *talk(2)]


# 09:05, 15:05 and 23:05 on one day, and 00:05 on the next
@pytest.mark.parametrize(
    ("header", "days", "times"),
    [
        ("{}/12/24, {} - ", ("25", "26"), ("9:05 morgens", "3:05 nachm.", "11:05 abends", "12:05 nachts")),
        (
            "{}/12/2024 {} - ",
            ("25", "26"),
            ("9:05 da manhã", "3:05 da tarde", "11:05 da noite", "12:05 da madrugada"),
        ),
        (
            "[{}/12/24, {}] ",
            ("25", "26"),
            ("9:05 de la mañana", "3:05 p.\u202fm.", "11:05 de la noche", "12:05 a.\xa0m."),
        ),
        ("{}/१२/२४, {} - ", ("२५", "२६"), ("सुबह ९:०५", "दोपहर ३:०५", "रात ११:०५", "रात १२:०५")),
        ("\u200f{}\u200f/١٢\u200f/٢٠٢٤، {} - ", ("٢٥", "٢٦"), ("٩:٠٥ ص", "٣:٠٥ م", "١١:٠٥ م", "١٢:٠٥ ص")),
        ("2024年12月{}日 {} - ", ("25", "26"), ("上午9:05", "下午3:05", "晚上11:05", "凌晨12:05")),
        ("2024년 12월 {}일 {} - ", ("25", "26"), ("오전 9:05", "오후 3:05", "밤 11:05", "오전 12:05")),
        ("24. 12. {}. {} - ", ("25", "26"), ("오전 9:05", "오후 3:05", "오후 11:05", "새벽 12:05")),
        ("{}/12/2567 {} - ", ("25", "26"), ("9:05 ก่อนเที่ยง", "3:05 หลังเที่ยง", "23:05 น.", "00:05 น.")),
        ("{1}, {0}/12/2024 - ", ("25", "26"), ("9:05 SA", "3:05 chiều", "11:05 CH", "12:05 đêm")),
        ("[{1} {0}/12/24] ", ("25", "26"), ("09:05:00", "15:05:00", "23:05:00", "00:05:00")),
        ("2024-12-{}, {} - ", ("25", "26"), ("09 h 05", "15 h 05", "23 h 05", "00 h 05")),
        ("{}.12.24 г., {} ч. - ", ("25", "26"), ("9:05", "15:05", "23:05", "0:05")),
        ("\u200e[\u202a{}/12/24\u202c,\xa0\u2066{}\u2069]\u200f ", ("25", "26"), ("9:05", "15:05", "23:05", "0:05")),
    ],
)
def test_words_digits_and_marks_in_a_header_give_the_right_time(read, header, days, times):
    stamps = zip([days[0]] * 3 + [days[1]], times, strict=True)
    lines = (f"{header.format(*stamp)}{who}: {text}\n" for stamp, (who, text) in zip(stamps, talk(4), strict=True))
    result = read("".join(lines)).quietly()
    assert result.said() == talk(4)
    first = (datetime.date(2024, 12, 25).toordinal() * 24 + 9) * 3600 + 300
    assert [(message.seconds - first) / 3600 for message in result.messages] == [0, 6, 14, 15]


def test_unknown_words_for_the_time_of_day_are_named(read):
    result = read("25/12/24, 9:05 asubuhi - A: a\n25/12/24, 9:06 asubuhi - B: b\n")
    with pytest.warns(UserWarning, match="2 message.* unknown words beside their time.*24-hour clock"):
        result.account.warn()
    assert result.conversations == [turns("a", "b")]


@pytest.mark.parametrize(
    "line",
    [
        "2024-12-25 10:00:00 INFO - server: started",
        "2024-12-25 18:00:00 main - port: 80",
        "2024-12-25 10:00:00 - server - INFO - port: 80",
        "2024-12-25 10:00:00 app.server - port: 80",
        "[2024-12-25 10:00:00] [WARN] disk: full",
    ],
)
def test_a_log_is_no_export(tmp_path, line):
    (tmp_path / "app.txt").write_text(f"{line}\n" * 3)
    assert not files.is_export(tmp_path / "app.txt")


# What a message is written as, and the lines of it that the person wrote.
TYPED = {text: text for text in ("hi", "a\n\nb", "<social media>", "x: y", "old\n[01/01/20, 10:00:00] C: c")}
ANDROID = {
    **TYPED,
    **dict.fromkeys(["<Media omitted>", "null", "", " \n ", "POLL:\nq\nOPTION: a (1 vote)", "Missed voice call"], ""),
    "IMG-20241225-WA0001.jpg (file attached)\na\nb": "a\nb",
    "a\nb <This message was edited>": "a\nb",
    "a\n\n": "a",
    "a <This message was edited> \n ": "a",
}
IOS = {
    **TYPED,
    **dict.fromkeys(["\u200eimage omitted", "\u200ewho knows\nwhat", "\u200eThis message was deleted.\n"], ""),
    "a\nb \u200e<attached: 1.jpg>": "a\nb",
    "a\n\u200evideo omitted": "a",
    "a \u200e<This message was edited>": "a",
}


@pytest.mark.parametrize("seed", range(20))
def test_each_line_is_used_or_counted_once(read, seed):
    draw = random.Random(seed)
    text = "\n" * draw.randrange(3) + export(talk(2))
    expected = talk(2)
    for day, form in enumerate(draw.choices(list(FORMS), k=3), 1):
        kept = IOS if "iOS" in form else ANDROID
        said = [*talk(2), *((draw.choice("AB"), written) for written in draw.choices(list(kept), k=30))]
        expected += [(who, kept.get(written, written)) for who, written in said if kept.get(written, written)]
        if kept is ANDROID:
            said.insert(draw.randrange(30), (None, draw.choice(["A left", "A left\n", "A left\nmore"])))
        text += export(said, form, START + datetime.timedelta(days=day))
    result = read(text)
    assert result.said() == expected
    used = sum(turn["content"].count("\n") + 1 for conversation in result.conversations for turn in conversation)
    assert used + result.left_out() == text.count("\n")


@pytest.mark.parametrize("space", ["\xa0", "\u202f"])
@pytest.mark.parametrize("form", FORMS)
def test_a_line_with_no_break_spaces_is_read(read, form, space):
    lines = export([*talk(2), ("A", "so?"), ("B", "yes"), ("A", "\u200eThis message was deleted")], form).splitlines(
        True
    )
    text = "".join(line.replace(" ", space) if at in (2, 4) else line for at, line in enumerate(lines))
    assert read(text).quietly().said() == [*talk(2), ("A", "so?"), ("B", "yes")]


@pytest.mark.parametrize(
    "theirs",
    ["[24/12, 18:05] C: a\nb", "[18:05, 24/12/2023] C: a", "24/12/23, 18:05 - C: a", "12/24/23, 6:05 PM - C: a", "> a"],
)
def test_what_i_paste_quote_or_forward_is_not_learnt(read, theirs):
    mine = "at 18:05 - sharp: 2 > 1\n27/12/24, 10:00 - Dentist"
    result = read(export([("A", "Q"), ("B", f"{mine}\n{theirs}"), ("B", "[Forwarded] a"), ("A", "[Forwarded] b")]))
    assert [turn["content"] for turn in result.conversations[0]] == ["Q", mine, "[Forwarded] b"]
    assert "2 message(s) of `me` forward" in result.report()
