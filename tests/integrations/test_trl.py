"""TRL's own trainers on a fused model."""

from unittest import mock

import pytest
import torch

pytest.importorskip("trl")

import trl
from transformers import AutoModelForCausalLM

from fastfeed import fuse, unfuse
from fastfeed.models import inside_peft
from fastfeed.models.attention import varlen
from fastfeed.models.layers import swapping
from fastfeed.models.packing import probe
from tests.support import trl_runs as runs
from tests.support.oracles import error, swapped_layers_on_the_cpu, weights
from tests.support.trainers import DOCUMENTS
from tests.support.trl_runs import assert_same, build, config, dataset, llama, lora, run, text, warned

PAIRS = [{"prompt": text(ids[:2]), "chosen": text(ids[1:]), "rejected": text(ids[::-2])} for ids in DOCUMENTS[:8]]
PROMPTS = [{"prompt": text(ids)} for ids in DOCUMENTS[:4]]
LONG = [{"input_ids": (ids * 4)[:30]} for ids in DOCUMENTS * 2]
IDS = torch.tensor([DOCUMENTS[2]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """TRL loads its reference model from the folder that the model came from."""
    folder = tmp_path_factory.mktemp("llama")
    llama().save_pretrained(folder)
    return folder


def sft(model, folder, peft_config=None, data=runs.ANSWERS, **settings):
    args = config(folder, **settings)
    return build(trl.SFTTrainer, model, args, dataset(data), dataset(data[:5]), peft_config=peft_config)


def packed(model, folder, peft_config):
    return sft(model, folder, peft_config, LONG, packing=True, max_length=128, per_device_train_batch_size=2)


def padding_free(model, folder, peft_config):
    return sft(model, folder, peft_config, LONG, padding_free=True, max_length=None, per_device_train_batch_size=9)


def dpo(model, folder, peft_config):
    args = config(folder, trl.DPOConfig, logging_steps=1)
    return build(trl.DPOTrainer, model, args, dataset(PAIRS), dataset(PAIRS[:4]), peft_config=peft_config)


def grpo(model, folder, peft_config):
    def reward(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    args = config(folder, trl.GRPOConfig, num_generations=2, max_completion_length=5, beta=0.1, logging_steps=1)
    return build(trl.GRPOTrainer, model, args, dataset(PROMPTS), reward_funcs=reward, peft_config=peft_config)


@pytest.mark.parametrize(
    ("make", "with_lora"),
    [(sft, False), (packed, True), (padding_free, False), (dpo, False), (dpo, True), (grpo, False), (grpo, True)],
)
@pytest.mark.slow
def test_a_trainer_gives_its_own_results_on_our_layers_whenever_the_model_is_fused(make, with_lora, saved, tmp_path):
    def trainer_of(prepare):
        torch.manual_seed(0)
        return make(prepare(AutoModelForCausalLM.from_pretrained(saved)), tmp_path, lora() if with_lora else None)

    with warned() as reference_said:
        expected = run(trainer_of(lambda model: model))
    for is_before in (True, False):
        counted = mock.patch.object(swapping, "describe_call", wraps=swapping.describe_call)
        with warned() as said, swapped_layers_on_the_cpu(), counted as calls:
            trainer = trainer_of(fuse if is_before else lambda model: model)
            for model in filter(None, () if is_before else (trainer.model, getattr(trainer, "ref_model", None))):
                fuse(model)
            assert_same(run(trainer), expected)
        assert set(said) <= set(reference_said) and "left to TRL" in repr(trainer.model)
        kernels = "2 rotary embeddings, 2 activations, 5 RMS norms" + ", 14 LoRA layers" * with_lora
        assert any(kernels in swapping.describe_call(*call.args) for call in calls.call_args_list)


@pytest.mark.parametrize("make", [packed, padding_free])
def test_trls_packed_rows_take_attention_within_documents(make, tmp_path):
    trainer = make(fuse(llama()), tmp_path, None)
    trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    assert "sdpa on each packed document" in repr(trainer.model)


def test_offsets_that_disagree_with_the_positions_are_ignored_as_sdpa_ignores_them():
    offsets = torch.tensor([0, 128], dtype=torch.int32)
    batch = {"input_ids": torch.arange(128)[None] % 99, "position_ids": torch.arange(128)[None] % 16}
    batch |= {"use_cache": False, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 128}
    with torch.no_grad():
        assert error(fuse(llama())(**batch).logits, llama()(**batch).logits) < 1e-5


def test_a_model_that_fails_the_probe_is_not_refused_since_it_may_read_trls_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "fault", lambda *_: probe.LEAKS)
    trainer = packed(fuse(llama()), tmp_path, None)
    assert_same(run(trainer), run(packed(llama(), tmp_path, None)))
    assert "masks left to transformers" in repr(trainer.model)


@pytest.mark.parametrize("is_before", [True, False])
def test_the_model_keeps_our_loss_beside_trls_head_and_saves_and_unfuses(is_before, tmp_path):
    trainer = sft(fuse(llama()) if is_before else llama(), tmp_path, max_steps=1)
    model = fuse(trainer.model)
    assert model(IDS, labels=IDS).logits is None
    trainer.train()
    trainer.save_model()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(weights(loaded), weights(model)) and type(inside_peft(unfuse(model))) is type(loaded)
    expected = loaded(IDS, labels=IDS)
    assert torch.equal(model(IDS, labels=IDS).logits, expected.logits)
    assert model(IDS, labels=IDS, fused_lm_head=True).log_probs.mean().item() == pytest.approx(-expected.loss.item())


@pytest.mark.slow
def test_a_reference_model_is_fused_after_accelerate_has_prepared_it(saved, tmp_path):
    with runs.fresh_accelerate():
        args = config(tmp_path, trl.DPOConfig, bf16=True)
        trainer = build(trl.DPOTrainer, AutoModelForCausalLM.from_pretrained(saved), args, dataset(PAIRS))
        expected = trainer.ref_model(IDS, labels=IDS, fused_lm_head=True).log_probs
        assert error(fuse(trainer.ref_model)(IDS, labels=IDS, fused_lm_head=True).log_probs, expected) < 1e-2


@pytest.mark.slow
def test_on_a_gpu_trls_packed_step_takes_our_kernels_and_variable_length_attention(gpu, tmp_path, monkeypatch):
    flash = []

    def step(prepare):
        settings = {"packing": True, "max_length": 384, "use_cpu": False, "bf16": True, "max_steps": 1}
        with runs.fresh_accelerate():
            data = [{"input_ids": (ids * 60)[:100]} for ids in DOCUMENTS[:3]]
            trainer = build(trl.SFTTrainer, llama(), config(tmp_path, **settings), dataset(data), peft_config=lora())
            prepare(trainer.model)
            return run(trainer), repr(trainer.model)

    expected, _ = step(lambda model: model)
    attend = varlen.attend
    monkeypatch.setattr(varlen, "attend", lambda query, *rest: flash.append(query.shape[2]) or attend(query, *rest))
    actual, described = step(fuse)
    assert_same(actual, expected, but=["mean_token_accuracy"], tolerance=5e-2)
    assert flash.count(300) + flash.count(384) == 4  # two layers, and each again for its checkpoint
    assert "2 activations, 5 RMS norms" in described and "14 LoRA" in described
