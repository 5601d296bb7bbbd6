"""Made-up exports that release 67afed9 read otherwise than today's code does, or took for no export.

To pin them, run this file with that release's fastfeed first on the path, and give it the JSON file to write.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path


def _whatsapp(header, *bodies):
    return "".join(f"{header.format(minute)}{body}\n" for minute, body in enumerate(bodies, 10))


def _telegram(*said):
    sent = {"type": "message", "date": "2024-12-25T09:00:00"}
    return {"messages": [{**sent, "from": who, "from_id": account, "text": text} for who, account, text in said]}


ANDROID = "25/12/24, 18:{} - "
IOS = "[26/12/24, 18:{}:00] "
TALK = _telegram(("A", "user1", "a"), ("B", "user2", "b"))
CASES = {
    "names.txt": _whatsapp(ANDROID, "A: a", "Joe :): b", "B: c", 'J "J": d', "\u202a+1\xa0555\u202c: e", "B: f"),
    "placeholders.txt": _whatsapp(
        ANDROID, "A: a", "B: <social media>", "B: a.pdf (joint work)", "B: b <I edited it>", "B: null.", "B: c"
    ),
    "captions.txt": _whatsapp("\u200e" + IOS, "A: a", "B: see a.com \u200eimage omitted", "B: b \u200e1 \u200e<a: 1>"),
    "forms.txt": _whatsapp(ANDROID, "A: a", "B: b") + _whatsapp(IOS, "A: c", "B: d"),
    "forms.zip": _whatsapp(IOS, "A: a", "B: b") + _whatsapp(ANDROID, "A: c", "B: d"),
    "evening.txt": _whatsapp("25.12.24, 5:{} nachm. - ", "A: a")
    + _whatsapp("25.12.24, 6:{} abends - ", "A: b", "B: c"),
    "Portuguese.txt": _whatsapp("25/12/24 6:{} da tarde - ", "A: a", "B: b"),
    "Arabic.txt": _whatsapp("25\u200f/12\u200f/24, 6:{} - ", "A: a", "B: b"),
    "namesakes.json": json.dumps(_telegram(("A", "user1", "a"), ("B", "user2", "b"), ("B", "user3", "c"))),
    "renamed.json": json.dumps(_telegram(("A", "user1", "a"), ("Bee", "user2", "b"), ("B", "user2", "c"))),
    "account.json": json.dumps(
        {"chats": {"list": [{"type": "saved_messages", **TALK}]}, "left_chats": {"list": [TALK]}}
    ),
    "role.json": json.dumps({"role": "x", **TALK}),
}


def write(folder, name):
    if name.endswith(".zip"):
        with zipfile.ZipFile(folder / name, "w") as archive:
            archive.writestr("_chat.txt", CASES[name])
    else:
        (folder / name).write_text(CASES[name], encoding="utf-8")
    return folder / name


def _as_released(path):
    from fastfeed.source.chat import exports

    if not exports.is_export(path):
        return None
    return [each.messages for each in exports.conversations(exports.read(path), "B", 4.0)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        lines = [f"{json.dumps(name)}: {json.dumps(_as_released(write(Path(scratch), name)))}" for name in CASES]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
