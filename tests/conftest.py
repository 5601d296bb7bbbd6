"""The `device` fixture runs one test on the CPU, on a simulated GPU and, where there is one, on a real GPU."""

import contextlib
import functools
import gc
import importlib.util
import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.oracles import byte_tokenizer, tiny_gpt2

pytest.register_assert_rewrite("tests.support.layer_checks", "tests.support.loss_checks", "tests.support.trl_runs")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

HAS_SIMULATOR = bool(importlib.util.find_spec("triton") and shutil.which("gcc"))
SIMULATED = pytest.param("simulated", marks=pytest.mark.kernels)
REAL = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_ignore_collect(config):
    """A run of the benchmarks would list every test as skipped."""
    return config.getoption("benchmark_only", False) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_when_simulated") and item.get_closest_marker("kernels"):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("kernels") and not HAS_SIMULATOR:
        pytest.skip("needs Triton and gcc")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _cheap_garbage_collection():
    """Trainer and the simulator collect garbage often. Scanning all that is imported takes longer than a toy run."""
    gc.freeze()
    yield
    gc.unfreeze()


@contextlib.contextmanager
def _open(kind):
    """The GPU is not the current one where there are two, so that a missing device guard shows."""
    if kind == "simulated":
        from tests.gpusim.cuda import Card

        with Card():
            yield torch.device("cuda", 1)
    else:
        yield torch.device("cpu") if kind == "cpu" else torch.device("cuda", torch.cuda.device_count() - 1)


@pytest.fixture(params=["cpu", SIMULATED, REAL])
def device(request):
    with _open(request.param) as device:
        yield device


@pytest.fixture(params=[SIMULATED, REAL])
def gpu(request):
    with _open(request.param) as device:
        yield device


@pytest.fixture(params=["cpu", REAL])
def hardware(request):
    """For sizes that the simulator would take minutes over."""
    with _open(request.param) as device:
        yield device


@pytest.fixture(params=["auto", "torch"])
def backend(request):
    """With `device`: numba and torch on the CPU, Triton and torch on a GPU."""
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer):
    """The folder of a small GPT-2, with dropout, and its tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    tiny_gpt2(vocab_size=257, eos_token_id=256, bos_token_id=256, resid_pdrop=0.1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `fastfeed ...` in this process, and returns (status, stdout, stderr)."""
    from fastfeed.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr("sys.argv", ["fastfeed", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def decoded(tokenizer, tmp_path):
    """The texts that a feed learns from `data`, or from a file `name` that holds it."""
    from tests.support.documents import served

    def documents(data, name=None, **options):
        if name:
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        rows = served(tmp_path / name if name else data, tokenizer=tokenizer, **options)
        assert all(row[-1] == tokenizer.eos_token_id for row in rows)
        return [tokenizer.decode(row[:-1]) for row in rows]

    return documents


@pytest.fixture(params=["fused", "from_logits"])
def loss_of(request, backend):
    """Either loss, as a function of (hidden, weight, targets)."""
    from tests.support import loss_checks

    return functools.partial(getattr(loss_checks, request.param), backend=backend)
