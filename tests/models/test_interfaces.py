"""Attention goes through transformers' public interfaces, and leaves the process and the config as they were."""

import copy
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fastfeed import fuse
from fastfeed.models.attention import documents, function
from fastfeed.models.traits import implementations_with_masks, methods_that_test_the_name
from tests.support import census, toys
from tests.support.census import one_by_one, packed
from tests.support.model_calls import IDS
from tests.support.oracles import error, gap, no_waits, tiny_llama
from tests.support.processes import python

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]

SNAPSHOTS = """
import torch, transformers
from transformers import masking_utils, modeling_utils
from transformers.integrations import sdpa_attention
from transformers.models.llama import modeling_llama

def snapshot():
    modules = masking_utils, modeling_utils, sdpa_attention, modeling_llama, torch.nn, torch.nn.functional
    tables = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, modeling_utils.ALL_ATTENTION_FUNCTIONS
    owners = [*map(vars, modules), *map(dict, tables)]
    return {(at, name): value for at, owner in enumerate(owners) for name, value in owner.items() if callable(value)}

before = snapshot()
from fastfeed import fuse
from tests.support import census, oracles
fuse(oracles.tiny_llama())(**census.packed())
print(*(name for (at, name), value in snapshot().items() if before.get((at, name)) is not value))
"""


@pytest.mark.slow
def test_fusing_adds_one_name_to_each_interface_and_replaces_nothing():
    assert python("-c", SNAPSHOTS).split() == ["fastfeed", "fastfeed"]


def test_the_config_keeps_its_name_also_during_a_call_and_a_change_of_it_takes_effect():
    model, seen = fuse(tiny_llama()), []
    model.model.layers[0].register_forward_hook(lambda *_: seen.append(model.model.config._attn_implementation))
    model(IDS, labels=IDS)
    model.model.layers[1].self_attn.config._attn_implementation = "eager"
    assert seen == ["sdpa"] and len(model(IDS, output_attentions=True).attentions) == 2


def test_a_layers_config_can_be_copied_and_assigned():
    model = fuse(tiny_llama())
    layer = model.model.layers[0].self_attn
    assert type(copy.deepcopy(layer.config)) is transformers.LlamaConfig
    layer.config = layer.config
    assert vars(layer)["config"] is model.config


def test_a_call_that_is_not_causal_matches_the_unmodified_model():
    """transformers sets that on the config for one call, and deletes it again."""
    stock = tiny_llama()
    model = fuse(copy.deepcopy(stock))
    assert error(*(each(IDS, labels=IDS, is_causal=False).loss for each in (model, stock))) < 1e-6
    assert model.config.to_dict() == stock.config.to_dict()


def test_a_function_that_the_user_registers_as_sdpa_is_still_called(monkeypatch):
    def halved(*arguments, **options):
        return sdpa_attention_forward(*arguments, **options)[0] / 2, None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", halved)
    stock = tiny_llama()
    assert error(fuse(copy.deepcopy(stock))(**packed()).loss, one_by_one(stock)) < 1e-5


def test_code_that_tests_for_the_name_is_never_shown_ours():
    from transformers.models.llama import modeling_llama as llama

    def forward(self):
        return ALL_ATTENTION_FUNCTIONS, create_causal_mask, self.helper()  # noqa: F821

    def helper(self):
        return self.config._attn_implementation in ("sdpa", "flex_attention")

    members = {each.__name__: type(each)(each.__code__, vars(llama)) for each in (forward, helper)}
    testing = type("Testing", (), members)
    assert not function.calls_attention(testing) and methods_that_test_the_name(testing) == ("helper",)
    testing = type("Testing", (), members | {"helper": staticmethod(members["helper"])})  # which cannot be wrapped
    assert implementations_with_masks(testing) == ("eager",)
    assert function.calls_attention(llama.LlamaAttention) and not function.calls_attention(llama.LlamaMLP)
    assert implementations_with_masks(llama.LlamaModel) == ("sdpa", "eager")


def test_a_backbones_method_that_tests_for_the_name_sees_the_real_one():
    """Under sdpa with no mask, Gemma 4 must not drop the queries that `logits_to_keep` makes needless."""
    stock = toys.toy("Gemma4ForCausalLM", depth=4, num_kv_shared_layers=2)
    rows = {"input_ids": toys.inputs(stock)["input_ids"], "use_cache": False}
    texts = [each.generate(rows["input_ids"], max_new_tokens=2) for each in (fuse(copy.deepcopy(stock)), stock)]
    assert torch.equal(*texts)
    for keep in (1, 3):
        assert error(*(each(**rows, logits_to_keep=keep).logits for each in (fuse(copy.deepcopy(stock)), stock))) < 1e-5


@pytest.fixture
def calls(monkeypatch):
    """(the keys' heads, whether there is a mask, is_causal) for each call of sdpa."""
    seen, sdpa = set(), F.scaled_dot_product_attention

    def scaled_dot_product_attention(query, key, value, attn_mask=None, **options):
        seen.add((key.shape[1], attn_mask is not None, options["is_causal"]))
        return sdpa(query, key, value, attn_mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    return seen


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("is_old_torch", "capability", "dtype", "padded", "heads"),
    [
        (True, (7, 5), torch.float16, False, 4),
        (True, (9, 0), None, False, 4),
        (True, (9, 0), torch.bfloat16, False, 2),
        (True, (9, 0), torch.bfloat16, True, 4),
        (False, (7, 5), None, False, 2),
        (False, (9, 0), torch.bfloat16, True, 2),
    ],
)
@pytest.mark.slow
def test_keys_are_repeated_only_where_no_fused_kernel_takes_groups(
    monkeypatch, calls, is_old_torch, capability, dtype, padded, heads
):
    from tests.gpusim.cuda import Card

    monkeypatch.setattr(function, "EFFICIENT_KERNEL_TAKES_GROUPS", not is_old_torch)
    stock = tiny_llama()
    expected = census.step(stock, toys.inputs(stock, padded))
    calls.clear()
    with Card(capability):
        model, inputs = fuse(stock).to("cuda"), toys.inputs(stock, padded, "cuda")
        with no_waits(), torch.autocast("cuda", dtype or torch.float16, enabled=bool(dtype)):
            actual = census.step(model, inputs)
        assert error(actual[1], expected[1]) < (0.05 if dtype else 1e-5) and calls == {(heads, padded, not padded)}


@pytest.mark.parametrize(("width", "heads"), [(8, 2), (264, 4)])
def test_a_cpu_takes_packed_rows_with_the_keys_as_they_are_unless_the_heads_are_too_wide(calls, width, heads):
    stock = tiny_llama(head_dim=width)
    expected, model = one_by_one(stock), fuse(copy.deepcopy(stock))
    model(**packed())
    calls.clear()
    assert error(model(**packed()).loss, expected) < 1e-5 and calls == {(heads, True, False)}


@pytest.mark.parametrize("way", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["MistralForCausalLM", "EuroBertForMaskedLM"])
def test_repeating_the_keys_changes_no_result(monkeypatch, name, way):
    monkeypatch.setattr(function, "WIDEST_GROUPED_HEAD", 0)
    stock = toys.toy(name, "sdpa", depth=1, num_key_value_heads=1, sliding_window=None)
    model = fuse(copy.deepcopy(stock))
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    else:
        torch.compiler.reset()
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert gap(*(census.step(each, toys.inputs(stock)) for each in (model, stock))) < 1e-5


def test_an_option_that_sdpa_lacks_is_left_to_transformers():
    query, key = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)
    layer, options = tiny_llama().model.layers[0].self_attn, {"position_bias": torch.randn(1, 4, 5, 5)}
    actual, expected = (
        each(layer, query, key, key, None, **options)[0] for each in (function.attention, sdpa_attention_forward)
    )
    assert torch.equal(actual, expected) and not torch.equal(
        actual, function.attention(layer, query, key, key, None)[0]
    )


def test_rocm_takes_grouped_keys_only_without_a_mask(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    key = types.SimpleNamespace(shape=(1, 2, 5, 8), is_cuda=True)
    assert [function._takes_groups(key, key, mask) for mask in (None, torch.ones(1))] == [True, False]


def test_a_layer_that_attends_over_other_rows_than_the_masks_gets_no_documents():
    sizes = {"batch_size": 2, "q_length": 5, "kv_length": 5, "device": "cpu"}
    mask = function.DocumentMask(None, documents.buckets_of(np.array([1] * 128), 1, 128), sizes, None)
    assert mask.attend(*torch.randn(3, 4, 2, 5, 8), 0.0, None) is None


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_a_gpu_runs_grouped_queries_in_fp32_with_the_math_path_switched_off(padded):
    model = fuse(tiny_llama(hidden_size=64)).to("cuda")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert census.step(model, toys.inputs(model, padded, "cuda"))[1].isfinite().all()
