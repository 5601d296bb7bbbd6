"""The Python side of the CUDA path: no syncs, no uploads, and the right calls for each kind of GPU."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

from fastfeed import FastFeed, backends, fuse
from fastfeed.backends import Backend, devices, fast_paths, jit, toolchain
from tests.support import loss_checks, model_calls
from tests.support.oracles import no_waits, numbered, numbers, tiny_gpt2, tiny_llama


@pytest.fixture
def card():
    from tests.gpusim.cuda import Card

    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Card(**options)).past_first_use()


def whole_steps(device, dtype, backend="auto"):
    """Sets up, and returns a function that trains for an epoch."""
    model = fuse(tiny_gpt2(pad_token_id=0, resid_pdrop=0.1)).to(device)
    feed = FastFeed(numbered(5, 8), 2, device=device, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda", enabled=dtype == torch.float16)

    def epoch():
        for batch in feed:
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                loss = model(**batch, num_items_in_batch=(batch["shift_labels"] != -100).sum()).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss

    return epoch


@pytest.mark.model
@pytest.mark.parametrize(
    ("dtype", "backend"), [(torch.float32, "torch"), (torch.bfloat16, "auto"), (torch.float16, "auto")]
)
@pytest.mark.slow
def test_whole_steps_never_synchronize(gpu, dtype, backend):
    epoch = whole_steps(gpu, dtype, backend)
    with no_waits():
        loss = epoch()
    assert loss.isfinite()


@pytest.mark.model
@pytest.mark.kernels
@pytest.mark.slow
def test_whole_steps_copy_nothing_to_or_from_the_host(card):
    simulated, epoch = card(), whole_steps(torch.device("cuda", 1), torch.bfloat16)
    simulated.transfers.clear()
    epoch()
    assert simulated.transfers == []
    assert {launch.kernel.name for launch in simulated.launches} == {
        "order_rows",
        "gather_tokens",
        "merge_targets",
        "add_rows",
        *("target_logits", "exp_matmul", "row_losses"),
        *(f"{kernel}_{way}" for kernel in ("add_norm", "gate") for way in ("forward", "backward")),
    }


@pytest.mark.model
@pytest.mark.parametrize("name", ["labels", "right padding", "left padding", "documents"])
@pytest.mark.parametrize(
    ("build", "attention", "checkpointing"),
    [(tiny_gpt2, "sdpa", False), (tiny_llama, "sdpa", True), (tiny_gpt2, "eager", True)],
)
@pytest.mark.slow_when_simulated
def test_no_mask_or_checkpointing_makes_a_fused_model_synchronize(gpu, build, name, attention, checkpointing):
    model, arguments = fuse(build(attention, pad_token_id=0)).to(gpu), model_calls.call(name, gpu)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with no_waits():
        model(**arguments).loss.backward()
    assert model.lm_head.weight.grad.isfinite().all()


@pytest.mark.model
def test_the_unmodified_model_does_synchronize(gpu):
    model, arguments = tiny_gpt2().to(gpu), model_calls.call("right padding", gpu)
    with no_waits(), pytest.raises(RuntimeError, match="synchronizing"):
        model(**arguments)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "hip", "dtype", "wide_matmuls"),
    [
        ((9, 0), None, torch.bfloat16, True),
        ((7, 5), None, torch.float16, True),
        ((7, 5), None, torch.bfloat16, False),
        ((9, 4), "7.0", torch.bfloat16, False),
    ],
)
def test_out_dtype_is_used_only_where_it_exists(card, monkeypatch, capability, hip, dtype, wide_matmuls):
    from tests.gpusim import tensors

    calls, real = [], tensors.wide_product

    def counted(*args):
        if not fast_paths.is_checking():  # whichever test comes first also runs the first-use check
            calls.append(args[1])
        return real(*args)

    monkeypatch.setattr(tensors, "wide_product", counted)
    card(capability=capability, memory=1 << 19)  # so small that the rows take two chunks
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr("fastfeed.loss.rows.loss_backend", lambda *args: Backend.TORCH)
    loss_checks.check(loss_checks.fused, loss_checks.problem(100, dtype=dtype), "cuda:1", loss_checks.TOLERANCE[dtype])
    assert len(calls) == 4 * wide_matmuls


@pytest.mark.kernels
def test_a_gpu_that_is_too_old_for_triton_gets_the_torch_backend(card):
    simulated = card(capability=(6, 1))
    feed = FastFeed(numbered(5), 2, shuffle=False)
    assert feed.device == torch.device("cuda", 0) and numbers(feed) == list(range(5)) and not simulated.launches
    with pytest.raises(ValueError, match=r"capability 6\.1"):
        FastFeed(numbered(5), 2, backend="triton")


@pytest.mark.kernels
def test_a_full_gpu_gives_the_bytes_needed_and_free(card, monkeypatch):
    card(memory=5000)
    with pytest.raises(ValueError, match="needs 8,000 bytes on cuda:1 and 5,000 are free"):
        FastFeed(numbered(1000), 2, device=1, residency="device")

    def fragmented(*args, **kwargs):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(ValueError, match="needs 80 bytes"):
        patch.setattr(torch, "empty", fragmented)
        FastFeed(numbered(10), 2)


def test_mps_is_chosen_after_cuda_and_gets_the_torch_backend(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no MPS"):
        devices.choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    device = devices.choose_device(None)
    assert (device.type, backends.feed_backend("auto", device)) == ("mps", Backend.AUTO)
    with pytest.raises(ValueError, match="no backend for mps"):
        backends.loss_backend("triton", device)


@pytest.mark.kernels
def test_each_rank_takes_its_own_gpu(card, monkeypatch):
    card()
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert FastFeed(numbered(4), 2).device.index == 1
    assert FastFeed(numbered(4), 2, device="cuda").device.index == 0  # as in torch: the current one
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.cuda.set_device(1)
    assert FastFeed(numbered(4), 2).device.index == 1


@pytest.mark.kernels
def test_a_rank_joins_by_nccl_on_its_own_gpu(card, monkeypatch):
    from fastfeed.cli import distributed

    card()
    monkeypatch.setattr("fastfeed.launcher.rank_and_world_size", lambda: (1, 2))
    with mock.patch.object(distributed, "dist") as dist, distributed.joined(torch.device("cuda", 1)):
        assert torch.cuda.current_device() == 1
    dist.init_process_group.assert_called_once_with("nccl")


def test_without_triton_or_a_place_for_numbas_cache_the_rest_still_works(monkeypatch):
    def njit(cache=False, real=jit.numba.njit, **options):
        if cache:
            raise RuntimeError("cannot cache function: no locator available")
        return real(**options)

    monkeypatch.setattr(jit, "numba", mock.Mock(njit=njit))
    monkeypatch.setitem(sys.modules, "triton", None)
    assert jit.compiled(lambda x: x + 1)(1) == 2
    assert not toolchain.is_installed.__wrapped__()
