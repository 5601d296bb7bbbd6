"""Telling Telegram's exports from other JSON, their accounts and chats, and the count of messages. All are made up."""

import functools
import io
import json
import random

import pytest

from fastfeed.chat.exports import files, telegram
from tests.support.chat_samples import turns
from tests.support.export_reading import read_export


@pytest.fixture
def read(tmp_path):
    def run(export, me="B", **layout):
        return read_export(tmp_path, json.dumps(export, **layout), me)

    return run


def message(who, text, account=None, **more):
    sent = {"type": "message", "date": "2024-12-25T09:00:00", "from": who, "from_id": account or f"user{who}"}
    return {**sent, "text": text, **more}


def chat(*messages, kind="personal_chat"):
    return {"name": "A", "type": kind, "messages": [{"id": at, **each} for at, each in enumerate(messages, 1)]}


TALK = (message("A", "Q"), message("B", "R"))
SERVICE = {"type": "service", "date": "2024-12-25T09:00:00", "actor": "A", "action": "phone_call", "text": ""}


def test_two_accounts_with_one_name_are_chosen_by_id(read):
    export = chat(message("B", "Q", "user1"), message("B", "R", "user2"))
    with pytest.raises(ValueError, match=r"2 Telegram accounts are called 'B'.*user1, 1 messages.*user2.*--me user1"):
        read(export)
    assert read(export, me="user2").quietly().conversations == [turns("Q", "R")]


def test_namesakes_in_a_group_are_told_apart(read):
    export = chat(message("A", "a", "user1"), message("A", "b", "user2"), message("B", "c"))
    assert read(export).conversations == [turns("A: a\nA (2): b", "c")]


@pytest.mark.parametrize("me", ["B", "Bee", "userB"])
def test_one_account_with_two_names_is_one_speaker(read, me):
    export = chat(*TALK, message("Ay", "S", "userA"), message("Bee", "T", "userB"))
    assert read(export, me).conversations == [turns(*"QRST")]


def test_left_chats_are_read_and_channels_and_saved_messages_are_counted(read):
    listed = [
        chat(message("B", "note"), kind="saved_messages"),
        chat(*[message("News", "post", "channel1")] * 2, kind="public_channel"),
        chat(*TALK),
    ]
    left = [chat(message("C", "S"), message("B", "T"), kind="private_supergroup")]
    result = read({"left_chats": {"list": left}, "chats": {"about": "", "list": listed}}).quietly()
    assert result.conversations == [turns("Q", "R"), turns("S", "T")]
    assert "1 message(s) are in Saved Messages" in result.report()
    assert "2 message(s) are posts in a channel" in result.report()
    assert read({"left_chats": {"list": left}}).conversations == [turns("S", "T")]


def test_a_channel_alone_is_refused_with_the_cause(read):
    with pytest.raises(ValueError, match=r"speakers are none: 1 message.* posts in a channel"):
        read(chat(message("B", "post"), kind="private_channel"))


def test_a_message_of_an_unknown_type_warns_and_a_damaged_one_is_named(read):
    with pytest.warns(UserWarning, match="type that is not known.*message id 1 of"):
        read(chat({"type": "unsupported"}, *TALK)).account.warn()
    with pytest.raises(ValueError, match=r"message id 3 of .*'date' is missing"):
        read(chat(*TALK, {"type": "message", "text": "a"}))


@pytest.mark.parametrize("layout", [{}, {"indent": 1}, {"sort_keys": True}])
@pytest.mark.parametrize(
    "export",
    [
        {"role": "x", **chat(*TALK, message("B", "", role="role"))},
        {"contacts": {"list": [{"first_name": "é", "n": -1.5e10}] * 9000}, "chats": {"list": [chat(), chat(*TALK)]}},
        {"about": "x" * 200_000, **chat(SERVICE, *TALK)},
        {"about": "half an emoji: \ud83d", **chat(*TALK)},
    ],
)
def test_an_export_is_told_by_its_structure(read, export, layout):
    assert read(export, **layout).conversations == [turns("Q", "R")]


def test_exports_put_end_to_end_are_all_read(tmp_path):
    text = "\n".join(json.dumps(chat(TALK[0], message("B", answer))) for answer in "RS")
    assert read_export(tmp_path, text).conversations == [turns("Q", "R"), turns("Q", "S")]


def test_what_a_later_export_repeats_is_read_once(tmp_path):
    more = message("A", "S"), message("B", "T")
    result = read_export(tmp_path, "\n".join(json.dumps(chat(*each)) for each in (TALK, TALK + more, TALK + more)))
    assert result.quietly().conversations == [turns(*"QRST")] and "2 conversation(s) repeat" in result.report()


@pytest.mark.parametrize(
    "text",
    [
        '{"messages": [{"type": "message", "content": "' + "x" * 20_000 + '", "date": "2024", "role": "user"}]}',
        '{"messages": [{"type": "message", "from": "human", "value": "a", "date": "2024-12-25"}]}',
        '{"type": "message", "prompt": "a", "completion": "b"}',
        '{"chats": {"count": 1}, "text": "a"}',
        '{"messages": "none"}',
        '{"messages": [',
        "{'messages': []}",
        '{"a": ' + "[" * 100_000,
        json.dumps({"text": "a", "source": chat(*TALK)}),
    ],
    ids=lambda text: text[:40],
)
def test_other_json_is_no_export(tmp_path, text):
    (tmp_path / "data.json").write_text(text)
    assert not files.is_export(tmp_path / "data.json")


@pytest.mark.parametrize("start", [b"", b"[", b"{broken "])
def test_a_large_file_of_records_is_told_from_its_start(start):
    file = io.BytesIO(start + b'{"text": "a", "type": "message"}\n' * 100_000)
    assert not telegram.is_export(file, "utf-8") and file.tell() <= 1 << 14


@pytest.mark.parametrize("seed", range(10))
def test_each_message_is_used_or_counted_once(read, seed):
    draw = random.Random(seed)
    mine = functools.partial(message, "B")
    spoken = [
        *TALK,
        mine(["a", {"type": "link", "text": "b"}]),
        mine("c", photo="1.jpg"),
        message("A", "d", forwarded_from="C"),
    ]
    silent = [SERVICE, {"type": "unsupported"}, mine("", media_type="sticker"), mine("", poll={}), mine(" "), mine([])]
    silent.append(mine("e", forwarded_from="C"))
    kinds = ["personal_chat", *draw.choices(["personal_chat", "saved_messages", "public_channel", "bot_chat"], k=4)]
    drawn = [(kind, [*TALK, *draw.choices(spoken + silent, k=18)]) for kind in kinds]
    result = read({"chats": {"list": [chat(*messages, kind=kind) for kind, messages in drawn]}})
    used = sum(turn["content"].count("\n") + 1 for conversation in result.conversations for turn in conversation)
    assert used == sum(each in spoken for kind, messages in drawn if kind.endswith("_chat") for each in messages)
    assert used + result.left_out() == 5 * 20


@pytest.mark.parametrize(
    ("sent", "learnt"),
    [
        (message("B", "theirs", forwarded_from="C"), "R"),
        (message("B", "theirs", forwarded_from=None), "R"),
        (message("B", "theirs", via_bot="@wiki"), "R"),
        (message("B", [{"type": "blockquote", "text": "theirs"}, "\nmine"]), "R\nmine"),
        (message("B", "mine\n[25.12.2024 09:00] C: theirs\nand more"), "R\nmine"),
    ],
)
def test_someone_elses_words_are_left_out_of_my_answers_and_stay_in_a_prompt(read, sent, learnt):
    result = read(chat(*TALK, sent)).quietly()
    assert result.conversations == [turns("Q", learnt)] and "1 message(s) of `me` forward" in result.report()
    assert "theirs" in read(chat(*TALK, sent, message("A", "S")), me="A").conversations[0][1]["content"]


def test_what_i_forward_from_myself_is_mine_and_a_link_keeps_its_address(read):
    link = {"type": "text_link", "text": "here", "href": "https://example.org/a"}
    export = chat(*TALK, message("B", ["see ", link, "."], forwarded_from="B"))
    assert read(export).conversations == [turns("Q", "R\nsee here (https://example.org/a).")]
