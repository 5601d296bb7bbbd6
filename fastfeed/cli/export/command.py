"""The steps of an export, and what it tells the user."""

import shlex
from pathlib import Path

from fastfeed import pretrained
from fastfeed.chat.template import Template
from fastfeed.cli.export import converters, destination, modelfile, prompts, weights
from fastfeed.cli.export.saved_run import open_run
from fastfeed.cli.terminal import printable, write
from fastfeed.cli.train import stops
from fastfeed.models.context import context_of


def export(run: Path, out: Path) -> None:
    pretrained.hush()
    saved = open_run(run)
    settings, tokenizer = saved.settings, saved.tokenizer
    destination.check_apart(out, run, Path(saved.base))
    destination.check_replaceable(out)
    model = weights.load(saved, _say)

    is_chat = saved.is_chat_model(model.generation_config)
    if is_chat:
        stop_ids = Template(tokenizer).stop_ids
        prompts.make_as_trained(tokenizer, settings)
        stops.add(model.generation_config, stop_ids, tokenizer)
        converters.name_end_of_turn(model.config, tokenizer, stop_ids)
    elif tokenizer.chat_template:
        _say("the run is taken to be on plain text, so its stops are unchanged, and Ollama gets no chat template")
    adds_bos = converters.should_add_bos(tokenizer, is_chat)
    template = modelfile.chat_template(tokenizer, adds_bos) if is_chat else modelfile.COMPLETION
    for_ollama = modelfile.text(template, settings, model.generation_config, tokenizer, context_of(model))

    with destination.writing(out) as staged:
        weights.save(model, staged)
        tokenizer.save_pretrained(staged)
        converters.add_older_forms(staged, adds_bos)
        converters.copy_sentencepiece(saved.base, tokenizer, staged)
        (staged / modelfile.NAME).write_text(for_ollama, encoding="utf-8", newline="\n")

    _say(f"wrote {model.num_parameters():,} weights in {weights.name_of(model.dtype)} to {out}")
    _say(f"for Ollama: ollama create NAME -f {shlex.quote(str(out / modelfile.NAME))}")


def _say(line: str) -> None:
    write(f"{printable(line)}\n")
