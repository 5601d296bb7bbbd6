"""Says how to serve an export, and names only the ways that are known to work for its kind of model."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed.cli.export import files, modelfile, prompting
from fastfeed.cli.export.destination import GGUF
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import quoted

# The model types whose exports have been run through llama.cpp's converter, and then through each program.
IN_OLLAMA = ("llama", "qwen3")
IN_LLAMA_CPP = (*IN_OLLAMA,)
GGUF_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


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
    conversion = f"{quoted(out)} --outfile {gguf} --outtype {GGUF_TYPES[model.dtype]}"
    lines.append(f"to convert it to GGUF: python llama.cpp/convert_hf_to_gguf.py {conversion}")
    lines.append(
        f"then, in llama.cpp: llama-cli -m {gguf}"
        if is_chat
        else f"then, in llama.cpp: llama-completion -m {gguf} -no-cnv -p TEXT"
    )
    if model_type in IN_OLLAMA and (staged / modelfile.NAME).exists():
        lines.append(f"or in Ollama, with no tools: ollama create NAME -f {quoted(out / modelfile.NAME)}")
    return "\n".join(lines)


def _fits_gguf(folder: Path) -> bool:
    """Whether the tokenizer is SentencePiece or BPE."""
    state = folder / "tokenizer.json"
    is_bpe = state.exists() and json.loads(state.read_bytes())["model"].get("type", "BPE") == "BPE"
    return is_bpe or (folder / files.SENTENCEPIECE).exists()
