"""Class weights, token weights and `log_probs`."""

import functools

import pytest
import torch
import torch.nn.functional as F

from fastfeed import CrossEntropyLoss, LinearCrossEntropyLoss, log_probs
from tests.support.loss_checks import TOLERANCE, check, differentiate, from_logits, fused, problem
from tests.support.oracles import IGNORE, error, no_waits

CLASSES = torch.linspace(0, 3, 77).flip(0)
TOKENS = torch.tensor([0.5, 7, -2, 0, 1, 3])
OTHERS = {"softcap": 3.0, "logit_scale": 0.7, "label_smoothing": 0.2, "z_loss": 0.05}


@pytest.mark.parametrize(
    ("reduction", "others", "names"),
    [
        ("mean", {}, ["class_weights"]),
        ("none", {}, ["class_weights"]),
        ("mean", {}, ["token_weights"]),
        ("sum", {}, ["token_weights"]),
        ("mean", OTHERS, ["class_weights", "token_weights"]),
        ("sum", OTHERS, ["class_weights", "token_weights"]),
        ("none", OTHERS, ["class_weights", "token_weights"]),
    ],
)
@pytest.mark.slow_when_simulated
def test_weights_match_float64(device, loss_of, reduction, others, names):
    weights = {name: CLASSES if name == "class_weights" else TOKENS for name in names}
    inputs = problem() | {"bias": torch.randn(77)}
    check(loss_of, inputs, device, after=lambda loss: (loss**2).sum(), reduction=reduction, **weights, **others)


def test_class_weights_are_torchs_own():
    hidden, weight, targets = problem().values()
    expected = F.cross_entropy(hidden @ weight.T, targets, CLASSES, label_smoothing=0.2)
    assert error(fused(hidden, weight, targets, class_weights=CLASSES, label_smoothing=0.2), expected) < 1e-6


@pytest.mark.parametrize("size", [0, 1e-3, 10])
def test_z_loss_is_a_mean_over_targets_whatever_the_size_of_the_class_weights(device, loss_of, size):
    hidden, weight, targets = (each.to(device) for each in problem().values())
    weights = CLASSES.to(device) * size
    with no_waits(device):
        plain, with_z = (loss_of(hidden, weight, targets, class_weights=weights, z_loss=z) for z in (0, 0.1))
    expected = 0.1 * (hidden.cpu() @ weight.cpu().T)[targets.cpu() != IGNORE].logsumexp(1).square().mean()
    assert error(with_z - plain, expected) < 1e-5


@pytest.mark.parametrize(("reduction", "z_loss"), [("mean", 0), ("mean", 0.05), ("none", 0)])
@pytest.mark.slow_when_simulated
def test_token_weights_can_be_learnt(device, loss_of, reduction, z_loss):
    check(
        loss_of,
        problem() | {"token_weights": TOKENS},
        device,
        after=torch.sum,
        reduction=reduction,
        class_weights=CLASSES,
        z_loss=z_loss,
    )


@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_fp16_takes_weights_of_any_size(device, backend, size):
    def autocast(**inputs):
        with torch.autocast(device.type, torch.float16):
            return fused(**inputs, backend=backend)

    check(autocast, problem(), device, 2e-3, class_weights=CLASSES * size, token_weights=TOKENS * size, reduction="sum")


def test_an_ignored_rows_weight_is_never_read_and_a_divisor_of_zero_gives_zero(device, loss_of):
    inputs = problem()
    poisoned = TOKENS.masked_fill(inputs["targets"] == IGNORE, torch.nan)
    results = [differentiate(loss_of, inputs, device, token_weights=each.to(device)) for each in (poisoned, TOKENS)]
    assert all(map(torch.equal, *results))
    assert not any(each.any() for each in differentiate(loss_of, inputs, device, class_weights=0 * CLASSES.to(device)))


@pytest.mark.parametrize("z_loss", [0, 0.05])
def test_a_negative_class_weight_raises_on_a_cpu_and_is_nan_on_a_gpu(device, loss_of, z_loss):
    loss_of = functools.partial(loss_of, z_loss=z_loss)
    weights = CLASSES.index_fill(0, torch.tensor(40), -1).to(device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"class_weights\[40\] is -1"):
            loss_of(**problem(), class_weights=weights)
    else:
        assert all(result.isnan().any() for result in differentiate(loss_of, problem(), device, class_weights=weights))
    with pytest.raises(ValueError, match=r"class_weights\[40\]"):
        CrossEntropyLoss(class_weights=weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"class_weights": torch.ones(76)}, r"class_weights is \[76\]; pass \[77\]"),
        ({"class_weights": [1.0] * 77}, "class_weights is a list"),
        ({"class_weights": torch.ones(77, requires_grad=True)}, "class_weights requires a gradient"),
        ({"token_weights": torch.ones(6, 1)}, r"token_weights is \[6, 1\]; pass \[6\]"),
        ({"token_weights": torch.ones(6, device="meta")}, "token_weights is on meta"),
    ],
)
def test_bad_weights_are_named(loss_of, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loss_of(**problem() | change)


def test_the_modules_hold_class_weights_and_take_token_weights_with_each_call():
    hidden, weight, targets = problem().values()
    expected = fused(hidden, weight, targets, class_weights=CLASSES, token_weights=TOKENS)
    head, plain = LinearCrossEntropyLoss(class_weights=CLASSES), CrossEntropyLoss(class_weights=CLASSES)
    assert error(head(hidden, weight, targets, token_weights=TOKENS, max_targets=5), expected) < 1e-6
    assert error(plain(hidden @ weight.T, targets, token_weights=TOKENS), expected) < 1e-6
    assert head.to("meta").class_weights.is_meta and "class_weights=[77]" in repr(head)
    assert not LinearCrossEntropyLoss().state_dict()


def exact_log_probs(hidden, weight, targets, bias, softcap=None, logit_scale=1, return_entropy=True):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logs = (softcap * torch.tanh(logits / softcap) if softcap else logits).log_softmax(-1)
    counted = targets != IGNORE
    entropy = -(logs.exp() * logs.clamp(min=-1e9)).sum(-1)
    return logs.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * counted, entropy * counted


@pytest.mark.parametrize(
    ("dtype", "options", "shares"),  # `shares` says which of the two results has a gradient
    [
        (torch.float32, {}, (1, 1)),
        (torch.float32, {}, (1, None)),
        (torch.float32, {"softcap": 4.0, "logit_scale": 1.5}, (None, 1)),
        (torch.bfloat16, {}, (1, 1)),
        (torch.float16, {"softcap": 4.0, "logit_scale": 1.5}, (1, 1)),
        (torch.float16, {"softcap": 4.0, "logit_scale": 1.5}, (None, 1)),
    ],
)
@pytest.mark.slow_when_simulated
def test_log_probs_and_entropy_match_float64(device, backend, dtype, options, shares, monkeypatch):
    monkeypatch.setenv("FASTFEED_BACKEND", backend)
    inputs = problem(6, 9001, dtype=dtype) | {"bias": torch.randn(9001).to(dtype)}
    inputs["bias"][1:8600] = 0 if options else -torch.inf
    inputs["targets"][3:] = 8700
    inputs |= {"hidden": inputs["hidden"].view(2, 3, 8), "targets": inputs["targets"].view(2, 3)}

    def after(results):
        weights = TOKENS.view(2, 3).to(results[0].device)
        return sum((result * weights).sum() for result, share in zip(results, shares, strict=True) if share)

    exact = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    values, *gradients = differentiate(log_probs, inputs, device, after, return_entropy=True, **options)
    exact_values, *exact_gradients = differentiate(exact_log_probs, exact, "cpu", after, **options)
    pairs = zip([*values, *gradients], [*exact_values, *exact_gradients], strict=True)
    assert max(error(*pair) for pair in pairs) < 2 * TOLERANCE[dtype] and values[0][0, 1] == values[1][0, 1] == 0


def test_no_option_synchronizes(gpu, backend):
    hidden, weight, targets = (tensor.to(gpu) for tensor in problem().values())
    weights = {"class_weights": CLASSES.to(gpu), "token_weights": TOKENS.to(gpu)}
    with no_waits():
        loss = fused(hidden.requires_grad_(), weight, targets, backend=backend, max_targets=5, **weights, **OTHERS)
        (loss + log_probs(hidden, weight, targets).sum()).backward()
    assert hidden.grad.isfinite().all()


@pytest.mark.slow
def test_weights_and_log_probs_compile_whole(hardware):
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    for function in (fused, from_logits):
        check(compiled(function), problem(), hardware, class_weights=CLASSES, token_weights=TOKENS, **OTHERS)
    inputs = problem() | {"bias": torch.randn(77)}
    results = [
        differentiate(function, inputs, hardware, lambda pair: (pair[0] * pair[1]).sum(), return_entropy=True)[1:]
        for function in (compiled(log_probs), exact_log_probs)
    ]
    assert max(error(*pair) for pair in zip(*results, strict=True)) < 2e-5
