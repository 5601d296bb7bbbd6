import sys

import pytest

from tests.processes import python
from tests.test_train import TEXT


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_twenty_kills_and_a_full_disk_all_resume_to_the_uninterrupted_weights(tiny_model, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:300])
    python("-m", "tests.crash_script", tmp_path / "a.txt", tiny_model, tmp_path, TOKENIZERS_PARALLELISM="false")
