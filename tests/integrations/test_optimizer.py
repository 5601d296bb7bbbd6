"""fastfeed.AdamW under Trainer, accelerate and Lightning. tests/support/optimizer_ranks.py has DDP and FSDP2."""

import pytest
import torch
import transformers

from fastfeed import AdamW
from fastfeed.integrations.trainer import Trainer
from tests.support import trainers
from tests.support.lightning_runs import LIGHTNINGS_ADVICE
from tests.support.oracles import error, weights
from tests.support.trainers import IN_ORDER, RECORDS, feed, gpt2, trained

DEFAULT = IN_ORDER | {"optim": "adamw_torch_fused", "learning_rate": 1e-2, "weight_decay": 0.1, "logging_steps": 1}
DEFAULT |= {"adam_epsilon": 1e-4, "adam_beta2": 0.9}  # a larger epsilon also shows a wrong clipping


def optimizer_of(trainer):
    return trainer.optimizer.optimizer


def norms(trainer):
    return [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def note_the_norm(callback, *_, model, **__):
    callback.norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])


@pytest.mark.model
@pytest.mark.parametrize("limit", [0, 0.1])
def test_trainers_default_is_fastfeeds_with_the_same_weights_and_logs(tmp_path, limit):
    settings = DEFAULT | {"max_grad_norm": limit}
    ours = trained(tmp_path, gpt2(), feed(), settings=settings)
    reference = trained(tmp_path, gpt2(), RECORDS, settings=settings, data_collator=trainers.padding())
    assert type(optimizer_of(ours)) is AdamW and optimizer_of(ours).max_grad_norm == (limit or None)
    assert error(weights(ours.model), weights(reference.model)) < 1e-5
    assert norms(ours) == pytest.approx(norms(reference), rel=1e-4) and len(norms(ours)) == 4


@pytest.mark.model
@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_optimizer_step"])
def test_a_callback_still_sees_clipped_gradients(tmp_path, event):
    settings = DEFAULT | {"max_grad_norm": 0.1}
    callback = type("SeesGradients", (transformers.TrainerCallback,), {event: note_the_norm})()
    watched = trained(tmp_path, gpt2(), feed(), settings=settings, callbacks=[callback])
    usual = trained(tmp_path, gpt2(), feed(), settings=settings)
    assert callback.norm == pytest.approx(0.1, rel=1e-3) and error(weights(watched.model), weights(usual.model)) < 1e-5


@pytest.mark.model
def test_an_optimizer_that_the_user_chose_is_kept(tmp_path):
    class Choosing(Trainer):
        get_optimizer_cls_and_kwargs = staticmethod(lambda *_: (torch.optim.Adamax, {}))

    by_name = trained(tmp_path, gpt2(), feed(), settings=DEFAULT | {"optim": "adamw_torch"})
    by_class = trained(tmp_path, gpt2(), feed(), settings=DEFAULT, optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
    by_subclass = trained(tmp_path, gpt2(), feed(), settings=DEFAULT, kind=Choosing)
    kinds = [type(optimizer_of(each)) for each in (by_name, by_class, by_subclass)]
    assert kinds == [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adamax]


@pytest.mark.model
@pytest.mark.parametrize(("dtype", "first"), [(torch.bfloat16, "adamw_torch_fused"), (torch.float32, "adamw_torch")])
def test_trainer_resumes_from_its_own_optimizer_and_from_torchs(tmp_path, dtype, first):
    settings = DEFAULT | {"max_grad_norm": 1, "save_strategy": "steps", "save_steps": 2}
    whole = trained(tmp_path, gpt2().to(dtype), feed(), settings=settings | {"optim": first})
    resumed = trained(tmp_path, gpt2().to(dtype), feed(), settings=settings, resume=str(tmp_path / "checkpoint-2"))
    assert error(weights(resumed.model), weights(whole.model)) <= (0 if dtype == torch.bfloat16 else 1e-5)


@pytest.mark.model
def test_trainer_says_when_it_skips_a_step(tmp_path):
    model = gpt2()
    model.transformer.ln_f.bias.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.warns(UserWarning, match="skipped that step"):
        trained(tmp_path, model, feed(), settings=DEFAULT | {"max_grad_norm": 1})
    assert torch.equal(weights(model), weights(gpt2()))


def regression():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2), list(torch.randn(6, 3, 4))


def test_accelerate_accumulates_and_schedules_it():
    accelerate = pytest.importorskip("accelerate")
    results = []
    for kind in (AdamW, torch.optim.AdamW):
        model, batches = regression()
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = kind(model.parameters(), 0.1)
        parts = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        for batch in batches:
            with accelerator.accumulate(parts[0]):
                accelerator.backward(parts[0](batch).square().sum())
                parts[1].step()
                parts[2].step()
                parts[1].zero_grad()
        results.append(weights(model))
    assert error(*results) < 1e-6 < error(results[0], weights(regression()[0]))


@pytest.mark.slow
@LIGHTNINGS_ADVICE
def test_lightning_clips_for_it_under_mixed_precision():
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind, (self.layer, self.batches) = kind, regression()

        def training_step(self, batch):
            return self.layer(batch).float().square().sum()

        def configure_optimizers(self):
            return self.kind(self.parameters(), 0.1, eps=0.1)

    modules = [Regression(kind) for kind in (AdamW, torch.optim.AdamW)]
    for module in modules:
        options = {"precision": "bf16-mixed", "gradient_clip_val": 0.5, "max_epochs": 1, "barebones": True}
        lightning.Trainer(accelerator="cpu", **options).fit(module, torch.utils.data.DataLoader(module.batches))
    assert error(*map(weights, modules)) < 1e-5 < error(weights(modules[0]), weights(regression()[0]))
