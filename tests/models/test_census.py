"""A few dozen families from the census, one or more for each kind of head, mask and layer."""

import pytest

from tests.support import census

pytestmark = [pytest.mark.model, pytest.mark.slow]

PACKS = "Llama Mistral Qwen2 Qwen3 Gemma Gemma2 Gemma3 Phi Phi3 Cohere Cohere2 Granite Olmo2 GPTNeoX OPT Falcon"
PACKS += " Starcoder2 SmolLM3 Mixtral Qwen3Moe GptOss Llama4 Lfm2 Jamba Qwen3_5 Gemma4"
MIXES = "Bloom Mpt Mamba RecurrentGemma Bart Roberta"
MASKED = "Bert Roberta DistilBert Albert DebertaV2 Electra ModernBert Esm"
SEQ2SEQ = "T5 MT5 Bart Pegasus M2M100 T5Gemma SwitchTransformers Whisper"

EXPECTED = {
    **{f"{family}ForCausalLM": ("fused", "apart") for family in PACKS.split()},
    **{f"{family}ForCausalLM": ("fused", "refused") for family in MIXES.split()},
    **{f"{family}ForMaskedLM": ("fused", "") for family in MASKED.split()},
    **{f"{family}ForConditionalGeneration": ("fused", "") for family in SEQ2SEQ.split()},
    "GPT2LMHeadModel": ("fused", "apart"),
    "MarianMTModel": ("fused", ""),
    "MobileBertForMaskedLM": ("stock", ""),
    "PerceiverForMaskedLM": ("stock", ""),
    "ProphetNetForCausalLM": ("stock", "refused"),
    "FSMTForConditionalGeneration": ("stock", ""),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_family_matches_the_unmodified_model_and_keeps_documents_apart_or_refuses(name):
    entry = census.examine(name)
    assert (entry.head, entry.packing) == EXPECTED[name], entry


def test_the_census_finds_a_lost_softcap_and_a_missed_leak(monkeypatch):
    from fastfeed.models.head.formula import Formula
    from fastfeed.models.packing import probe

    after = Formula.after
    monkeypatch.setattr(
        Formula, "after", lambda self, name, *rest: self if name == "tanh" else after(self, name, *rest)
    )
    monkeypatch.setattr(probe, "fault", lambda *_: None)
    assert census.examine("Gemma2ForCausalLM", final_logit_softcapping=1.0).head == "WRONG"
    assert census.examine("MambaForCausalLM").packing == "WRONG"
