"""Parsing a chat export into conversations, at two sizes."""

import tracemalloc

import pytest

from bench.machine import sized
from fastfeed.chat.conversation import Account
from fastfeed.chat.exports import files, sessions
from tests.support.chat_samples import made_up_export

MESSAGES = sized(1_000_000, 1000)


@pytest.mark.parametrize(
    ("name", "count"), [("fastfeed", MESSAGES), ("fastfeed, a tenth of the messages", MESSAGES // 10)]
)
def test_parsing(measure, tmp_path, name, count):
    with (tmp_path / "chat.txt").open("w", encoding="utf-8") as file:
        file.writelines(made_up_export(count))

    def parse():
        account = Account()
        chats = files.read(tmp_path / "chat.txt", account)
        return list(sessions.conversations(chats, "B", 4.0, account))

    def peak():
        tracemalloc.start()
        parse()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure("loading a chat export", name, parse, rounds=3, warm=False, peak=peak, shape=f"{MESSAGES:,} messages")
