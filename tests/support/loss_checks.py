"""Both losses as functions of (hidden, weight, targets), held against torch's own in float64."""

import pydoc_data.topics

import torch
import torch.nn.functional as F

from fastfeed import cross_entropy, linear_cross_entropy
from tests.support.oracles import IGNORE, error

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1.5e-2, torch.float16: 2e-3}


def fused(hidden, weight, targets, bias=None, **options):
    return linear_cross_entropy(hidden, weight, targets, bias=bias, **options)


def from_logits(hidden, weight, targets, bias=None, **options):
    return cross_entropy(F.linear(hidden, weight, bias), targets, **options)


def problem(rows=6, vocab=77, depth=8, dtype=torch.float32):
    targets = torch.randint(0, vocab, (rows,))
    targets[:3] = torch.tensor([0, IGNORE, vocab - 1])[:rows]
    hidden, weight = torch.randn(rows, depth).to(dtype), (torch.randn(vocab, depth) / 2).to(dtype)
    return {"hidden": hidden, "weight": weight, "targets": targets}


def gpt2s_head():
    """The real one, with its hidden states for 256 tokens of Python's manual."""
    import transformers

    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = " ".join(pydoc_data.topics.topics["execmodel"].split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :257]
    with torch.no_grad():
        hidden = model.transformer(ids[:, :-1]).last_hidden_state[0]
    return {"hidden": hidden, "weight": model.lm_head.weight.detach(), "targets": ids[0, 1:]}


def differentiate(function, inputs, device, after=lambda loss: loss, **options):
    """The loss, then its gradient for each floating-point input."""
    inputs = {name: t.to(device).detach().requires_grad_(t.is_floating_point()) for name, t in inputs.items()}
    loss = function(**inputs, **options)
    return loss, *torch.autograd.grad(after(loss), [t for t in inputs.values() if t.requires_grad])


def check(function, inputs, device, tolerance=2e-5, after=lambda loss: loss, **options):
    """Tensors among the options get no gradient."""

    def reference(hidden, weight, targets, bias=None, z_loss=0, softcap=None, logit_scale=1, reduction="mean", **rest):
        logits = F.linear(hidden, weight, bias) * logit_scale
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        classes, tokens = (rest.pop(name, None) for name in ("class_weights", "token_weights"))
        classes = torch.ones(len(weight)).double() if classes is None else classes.double()
        counted = targets != rest.get("ignore_index", IGNORE)
        losses = F.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), classes, reduction="none", **rest)
        z_losses = z_loss * logits.logsumexp(-1).square() * counted if z_loss else 0
        if reduction == "mean":
            losses, z_losses = losses / classes[targets[counted]].sum(), z_losses / counted.sum().double()
        losses = (losses.view(targets.shape) + z_losses) * (1 if tokens is None else tokens)
        return losses if reduction == "none" else losses.sum()

    exact = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    results = differentiate(function, inputs, device, after, **moved)
    assert results[0].dtype == torch.float32
    for actual, expected in zip(results, differentiate(reference, exact, "cpu", after, **options), strict=True):
        assert error(actual, expected) < tolerance
