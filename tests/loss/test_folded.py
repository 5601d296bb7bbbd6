"""The loss with the softmax folded into the head's matmul, which bf16 takes on sm_90 and up."""

import functools

import pytest
import torch

from fastfeed.loss import folded
from tests.support.loss_checks import check, differentiate, fused, gpt2s_head, problem
from tests.support.oracles import IGNORE, error, no_waits

LIMIT = 6e-3  # two roundings to bf16


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The rows of each launch."""
    rows, run = [], folded.SOFTMAX_MATMUL.run
    monkeypatch.setattr(folded.SOFTMAX_MATMUL, "run", lambda *given: rows.append(len(given[2].hidden)) or run(*given))
    return rows


@pytest.fixture
def hopper(gpu, calls):
    if not folded.suits(gpu):
        pytest.skip("needs sm_90 or later")
    yield gpu
    assert calls


def in_bf16(rows=9, vocab=300, depth=32):
    return problem(rows, vocab, depth, torch.bfloat16)


@pytest.mark.parametrize("shape", [(3, 1, 16), (9, 256, 64), (130, 257, 80), (3, 700, 272)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_matches_float64_at_the_edges_of_its_tiles(hopper, backend, shape, reduction):
    weights, upstream = torch.rand(shape[0]), torch.rand(shape[0] if reduction == "none" else ())
    function = functools.partial(fused, backend=backend)
    after = lambda loss: (loss * upstream.to(loss.device)).sum()  # noqa: E731
    check(function, in_bf16(*shape), hopper, LIMIT, after, reduction=reduction, token_weights=weights)


@pytest.mark.parametrize("options", [{"memory_budget": 16 * 320 * 2}, {"max_targets": 16}], ids=str)
def test_chunks_and_skipped_rows_give_the_same(hopper, calls, options):
    inputs = in_bf16(40)
    inputs["targets"][torch.randperm(40)[:26]] = IGNORE
    check(functools.partial(fused, **options), inputs, hopper, LIMIT)
    assert max(calls) <= 16


@pytest.mark.parametrize("scale", [5, 12, 40, 3000])
def test_losses_of_any_size_are_exact_for_each_row(hopper, scale):
    """Some rows overflow and others do not, in the same tile."""
    inputs = in_bf16(40, 600)
    inputs["hidden"][::2] *= scale
    exact = {name: value.double() if value.ndim > 1 else value for name, value in inputs.items()}
    losses, of_hidden, of_weight = differentiate(fused, inputs, hopper, torch.sum, reduction="none")
    expected = differentiate(fused, exact, "cpu", torch.sum, reduction="none")
    assert expected[0].max() > 8 * scale
    torch.testing.assert_close(losses.detach().cpu().double(), expected[0].detach(), rtol=1e-5, atol=0)
    assert max(error(*pair) for pair in zip(of_hidden, expected[1], strict=True)) < 2 * LIMIT
    assert error(of_weight, expected[2]) < LIMIT


def test_a_tiny_loss_keeps_its_digits(hopper):
    inputs = in_bf16(4, 20)
    inputs["targets"] = torch.arange(4)
    inputs["weight"] = torch.nn.functional.normalize(inputs["weight"])
    inputs["hidden"] = inputs["weight"][:4] * 35
    exact = torch.nn.functional.cross_entropy(inputs["hidden"].double() @ inputs["weight"].double().T, torch.arange(4))
    assert exact < 1e-6
    check(fused, inputs, hopper, LIMIT)


@pytest.mark.parametrize("shift", [-1.5, 1.5])
def test_logits_far_from_zero_are_never_rounded(hopper, shift):
    inputs = problem(9, 150, 64)
    inputs |= {"hidden": (inputs["hidden"] + 1).bfloat16(), "weight": (inputs["weight"] / 2 + shift).bfloat16()}
    loss, _, of_weight = differentiate(fused, inputs, hopper)
    exact = differentiate(fused, {name: t.double() if t.ndim > 1 else t for name, t in inputs.items()}, "cpu")
    assert error(loss, exact[0]) < 2e-5 and error(of_weight, exact[2]) < LIMIT


@pytest.mark.parametrize("ignore_index", [IGNORE, 0])
def test_an_ignored_row_gives_zeros_whatever_it_holds(hopper, ignore_index):
    inputs = in_bf16()
    inputs["targets"][:3] = ignore_index
    clean = differentiate(fused, inputs, hopper, ignore_index=ignore_index)
    inputs["hidden"][0], inputs["hidden"][1] = torch.nan, 1e30
    loss, of_hidden, _ = differentiate(fused, inputs, hopper, ignore_index=ignore_index)
    assert error(loss, clean[0]) < 1e-6 and error(of_hidden, clean[1]) < 1e-3 and not of_hidden[:3].any()

    inputs = in_bf16() | {"targets": torch.full((9,), ignore_index)}
    assert not any(each.any() for each in differentiate(fused, inputs, hopper, ignore_index=ignore_index))


@pytest.mark.parametrize("fault", [300, -1, 2**32 + 5, "NaN"])
def test_a_bad_target_or_a_nan_shows(hopper, fault):
    inputs = in_bf16()
    if fault == "NaN":
        inputs["hidden"][4, 0] = torch.nan
    else:
        inputs["targets"][4] = fault
    loss, of_hidden, of_weight = differentiate(fused, inputs, hopper)
    assert (
        loss.isnan() and of_hidden.isnan().any(1).tolist() == [at == 4 for at in range(9)] and of_weight.isnan().all()
    )


@pytest.mark.parametrize("trained", [(), ("hidden",), ("weight",)], ids=str)
def test_a_frozen_side_changes_nothing_else(hopper, trained):
    inputs = in_bf16()
    expected = dict(zip(("loss", "hidden", "weight"), differentiate(fused, inputs, hopper), strict=True))
    given = {name: value.to(hopper).requires_grad_(name in trained) for name, value in inputs.items()}
    with no_waits():
        loss = fused(**given)
        found = [torch.autograd.grad(loss, given[name])[0] for name in trained]
    assert loss == expected["loss"] and all(torch.equal(each, expected[trained[0]]) for each in found)


def test_views_that_start_anywhere_and_fp32_weights_under_autocast_are_taken(hopper):
    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    def under_autocast(**inputs):
        with torch.autocast("cuda", torch.bfloat16):
            return fused(**inputs)

    check(lambda hidden, weight, targets: fused(shifted(hidden), shifted(weight), targets), in_bf16(), hopper, LIMIT)
    check(lambda hidden, weight, targets: fused(hidden, weight.T.contiguous().T, targets), in_bf16(), hopper, LIMIT)
    check(under_autocast, problem(9, 300, 32), hopper, 1.5e-2)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "dtype", "options"),
    [((8, 9), torch.bfloat16, {}), ((9, 0), torch.float16, {}), ((9, 0), torch.bfloat16, {"z_loss": 1e-3})],
)
def test_older_gpus_fp16_and_options_that_need_the_logits_keep_the_row_kernel(calls, capability, dtype, options):
    from tests.gpusim.cuda import Card

    with Card(capability):
        check(fused, problem(9, 77, 16, dtype), "cuda:1", 1.5e-2, **options)
    assert not calls


@pytest.mark.slow
@pytest.mark.pretrained
def test_real_gpt2_under_autocast_stays_under_half_a_percent(hopper):
    inputs = gpt2s_head()
    exact = differentiate(fused, {name: t.double() if t.ndim > 1 else t for name, t in inputs.items()}, "cpu")
    with torch.autocast("cuda", torch.bfloat16):
        found = differentiate(fused, inputs, hopper)
    errors = [error(*pair) for pair in zip(found[1:], exact[1:], strict=True)]
    print(f"gradient errors of the folded loss: {errors[0]:.2%}, {errors[1]:.2%}")
    assert max(errors) < 0.005
