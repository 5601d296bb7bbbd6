"""Each test fails when torch moves a name that fastfeed/upstream/torch.py uses."""

import functools
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules import module as every_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from fastfeed.upstream import torch as names

HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"


def test_a_module_keeps_its_parts_under_these_keys():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    state = vars(module[0])
    assert list(vars(module)[names.CHILDREN]) == ["0"]
    assert list(state[names.PARAMETERS]) == ["weight", "bias"] and "running_mean" in state[names.BUFFERS]


def test_these_are_all_the_ways_to_hook_a_call():
    ways = {name for name in vars(every_module) if name.startswith("register_module_") and "ward_" in name}
    assert ways == {f"register_module_{kind}" for kind in (*HOOKS, "backward_hook")}


@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.parametrize("is_global", [False, True])
def test_each_kind_of_hook_is_found(kind, is_global):
    module = torch.nn.Identity()
    register = getattr(every_module, f"register_module_{kind}") if is_global else getattr(module, f"register_{kind}")
    with register(print):
        assert names.hooks_of(module) == [print] and not names.calls_only_forward(module)
    assert names.hooks_of(module) == [] and names.calls_only_forward(module)


def test_a_compiled_module_is_noticed_and_unwrapped():
    module = torch.nn.Identity()
    assert names.uncompiled(torch.compile(module, backend="eager")) is module is names.uncompiled(module)
    module.compile(backend="eager")
    assert not names.calls_only_forward(module)


def test_hooks_are_removed_without_a_trace():
    module = torch.nn.Identity()
    module.register_forward_pre_hook(print, with_kwargs=True)
    names.remove_pre_hook(module, print)
    with every_module.register_module_forward_hook(print, with_kwargs=True) as handle:
        names.forget_global_hook(handle)
    assert vars(module) == vars(torch.nn.Identity()) and names.calls_only_forward(module)


def test_an_edit_in_place_is_noticed():
    tensor = torch.empty(2)
    assert not names.was_edited(tensor) and names.was_edited(tensor[:1].zero_())


def test_backward_and_transforms_are_noticed():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(names.is_in_backward()))
    leaf.backward()
    torch.vmap(lambda row: seen.append(names.is_in_func_transform()) or row)(leaf)
    assert seen == [True, True] and not names.is_in_backward() and not names.is_in_func_transform()


def test_a_scaler_that_has_scaled_or_loaded_is_in_use():
    fresh, scaled, loaded = (torch.amp.GradScaler("cpu") for _ in range(3))
    scaled.scale(torch.ones(()))
    loaded.load_state_dict(fresh.state_dict() | {"_growth_tracker": 3})
    assert [names.is_unused(each) for each in (fresh, scaled, loaded)] == [True, False, False]


def test_a_group_gives_its_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=77))
    try:
        assert names.timeout_of(dist.group.WORLD) == timedelta(seconds=77)
    finally:
        dist.destroy_process_group()
    assert names.timeout_of(object()) == dist.default_pg_timeout


def test_the_flash_ops_take_their_operands_in_this_order():
    def arguments(op):
        return [each.name for each in op.default._schema.arguments]

    shared = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    forward, backward = (
        arguments(torch.ops.aten._flash_attention_forward),
        arguments(torch.ops.aten._flash_attention_backward),
    )
    assert forward[:10] == ["query", "key", "value", *shared, "return_debug_mask"]
    assert backward[:14] == ["grad_out", "query", "key", "value", "out", "logsumexp", *shared, "rng_state", "unused"]
    assert {"scale", "window_size_left", "window_size_right"} <= {*forward} & {*backward}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_has_its_linear_op():
    inputs, weight = torch.randn(2, 3, 4)
    assert names.has_onednn_linear() and torch.allclose(
        names.onednn_linear(inputs, weight), inputs @ weight.T, atol=1e-5
    )


def test_global_hooks_and_those_on_saved_tensors_are_found():
    with every_module.register_module_forward_hook(print), torch.autograd.graph.save_on_cpu():
        assert names.global_hooks() == [print] and names.has_saved_tensors_hooks()
    assert names.global_hooks() == [] and not names.has_saved_tensors_hooks()


def test_a_move_has_this_name():
    moves = []
    kind = type("Watched", (torch.nn.Module,), {names.MOVE: lambda self, move: moves.append(move)})
    torch.nn.Sequential(kind()).half().to("cpu")
    assert len(moves) == 2


def test_many_tensors_are_copied_and_cast_at_once():
    targets = [torch.zeros(2), torch.zeros(1)]
    names.copy_all(targets, [torch.ones(2).half(), torch.ones(1).half()])
    names.add_all(targets, targets)
    assert torch.cat(targets).tolist() == [2, 2, 2]


def test_a_backward_that_skips_some_leaves_is_noticed():
    seen, leaf = [], torch.ones(1, requires_grad=True)
    (loss := 2 * leaf).grad_fn.register_hook(lambda *_: seen.append(names.is_plain_backward()))
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True, inputs=[leaf])
    torch.autograd.grad(loss, leaf)
    assert seen == [True, False, False]


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_each_kind_of_hook_on_a_gradient_is_found(kind):
    leaf = torch.ones(1, requires_grad=True)
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    with getattr(leaf, kind)(print), node.register_prehook(print):
        assert names.has_gradient_hooks([leaf]) and names.has_pre_hook(node)
    assert not names.has_gradient_hooks([leaf]) and not names.has_pre_hook(node)


def test_a_borrowed_tensor_shares_memory_counts_its_views_and_keeps_its_owner():
    memory, owner = torch.arange(12.0).view(3, 4), set()
    alias, is_alive = names.borrowed(memory[1:].T, owner), weakref.ref(owner)
    storages = [names.storage_id(alias)]
    [before] = names.uses_of(storages)
    view = alias.detach()
    assert names.uses_of(storages) == [before + 1] and storages != [names.storage_id(memory)]
    del alias, owner
    memory += 1
    assert torch.equal(view, memory[1:].T) and is_alive() is not None
    del view
    assert is_alive() is None


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build")
def test_the_allocator_can_be_told_that_a_capture_is_over():
    assert callable(torch._C._cuda_endAllocateToPool) and callable(torch._C._cuda_releasePool)


def test_both_kinds_of_mode_are_found_and_a_default_device_is_none():
    with torch.device("cpu"):
        assert names.active_modes() == []
        with torch.overrides.BaseTorchFunctionMode(), FlopCounterMode(display=False):
            assert len(names.active_modes()) == 2


def test_a_grad_scaler_hands_its_scale_and_verdict_to_the_step():
    class Noting(names.UnscalesInStep, torch.optim.SGD):
        def step(self):
            self.given = self.scaling_on(torch.device("cpu"))

    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer := Noting([weight]))
    assert optimizer.given == [8, 1] and optimizer.scaling_on(torch.device("cpu")) == [None, None]


def test_a_selective_checkpoint_is_noticed_and_can_be_left():
    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    seen = []

    def block(x):
        seen.append(names.is_in_selective_checkpoint())
        with names.outside_selective_checkpoint():
            assert not names.active_modes()
        return x.sin()

    for options in ({}, {"context_fn": selective}):
        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False, **options).backward()
    assert seen == [False, False, True, True] and not names.is_in_selective_checkpoint()
