"""What fp8 costs in loss beside NF4, emulated on a CPU: `python -m bench.fp8 TEXT`.

Each way trains the same LoRA adapters on the same batches. Layers of every size take fp8, which is its worst case.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from fastfeed import AdamW, FastFeed, fuse, split
from fastfeed.cli.export.checking import MatmulsInFloat32
from fastfeed.models.linear import fp8
from tests.support.oracles import swapped_layers_on_the_cpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
ROWS, SEQ_LEN, RATE = 2, 128, 5e-4
HELD_OUT_BATCHES = 16


def held_out_loss(model: Any, batches: list[Any]) -> float:
    """As the model is used afterwards: over its bf16 or NF4 base, with no fp8."""
    with torch.no_grad():
        return float(torch.stack([model.eval()(**batch).loss for batch in batches]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=60)
    given = parser.parse_args()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(given.text.read_text("utf-8")).input_ids)
    train, held_out = split(tokens[: len(tokens) // SEQ_LEN * SEQ_LEN].view(-1, SEQ_LEN), ROWS * HELD_OUT_BATCHES)
    batches = list(FastFeed(held_out, ROWS, shuffle=False, device="cpu"))

    for way in ("bf16", "fp8", "NF4"):
        quantization = {"quantization_config": BitsAndBytesConfig(**NF4)} if way == "NF4" else {}
        base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, device_map="cpu", **quantization)
        torch.manual_seed(0)
        model = fuse(get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")), fp8=way == "fp8")
        if way == "bf16":
            print(f"before: {held_out_loss(model, batches):.3f}", flush=True)
        optimizer = AdamW([each for each in model.train().parameters() if each.requires_grad], RATE, max_grad_norm=1.0)
        with swapped_layers_on_the_cpu(), mock.patch.multiple(fp8, suits=lambda device: True, LEAST_RATIO=0):
            for batch in itertools.islice(FastFeed(train, ROWS, seed=0, device="cpu"), given.steps):
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        assert ("fp8 matmuls" in repr(model)) == (way == "fp8")
        print(f"{way}: {held_out_loss(model, batches):.3f}", flush=True)


if __name__ == "__main__":
    with MatmulsInFloat32():
        main()
