"""transformers' default of kernels from the hub, with the real `kernels` package and made-up layers to fetch."""

import copy

import pytest
import torch
import transformers

from fastfeed import fuse, unfuse
from fastfeed.models.layers import swapping
from tests.support import census, toys
from tests.support.oracles import error, swapped_layers_on_the_cpu, tiny_gpt2, tiny_llama

kernels = pytest.importorskip("kernels")
pytestmark = [
    pytest.mark.model,
    pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "reset_kernels"), reason="they are not the default"),
]
OURS = {
    tiny_llama: "kernels for 2 residual adds, 2 rotary embeddings, 2 activations, 5 RMS norms",
    tiny_gpt2: "in the latest training call, kernels for 4 residual adds, 2 activations",
}


@pytest.fixture
def ran(monkeypatch):
    """The hub's layers that have run. They are chosen as for a GPU."""
    from transformers.integrations import hub_kernels
    from transformers.models.llama import modeling_llama

    names = set()

    def layer(name, forward):
        return type(name, (torch.nn.Module,), {"forward": forward, "can_torch_compile": True})

    def unary(name):
        return layer(name, lambda self, x: names.add(name) or type(self).forward(self, x))

    def rotate(self, q, k, cos, sin, unsqueeze_dim=1):
        names.add("rotary")
        return tuple(x * cos[:, None] + modeling_llama.rotate_half(x) * sin[:, None] for x in (q, k))

    layers = {name: unary(name) for name in ("LigerRMSNorm", "Silu", "NewGELU", "QuickGELU")}
    layers["apply_rotary_transformers"] = layer("rotary", rotate)
    cache = kernels.kernelize.__globals__["kernelize_layer"].__globals__
    monkeypatch.setitem(cache, "_CACHED_LAYER", {})
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda self: layers[self.layer_name])
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", on_a_gpu(hub_kernels._kernels_kernelize))
    swapping._hub_forward.cache_clear()
    return names


def on_a_gpu(kernelize):
    def as_if(model, device, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
            patch.setattr(torch.cuda, "current_device", lambda: 0)
            return kernelize(model, device="cuda", **options)

    return as_if


def loaded(model, folder, **options):
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def step(model, ran):
    ran.clear()
    with swapped_layers_on_the_cpu():
        return census.step(model, toys.inputs(model))


@pytest.mark.parametrize("order", ["fuse, train", "train, fuse", "fuse, eval, train"])
@pytest.mark.parametrize("make", OURS)
def test_fuse_is_enough_to_get_our_kernels_and_unfuse_gives_the_hubs_back(ran, tmp_path, make, order):
    model = loaded(make(), tmp_path)
    expected = step(model, ran)
    theirs = set(ran)
    for name in order.split(", "):
        fuse(model) if name == "fuse" else getattr(model, name)()
    actual = step(model, ran)
    assert theirs and not ran and OURS[make] in repr(model)
    assert max(error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-5
    step(copy.deepcopy(model).eval(), ran)
    assert not ran
    step(unfuse(model), ran)
    assert ran == theirs


def test_the_hubs_kernels_for_other_layers_stay(ran, tmp_path):
    model = fuse(loaded(tiny_llama(hidden_act="quick_gelu"), tmp_path)).train()
    step(model, ran)
    assert ran == {"QuickGELU"} and "rotary embeddings" in repr(model) and "activations" not in repr(model)


def test_kernels_that_the_user_chose_stay_and_ours_are_not_promised(ran, tmp_path):
    chosen = transformers.KernelConfig({"RMSNorm": ("kernels-community/liger-kernels:LigerRMSNorm", {"version": 4})})
    model = loaded(tiny_llama(), tmp_path)
    model.kernel_config = chosen
    assert "fastfeed layers: left alone\n" in repr(fuse(model))
    step(model, ran)
    assert ran == {"LigerRMSNorm", "Silu", "rotary"}


def test_a_patch_over_a_hub_kernel_is_kept(ran, tmp_path):
    model = loaded(tiny_llama(), tmp_path).train()
    model.model.norm.forward = (lambda self, x: x.sin()).__get__(model.model.norm)
    expected = step(model, ran)
    assert error(step(fuse(model), ran)[1], expected[1]) < 1e-5 and not ran and "4 RMS norms" in repr(model)
