"""An export's conversations and its account, with no tokenizer between."""

import re
from typing import NamedTuple

from fastfeed.chat import exports
from fastfeed.chat.account import Account
from fastfeed.source.options import ReadOptions
from tests.support.oracles import no_warnings


class Result(NamedTuple):
    conversations: list
    account: Account
    messages: list

    def said(self):
        return [(message.speaker, message.text) for message in self.messages if message.text]

    def report(self):
        return "\n".join(self.account.lines())

    def left_out(self):
        return sum(int(count.replace(",", "")) for count in re.findall(r"(?m)^([\d,]+) .*are left out", self.report()))

    def quietly(self):
        with no_warnings():
            self.account.warn()
        return self


def read_export(folder, text, me="B"):
    path = folder / "chat"
    path.write_text(text, encoding="utf-8")
    assert exports.is_export(path, ReadOptions())
    options, account = ReadOptions(), Account()
    chats = exports.read(path, options, account)
    conversations = [each.messages for each in exports.conversations(chats, me, 4.0, options, account)]
    return Result(conversations, account, [message for chat in chats for message in chat.messages])
