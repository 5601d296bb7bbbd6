"""Read records into the conversations that `chats` makes of them, without rendering a template."""

from unittest import mock

from fastfeed import chats
from fastfeed.chat import builder
from fastfeed.source.options import Reading, ReadOptions
from tests.support.chat_samples import chat_tokenizer

TOKENIZER = chat_tokenizer()


def conversations(data, options=None, **arguments):
    """Return the conversations and the lines of their account, which raises no warnings."""
    reading = Reading()
    with mock.patch.object(builder, "to_tokens") as to_tokens, mock.patch.object(builder.Account, "warn"):
        chats(data, TOKENIZER, **arguments).read(options or ReadOptions(), reading)
    return to_tokens.call_args.args[0], reading.chats.account.lines()


def messages(data, **arguments):
    """Return each conversation's messages, and assert that nothing was left out."""
    found, lines = conversations(data, **arguments)
    assert lines == []
    return [conversation.messages for conversation in found]


def learnt(conversation):
    return [conversation.messages[at]["content"] for at in conversation.learnt()]
