"""The short batches that show whether a model keeps packed documents apart."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastfeed import FastFeed, fuse
from fastfeed.backends.fast_paths import differentiating
from fastfeed.models.packing import probe
from tests.support import toys
from tests.support.census import DOCUMENTS, one_by_one, packed
from tests.support.model_calls import copied
from tests.support.oracles import error, gradients, tiny_gpt2, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.parametrize("name", ["Bloom", "Mpt", "Mamba", "Mamba2", "Roberta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_mixes_documents_is_refused_and_the_cure_works(name, dtype):
    stock = toys.toy(f"{name}ForCausalLM")
    model = fuse(copy.deepcopy(stock)).to(dtype)
    for batch in (packed(), copied(packed())):
        with pytest.raises(ValueError, match=f"{name}ForCausalLM.*pack=False"):
            model(**batch)
    [batch] = FastFeed(DOCUMENTS, 8, device="cpu")
    assert error(model(**batch).loss, one_by_one(stock)) < (1e-5 if dtype == torch.float32 else 1e-2)
    assert model(**copied(batch), position_ids=torch.arange(12).expand(7, 12), use_cache=False).loss > 0


def test_the_probe_leaves_modes_random_numbers_and_autocasts_gradients_alone():
    stock = tiny_gpt2(resid_pdrop=0.3)
    stock.transformer.h[0].eval()
    model = fuse(copy.deepcopy(stock))
    for each in (model, stock):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            each(**packed()).loss.backward()
    assert error(gradients(model), gradients(stock)) < 0.05
    assert [module.training for module in model.modules()] == [module.training for module in stock.modules()]


def test_no_check_makes_another_thread_draw_its_random_numbers_again():
    drawn, cpu = [], torch.device("cpu")

    def draw(*_):
        with ThreadPoolExecutor(1) as loader:
            drawn.append(loader.submit(torch.rand, ()).result().item())

    model = fuse(tiny_gpt2())
    model.transformer.h[0].register_forward_pre_hook(draw)
    with differentiating(cpu):
        draw()
    model(**packed())
    assert len(set(drawn)) == len(drawn) > 2


def test_the_probe_gives_all_its_rows_to_one_attention_kernel(monkeypatch):
    """On a GPU, attention with a mask and without are two kernels, which round differently. Here, very differently."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def two_kernels(*operands, attn_mask=None, **options):
        return sdpa(*operands, attn_mask=attn_mask, **options) * (1 if attn_mask is None else 1.5)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", two_kernels)
    assert probe.fault_of_unmodified(tiny_gpt2(), torch.device("cpu")) is None
    assert fuse(tiny_gpt2())(**packed()).loss > 0


@pytest.mark.parametrize(("noise", "fault"), [(0.2, None), (2, probe.MISPLACES)])
def test_the_probe_does_not_take_the_last_bit_of_large_logits_for_a_fault(noise, fault):
    """Like GPT-2's, they lie near -100, where bf16 steps by 0.5."""
    table, offset = torch.randn(2, 101, 500)

    def run(input_ids, position_ids=None, **_):
        return (2 * table[input_ids] - 100 + (noise * offset[input_ids] if position_ids is None else 0)).bfloat16()

    assert probe.fault(tiny_gpt2(), run, torch.device("cpu")) == fault


def test_a_model_that_cannot_be_probed_is_refused():
    model = fuse(tiny_gpt2())
    model.transformer.h[0].register_forward_pre_hook(lambda module, args: None if module.training else 1 / 0)
    with pytest.raises(ValueError, match=r"could not be tried.*ZeroDivisionError.*pack=False"):
        model(**packed())


def test_on_a_cpu_positions_that_never_restart_start_no_probe():
    model, ids, calls = fuse(tiny_llama()), torch.tensor(DOCUMENTS[:1]), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    model(ids, labels=ids, position_ids=torch.arange(9)[None])
    assert calls == [1]
