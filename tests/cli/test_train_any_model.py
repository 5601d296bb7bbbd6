"""`fastfeed train` on models other than GPT-2."""

import re

import peft
import pytest
import torch
import transformers

from tests.support import census, runs, toys

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample

DOCUMENTS = [[3 + (n + k) % 7 for k in range(3 + n % 6)] for n in range(60)]
TRAINING, HELD_OUT = DOCUMENTS[:-3], DOCUMENTS[-3:]


@pytest.fixture
def train(command, tokenizer, tmp_path):
    def run(model, *more):
        model.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        torch.save(TRAINING, tmp_path / "data.pt")
        torch.save(HELD_OUT, tmp_path / "held_out.pt")
        data = (tmp_path / "data.pt", "--validation", tmp_path / "held_out.pt")
        options = ("--seq-len", 16, "--steps", 8, "--lr", 0.01, "--device", "cpu", "--out", tmp_path / "run")
        return command("train", *data, "--model", tmp_path / "model", *options, *more)

    return run


@pytest.mark.parametrize(
    ("name", "is_fused", "is_packed"),
    [
        ("Gemma2ForCausalLM", True, True),
        ("Gemma3ForConditionalGeneration", True, True),
        ("Lfm2ForCausalLM", True, True),
        ("MambaForCausalLM", True, False),
        ("BartForCausalLM", True, False),
        ("ProphetNetForCausalLM", False, False),
    ],
)
def test_any_causal_model_learns_from_the_loss_of_its_documents(train, name, is_fused, is_packed):
    model = toys.toy(name, **{"text_config": {"vocab_size": 257}} if "Cond" in name else {"vocab_size": 257}).eval()
    status, out, err = train(model)
    losses = [float(loss) for loss in re.findall(r"/8: validation loss (\S+)", out)]
    assert status == 0 and losses[-1] < losses[0] and "sample:" in out
    assert losses[0] == pytest.approx(census.one_by_one(model, HELD_OUT).item(), abs=1e-3)
    assert ("unfused" not in out, "packed rows" in out, "--no-pack" not in err) == (is_fused, is_packed, is_packed)


ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
VISION = {
    "Qwen3VLForConditionalGeneration": ROPE,
    "Mistral3ForConditionalGeneration": {},
    "Qwen3_5ForConditionalGeneration": toys.MIXED,
}


@pytest.mark.parametrize("name", VISION)
@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_a_vision_language_model_learns_text_and_keeps_its_vision_tower(train, tmp_path, name, options):
    model = toys.toy(name, text_config={"vocab_size": 257, **VISION[name]}).eval()
    first = census.one_by_one(model, HELD_OUT).item()
    status, out, _ = train(model, *options)
    before, after = map(float, re.search(r"validation loss (\S+) -> (\S+);", out).groups())
    assert status == 0 and before == pytest.approx(first, abs=1e-3) and after < before and "packed rows" in out

    trained = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / ("model" if options else "run"))
    trained = peft.PeftModel.from_pretrained(trained, tmp_path / "run").merge_and_unload() if options else trained
    assert type(trained) is type(model) and after == pytest.approx(
        census.one_by_one(trained, HELD_OUT).item(), abs=1e-3
    )
    changed = [key for key, weight in trained.state_dict().items() if not torch.equal(weight, model.state_dict()[key])]
    assert changed and all("language_model" in key or "lm_head" in key for key in changed)


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_an_older_run_on_the_language_model_alone_still_resumes(train, command, tmp_path, monkeypatch, options):
    model = toys.toy("Qwen3_5ForConditionalGeneration", text_config={"vocab_size": 257, **toys.MIXED})
    with monkeypatch.context() as patch:
        patch.setattr("fastfeed.cli.weights.auto_class", lambda *_: transformers.AutoModelForCausalLM)
        assert train(model, "--steps", 1, *options)[0] == 0
    runs.as_version(tmp_path / "run", 7)
    assert command("train", "--resume", "--out", tmp_path / "run", "--device", "cpu", "--steps", 2)[0] == 0


def test_a_model_that_is_no_language_model_is_named_as_such(train):
    status, _, err = train(toys.toy("T5ForConditionalGeneration"))
    assert status and "is a t5, which is no causal language model" in err


def test_a_model_that_sees_the_future_is_refused(train):
    status, _, err = train(toys.toy("BertForMaskedLM", vocab_size=257))
    assert status and "looks at later tokens" in err
