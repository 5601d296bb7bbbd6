"""The frameworks' settings that matter on several ranks. tests/support/rank_scripts.py runs these under torchrun."""

import copy
import importlib.util
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import fsdp2_prepare_model
from torch.distributed.fsdp import FSDPModule

from fastfeed import FastFeed, fuse
from fastfeed.integrations.accelerate import loader
from fastfeed.integrations.trainer import Seq2SeqTrainer
from tests.support import toys
from tests.support.lightning_runs import cpu_trainer, recording_module
from tests.support.oracles import error, gradients, numbered, numbers, shuffled, weights
from tests.support.trainers import DOCUMENTS, bert, build, gpt2, mean_over_targets, notices, trained

ONE_PROCESS = [shuffled(position, 12, 0, 0) for position in range(12)]


def feed(data, batch_size, **options):
    return FastFeed(data, batch_size, device="cpu", **options)


def eval_loss_is_the_mean_over_targets(folder):
    expected = pytest.approx(mean_over_targets(gpt2(), DOCUMENTS), rel=1e-5)
    for batch_size, layout in ((2, {}), (5, {}), (3, {"pack": True, "seq_len": 12})):
        trainer = build(folder, fuse(gpt2()), None, feed(DOCUMENTS, batch_size, **layout))
        assert trainer.evaluate()["eval_loss"] == expected
    model = bert(transformers.BertForSequenceClassification)
    table = {"input_ids": numbered(7), "labels": torch.arange(14.0).view(7, 2)}  # with no label that stands for "none"
    expected = pytest.approx(model(**table).loss.item(), rel=1e-5)
    assert build(folder, model, None, feed(table, 2)).evaluate()["eval_loss"] == expected


def seq2seq_trainer_predicts_each_row_once(folder):
    predicted = build(folder, gpt2(), kind=Seq2SeqTrainer).predict(feed(numbered(7), 2))
    assert predicted.label_ids.tolist() == numbered(7).tolist()


def split_batches_trains_as_one_process(folder, size):
    alone = gpt2()
    optimizer = torch.optim.SGD(alone.parameters(), 0.1)
    for batch in feed(DOCUMENTS, 6, world_size=1):
        alone(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    settings = {"accelerator_config": {"split_batches": True}}
    trainer = trained(folder, fuse(gpt2()), feed(DOCUMENTS, 6), settings=settings)
    assert error(weights(trainer.model), weights(alone)) < 1e-6
    with pytest.raises(ValueError, match=f"a multiple of {size}"):
        trained(folder, gpt2(), feed(DOCUMENTS, 5), settings=settings)


def rates(make_scheduler, epochs, **options):
    """The learning rate of each step, and the warnings."""
    accelerator = Accelerator(cpu=True, **options)
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
    data = feed(numbered(5 * accelerator.num_processes), 1)
    batches = loader(data, accelerator=accelerator)
    optimizer, scheduler = accelerator.prepare(optimizer, make_scheduler(optimizer, epochs * len(batches)))
    found = []
    with notices() as said:
        for _ in range(epochs):
            for _ in batches:
                found.append(scheduler.get_last_lr()[0])
                optimizer.step()
                scheduler.step()
    return found, said


def a_short_schedule_is_warned_of_and_the_cure_is_right(size):
    def linear(optimizer, steps):
        return transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)

    def own(optimizer, steps):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(1 - step / steps, 0))

    for make, epochs, words in ((linear, 1, "will end after"), (linear, size, "has ended"), (own, 2, "has ended")):
        _, said = rates(make, epochs)
        assert len(said) == 1 and words in said[0] and "accelerator.num_processes" in said[0], said
        found, said = rates(lambda optimizer, steps, make=make: make(optimizer, steps * size), epochs)
        assert said == [] and found == pytest.approx([1 - step / (5 * epochs) for step in range(5 * epochs)])
    _, said = rates(torch.optim.lr_scheduler.CosineAnnealingLR, 1)
    assert len(said) == 1 and "will end after" in said[0], said
    assert rates(linear, 1, step_scheduler_with_optimizer=False)[1] == []
    _, said = rates(linear, 1, dataloader_config=DataLoaderConfiguration(split_batches=True))
    assert len(said) == 1 and "split_batches=True has no effect" in said[0]


def a_loader_without_its_accelerator_states_the_rule_once():
    Accelerator(cpu=True)
    batches = loader(feed(numbered(12), 1))
    with notices() as said:
        assert len([*batches, *batches]) == 12
    assert len(said) == 1 and "accelerator.num_processes" in said[0] and "accelerator=accelerator" in said[0], said


def tensor_parallel_ranks_share_a_batch(folder, size):
    """The layout is stated, and no model is sharded: what counts here is who gets which rows."""
    trainer = build(folder, gpt2(), feed(numbered(12), 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(tp_size=size))
        assert numbers(trainer.get_train_dataloader()) == ONE_PROCESS == numbers(loader(feed(numbered(12), 2)))
    trainer.model._tp_size = size  # sharded by transformers, unknown to accelerate
    with pytest.raises(ValueError, match=f"rank=args.process_index // {size}"):
        trainer.get_train_dataloader()
    trainer.train_dataset = feed(numbered(12), 2, rank=trainer.args.process_index // size, world_size=1)
    assert numbers(trainer.get_train_dataloader()) == ONE_PROCESS


class InAThread:
    """Draws a feed's batches in another thread, as a user's own prefetcher does."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        with ThreadPoolExecutor(1) as pool:
            yield from pool.submit(list, self.batches).result()


def lightnings_tensor_parallel_ranks_share_a_batch(size):
    import lightning.pytorch as package

    for batches in (feed(numbered(12), 2), InAThread(feed(numbered(12), 2))):
        strategy = package.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=size)
        trainer = cpu_trainer(package, devices=size, strategy=strategy, max_epochs=1)
        module = recording_module(package)
        with notices() as said:
            trainer.fit(module, batches)
        assert module.seen == ONE_PROCESS and said == []


def a_feed_warns_once_outside_lightnings_tensor_parallel_run(size):
    with notices() as said:
        assert numbers(feed(numbered(12), 2, rank=0, world_size=1)) == ONE_PROCESS
    assert said == []
    with notices() as said:
        assert len(numbers(feed(numbered(12), 2))) == 12 // size
    assert len(said) == 1 and "rank and world_size" in said[0], said


def accelerates_fsdp2_reaches_the_fused_head(size):
    """An Accelerator takes FSDP only on GPUs, so this calls the function with which it shards."""
    mesh = torch.distributed.init_device_mesh("cpu", (size,), mesh_dim_names=("dp_shard",))
    [batch] = feed(DOCUMENTS, 8, pack=True, seq_len=16, world_size=1)
    for is_tied in (False, True):
        unfused = toys.toy("Qwen2ForCausalLM", tie_word_embeddings=is_tied)
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            reshard_after_forward=True,
            sync_module_states=False,
        )
        accelerator = SimpleNamespace(
            state=SimpleNamespace(fsdp_plugin=plugin),
            torch_device_mesh=mesh,
            parallelism_config=SimpleNamespace(fsdp_dim_names=["dp_shard"]),
            mixed_precision="no",
            is_main_process=True,
            device=torch.device("cpu"),
        )
        model = fsdp2_prepare_model(accelerator, fuse(copy.deepcopy(unfused)))
        for each in (model, unfused, model, unfused):
            each(**batch).loss.backward()
        assert isinstance(model.lm_head, FSDPModule) and "one op with lm_head" in repr(model)
        assert error(torch.cat([p.grad.full_tensor().flatten() for p in model.parameters()]), gradients(unfused)) < 1e-5


def check(folder, size):
    eval_loss_is_the_mean_over_targets(folder)
    seq2seq_trainer_predicts_each_row_once(folder)
    split_batches_trains_as_one_process(folder, size)
    if size == 2:
        a_short_schedule_is_warned_of_and_the_cure_is_right(size)
        a_loader_without_its_accelerator_states_the_rule_once()
        tensor_parallel_ranks_share_a_batch(folder, size)
        accelerates_fsdp2_reaches_the_fused_head(size)
        if importlib.util.find_spec("lightning"):
            lightnings_tensor_parallel_ranks_share_a_batch(size)
            a_feed_warns_once_outside_lightnings_tensor_parallel_run(size)
