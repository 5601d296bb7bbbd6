"""CUDA graphs under the frameworks. Each run is held against the same one without them."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from fastfeed import FastFeed
from tests.support.graph_runs import DROPOUT, chats, gpt2, llama, replays, same_as_eager, whisper
from tests.support.oracles import IGNORE, weights
from tests.support.processes import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.model]


def feed(device, count=24):
    return FastFeed(chats(count), 2, seq_len=16, pack=True, drop_last=True, device=device)


@pytest.fixture
def device(gpu, monkeypatch):
    """The frameworks take the first GPU, and accelerate remembers its choices for the process."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(True)
    yield torch.device("cuda", 0)
    state.AcceleratorState._reset_state(True)


def test_trainer_replays_between_its_evaluations(device, tmp_path):
    from tests.support import trainers

    def loop(model):
        start = weights(model)
        settings = {"use_cpu": False, "bf16": True, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
        settings |= {"eval_strategy": "steps", "eval_steps": 2, "gradient_checkpointing": True}
        trainer = trainers.build(tmp_path, model, feed(device), feed(device, 8), settings=settings)
        trainer.train()
        return [weights(model) - start, torch.tensor(trainer.evaluate()["eval_loss"])]

    run = same_as_eager(gpt2(**DROPOUT), device, loop, 2e-2)
    assert run.replays == len(feed(device)) - 2 and run.said == []


def under_trainer(folder, device, rows, collator):
    from tests.support import trainers

    def loop(model):
        start = weights(model)
        data = FastFeed(rows, 2, collate_fn=collator, device=device)
        trainers.build(folder, model, data, settings={"use_cpu": False}, data_collator=collator).train()
        return [weights(model) - start]

    return loop


def test_trainer_replays_a_bert_classifier_on_padded_batches(device, tmp_path):
    from tests.support import trainers

    rows = [{"input_ids": ids, "label": len(ids) % 2} for ids in chats(15, 17, 30)["input_ids"]]
    loop = under_trainer(tmp_path, device, rows, transformers.DataCollatorWithPadding(trainers.words()))
    run = same_as_eager(trainers.bert(transformers.BertForSequenceClassification), device, loop, 1e-3, None)
    assert run.replays == 8 - 3  # the first step changes the config


def test_trainer_replays_whispers_encoder_and_decoder(device, tmp_path):
    def collate(rows):
        labels = pad_sequence([torch.tensor(row["labels"]) for row in rows], batch_first=True, padding_value=IGNORE)
        return {"input_features": torch.stack([row["input_features"] for row in rows]), "labels": labels}

    rows = [{"input_features": torch.randn(8, 20), "labels": ids} for ids in chats(11, 9, 16)["input_ids"]]
    run = same_as_eager(whisper(), device, under_trainer(tmp_path, device, rows, collate), 1e-3, None)
    assert run.replays == 2 * (6 - 2)


def test_trls_trainer_replays_its_padded_and_checkpointed_batches_by_one_import(device, tmp_path):
    trl = pytest.importorskip("trl")
    from fastfeed.integrations.trl import SFTTrainer
    from tests.support import trl_runs

    records = [{"input_ids": ids} for ids in chats(23, 17, 32)["input_ids"]]
    runs = []
    for kind in (SFTTrainer, trl.SFTTrainer):
        args = trl_runs.config(tmp_path, use_cpu=False, bf16=True)
        model = trl_runs.llama(num_hidden_layers=1)
        trainer = trl_runs.build(kind, model, args, trl_runs.dataset(records), peft_config=trl_runs.lora())
        runs.append((*trl_runs.run(trainer), replays(trainer.model)))
    assert args.gradient_checkpointing and [each[-1] for each in runs] == [6 - 2, 0]
    trl_runs.assert_same(*runs, tolerance=3e-2)


def test_accelerate_replays_under_its_mixed_precision(device):
    from accelerate import Accelerator

    from fastfeed.integrations.accelerate import loader

    def loop(model):
        start, accelerator = weights(model), Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, batches = accelerator.prepare(model, optimizer, loader(feed(device)))
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss / 64)
                optimizer.step()
                optimizer.zero_grad()
        return [weights(model) - start]

    run = same_as_eager(llama(), device, loop, 1e-2)
    assert run.replays == len(feed(device)) - 2 and run.said == []


def test_lightning_replays_and_frees_the_graphs_when_it_moves_the_model_back(device):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def validation_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def loop(model):
        start = weights(model).cpu()
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
        trainer = lightning.Trainer(accelerator="cuda", devices=1, max_epochs=2, accumulate_grad_batches=2, **quiet)
        trainer.fit(Module(model), feed(device, 20), feed(device, 8))
        return [weights(model) - start]

    run = same_as_eager(llama(), device, loop)
    assert run.replays == 2 * len(feed(device, 20)) - 2 and run.said == [] and "0 held" in repr(run.model)


@pytest.mark.parametrize(
    "kind", [pytest.param("simulated", marks=pytest.mark.kernels), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_ddp_averages_replayed_gradients_and_heeds_no_sync(kind):
    torchrun(2, "-m", "tests.support.graph_ranks", kind, gpus="0" * (kind == "cuda"))


@pytest.mark.parametrize("shards_layers", [False, True])
def test_fsdp_runs_eagerly_with_one_warning(monkeypatch, shards_layers):
    """The simulator cannot run FSDP, so the CPU passes for a GPU."""
    from torch.distributed.fsdp import fully_shard

    def loop(model):
        mesh = dist.init_device_mesh("cpu", (1,))
        for module in [*model.model.layers[:shards_layers], model]:
            fully_shard(module, mesh=mesh)
        for batch in feed("cpu"):
            model(**batch).loss.backward()
        return [weight.grad.full_tensor() for weight in model.parameters()]

    monkeypatch.setattr("fastfeed.models.graphs.obstacles.suits", lambda device: True)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        run = same_as_eager(llama(), "cpu", loop)
    finally:
        dist.destroy_process_group()
    assert run.replays == 0 and len(run.said) == 1 and "FSDP" in run.said[0]
