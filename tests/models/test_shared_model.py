"""Threads and hooks find a fused model as they would the unmodified one, also in the middle of a call."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules import module as every_module

from fastfeed import FastFeed, fuse, watch
from tests.support import census, toys
from tests.support.oracles import error, gap, no_warnings, tiny_llama

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore::FutureWarning")]


def batches():
    return list(FastFeed(torch.randint(3, 99, (8, 16)), 4, device="cpu"))


@pytest.mark.parametrize("with_gradients", [False, True])
def test_two_threads_that_are_inside_one_model_at_once_each_get_their_own_loss(with_gradients):
    stock, both_inside = tiny_llama().eval(), threading.Barrier(2, timeout=60)
    model, given = fuse(copy.deepcopy(stock)), batches()
    head = model.lm_head

    def meet(*_):
        both_inside.wait()
        assert model.lm_head is head

    def score(batch):
        with torch.set_grad_enabled(with_gradients):
            return model(**batch).loss

    model.model.layers[0].register_forward_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        assert gap(pool.map(score, given), [stock(**batch).loss for batch in given]) < 1e-5
    assert model.lm_head is head


def test_a_hook_that_calls_the_head_gets_real_logits_and_its_own_targets():
    stock, (batch, _) = tiny_llama(), batches()
    own_targets = batch["input_ids"].roll(-2, 1).flatten()

    def step(model):
        kept = []

        def lens(module, args, hidden):
            logits = model.lm_head(hidden)
            kept.extend([logits, F.cross_entropy(logits.flatten(0, 1), own_targets)])

        model.model.layers[0].register_forward_hook(lens)
        loss = model(**batch).loss
        return *kept, loss, *torch.autograd.grad(loss + kept[1], list(model.parameters()))

    model = fuse(copy.deepcopy(stock))
    with no_warnings():
        assert gap(step(model), step(stock)) < 1e-5
    assert "one op with lm_head" in repr(model)


@pytest.mark.slow
def test_under_torch_compile_too_a_hook_that_calls_the_head_gets_its_own_targets():
    torch.compiler.reset()
    stock, (batch, _) = tiny_llama(num_hidden_layers=1), batches()
    own_targets, losses = batch["input_ids"].roll(-2, 1).flatten(), []
    model = fuse(copy.deepcopy(stock))
    for each in (model, stock):

        def lens(module, args, hidden, each=each):
            losses.append(F.cross_entropy(each.lm_head(hidden).flatten(0, 1), own_targets))

        each.model.layers[0].register_forward_hook(lens)
    with pytest.warns(UserWarning, match="compiled and has hooks"):
        actual = torch.compile(model, fullgraph=True, backend="aot_eager")(**batch).loss
    assert error(actual, stock(**batch).loss) < 1e-5 and error(*losses) < 1e-5


def test_two_threads_with_different_documents_each_get_their_own_masks():
    stock, both_inside = tiny_llama().eval(), threading.Barrier(2, timeout=60)
    model, groups = fuse(copy.deepcopy(stock)), (census.DOCUMENTS[:4], census.DOCUMENTS[3:])
    model(**census.packed())
    model.model.embed_tokens.register_forward_hook(lambda *_: [both_inside.wait(), None][1])
    with ThreadPoolExecutor(2) as pool:
        losses = list(pool.map(lambda documents: model(**census.packed(documents=documents)).loss, groups))
    assert gap(losses, [census.one_by_one(stock, documents) for documents in groups]) < 1e-5


def test_a_head_under_a_device_map_is_the_real_one_to_others_while_it_lends_its_weights():
    hooks = pytest.importorskip("accelerate.hooks")
    model, seen = fuse(tiny_llama()), []

    class Looking(hooks.ModelHook):
        def post_forward(self, module, output):
            seen.append(dict(vars(model.lm_head)))
            return output

    hooks.add_hook_to_module(model.lm_head, Looking())
    assert model(**batches()[0]).logits is None and "one op with lm_head" in repr(model)
    assert [state["_old_forward"] for state in seen] == [model.lm_head._old_forward]


def scaling(head, values):
    """A hook for every module, which scales the head's `values` of the hook's arguments."""

    def hook(module, *arguments):
        found = arguments[values]
        if module is head:
            return found * 5 if torch.is_tensor(found) else tuple(each * 5 for each in found)

    return hook


def on_the_class(name, head):
    stock = getattr(torch.nn.Linear, name)
    return mock.patch.object(torch.nn.Linear, name, lambda self, x: stock(self, x) * (5 if self is head else 1))


WAYS_AROUND_THE_HEAD = {
    "a global hook": lambda head: every_module.register_module_forward_hook(scaling(head, 1)),
    "a global pre-hook": lambda head: every_module.register_module_forward_pre_hook(scaling(head, 0)),
    "a global backward hook": lambda head: every_module.register_module_full_backward_hook(scaling(head, 0)),
    "a global backward pre-hook": lambda head: every_module.register_module_full_backward_pre_hook(scaling(head, 0)),
    "the class's forward": lambda head: on_the_class("forward", head),
    "the class's call": lambda head: on_the_class("__call__", head),
}


@pytest.mark.filterwarnings("ignore:.*backward hook", "ignore:For backward hooks")
@pytest.mark.parametrize("way", WAYS_AROUND_THE_HEAD)
def test_a_hook_or_patch_that_reaches_the_head_from_afar_takes_effect(way):
    stock = tiny_llama()
    model, arguments = fuse(copy.deepcopy(stock)), toys.inputs(stock)
    before = census.step(model, arguments)
    with WAYS_AROUND_THE_HEAD[way](stock.lm_head):
        expected = census.step(stock, arguments)
    with WAYS_AROUND_THE_HEAD[way](model.lm_head), pytest.warns(UserWarning, match="output layer is .* hooked"):
        assert gap(census.step(model, arguments), expected) < 1e-5
    assert error(before[1], expected[1]) > 0.1


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_the_hooks_of_watch_leave_the_loss_fused(name):
    model = fuse(toys.toy(name))
    for batch in watch([toys.inputs(model)] * 2):
        assert model(**batch).logits is None


def test_what_the_forward_stores_on_the_model_stays_there():
    model, (batch, _) = fuse(tiny_llama()), batches()
    noting = property(lambda self: setattr(self, "noted", 7) or self._modules["model"])
    with mock.patch.object(type(model), "model", noting, create=True):
        assert model(**batch).logits is None
    assert vars(model)["noted"] == 7 and "lm_head" not in vars(model)


def test_a_head_inside_layers_that_a_device_map_has_hooked_is_fused():
    hooks = pytest.importorskip("accelerate.hooks")
    stock = toys.toy("BertForMaskedLM")
    model, arguments = fuse(copy.deepcopy(stock)), toys.inputs(stock)
    for module in (model.cls, model.cls.predictions):
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    with no_warnings():
        assert gap(census.step(model, arguments), census.step(stock, arguments)) < 1e-5
    assert "one op with cls.predictions.decoder" in repr(model)
