"""The plan's memory: its weights are exact, and its bounds enclose the peak that the simulator counts."""

import gc

import pytest
import torch
from transformers import AutoModelForCausalLM, MistralConfig

from bench import models
from fastfeed import AdamW, FastFeed, fuse
from fastfeed.cli.settings import Settings
from fastfeed.cli.train.memory import Machine, ModelSizes, need_of
from fastfeed.cli.train.model import batch_loss, enable_checkpointing, load_model
from tests.support.runs import add_adapters

pytestmark = [pytest.mark.model, pytest.mark.slow]

MACHINE = Machine(torch.device("cuda"), torch.bfloat16, 80 << 30)


def counted_peak(config, settings):
    """Returns all that the GPU holds at the peak of a step, once the optimizer has its state."""
    from tests.gpusim.ledger import Ledger

    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(config, dtype=settings.weights_dtype(torch.bfloat16))
        model = add_adapters(base, settings.lora) if settings.lora else base
    ids = torch.randint(0, config.vocab_size, (settings.batch_size * settings.accumulate * (settings.seq_len + 1),))
    with Ledger() as ledger:
        model.to_empty(device="cuda").train()
        base.tie_weights()
        fuse(model, graphs=False)
        if settings.checkpointing:
            enable_checkpointing(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        moments = [torch.empty_like(parameter, dtype=torch.float32) for parameter in 2 * trained]  # AdamW's
        moments += [torch.empty_like(parameter) for parameter in trained if settings.bf16_weights]
        for parameter in trained if settings.accumulate > 1 else ():
            parameter.grad_dtype = torch.float32
        batches = list(FastFeed(ids, settings.batch_size, seq_len=settings.seq_len))
        gc.collect()
        ledger.peak = ledger.allocated
        for batch in batches[: settings.accumulate]:
            with torch.autocast("cuda", torch.bfloat16):
                loss = batch_loss(model, model, batch, 1)
            loss.backward()
        del moments
        return ledger.peak


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (models.config(models.GPT2, num_hidden_layers=4), Settings(16, 512)),
        (models.config(models.QWEN3, num_hidden_layers=2), Settings(1, 512, accumulate=2, bf16_weights=True)),
        (MistralConfig(num_hidden_layers=2), Settings(1, 2048, lora=16, checkpointing=True)),
    ],
    ids=["mostly activations", "mostly gradients", "LoRA with checkpointing"],
)
def test_the_counted_peak_lies_between_the_bounds(config, settings):
    need, counted = need_of(ModelSizes(config), settings, MACHINE), counted_peak(config, settings)
    assert need.least <= counted <= 1.05 * need.peak and need.peak < 1.5 * counted


@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"lora": 4, "four_bit": True}], ids=["whole", "LoRA", "4 bits"])
def test_the_weights_gradients_and_optimizer_take_what_is_predicted(tmp_path, options):
    config = models.config(models.SMOLLM2, num_hidden_layers=1, vocab_size=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    settings, cpu = Settings(1, 8, model=str(tmp_path), **options), torch.device("cpu")
    model = load_model(settings, cpu)
    model = add_adapters(model, settings.lora) if settings.lora else model
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, ids = AdamW(trained), torch.arange(8)[None]
    model.train()(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()

    need = need_of(ModelSizes(config), settings, Machine(cpu, torch.float32, MACHINE.free))
    states = [weight.quant_state for weight in model.parameters() if hasattr(weight, "quant_state")]
    scales = sum(each.absmax.nbytes + each.state2.absmax.nbytes for each in states)
    assert need.weights - scales == pytest.approx(sum(weight.nbytes for weight in model.parameters()), abs=scales / 100)
    assert need.gradients == sum(weight.grad.nbytes for weight in trained)
    assert need.optimizer == sum(
        each[name].nbytes for each in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")
    )
