import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _cheap_garbage_collection():
    """Trainer collects garbage in each run. Scanning all that the libraries have imported takes longer than the run."""
    gc.freeze()
    yield
    gc.unfreeze()
