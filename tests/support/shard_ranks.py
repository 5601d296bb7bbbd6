"""What each rank does in test_sharding.py. A failed assertion fails that test."""

import contextlib
import copy
import os

import peft  # noqa: F401, since the forks then need not import it
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRMSNorm

from fastfeed import fuse
from fastfeed.cli import distributed, sharding
from fastfeed.cli.settings import Settings
from fastfeed.models.linear import gradients, merged
from fastfeed.optim.sharded import is_sharded
from tests.support import crash_script
from tests.support.forked_ranks import command
from tests.support.oracles import error, swapped_layers_on_the_cpu, tiny_llama


def never_whole(*words):
    """Runs a command in which attention, for whatever purpose, finds a sharded model with one block gathered."""
    models, gathered = [], []
    shard, attend = sharding.shard, F.scaled_dot_product_attention

    def counting(*args, **kwargs):
        mlps = [module for module in models[0].modules() if hasattr(module, "up_proj")]
        gathered.append(sum(not is_sharded(each.up_proj.weight) for each in mlps))
        return attend(*args, **kwargs)

    sharding.shard = lambda model, *rest: models.append(model) or shard(model, *rest)
    F.scaled_dot_product_attention = counting
    result = command(*words)
    assert set(gathered) == {1}, result
    return result


def with_no_copy_of_a_block(*words):
    """Runs a command in which each block's weight is multiplied in the dtype that it was gathered in."""
    dtypes, linear = set(), F.linear

    def noting(x, weight, bias=None):
        result = linear(x, weight, bias)
        if len(weight) != 257:  # the head is in no block
            dtypes.add((weight.dtype, result.dtype))
        return result

    F.linear = noting
    result = command(*words)
    assert len(dtypes) == 1 and all(gathered == used != torch.float32 for gathered, used in dtypes), (dtypes, result)
    return result


def with_a_norm_in_fp32(*words):
    """As some families have, though FSDP2 takes only one dtype of trained weights. All gradients add up in fp32."""
    dtypes = set()
    register_optimizer_step_pre_hook(
        lambda optimizer, *_: dtypes.update(each.grad.dtype for each in optimizer.param_groups[0]["params"])
    )
    LlamaForCausalLM._keep_in_fp32_modules_strict = ["input_layernorm"]
    forward = LlamaRMSNorm.forward
    LlamaRMSNorm.forward = lambda self, hidden: forward(self, hidden).to(hidden.dtype)
    result = command(*words)
    assert dtypes == {torch.float32}, result
    return result


def killed_at_rename(count, to, *words):
    if os.environ["RANK"] == "0":
        crash_script.kill_at_rename(int(count), to)
    return command(*words)


def with_a_full_disk_on_rank_one(*words):
    if os.environ["RANK"] == "1":
        crash_script.limit_files(20_000, False)
    return command(*words)


def fused_layers_accumulate():
    """Against the unmodified model, which takes all ranks' batches in one process."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    start, ids = tiny_llama(), torch.randint(101, (2, 3, 2, 1, 9))  # steps, batches, ranks, rows, tokens
    added, matmul = [], gradients.matmul
    gradients.matmul = lambda *args, add=False: added.append(add) or matmul(*args, add=add)

    def train(model, ranks, without_sync=contextlib.nullcontext):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batches in ids:
            for at, batch in enumerate(batches[:, ranks, 0], 1):
                with without_sync() if at < len(batches) else contextlib.nullcontext():
                    model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        whole = [each.full_tensor() if is_sharded(each) else each for each in model.parameters()]
        return torch.cat([(new - old).flatten() for new, old in zip(whole, start.parameters(), strict=True)])

    @contextlib.contextmanager
    def without_scattering():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    expected, own = train(copy.deepcopy(start), [0, 1]), [dist.get_rank()]
    with swapped_layers_on_the_cpu():
        for way in ("DDP", contextlib.nullcontext, without_scattering):
            model = fuse(copy.deepcopy(start))
            mlp = model.model.layers[0].mlp
            assert merged.buffer_of([mlp.gate_proj.weight, mlp.up_proj.weight]) is not None
            added.clear()
            if way == "DDP":
                replica = torch.nn.parallel.DistributedDataParallel(model)
                change = train(replica, own, replica.no_sync)
            else:
                sharding.shard(model, Settings(), torch.device("cpu"))
                change = train(model, own, way)
            assert error(change, expected) < 1e-4, way
            assert added and any(added) == (way is not contextlib.nullcontext), way
    dist.destroy_process_group()


def average_with_skipped_layers():
    """Each rank has skipped another of three weights, and both the last. Returns the averaged gradients."""
    weights = [torch.nn.Parameter(torch.zeros(())) for _ in range(3)]
    with distributed.joined(torch.device("cpu")) as ranks:
        weights[ranks.rank].grad = torch.tensor(2.0 + 2 * ranks.rank)
        ranks.average(weights)
    return [None if each.grad is None else float(each.grad) for each in weights]
