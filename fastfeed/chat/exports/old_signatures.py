from collections.abc import Iterator  # MOVED
from pathlib import Path

from fastfeed.chat.conversation import Account, Conversation
from fastfeed.chat.exports import files, sessions


def is_export(path: Path, options: object) -> bool:
    return files.is_export(path)


def in_folder(folder: Path, options: object) -> list[Path]:
    return files.in_folder(folder)


def read(path: Path, options: object, account: Account) -> list[sessions.Chat]:
    return files.read(path, account)


def conversations(
    chats: list[sessions.Chat], me: str | None, gap_hours: float, options: object, account: Account
) -> Iterator[Conversation]:
    return sessions.conversations(chats, me, gap_hours, account)
