import functools

import pytest
import torch
import torch.nn.functional as F

from fastfeed import CrossEntropyLoss, LinearCrossEntropyLoss, cross_entropy
from tests.support.loss_checks import TOLERANCE, check, differentiate, from_logits, fused, problem
from tests.support.oracles import IGNORE, error


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.slow_when_simulated
def test_gpt2s_vocabulary_matches_float64(device, loss_of, dtype):
    check(loss_of, problem(9, 50257, dtype=dtype), device, TOLERANCE[dtype])


@pytest.mark.parametrize("vocab", [1, 5, 64])
@pytest.mark.slow_when_simulated
def test_tiny_vocabularies_match(device, loss_of, vocab):
    check(loss_of, problem(9, vocab), device)


@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.1), ("sum", 0), ("none", 0.1)])
@pytest.mark.slow_when_simulated
def test_every_option_matches(device, loss_of, reduction, smoothing):
    inputs = problem() | {"bias": torch.randn(77)}
    inputs |= {"hidden": inputs["hidden"].view(2, 3, 8), "targets": inputs["targets"].clamp(min=0).view(2, 3).int()}
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 0}
    check(loss_of, inputs, device, after=lambda loss: (loss**2).sum() * -3, **options)


@pytest.mark.parametrize("weights", [None, [0, 1, 0, 1, 0, 1], [0] * 6])
def test_unreduced_losses_take_any_upstream_gradient(device, loss_of, weights):
    def after(loss):
        return (loss if weights is None else loss * torch.tensor(weights, device=loss.device)).sum()

    check(loss_of, problem(), device, after=after, reduction="none")


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_targets_give_zero_not_nan(device, loss_of, rows, reduction):
    inputs = problem(rows) | {"targets": torch.full((rows,), IGNORE), "bias": torch.randn(77)}
    results = differentiate(loss_of, inputs, device, torch.sum, reduction=reduction)
    assert [int(result.count_nonzero()) for result in results] == [0] * 4


def test_minus_infinity_and_a_large_bias_are_exact(device, loss_of):
    inputs, bias = problem(vocab=9000), torch.zeros(9000)
    bias[1:8500] = -torch.inf  # more than a whole block of the kernel
    inputs["targets"][3:] = 8600
    check(loss_of, inputs | {"bias": bias}, device)
    check(loss_of, problem() | {"bias": torch.arange(77.0) * 1000}, device)


def test_an_offset_on_every_logit_costs_no_precision(device, backend):
    check(functools.partial(fused, backend=backend), problem() | {"bias": torch.randn(77) + 30_000}, device)


def test_strided_inputs_are_read_right(device, backend):
    def strided(hidden, weight, targets):
        hidden, targets = hidden.repeat_interleave(2, 1)[:, ::2], targets.repeat_interleave(2)[::2]
        logits = F.pad(hidden @ weight.T, (1, 0))[:, 1:]
        both = fused(hidden, weight.T.contiguous().T, targets, backend=backend)
        return (both + cross_entropy(logits, targets, backend=backend)) / 2

    check(strided, problem(), device)


def test_inputs_stay_intact_and_backward_can_run_twice(device, backend):
    hidden, weight, targets = (t.to(device) for t in problem().values())
    logits = (hidden.requires_grad_() @ weight.requires_grad_().T).tanh()  # tanh saves its output
    before = [t.detach().clone() for t in (hidden, weight, targets, logits)]
    loss = cross_entropy(logits, targets, backend=backend) + fused(hidden, weight, targets, backend=backend)
    expected = F.cross_entropy(logits, targets) + F.cross_entropy(hidden @ weight.T, targets)
    expected = torch.autograd.grad(expected, weight, retain_graph=True)[0]
    for _ in range(2):
        assert error(torch.autograd.grad(loss, weight, retain_graph=True)[0], expected) < 2e-5
    assert all(map(torch.equal, before, (hidden, weight, targets, logits)))


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("same_target", [False, True])
def test_fp16_under_a_loss_scale_neither_underflows_nor_overflows(device, backend, reduction, same_target):
    inputs = problem(2048 if same_target else 8192, 300)
    if same_target:
        inputs |= {"hidden": inputs["hidden"].abs() + 40, "weight": inputs["weight"] / 100}
        inputs["targets"].fill_(7)

    def autocast(**inputs):
        with torch.autocast(device.type, torch.float16):
            return fused(**inputs, backend=backend)

    check(autocast, inputs, device, 2e-3, lambda loss: loss.mean() * 65536, reduction=reduction)


def test_fp16_keeps_the_small_probabilities_of_a_large_vocabulary(device, backend):
    inputs = problem(4, 50257)

    def autocast(**inputs):
        with torch.autocast(device.type, torch.float16):
            return fused(**inputs, backend=backend)

    actual, expected = differentiate(autocast, inputs, device)[2], differentiate(from_logits, inputs, "cpu")[2]
    others = ~torch.isin(torch.arange(50257), inputs["targets"])
    assert error(actual.cpu()[others], expected[others]) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 7, 512])
def test_bf16_error_does_not_grow_with_the_chunks(device, backend, rows):
    check(
        functools.partial(fused, backend=backend, memory_budget=rows * 128 * 2),
        problem(300, dtype=torch.bfloat16),
        device,
        6e-3,
    )


@pytest.mark.parametrize(
    ("train", "grad_mode", "matmuls"), [("hw", True, 3), ("w", True, 2), ("h", True, 2), ("hw", False, 1)]
)
def test_only_the_needed_matmuls_run(train, grad_mode, matmuls):
    hidden, weight, targets = problem().values()
    leaves = [t.requires_grad_() for name, t in zip("hw", (hidden, weight), strict=True) if name in train]
    with torch.profiler.profile() as profile, torch.set_grad_enabled(grad_mode):
        loss = fused(hidden, weight, targets)
        actual = torch.autograd.grad(loss, leaves) if grad_mode else []
    assert sum(event.name in ("aten::mm", "aten::addmm") for event in profile.events()) == matmuls
    expected = torch.autograd.grad(F.cross_entropy(hidden @ weight.T, targets), leaves)
    assert all(error(*pair) < 2e-5 for pair in zip(actual, expected, strict=grad_mode))


@pytest.mark.parametrize("target", [77, -1, 2**40])
def test_a_target_outside_the_vocabulary_raises_on_a_cpu_and_is_nan_on_a_gpu(device, loss_of, target):
    inputs = problem()
    inputs["targets"][4] = target
    if device.type == "cpu":
        with pytest.raises(IndexError, match=f"target {target} at flat index 4"):
            loss_of(**inputs)
    else:
        assert all(result.isnan().any() for result in differentiate(loss_of, inputs, device))


def test_nan_in_an_ignored_row_of_logits_stays_there(device, backend):
    logits = torch.randn(2, 9)
    logits[0] = torch.nan
    inputs = {"logits": logits, "targets": torch.tensor([IGNORE, 3])}
    loss, gradient = differentiate(cross_entropy, inputs, device, backend=backend)
    assert error(loss, F.cross_entropy(logits[1], torch.tensor(3))) < 2e-5 and not gradient[0].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_forward_and_backward_run_on_the_meta_device(loss_of, reduction):
    results = differentiate(loss_of, problem(), "meta", torch.sum, reduction=reduction)
    assert [result.shape for result in results[1:]] == [(6, 8), (77, 8)]


def test_float64_passes_gradcheck_and_a_second_derivative_is_refused(loss_of):
    hidden, weight, targets = problem(4, 9, 3, torch.float64).values()
    assert torch.autograd.gradcheck(lambda *x: loss_of(*x, targets), (hidden.requires_grad_(), weight.requires_grad_()))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss_of(hidden, weight, targets), hidden, create_graph=True)


def test_the_modules_pass_their_settings_on():
    options = {"ignore_index": 0, "reduction": "sum", "label_smoothing": 0.2}
    inputs = problem() | {"targets": torch.arange(6), "bias": torch.randn(77)}
    logits = F.linear(inputs["hidden"], inputs["weight"], inputs["bias"])
    expected = F.cross_entropy(logits, inputs["targets"], **options)
    assert error(LinearCrossEntropyLoss(**options)(**inputs), expected) < 2e-5
    assert error(CrossEntropyLoss(**options)(logits, inputs["targets"]), expected) < 2e-5
    with pytest.raises(TypeError, match="takes no 'memory_budget'"):
        CrossEntropyLoss(memory_budget=1)
    assert "reduction='sum'" in repr(CrossEntropyLoss(**options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(8, 77)}, r"weight is \[8, 77\]"),
        ({"weight": torch.zeros(77, 8, device="meta")}, "one device"),
        ({"bias": torch.zeros(8)}, r"bias is \[8\]"),
        ({"targets": torch.zeros(5).long()}, r"targets is \[5\]"),
        ({"targets": torch.zeros(6)}, "integer class indices"),
        ({"targets": [1] * 6}, "pass a tensor"),
        ({"reduction": "avg"}, "reduction"),
        ({"label_smoothing": 2}, "label_smoothing"),
        ({"z_loss": -1}, "z_loss"),
        ({"softcap": 0}, "softcap"),
        ({"softcap": -1.0}, "softcap"),
        ({"logit_scale": float("nan")}, "logit_scale"),
        ({"logit_scale": torch.ones(())}, "logit_scale is a tensor"),
        ({"memory_budget": 100}, "pass 512 or more"),
        ({"backend": "numba"}, "backend"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fused(**problem() | change)


@pytest.mark.parametrize(("reduction", "dtype"), [("none", torch.float32), ("mean", torch.float16)])
@pytest.mark.slow_when_simulated
def test_z_loss_sees_the_logits_as_they_are(device, loss_of, reduction, dtype):
    inputs = problem(dtype=dtype) | {"bias": (torch.randn(77) + 3).to(dtype)}
    inputs["weight"] += 0.25  # an offset that centring would hide
    check(loss_of, inputs, device, TOLERANCE[dtype], torch.sum, reduction=reduction, z_loss=0.3, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("softcap", "scale", "dtype"),
    [(None, 0.25, torch.float16), (2.0, 1.0, torch.float32), (3.0, -1.5, torch.float16), (1e5, 2.0, torch.float32)],
)
@pytest.mark.slow_when_simulated
def test_softcap_and_scale_come_after_the_bias(device, loss_of, softcap, scale, dtype):
    inputs = problem(dtype=dtype) | {"bias": (torch.randn(77) + 1).to(dtype)}
    inputs["weight"] += 0.25  # an offset that centring would hide
    check(loss_of, inputs, device, TOLERANCE[dtype], softcap=softcap, logit_scale=scale, label_smoothing=0.1)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.slow_when_simulated
def test_accuracy_is_that_of_argmax_even_with_ties(device, loss_of, reduction):
    hidden, weight, _ = problem(40, 9001).values()
    hidden[:4] = 0  # every logit ties, and the first one wins
    best = (hidden.double() @ weight.double().T).argmax(1)
    targets = torch.where(torch.arange(40) % 3 > 0, best, 9000)
    targets[5:9] = IGNORE
    inputs = [tensor.to(device) for tensor in (hidden.requires_grad_(), weight, targets)]
    loss, accuracy = loss_of(*inputs, reduction=reduction, return_accuracy=True)
    assert accuracy.item() == pytest.approx((best == targets).sum().item() / 36) and not accuracy.requires_grad
    assert torch.equal(loss, loss_of(*inputs, reduction=reduction))


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "most"), [(512, 1), (512 * 50, 50), (512 * 130, 128), (2**40, 299)])
def test_a_memory_budget_sets_the_chunk(budget, most):
    with torch.profiler.profile(record_shapes=True) as profile:
        check(functools.partial(fused, memory_budget=budget), problem(300), "cpu")
    chunks = [e.input_shapes[0][0] for e in profile.events() if e.name == "aten::mm" and e.input_shapes[1] == [8, 128]]
    assert max(chunks) == most and sum(chunks) == 299  # the ignored row costs nothing on a CPU


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiled_onednn_matmuls_match(monkeypatch, dtype):
    for name, value in {"LARGE": 0, "TILE": 48, "_onednn_is_faster": lambda: True}.items():
        monkeypatch.setattr(f"fastfeed.loss.matmul.{name}", value)
    with torch.profiler.profile() as profile:
        check(functools.partial(fused, memory_budget=64 * 512), problem(150, dtype=dtype), "cpu", TOLERANCE[dtype])
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
@pytest.mark.parametrize(
    ("name", "avx512", "chosen"), [("AMD", True, True), ("AMD", False, False), ("Xeon", True, False)]
)
def test_onednn_is_chosen_only_where_it_beats_mkl(monkeypatch, name, avx512, chosen):
    from fastfeed.loss import matmul

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": avx512})
    assert matmul._onednn_is_faster.__wrapped__() is chosen
