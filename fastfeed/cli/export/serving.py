"""Says how to serve an export, and names only the ways that are known to work for its kind of model."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed.cli.export import files, modelfile, prompting
from fastfeed.cli.export.destination import GGUF
from fastfeed.cli.settings import Settings
from fastfeed.notices import quoted

# The model types whose exports gave transformers' own tokens and probabilities in llama.cpp b9222 and Ollama 0.24.
IN_OLLAMA = (
    *("llama", "mistral", "mixtral", "gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "granite", "lfm2"),
    *("olmo2", "olmo3", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_moe", "smollm3"),
)
IN_LLAMA_CPP = (*IN_OLLAMA, "mistral3", "qwen3_5", "qwen3_vl")
GGUF_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def ways_to_serve(
    out: Path, staged: Path, model: PreTrainedModel, tokenizer: Any, settings: Settings, is_chat: bool
) -> str:
    lines = [f"in transformers: {type(model).__name__}.from_pretrained({out.as_posix()!r})"]
    model_type = model.config.model_type
    if model_type not in IN_LLAMA_CPP or not _fits_gguf(staged):
        return lines[0]
    if is_chat and prompting.has_control_tokens(tokenizer, settings):
        return lines[0]
    gguf = quoted(out / GGUF)
    conversion = f"{quoted(out)} --outfile {gguf} --outtype {GGUF_TYPES.get(model.dtype, 'f32')}"
    lines.append(f"to convert its language model to GGUF: python llama.cpp/convert_hf_to_gguf.py {conversion}")
    if is_chat:  # llama.cpp turns thinking on, whatever the template's default
        lines.append(f"then, in llama.cpp: llama-cli -m {gguf}" + " --reasoning off" * (settings.reasoning is False))
    else:
        lines.append(f"then, in llama.cpp: llama-completion -m {gguf} -no-cnv -p TEXT")
    if model_type in IN_OLLAMA and (staged / modelfile.NAME).exists():
        lines.append(f"or in Ollama, without tools: ollama create NAME -f {quoted(out / modelfile.NAME)}")
    return "\n".join(lines)


def _fits_gguf(folder: Path) -> bool:
    """Whether the tokenizer is SentencePiece or BPE."""
    state = folder / "tokenizer.json"
    is_bpe = state.exists() and json.loads(state.read_bytes())["model"].get("type", "BPE") == "BPE"
    return is_bpe or (folder / files.SENTENCEPIECE).exists()
