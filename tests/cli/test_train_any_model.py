"""`fastfeed train` on models other than GPT-2."""

import re

import pytest
import torch

from tests.support import census, runs, toys

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample

DOCUMENTS = [[3 + (n + k) % 7 for k in range(3 + n % 6)] for n in range(60)]
TRAINING, HELD_OUT = DOCUMENTS[:-3], DOCUMENTS[-3:]


@pytest.fixture
def train(command, tokenizer, tmp_path):
    def run(model):
        model.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        torch.save(TRAINING, tmp_path / "data.pt")
        torch.save(HELD_OUT, tmp_path / "held_out.pt")
        data = (tmp_path / "data.pt", "--validation", tmp_path / "held_out.pt")
        options = ("--seq-len", 16, "--steps", 8, "--lr", 0.01, "--device", "cpu", "--out", tmp_path / "run")
        return command("train", *data, "--model", tmp_path / "model", *options)

    return run


@pytest.mark.parametrize(
    ("name", "is_fused", "is_packed"),
    [
        ("Gemma2ForCausalLM", True, True),
        ("Gemma3ForConditionalGeneration", True, True),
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


def test_a_model_that_sees_the_future_is_refused(train):
    status, _, err = train(toys.toy("BertForMaskedLM", vocab_size=257))
    assert status and "looks at later tokens" in err
