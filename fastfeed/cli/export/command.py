"""`fastfeed export`: writes a run as a plain model. It replaces only an empty folder, or an unchanged export."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from fastfeed import atomic, pretrained
from fastfeed.chat.template import Template
from fastfeed.cli import stops, weights
from fastfeed.cli.export import merging, modelfile, serving
from fastfeed.cli.run import formats
from fastfeed.cli.run.folder import has_model
from fastfeed.cli.run.opening import SavedModel, resume_command
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import quoted, say
from fastfeed.models.traits import context_of

RECORD = "export.json"  # the digest of every other file, by which an unchanged export is known
RECORD_VERSION = 1
SHARD_SIZE = "5GB"


def export(folder: Path, out: Path) -> None:
    pretrained.hush()
    run = SavedModel(str(folder))
    if not run.is_run:
        raise FileNotFoundError(f"{folder} is no run, since it has no run.json; name the --out of `fastfeed train`")
    with run.reading():
        settings, misread = formats.read_settings(folder)
    if not has_model(folder):
        raise FileNotFoundError(
            f"{folder} holds no model yet; wait for its first save, or run {resume_command(folder)}"
        )
    with run.reading():
        if settings.lora and not run.has_adapters:
            raise formats.DamagedError(f"it has no {weights.ADAPTER_CONFIG}")
        if (folder / weights.GENERATION_CONFIG).exists():  # a model's from_pretrained would pass over a damaged one
            pretrained.load(GenerationConfig, run.name)
        tokenizer = pretrained.tokenizer(run.name)
        first_model = run.base if settings.lora else settings.model
        _check_apart(out, {"the run": folder, "the run's base model": Path(first_model)})
    _check_replaceable(out)
    with run.reading():
        model = merging.plain_model(run)

    is_chat = _is_chat_model(settings, tokenizer, model.generation_config, is_recorded=not misread)
    if is_chat:
        stop_ids = Template(tokenizer).stop_ids
        serving.prompt_as_trained(tokenizer, settings)
        stops.add(model.generation_config, stop_ids, tokenizer)
        serving.name_end_of_turn(model.config, tokenizer, stop_ids)
    elif tokenizer.chat_template:
        say("the run is taken to be on plain text, so its stops are unchanged, and Ollama gets no chat template")
    adds_bos = serving.should_add_bos(tokenizer, is_chat)
    template = modelfile.chat_template(tokenizer, adds_bos) if is_chat else modelfile.COMPLETION
    for_ollama = modelfile.text(template, settings, model.generation_config, tokenizer, context_of(model))

    with _writing(out) as staged:
        weights.save(model, staged, SHARD_SIZE)
        for shard in staged.glob("*.safetensors"):  # only their owner could read them, and a server may be another user
            shutil.copymode(staged / weights.GENERATION_CONFIG, shard)
        tokenizer.save_pretrained(staged)
        serving.add_keys_for_ollama(staged, adds_bos)
        serving.copy_sentencepiece(first_model, tokenizer, staged)
        (staged / modelfile.NAME).write_text(for_ollama, encoding="utf-8", newline="\n")
    say(f"wrote {model.num_parameters():,} weights in {merging.name_of(model.dtype)} to {out}")
    say(f"for Ollama: ollama create NAME -f {quoted(out / modelfile.NAME)}")


def _is_chat_model(settings: Settings, tokenizer: Any, generation: GenerationConfig, is_recorded: bool) -> bool:
    """Whether the run learnt chats, or the model already stops as its template does.

    Unless it `is_recorded` whether the run was on chats, its options and file names decide.
    """
    if (stop_ids := stops.of_template(tokenizer)) is None:
        return False
    if settings.reasoning is not None or settings.me is not None or set(stop_ids) <= set(stops.listed(generation)):
        return True
    return not (is_recorded or settings.plain or settings.column or all(n.endswith(".txt") for n in settings.data))


def _check_apart(out: Path, folders: dict[str, Path]) -> None:
    for role, folder in folders.items():
        if folder.is_dir() and not out.is_symlink() and out.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{out} would change {role}, in {folder}; name a folder outside it")


def _check_replaceable(out: Path) -> None:
    if out.is_symlink():
        raise FileExistsError(f"{out} is a link to {out.readlink()}; name the folder itself")
    if not out.exists():
        return
    if not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; name a folder")
    try:
        files = formats.read_json(out / RECORD, RECORD_VERSION).get("files")
        recorded = formats.validated(dict[str, str | None], files, "files") | {RECORD: None}
    except (OSError, formats.DamagedError):  # there is no record, or a file that merely has its name
        recorded = {}
    for name, path in _contents(out).items():
        if name not in recorded:
            raise FileExistsError(f"{out} holds {name}, which no export wrote; move that away, or name another folder")
        if name != RECORD and recorded[name] != _digest(path):
            raise FileExistsError(f"{path} has changed since it was exported; move it away, or name another folder")
    if out.resolve().is_mount() or out.samefile("."):
        raise ValueError(f"{out} is a mount point or the current folder, and cannot be replaced; name a folder in it")


@contextlib.contextmanager
def _writing(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `out` if the block ends without an error."""
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing_folder(target) as staged:
            yield staged
            files = {name: _digest(path) for name, path in _contents(staged).items()}
            formats.write_json(staged / RECORD, RECORD_VERSION, files=files)
            _check_replaceable(out)  # again, since minutes may have passed
    except BlockingIOError:
        raise BlockingIOError(f"another export is writing {out}; wait for it, or name another folder") from None
    except Exception as error:  # on a full disk, tokenizers and safetensors each raise their own
        if isinstance(error, FileExistsError) and error.errno is None:  # the refusal above
            raise
        raise OSError(f"cannot write {out} ({error.__cause__ or error}); make room, or name another folder") from error


def _contents(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
