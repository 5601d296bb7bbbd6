"""A run that release 67afed9 began reads its records as that release did, faults included."""

import json

import pytest

from fastfeed.source.options import ReadOptions
from fastfeed.source.revisions import SECOND_RULES
from fastfeed.source.text.chat.kinds import kind_of
from tests.released import record_cases
from tests.support.record_samples import conversations
from tests.support.releases import SECOND

PINNED = json.loads((SECOND / "conversations.json").read_text())
AS_RELEASED = ReadOptions(rules=SECOND_RULES)


@pytest.mark.parametrize("name", record_cases.FILES | record_cases.PLAIN_TEXT)
def test_a_file_is_of_the_kind_that_it_was(name, tmp_path):
    kind = kind_of(record_cases.written(tmp_path, name), AS_RELEASED)
    assert (kind and kind.name) == PINNED[name]["kind"]


@pytest.mark.parametrize("name", record_cases.FILES)
def test_records_give_the_conversations_that_they_did(name, tmp_path):
    record = record_cases.RECORDS.get(name.removesuffix(".jsonl"))
    for data in (record_cases.written(tmp_path, name), *([[record]] if record else [])):
        found, lines = conversations(data, AS_RELEASED)
        assert (json.dumps(record_cases.described(found)), lines) == (json.dumps(PINNED[name]["conversations"]), [])


def test_a_record_that_the_release_refused_is_refused_by_place():
    with pytest.raises(ValueError, match="row 0 cannot be read by the rules that the run began with"):
        conversations([[{"role": "tool_call", "content": "{}"}]], AS_RELEASED)
