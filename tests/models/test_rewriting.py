"""Forwards that look like the patterns and are not. Each is written to a file, as if it were transformers' own."""

import importlib.util
import textwrap
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from fastfeed.models import layers
from fastfeed.models.layers import linear, recognition, steps
from fastfeed.models.ops import norm
from tests.support.oracles import error, gap, swapped_layers_on_the_cpu

pytestmark = pytest.mark.model

SILU = torch.nn.SiLU()
ENTRY = "residual = h\nh = self.norm(h)\n"
BODIES = {
    "the usual": ENTRY + "h = self.mlp(h)\nh = residual + h\nreturn h",
    "two branches": 2 * (ENTRY + "h = self.mlp(h)\nh = residual + h\n") + "return h",
    "the output is read again": ENTRY + "out = self.mlp(h)\nh = residual + out\nreturn h * out",
    "the norm is read again": ENTRY + "out = self.mlp(h)\ntotal = residual + out\nreturn total + h",
    "the norm is added to in place": ENTRY + "out = self.mlp(h)\nh += out\nreturn residual + h",
    "the residual is changed in place": "h = h + 1\n" + ENTRY + "with torch.no_grad(): residual.data.mul_(1)\nreturn h",
    "the sum is read before the next norm": ENTRY
    + "h = self.mlp(h)\nh = residual + h\nx = h\n"
    + ENTRY
    + "return h + x",
    "an if chooses the layer": ENTRY + "if h.ndim: h = self.mlp(h)\nh = h + residual\n" + ENTRY + "return h + residual",
    "the branch is broadcast": ENTRY + "h = self.mlp(h[:1])\nh = residual + h\n" + ENTRY + "return h + residual",
    "a closure reads it later": "late = lambda: h\n"
    + ENTRY
    + "out = self.mlp(h)\nx = residual + out\nreturn x + late()",
}
BRANCHES = {  # what `entered` holds, where that is not one branch with no pending sum
    "two branches": [False, True],
    "the residual is changed in place": [],
    "the sum is read before the next norm": [False, False],
    "an if chooses the layer": [False, True],
    "the branch is broadcast": [False, True],
    "a closure reads it later": [],
}


def module_from(path, source):
    path.write_text("import functools\nimport torch\n" + source)
    spec = importlib.util.spec_from_file_location("transformers.made_up", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def layer_source(name, body):
    return f"class {name}(torch.nn.Module):\n  def forward(self, h):\n{textwrap.indent(body, '    ')}\n"


@pytest.fixture
def entered(monkeypatch):
    """For each residual branch that a rewritten forward began: whether the norm was given a pending sum."""
    pending, enter = [], steps.enter

    def noted(layer, stream, *reader):
        pending.append(isinstance(stream, steps.PendingResidual))
        return enter(layer, stream, *reader)

    monkeypatch.setattr(steps, "enter", noted)
    return pending


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("case", BODIES)
def test_no_other_line_sees_a_value_that_is_held_back(tmp_path, entered, case, autocast):
    mlp = layer_source("MLP", "h = self.proj(h)\nh = self.dropout(h)\nreturn h")
    made_up = module_from(tmp_path / "m.py", layer_source("Block", BODIES[case]) + mlp)
    block = made_up.Block()
    block.norm, block.mlp = LlamaRMSNorm(8), made_up.MLP()
    block.mlp.proj, block.mlp.dropout = torch.nn.Linear(8, 8).requires_grad_(False), torch.nn.Dropout(0.0)
    x = torch.randn(2, 3, 8, requires_grad=True)

    def results():
        with torch.autocast("cpu", enabled=autocast):
            out = block(x)
        return out, *torch.autograd.grad(out.sin().sum(), [x, block.norm.weight])

    expected = results()
    layers.swap(block)
    with swapped_layers_on_the_cpu():
        actual = results()
    assert entered == BRANCHES.get(case, [False]) and actual[0].dtype == expected[0].dtype
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < (2e-2 if autocast else 1e-6)


MLPS = {  # a forward, and the children that it computes together
    "an activation within an expression": ("return self.down(self.act(self.up(h)))", None),
    "the gate comes second": ("return self.down(self.up(h) * self.act(self.gate(h)))", {"up", "gate"}),
    "the usual gate": ("return self.down(self.act(self.gate(h)) * self.up(h))", {"up", "gate"}),
    "the input is replaced": ("x = self.up(h)\nh = self.gate(h)\nreturn x + self.down(h)", {"up", "gate"}),
    "it may return early": ("x = self.up(h)\nif x.ndim: return self.down(x * self.act(x))\nreturn self.gate(h)", None),
}


@pytest.mark.parametrize("case", MLPS)
def test_projections_are_computed_together_only_if_all_get_the_same_input(tmp_path, monkeypatch, case):
    body, expected_together = MLPS[case]
    mlp = module_from(tmp_path / "m.py", layer_source("MLP", body)).MLP()
    mlp.up, mlp.gate, mlp.down, mlp.act = *(torch.nn.Linear(8, 8) for _ in range(3)), torch.nn.SiLU()
    names = {child: name for name, child in mlp.named_children()}
    together = mock.Mock(wraps=linear.read_together)
    monkeypatch.setattr(linear, "read_together", together)
    x = torch.randn(2, 8)
    with swapped_layers_on_the_cpu():
        assert error(steps.rewriting_of(mlp).forward(mlp, x), mlp(x)) < 1e-6
    assert expected_together == ({names[each] for each in together.call_args.args[1]} if together.called else None)


def same_results(layer, x, *others):
    """Compares the rewritten forward with the original. Returns the names of the autograd nodes that it made."""
    results = []
    with swapped_layers_on_the_cpu():
        for forward in (type(layer).forward, steps.rewriting_of(layer).forward):
            out = forward(layer, x, *others)
            results.append([out, *torch.autograd.grad(out.sin().sum(), [x, *layer.parameters()])])
    assert gap(*results) < 1e-5
    nodes = [out.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return [node.name() for node in nodes]


GATES = {  # changes to an MLP, and whether its matmul hands the gate one tensor
    "the usual": ({}, True),
    "an unknown activation": ({"act": torch.nn.Tanh()}, False),
    "one opening for a whole row": ({"gate": torch.nn.Linear(8, 1)}, False),
    "a projection that is no linear layer": ({"up": torch.nn.Softmax(-1)}, False),
}


@pytest.mark.parametrize("case", GATES)
def test_a_gate_takes_its_two_projections_as_one_tensor_if_it_can(tmp_path, case):
    changes, is_joined = GATES[case]
    mlp = module_from(tmp_path / "m.py", layer_source("MLP", "return self.act(self.gate(h)) * self.up(h)")).MLP()
    for name, child in ({"gate": torch.nn.Linear(8, 8), "up": torch.nn.Linear(8, 8), "act": SILU} | changes).items():
        mlp.add_module(name, child)
    assert ("_GateHalvesBackward" in same_results(mlp, torch.randn(2, 3, 8, requires_grad=True))) == is_joined


HEADS = "".join(f"{name} = self.{name}(h).view(shape).transpose(1, 2)\n" for name in "qkv")
SHAPE = "shape = (*h.shape[:-1], -1, 4)\n"
ROTATE = "cos, sin = angles\nq, k = apply_rotary_pos_emb(q, k, cos, sin)\nreturn q * k + v"
USUAL = "angles = self.angles\n" + SHAPE + HEADS + ROTATE
ATTENTIONS = {  # a forward, and whether its matmul hands the rotation one tensor
    "the usual": (USUAL, True),
    "with norms": (USUAL.replace("cos, sin =", "q = self.norm(q)\nk = self.norm(k)\ncos, sin ="), True),
    "the heads are counted": (USUAL.replace("-1, 4)", "2, 4)"), False),
    "a key is edited": (USUAL.replace("cos, sin =", "k.mul_(2)\ncos, sin ="), False),
    "the shape is replaced": (USUAL.replace("cos, sin =", "shape, _ = angles\ncos, sin ="), False),
    "the input is replaced": (USUAL.replace("cos, sin =", "h, _ = angles\ncos, sin ="), False),
    "the keys come first": (USUAL.replace(HEADS, "".join(HEADS.splitlines(True)[at] for at in (1, 0, 2))), False),
    "the values have another shape": (
        USUAL.replace("v = self.v(h).view(shape)", "v = self.v(h).view(other)").replace(SHAPE, "other = " + SHAPE),
        False,
    ),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_a_rotation_takes_its_three_projections_as_one_tensor_if_nothing_comes_between(tmp_path, case):
    body, is_joined = ATTENTIONS[case]
    source = "from transformers.models.llama.modeling_llama import apply_rotary_pos_emb\n"
    layer = module_from(tmp_path / "m.py", source + layer_source("Attention", body)).Attention()
    layer.q, layer.k, layer.v = (torch.nn.Linear(8, 8) for _ in range(3))
    layer.angles = torch.randn(2, 1, 3, 4)
    if "norm" in body:
        layer.norm = LlamaRMSNorm(4)
    nodes = same_results(layer, torch.randn(2, 3, 8, requires_grad=True))
    assert (nodes.count("TransposeBackward0") == 1) == is_joined


@pytest.mark.parametrize("edit", ["return h + 1", "return h +"])
def test_a_file_that_has_changed_since_its_import_is_not_used(tmp_path, edit):
    made_up = module_from(tmp_path / "m.py", layer_source("Block", "return h"))
    (tmp_path / "m.py").write_text("import functools\nimport torch\n" + layer_source("Block", edit))
    assert steps.rewritten(made_up.Block.forward) is None


def test_a_decorator_that_finds_its_function_in_another_way_is_not_rewrapped(tmp_path):
    wrapper = "first = Block.forward\nBlock.forward = functools.wraps(first)(lambda self, h: first(self, h))"
    made_up = module_from(tmp_path / "m.py", layer_source("Block", "return h") + wrapper)
    assert steps.rewritten(made_up.first) and steps.rewritten(made_up.Block.forward) is None


def test_a_norm_that_works_in_place_or_on_dtypes_that_were_not_probed_is_left_alone():
    def is_taken(layer, dtype):
        x = torch.ones(2, len(layer.weight), dtype=dtype)
        return steps.norm_for(recognition.norm_kind(layer), layer, x) is not None

    assert recognition.activation_kind(torch.nn.SiLU(inplace=True)) is None
    with swapped_layers_on_the_cpu():
        assert is_taken(LlamaRMSNorm(8), torch.float32)
        assert not is_taken(LlamaRMSNorm(8).half(), torch.bfloat16)
        assert not is_taken(LlamaRMSNorm(8).double(), torch.float64)
        assert not is_taken(LlamaRMSNorm(norm.WIDEST + 8), torch.float32)


def test_angles_that_are_learnt_get_their_gradient():
    heads, angles = torch.randn(1, 2, 3, 8), torch.randn(1, 3, 8, requires_grad=True)
    with swapped_layers_on_the_cpu():
        query, _ = steps.rotated(apply_rotary_pos_emb, heads, heads, angles, angles)
    expected, _ = apply_rotary_pos_emb(heads, heads, angles, angles)
    assert torch.equal(*(torch.autograd.grad(each.sum(), angles)[0] for each in (query, expected)))


def test_a_norm_whose_results_get_no_gradient_passes_none_on():
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda *_: None)

    x = torch.randn(2, 8, requires_grad=True)
    with swapped_layers_on_the_cpu():
        _, normed = steps.enter(LlamaRMSNorm(8), x)
    Stop.apply(normed).sum().backward()
    assert x.grad is None
