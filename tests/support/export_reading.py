"""Read an export into its conversations and its counts, without a tokenizer."""

import re
from typing import NamedTuple

from fastfeed.chat.conversation import Account
from fastfeed.chat.exports import files, sessions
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
    assert files.is_export(path)
    account = Account()
    chats = files.read(path, account)
    conversations = [each.messages for each in sessions.conversations(chats, me, 4.0, account) if each.messages]
    return Result(conversations, account, [message for chat in chats for message in chat.messages])
