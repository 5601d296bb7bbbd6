"""What each process does under torchrun in test_distributed.py. A failed assertion fails that test.

Starting the ranks takes longer than any check, so all the checks share one start.
"""

import copy
import gc
import importlib.util
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fastfeed import FastFeed, fuse
from tests.support import framework_runs, optimizer_ranks, toys
from tests.support.oracles import error, numbered, numbers, shuffled, tiny_gpt2, weights

DOCUMENTS = [[(3 * n + k) % 100 for k in range(2 + n * 5 % 11)] for n in range(13)]  # the last step has filler


def train(model, feed, size):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        for batch in feed:
            targets = (batch["shift_labels"] != -100).sum()
            if size > 1:
                dist.all_reduce(targets)
            model(**batch, num_items_in_batch=targets / size).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def sharded(model, **options):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def weights_equal_one_process(size):
    torch.manual_seed(0)
    start = tiny_gpt2()
    for options in ({}, {"pack": True, "seq_len": 12}):
        train(alone := copy.deepcopy(start), FastFeed(DOCUMENTS, 2 * size, world_size=1, device="cpu", **options), 1)
        assert error(weights(alone), weights(start)) > 0.01
        for wrap in (torch.nn.parallel.DistributedDataParallel, sharded):
            train(model := wrap(fuse(copy.deepcopy(start))), FastFeed(DOCUMENTS, 2, device="cpu", **options), size)
            whole = [p.full_tensor() if wrap is sharded else p for p in model.parameters()]
            assert error(torch.cat([p.flatten() for p in whole]), weights(alone)) < 1e-5


def a_head_that_is_sharded_alone_is_fused(size):
    """Its weights are freed as soon as it returns. The documents are packed, so the probe runs under FSDP too."""
    start = toys.toy("Qwen2ForCausalLM")
    options = {"pack": True, "seq_len": 12, "device": "cpu"}
    train(alone := copy.deepcopy(start), FastFeed(DOCUMENTS, 2 * size, world_size=1, **options), 1)
    model = fuse(start)
    mesh = dist.init_device_mesh("cpu", (size,))
    for part in (*model.model.layers, model.lm_head, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    train(model, FastFeed(DOCUMENTS, 2, **options), size)
    assert error(torch.cat([p.full_tensor().flatten() for p in model.parameters()]), weights(alone)) < 1e-5
    assert "one op with lm_head" in repr(model)


def mixed_precision_does_not_round_the_count():
    model = sharded(fuse(tiny_gpt2()), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    ids = numbered(2)
    with torch.no_grad():
        total, mean = (model(ids, labels=ids, num_items_in_batch=items).loss for items in (1, torch.tensor(258.5)))
    assert error(mean, total / 258.5) < 1e-6


def disagreement_is_an_error(rank):
    odd = rank == 1
    for name, options in {
        "seed": {"seed": int(odd)},
        "data": {"tokens": numbered(8) + odd},
        "batch_size": {"batch_size": 1 + odd},
    }.items():
        with pytest.raises(ValueError, match=f"disagree on {name}"):
            next(iter(FastFeed(**{"tokens": numbered(8), "batch_size": 1} | options)))
    peeked = FastFeed(numbered(12), 1)
    next(iter(peeked)) if odd else list(peeked)  # a look at one batch on one rank puts it an epoch ahead
    with pytest.raises(ValueError, match="where the last pass ended"):
        list(peeked)
    if rank == 0:  # last, since the meetings are out of step from here on
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        with pytest.raises(ValueError, match=r"within 0:00:01.*world_size=1"):
            next(iter(FastFeed(numbered(8), 1)))
        dist.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
        assert len(list(FastFeed(numbered(8), 1, world_size=1))) == 8


def a_sampler_is_shared_only_if_all_ranks_draw_alike(rank, size):
    def sampler(seed):
        return torch.utils.data.RandomSampler(range(12), generator=torch.Generator().manual_seed(seed))

    assert numbers(FastFeed(numbered(12), 1, sampler=sampler(1), device="cpu")) == list(sampler(1))[rank::size]
    with pytest.raises(ValueError, match=r"disagree on a checksum of the first indices.*world_size=1"):
        next(iter(FastFeed(numbered(12), 1, sampler=sampler(rank))))
    own = torch.utils.data.DistributedSampler(range(12))
    assert numbers(FastFeed(numbered(12), 2, sampler=own, device="cpu")) == list(own)


def under_the_frameworks(folder, rank, size):
    from tests.support import rank_settings, stream_ranks

    if size == 2 and importlib.util.find_spec("trl"):
        from tests.support import trl_ranks

        gc.freeze()
        trl_ranks.check(folder)
    gc.freeze()  # as in tests/integrations/conftest.py
    if size == 2:
        stream_ranks.check(folder)
        for check in framework_runs.available():
            check(f"{folder}/{check.__name__}", rank, size)
    rank_settings.check(folder, size)


def main(folder):
    with pytest.MonkeyPatch.context() as patch:  # as under mp.spawn, where nothing tells of ranks beforehand
        patch.delenv("WORLD_SIZE")
        early = FastFeed(numbered(12), 1, device="cpu")
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    assert numbers(early) == [shuffled(position, 12, 0, 0) for position in range(rank, 12, size)]
    weights_equal_one_process(size)
    if size == 2:
        a_head_that_is_sharded_alone_is_fused(size)
        mixed_precision_does_not_round_the_count()
        optimizer_ranks.check()
    if importlib.util.find_spec("accelerate"):
        under_the_frameworks(folder, rank, size)
    a_sampler_is_shared_only_if_all_ranks_draw_alike(rank, size)
    disagreement_is_an_error(rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # as in examples/with_torchrun.py
