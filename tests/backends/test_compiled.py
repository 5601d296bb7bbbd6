"""torch.compile and CUDA graphs."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fastfeed import FastFeed, fuse
from fastfeed.backends.operands import LossOptions
from fastfeed.loss import linear, logits
from tests.support import loss_checks
from tests.support.documents import distinct
from tests.support.oracles import error, gradients, numbered, tiny_gpt2, tiny_llama, weights

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("options", [LossOptions(), LossOptions(-100, 0.1, 0.01, True, "none")])
def test_the_ops_pass_opcheck(hardware, options):
    hidden, weight, targets = (tensor.to(hardware) for tensor in loss_checks.problem().values())
    leaves = [tensor.requires_grad_() for tensor in (hidden, weight, torch.randn(77, device=hardware))]
    wanted = [options.reduction != "none"] * 3
    weights = (torch.rand(77, device=hardware), torch.rand(6, device=hardware)) if options.z_loss else (None, None)
    head = *leaves, targets, *weights, None, [targets], wanted, torch.float32, None, None, False
    plain = (hidden @ weight.T).detach().requires_grad_(), targets, *weights, False
    results = [
        torch.library.opcheck(op, given, options._asdict()) for op, given in ((linear.op, head), (logits.op, plain))
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize("loss_of", [loss_checks.fused, loss_checks.from_logits])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_losses_match_float64_at_any_size(hardware, loss_of, reduction):
    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (6, 11):
        loss_checks.check(
            compiled, loss_checks.problem(rows), hardware, after=torch.sum, reduction=reduction, z_loss=0.1
        )


@pytest.mark.model
@pytest.mark.parametrize(("build", "pack"), [(tiny_gpt2, False), (tiny_llama, True)])
def test_a_fused_model_compiles_whole_once_and_matches_the_unmodified_model(hardware, build, pack):
    backend = "inductor" if hardware.type == "cuda" and not pack else "aot_eager"  # tests/loss runs inductor on a CPU
    original, counter = build(pad_token_id=0, num_hidden_layers=1).to(hardware), CompileCounterWithBackend(backend)
    model = fuse(copy.deepcopy(original))
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    feed = FastFeed(distinct([3, 5, 8, 2] * 5), 2, seq_len=9, pack=pack, drop_last=True, device=hardware)
    for batch in [*feed, *feed]:
        losses = [each(**batch, num_items_in_batch=(batch["labels"] > 0).sum()).loss for each in (compiled, original)]
        sum(losses).backward()
        assert error(*losses) < 1e-5
    assert error(gradients(model), gradients(original)) < 1e-4 and counter.frame_count == 1


def warm_up(step):
    """Three steps on a side stream, as torch asks before a capture."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    return step


def captured(step):
    warm_up(step)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def graph_matches_eager(device, pack, rate_on_device=True):
    """Trains on batches whose targets, lengths and learning rates all differ from those that were captured."""
    start = tiny_gpt2(n_layer=1)
    data = (
        distinct([3, 5, 8, 2, 6] * 4) if pack else {"input_ids": numbered(10, 9), "loss_mask": torch.rand(10, 9) < 0.7}
    )
    batches, results = list(FastFeed(data, 2, seq_len=9, pack=pack, drop_last=True, device=device)), []
    for graphed in (False, True):
        model = fuse(copy.deepcopy(start)).to(device)
        rate = torch.tensor(0.01, device=device) if rate_on_device else 0.01
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=True)
        static = {name: value.clone() if torch.is_tensor(value) else value for name, value in batches[0].items()}

        def step(model=model, optimizer=optimizer, static=static):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16, cache_enabled=False):
                loss = model(**static).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        run = captured(step) if graphed else warm_up(step)
        for batch in batches[1:]:
            for name in batch.keys() - {"use_cache"}:
                static[name].copy_(batch[name])
            optimizer.param_groups[0]["lr"] *= 0.5
            run()
        results.append(weights(model).cpu() - weights(start))
    return error(*results) < 1e-2


@pytest.mark.model
@pytest.mark.kernels
@pytest.mark.parametrize(("pack", "rate_on_device"), [(False, True), (True, True), (False, False)])
def test_a_replayed_step_freezes_no_value_unless_one_is_planted(pack, rate_on_device):
    from tests.gpusim.cuda import Card

    with Card():
        assert graph_matches_eager("cuda", pack, rate_on_device) == rate_on_device


@pytest.mark.gpu
@pytest.mark.parametrize("pack", [False, True])
def test_a_captured_step_trains_as_an_eager_one(pack):
    assert graph_matches_eager("cuda", pack)
