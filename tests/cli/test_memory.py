"""The memory that `fastfeed train` predicts, against the peak that the ledger counts."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, MistralConfig

from bench import models
from fastfeed import FastFeed, fuse
from fastfeed.cli.fit.machine import Machine
from fastfeed.cli.fit.memory import need_of
from fastfeed.cli.fit.sizes import sizes_of
from fastfeed.cli.train import lora
from fastfeed.cli.train.model import batch_loss, load_model, save_memory
from fastfeed.cli.train.settings import Settings

pytestmark = [pytest.mark.model, pytest.mark.kernels, pytest.mark.slow]

MACHINE = Machine(torch.device("cuda"), torch.bfloat16, 80 << 30, folds=True)
TOLERANCE = 0.15


def counted_peak(config, settings):
    """All that the GPU holds at the peak of a step, once the optimizer has its state."""
    from tests.gpusim.ledger import Ledger

    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=settings.weights_dtype(torch.bfloat16))
        model = lora.add_adapters(base, settings.lora, 0) if settings.lora else base
    steps = 4 if settings.graphs else 1  # the third is captured
    rows = torch.randint(
        0, config.vocab_size, (steps * settings.batch_size * settings.accumulate, settings.seq_len + 1)
    )
    with Ledger() as card:
        model.to_empty(device="cuda").train()
        base.tie_weights()
        fuse(model, graphs=settings.graphs)
        if settings.checkpointing:
            save_memory(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        moments = [torch.empty_like(parameter, dtype=torch.float32) for parameter in 2 * trained]  # AdamW's
        moments += [torch.empty_like(parameter) for parameter in trained if settings.bf16_weights]
        for parameter in trained if settings.accumulate > 1 else ():
            parameter.grad_dtype = torch.float32
        batches = list(FastFeed(rows.flatten(), settings.batch_size, seq_len=settings.seq_len))
        gc.collect()
        card.peak = card.allocated
        for step in range(steps):
            for batch in batches[step * settings.accumulate :][: settings.accumulate]:
                with torch.autocast("cuda", torch.bfloat16):
                    loss = batch_loss(model, model, batch, 1)
                loss.backward()
            model.zero_grad()
        assert bool(card.replays) == bool(settings.graphs)
        del moments
        return card.peak


def assert_predicted(config, settings):
    predicted = need_of(sizes_of(config), settings, MACHINE).peak
    assert predicted == pytest.approx(counted_peak(config, settings), rel=TOLERANCE)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "checkpointed"])
@pytest.mark.parametrize("rank", [None, 16], ids=["whole", "LoRA"])
@pytest.mark.parametrize("name", models.SHAPES)
def test_the_prediction_is_within_15_percent_of_the_counted_peak(name, rank, checkpointing):
    assert_predicted(models.config(name), Settings(16, 512, lora=rank, checkpointing=checkpointing))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", [models.GPT2, models.SMOLLM2])
def test_so_it_is_for_one_row_where_the_gradients_decide(name, accumulate):
    assert_predicted(models.config(name), Settings(1, 512, accumulate=accumulate))


@pytest.mark.parametrize(("rows", "accumulate"), [(16, 1), (1, 1), (1, 2)])
def test_so_it_is_for_weights_in_bf16(rows, accumulate):
    assert_predicted(models.config(models.SMOLLM2), Settings(rows, 512, accumulate=accumulate, bf16_weights=True))


@pytest.mark.parametrize("options", [{}, {"lora": 16, "checkpointing": True}], ids=["whole", "LoRA"])
def test_so_it_is_with_graphs(options):
    assert_predicted(models.config(models.GPT2, num_hidden_layers=4), Settings(2, 512, graphs=True, **options))


def test_so_it_is_for_wide_layers_and_a_head_of_its_own():
    assert_predicted(MistralConfig(num_hidden_layers=2), Settings(1, 2048, lora=16, checkpointing=True))


def test_the_weights_in_4_bits_take_what_is_predicted(tmp_path):
    config = models.config(models.SMOLLM2, num_hidden_layers=2, vocab_size=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    settings, cpu = Settings(1, 8, model=str(tmp_path), lora=4, four_bit=True), torch.device("cpu")
    weights = list(load_model(settings, cpu).parameters())
    states = [weight.quant_state for weight in weights if hasattr(weight, "quant_state")]
    held = sum(each.nbytes for each in weights) + sum(each.absmax.nbytes + each.state2.absmax.nbytes for each in states)
    predicted = need_of(sizes_of(config), settings, Machine(cpu, torch.float32, MACHINE.free)).weights
    assert predicted == pytest.approx(held, rel=0.005)
