import sys

import pytest

from tests.support.processes import python
from tests.support.runs import TEXT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks")]


def test_a_killed_run_resumes_exactly_and_a_killed_overwrite_leaves_one_whole_run(tiny_model, tmp_path):
    """The checks are in tests/support/crash_script.py."""
    (tmp_path / "a.txt").write_text(TEXT[:300])
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    arguments = (tmp_path / "a.txt", tiny_model, tmp_path)
    python("-m", "tests.support.crash_script", *arguments, TOKENIZERS_PARALLELISM="false", TMPDIR=temporary)
    assert [path for path in temporary.rglob("*") if path.is_file()] == []
