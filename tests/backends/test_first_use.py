"""No kernel is trusted until it has run on this GPU. Faults are planted in Triton's driver, below fastfeed."""

import json
import subprocess
import sysconfig
import warnings

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from fastfeed import AdamW, FastFeed, cross_entropy, fuse, masked, mix, watch
from fastfeed.backends import Backend, fast_paths, toolchain
from fastfeed.loss import matmul
from fastfeed.models.head import targets
from fastfeed.models.ops import convolution, experts
from tests.gpusim import driver, ptx, tensors
from tests.gpusim.cuda import Card
from tests.support import column_sources, layer_checks, loss_checks
from tests.support.oracles import error, no_waits, numbered, plain, tiny_gpt2

pytestmark = pytest.mark.kernels

OF_DATA = ["order_rows", "interleave_rows", "gather_tokens", "take_rows", "mask_tokens", "cross_entropy_rows"]
LAUNCHED_WITH = {
    **dict.fromkeys(("add_norm_backward", "gate_backward", "rotate_heads", "convolve_rows"), ("add_rows",)),
    "exp_matmul": {"target_logits", "row_losses"},
    "adamw_update": {"adamw_scalars"},
}
SOURCES = [
    lambda: numbered(9),
    lambda: mix([numbered(150)] * 2, [1, 2]),
    lambda: masked(column_sources.sentences(9), column_sources.Bert()),
]


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(fast_paths, "_told", set())
    for path in fast_paths.ALL:
        monkeypatch.setattr(path, "verdicts", {})


@pytest.fixture
def said():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught if "torch" in str(warning.message)]


def use_feed(source, device):
    assert plain(FastFeed(source(), 4, device=device)) == plain(FastFeed(source(), 4, device="cpu"))


def use_loss(device):
    loss_checks.check(loss_checks.fused, loss_checks.problem(), device)


def use_folded_loss(device):
    loss_checks.check(loss_checks.fused, loss_checks.problem(6, 77, 16, torch.bfloat16), device, 1.5e-2)


def use_optimizer(device):
    weight = torch.zeros(3, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    AdamW([weight], 0.5, max_grad_norm=1).step()
    assert error(weight, torch.full((3,), -0.5)) < 1e-6


def use_targets(device):
    ids = numbered(3, 8).to(device)
    batch = {"labels": ids.masked_fill(ids > 3, -100), "shift_labels": ids.roll(-1, 1)}
    assert (targets.following_labels(batch)["shift_labels"] >= 0).sum() == (ids[:, 1:] <= 3).sum()


def use_convolution(device):
    def exact(x, weight):
        return [F.conv1d(F.pad(x.mT, (2, 0)), weight[:, None], groups=21).mT]

    inputs = [torch.randn(2, 5, 21), torch.randn(21, 3)]
    layer_checks.check(
        lambda *given: [convolution.convolve(*given, None, None, False)], exact, inputs, device, torch.float32
    )


def use_experts(device):
    """Each token goes to two rows, and comes back as their sum."""
    tokens, places = torch.randn(3, 16).to(device), torch.tensor([[4, 0], [1, 5], [3, 2]], dtype=torch.int32).to(device)
    rows = experts.SPREAD.run(Backend.AUTO, tokens.device, tokens, places, torch.float32)
    assert torch.equal(experts.COLLECT.run(Backend.AUTO, tokens.device, rows, places, torch.float32), 2 * tokens)


USES = {  # each checks its own result, and launches these kernels
    ("order_rows", "gather_tokens"): lambda device: use_feed(SOURCES[0], device),
    ("interleave_rows", "gather_tokens"): lambda device: use_feed(SOURCES[1], device),
    ("order_rows", "take_rows", "mask_tokens"): lambda device: use_feed(SOURCES[2], device),
    ("cross_entropy_rows",): use_loss,
    ("exp_matmul",): use_folded_loss,
    ("add_norm_forward", "add_norm_backward"): lambda device: layer_checks.check_gpt2s_block(
        device, torch.float32, (37, 21)
    ),
    ("gate_forward", "gate_backward"): lambda device: layer_checks.check_gate(device, torch.float32, (70, 13)),
    ("rotate_heads",): lambda device: layer_checks.check_rotation(device, torch.float32, 2, 6, 2),
    ("dropouts",): layer_checks.check_dropouts,
    ("rows_to_fp8",): layer_checks.check_fp8,
    ("convolve_rows",): use_convolution,
    ("spread_tokens", "collect_rows"): use_experts,
    ("gradient_norms", "adamw_update"): use_optimizer,
    ("merge_targets",): use_targets,
}
KERNELS = sorted({kernel for kernels in USES for kernel in kernels})


def use_every_kernel(device="cuda:0"):
    for use in USES.values():
        use(device)


def launched(card):
    names = {launch.kernel.name for launch in card.launches}
    card.launches.clear()
    return names


def with_their_helpers(kernels):
    return set(kernels).union(*(LAUNCHED_WITH.get(each, ()) for each in kernels))


class Faulty(Card):
    """One kernel cannot be launched, or leaves one value wrong."""

    def __init__(self, kernel, fault):
        super().__init__()
        self.kernel, self.fault = kernel, fault

    def run_kernel(self, launch):
        if launch.kernel.name != self.kernel:
            return super().run_kernel(launch)
        if self.fault == "launch":
            raise RuntimeError("Triton Error [CUDA]: too many resources requested for launch")
        written = [tensor for tensor, _, stored in ptx.execute(launch, reachable=self.reachable(launch)) if stored]
        if written:  # the matmul's second launch stores only where the first one overflowed
            first = next(each for each in written if each.dtype != torch.float8_e4m3fn)
            first[(slice(1),) * first.ndim].add_(1)


@pytest.fixture
def no_headers(monkeypatch, tmp_path):
    """As on a machine with gcc but no Python.h, where Triton fails as soon as it touches its driver."""

    def build(_):
        command = ["gcc", "-xc", "-c", "-", "-o", tmp_path / "a.o", f"-I{tmp_path}"]
        subprocess.run(command, input=b"#include <Python.h>", check=True, capture_output=True)

    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: {"include": tmp_path, "platlib": tmp_path})
    monkeypatch.setattr(driver.Driver, "get_current_device", build)


@pytest.mark.slow
def test_sound_kernels_are_checked_once_and_then_never_synchronize(gpu, said, monkeypatch):
    generator_state = torch.get_rng_state()
    FastFeed(numbered(9), 4, device=gpu)
    assert torch.equal(torch.get_rng_state(), generator_state)
    use_every_kernel(gpu)
    kernels = [path for path in fast_paths.ALL if isinstance(path, fast_paths.Kernel)]
    assert [path.verdicts for path in kernels] == [{gpu: None} if path.suits(gpu) else {} for path in kernels]
    assert len(kernels) == len(KERNELS) + 2 and said() == []  # two kernels are their own gradients
    for path in kernels:
        monkeypatch.setattr(path, "trial", None)  # a second check would fail on this
    use_every_kernel(gpu)


def test_a_feed_is_checked_when_it_is_built_and_a_loss_at_its_first_call():
    with Card() as card:
        feeds = [FastFeed(source(), 4) for source in SOURCES]
        logits, targets = torch.zeros(2, 9, device="cuda"), torch.ones(2, dtype=torch.int64, device="cuda")
        with no_waits():  # the check's own sync is no failure
            cross_entropy(logits, targets)
            assert torch.cuda.get_sync_debug_mode() == 2
        assert launched(card) == set(OF_DATA)
        card.waits.clear()
        list(map(list, feeds))
        cross_entropy(logits, targets)
        assert launched(card) == set(OF_DATA) and card.waits == []


@pytest.mark.parametrize(("fault", "cause"), [("launch", "too many resources"), ("agree", "gives other results")])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.slow
def test_torch_takes_over_from_a_faulty_kernel_alone_with_one_warning(said, kernel, fault, cause):
    together = next(kernels for kernels in USES if kernel in kernels)
    with Faulty(kernel, fault) as card:
        for _ in range(2):
            card.launches.clear()
            USES[together]("cuda:0")
            (use_optimizer if kernel == "merge_targets" else use_targets)("cuda:0")
        bystanders = {"gradient_norms", "adamw_update"} if kernel == "merge_targets" else {"merge_targets"}
        assert launched(card) == with_their_helpers({*together, *bystanders} - {kernel})
    [message] = said()
    assert cause in message and "pip install" in message and "FASTFEED_BACKEND=torch" in message


@pytest.mark.model
def test_without_pythons_headers_everything_works_with_one_warning(no_headers, said):
    ids, original = numbered(2, 8), tiny_gpt2()
    expected = original(ids, labels=ids).loss
    with Card() as card:
        use_every_kernel()
        assert error(fuse(original).to("cuda")(ids.to("cuda"), labels=ids.to("cuda")).loss, expected) < 1e-5
    [message] = said()
    assert "gcc exited with status 1" in message and "Python.h" in message and not card.launches
    assert f"apt install python{sysconfig.get_python_version()}-dev" in message


def test_doctor_reports_the_same_failure_with_its_cure(no_headers, command):
    with Card():
        status, out, err = command("doctor", "--json")
    facts = json.loads(out)
    assert (status, err, facts["backend"], facts["loss_backend"]) == (1, "", "torch", "torch")
    assert "gcc exited" in facts["checks"]["shuffle kernel"] and facts["checks"]["packing"] == "ok"
    assert ["Python.h" in finding["cure"] for finding in facts["findings"]] == [True]


def test_without_a_compiler_everything_works_with_one_warning(monkeypatch, said):
    monkeypatch.setattr(toolchain, "has_c_compiler", lambda: False)
    with Card() as card:
        use_every_kernel()
        with pytest.raises(ValueError, match="C compiler"):
            FastFeed(numbered(5), 2, backend="triton")
    assert ["apt install gcc" in message for message in said()] == [True] and not card.launches


def test_a_compiler_named_by_cc_need_not_be_on_the_path(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.delenv("CC", raising=False)
    assert toolchain.is_installed() and not toolchain.has_c_compiler()
    monkeypatch.setenv("CC", "/opt/gcc/bin/gcc")
    assert toolchain.has_c_compiler()


def test_a_later_build_that_fails_falls_back_too(said):
    with Faulty(None, "launch") as card:
        use_loss("cuda:0")
        card.kernel = "cross_entropy_rows"
        use_loss("cuda:0")
    assert len(said()) == 1


@pytest.mark.parametrize("past_the_check", [False, True])
def test_running_out_of_memory_is_not_held_against_a_kernel(past_the_check, said):
    def full(launch):
        raise torch.OutOfMemoryError

    with Card() as card:
        if past_the_check:
            use_loss("cuda:0")
        card.run_kernel = full
        with pytest.raises(torch.OutOfMemoryError):
            use_loss("cuda:0")
        del card.run_kernel
        card.launches.clear()
        use_loss("cuda:0")
        assert launched(card) == {"cross_entropy_rows"} and said() == []


def test_triton_by_name_is_not_checked_and_its_errors_are_raised():
    with Faulty("gather_tokens", "launch"), pytest.raises(RuntimeError, match="too many resources"):
        list(FastFeed(numbered(5), 2, backend="triton"))


def test_nothing_is_checked_or_trusted_during_a_capture(said):
    logits, targets = torch.randn(2, 9), torch.tensor([1, 2])
    with Card() as card:
        inputs = logits.to("cuda"), targets.to("cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = cross_entropy(*inputs)
        graph.replay()
        assert launched(card) == set()
        assert error(loss, torch.nn.functional.cross_entropy(logits, targets)) < 1e-6
        cross_entropy(*inputs)
        card.launches.clear()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            cross_entropy(*inputs)
        assert launched(card) == {"cross_entropy_rows"}
    assert ["before the capture" in message for message in said()] == [True]


def test_watch_does_not_blame_the_user_for_a_check(gpu):
    logits, targets = torch.zeros(2, 9, device=gpu), torch.ones(2, dtype=torch.int64, device=gpu)
    for _ in (watched := watch(range(3))):
        cross_entropy(logits, targets)
    assert watched.report.findings == []


def test_a_widening_matmul_that_rounds_is_left_out(monkeypatch, said):
    monkeypatch.setattr(tensors, "wide_product", lambda *args, real=tensors.wide_product: real(*args).mul_(1.002))
    with Card():
        loss_checks.check(loss_checks.fused, loss_checks.problem(dtype=torch.float16), "cuda:0", 1e-3)
    assert ["fp16 matmul into fp32 gives other results" in message for message in said()] == [True]


def test_a_result_of_another_shape_or_dtype_never_agrees():
    ones = torch.ones(2, 2)
    verdicts = [fast_paths._agrees(actual, ones) for actual in (ones.clone(), ones[:1], ones.double())]
    assert verdicts == [True, False, False]


def test_a_private_op_that_has_changed_is_left_out(monkeypatch, said):
    monkeypatch.setattr(matmul, "LARGE", 0)
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda renamed: None, raising=False)
    loss_checks.check(loss_checks.fused, loss_checks.problem(), "cpu")
    assert ["oneDNN matmul failed to run (TypeError" in message for message in said()] == [True]


@pytest.mark.parametrize(
    ("error", "compiler", "cure"),
    [
        (AssertionError("libcuda.so cannot found!"), None, "TRITON_LIBCUDA_PATH"),
        (FileNotFoundError("no-such-cc"), "no-such-cc", "unset CC"),
        (subprocess.CalledProcessError(1, ["gcc"]), None, "apt install"),
        (PermissionError("read-only cache"), None, "TRITON_CACHE_DIR"),
        (RuntimeError("Python.h: No such file"), None, "Python.h"),
    ],
)
def test_each_kind_of_failure_has_its_own_cure(monkeypatch, error, compiler, cure):
    monkeypatch.setattr("os.environ", {"CC": compiler} if compiler else {})
    assert cure in toolchain.cure_for(error)
    monkeypatch.setattr("platform.system", lambda: "Windows")
    assert "apt" not in toolchain.cure_for(error) and "triton-windows" in toolchain.matching_triton()


@pytest.mark.model
@pytest.mark.slow
def test_the_switch_sends_everything_to_torch(monkeypatch, command, tiny_model, tmp_path, said):
    monkeypatch.setenv("FASTFEED_BACKEND", "torch")
    for module in ("tokens.with_numba._fill", "columns.with_numba._take"):
        monkeypatch.setattr(f"fastfeed.feed.{module}", None)
    (tmp_path / "a.txt").write_text("Some text. " * 20)
    with Card() as card:
        for source in SOURCES:
            use_feed(source, "cuda:0")
        use_loss("cuda:0")
        assert len(list(FastFeed(numbered(5), 2, residency="host"))) == 3
        options = "--model", tiny_model, "--seq-len", 8, "--batch-size", 2, "--steps", 1, "--out", tmp_path / "run"
        assert command("train", tmp_path / "a.txt", *options)[0] == 0
        status, out, _ = command("doctor")
        assert said() == [] and status == 0 and "FASTFEED_BACKEND=torch is set" in out and "on the torch backend" in out
        list(FastFeed(numbered(5), 2, backend="triton"))
    assert not card.launches and not any(path.verdicts for path in fast_paths.ALL)
    assert said() == ["FASTFEED_BACKEND=torch overrides backend='triton'; unset it to use that backend"]


def test_a_misspelt_switch_is_refused(monkeypatch, command):
    monkeypatch.setenv("FASTFEED_BACKEND", "pytorch")
    with pytest.raises(ValueError, match="FASTFEED_BACKEND='pytorch' is unknown"):
        FastFeed(numbered(5), 2)
    assert "FASTFEED_BACKEND" in command("train")[2] and "FASTFEED_BACKEND" in command("doctor")[2]
