import pytest

from fastfeed import FastFeed
from tests import framework_runs
from tests.oracles import no_waits, numbered

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]


@pytest.mark.slow
@pytest.mark.parametrize("check", framework_runs.CHECKS)
def test_it_reshuffles_and_resumes_with_exactly_the_uninterrupted_batches(check, tmp_path):
    pytest.importorskip(framework_runs.CHECKS[check])
    check(str(tmp_path))


def test_the_adapter_adds_no_host_wait(gpu):
    adapter = pytest.importorskip("fastfeed.integrations.accelerate")
    batches = adapter.loader(FastFeed(numbered(9), 2, device=gpu))
    with no_waits():
        assert len(list(batches)) == 5
