"""A released run reads its exports as release 67afed9 did. The expected values are that release's own."""

import json
from pathlib import Path

import pytest

from fastfeed.source.options import ReadOptions
from fastfeed.source.revisions import SECOND_RULES
from fastfeed.source.text.chat import exports
from fastfeed.source.text.chat.account import Account
from tests.released import export_cases

PINNED = json.loads((Path(__file__).parent / "67afed9/exports.json").read_text())
RELEASED = ReadOptions(rules=SECOND_RULES)


@pytest.mark.parametrize("name", export_cases.CASES)
def test_a_released_run_finds_the_exports_and_conversations_that_it_began_with(tmp_path, name):
    path = export_cases.write(tmp_path, name)
    assert exports.is_export(path, ReadOptions())
    assert exports.is_export(path, RELEASED) == (PINNED[name] is not None)
    assert exports.in_folder(tmp_path, RELEASED) == ([] if PINNED[name] is None else [path])
    if PINNED[name] is not None:
        account = Account()
        conversations = exports.conversations(exports.read(path, RELEASED, account), "B", 4.0, RELEASED, account)
        assert [each.messages for each in conversations] == PINNED[name]
        assert account.lines() == []
