"""Opens an export as a stranger would, and holds its files, architecture, prompt, stops and loss against the run's."""

import contextlib
import filecmp
import gc
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
import transformers
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from fastfeed import FastFeed, chats, pretrained
from fastfeed.backends.devices import CPU
from fastfeed.chat.conversation import Account, Conversation
from fastfeed.chat.probing import turn
from fastfeed.chat.template import Template
from fastfeed.cli import data, stops
from fastfeed.cli.export import files, merging, prompting
from fastfeed.cli.export.origin import Base, differences, matches
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings
from fastfeed.cli.train import held_out
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.traits import context_in
from fastfeed.notices import tentatively
from fastfeed.upstream.torch import TorchDispatchMode

TOKENS = 512  # rows are added until they hold this many, and none holds more. A 7B model takes minutes for them
ROUNDING = 1e-4  # nats by which rounding may change the mean loss over many tokens
ROUNDING_IN_16_BITS = 1e-2
SCATTER = 30  # times as much, for a single token's loss. For SmolLM2 in bf16, that changes by 0.04 on average
# This stands in for data that is gone, and tries the tokenizer on digits, spaces and punctuation.
QUESTIONS = (
    ("What's 12 x 345?", "12 x 345 = 4,140, since 10 x 345 is 3,450 and 2 x 345 is 690."),
    ("Are we still on for tonight?", "Yes! I'll leave work at six, so let's meet outside the café at half past."),
    ("Write a function that adds.", "Here it is:\n\ndef add(a, b):\n    return a + b  # any two numbers"),
    ("Why is the sky blue?", "Air scatters short waves more than long ones, so blue light reaches us from all sides."),
)
SAMPLE = "\n".join(" ".join(pair) for pair in QUESTIONS)
NO_CURE = "if the run was saved meanwhile, try again; or else use it with `fastfeed chat`, and please report this"


class Row(NamedTuple):
    ids: torch.Tensor  # [T]
    targets: torch.Tensor  # [T]: the token that follows each, or IGNORE_INDEX


def check(folder: Path, run: SavedModel, base: Base, settings: Settings, is_chat: bool) -> str:
    """Raises unless the export in `folder` is the run's model. Returns a line that gives both losses."""
    _check_files(folder, base)
    config = _open(AutoConfig, folder)
    _check_architecture(config, run, base)
    trained, exported = pretrained.tokenizer(run.name), _open(transformers.AutoTokenizer, folder)
    served, wanted = (each.encode(SAMPLE, add_special_tokens=not is_chat) for each in (exported, trained))
    if served != wanted:
        _fail("its tokenizer splits text otherwise than the run's")
    template = Template(trained) if is_chat else None
    if template:
        _check_prompt(exported, template, settings)
    _check_stops(_open(GenerationConfig, folder), run, template, config)
    rows, origin = _rows(settings, trained, config, is_chat)
    return _check_loss(folder, run, config, rows, origin)


def _fail(reason: str, cure: str = NO_CURE) -> NoReturn:
    raise ValueError(f"nothing was exported, since the result failed its check: {reason}; {cure}")


def _open(loader: Any, folder: Path, **options: Any) -> Any:
    try:
        return pretrained.load(loader, str(folder), **options)
    except OSError as error:
        _fail(f"{loader.__name__} cannot open it ({error.__cause__})")


def _check_files(folder: Path, base: Base) -> None:
    for path in base.files:
        if not (folder / path.name).is_file():
            _fail(f"it lacks the base's {path.name}")
        if not matches(path.name, files.EDITED) and not filecmp.cmp(path, folder / path.name, shallow=False):
            _fail(f"its {path.name} is not the base's")


def _check_architecture(config: PreTrainedConfig, run: SavedModel, base: Base) -> None:
    if config.model_type != base.config.model_type:
        _fail(f"it is a {config.model_type} model, and its base is a {base.config.model_type} model")
    if different := differences(config, run.config()):
        _fail(f"its {different[0]}")


def _check_prompt(exported: Any, template: Template, settings: Settings) -> None:
    """A stranger sends no system prompt, and sets no variable of the template."""
    stranger = template.renderer._replace(tokenizer=exported, merges_system=False)
    system = [] if settings.system is None else [turn("system", settings.system)]
    messages = [turn(role, text) for pair in QUESTIONS for role, text in zip(("user", "assistant"), pair, strict=True)]
    for asked in (messages[:1], messages[:3]):
        served = stranger.render(Conversation(asked, "a question"), add_generation_prompt=True)
        conversation = Conversation([*system, *asked], "a question")
        if settings.reasoning is None:
            trained = template.renderer.render(template.adapt(conversation, Account()), add_generation_prompt=True)
        else:
            text, start = template.render_with_answer(conversation, settings.reasoning)
            trained = text[: max(start, len(served))]  # a prompt may go on with what every answer begins with
        if exported.encode(served, add_special_tokens=False) != template.tokens.encode([trained])[0].ids.tolist():
            is_escaped = prompting.has_control_tokens(template.tokenizer, settings)
            cure = "train with a --system that spells out no control token" if is_escaped else NO_CURE
            _fail(f"its prompt {served!r} has other tokens than the trained {trained!r}", cure)


def _check_stops(exported: GenerationConfig, run: SavedModel, template: Template | None, config: Any) -> None:
    trained = list(template.stop_ids) if template else []
    with contextlib.suppress(OSError):  # adapters that added no stop have no generation config
        trained += stops.listed(pretrained.load(GenerationConfig, run.name))
    if missing := set(trained) - set(stops.listed(exported)):
        _fail(f"it does not stop at token {min(missing)}")
    if (exported.pad_token_id or 0) >= config.get_text_config(decoder=True).vocab_size:
        _fail(f"it pads with token {exported.pad_token_id}, which has no embedding")


def _rows(settings: Settings, tokenizer: Any, config: PreTrainedConfig, is_chat: bool) -> tuple[list[Row], str]:
    """Returns the first held-out rows, or stand-ins if the data cannot be read any more, and which of the two."""
    vocab = config.get_text_config(decoder=True).vocab_size
    options = {"shuffle": False, "pack": False, "device": CPU, "vocab_size": vocab}
    with tentatively(silent=True):  # the run has said all that there is to say about its data
        with contextlib.suppress(OSError, ValueError, TypeError):
            tokens = _held_out_tokens(settings, tokenizer, context_in(config))
            if rows := _first_rows(data.feed_of(tokens, replace(settings, batch_size=1), **options)):
                return rows, "held-out tokens"
        sample: Any = [SAMPLE]
        if is_chat:
            records = [{"question": question, "answer": answer} for question, answer in QUESTIONS]
            sample = chats(records, tokenizer, system=settings.system)
        seq_len = min(context_in(config) or TOKENS, TOKENS)
        feed = FastFeed(sample, 1, tokenizer=tokenizer, seq_len=seq_len, overflow="split", **options)
        return _first_rows(feed), "tokens of sample text, since the run's data cannot be read any more"


def _held_out_tokens(settings: Settings, tokenizer: Any, context: int | None) -> Any:
    for name in settings.validation or settings.data:
        if not (Path(name).is_file() or Path(name).is_dir() or data.hub_dataset(name)):  # a pipe would be waited for
            raise FileNotFoundError(name)
    read = data.read(settings, tokenizer, context, held_out=bool(settings.validation))
    read, settings = data.fit_to_rows(read, settings, CPU, context)
    if settings.validation:
        return read.tokens
    return held_out.split(read, replace(settings, most_held_out=settings.most_held_out or TOKENS)).held_out


def _first_rows(feed: FastFeed) -> list[Row]:
    rows: list[Row] = []
    for batch in feed:
        ids, targets = batch["input_ids"][0, :-1], batch["labels"][0, 1:]
        if len(learnt := (targets != IGNORE_INDEX).nonzero()):
            end = int(learnt[-1]) + 1
            rows.append(Row(ids[:end][-TOKENS:].clone(), targets[:end][-TOKENS:].clone()))
        if sum(len(row.ids) for row in rows) >= TOKENS:
            break
    return rows


def _check_loss(folder: Path, run: SavedModel, config: Any, rows: list[Row], origin: str) -> str:
    """The run is opened as it was trained: with its adapters unmerged, and over 4 bits if they were."""
    gc.collect()  # only one model is in memory at a time
    trained = run.load(*merging.loading_options(run, config.dtype))
    run_dtype = trained.dtype
    if run.has_adapters:
        _add_adapters_exactly(trained.float() if config.dtype == torch.float32 else trained)
    expected = _losses(trained, rows)
    del trained
    gc.collect()
    actual = _losses(_open_model(folder, config), rows)
    gc.collect()  # Windows cannot rename a folder while its files are mapped

    rounding = ROUNDING_IN_16_BITS if min(run_dtype.itemsize, config.dtype.itemsize) == 2 else ROUNDING
    changes = actual - expected
    is_unbiased = changes.mean().abs() <= rounding * (1 + SCATTER / math.sqrt(len(changes)))
    losses = f"{actual.mean():.4f} for the run's {expected.mean():.4f}, on {len(changes):,} {origin}"
    if not (is_unbiased and changes.abs().mean() <= rounding * SCATTER):
        reason = f"its loss is {losses}, and a token's differs by {changes.abs().mean():.2g} on average"
        _fail(reason, NO_CURE if config.dtype == torch.float32 else "pass --dtype float32")
    return f"checked: its loss is {losses}"


def _open_model(folder: Path, config: PreTrainedConfig) -> Any:
    model_class = getattr(transformers, config.architectures[0])
    model, report = _open(model_class, folder, dtype="auto", output_loading_info=True, use_kernels=False)
    if missing := report["missing_keys"]:
        _fail(f"its weights lack {min(missing)}")
    return model


def _add_adapters_exactly(adapted: Any) -> None:
    """In 16 bits, peft rounds a layer's output before it adds the adapter's, and loses as much as a merge can."""
    import peft

    dtype = adapted.dtype
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and isinstance(layer.base_layer, torch.nn.Linear | Conv1D):
            vars(layer.base_layer)["compute_dtype"] = torch.float32  # for bitsandbytes
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
            layer.register_forward_hook(lambda _, __, output: output.to(dtype))


@torch.no_grad()
def _losses(model: Any, rows: list[Row]) -> torch.Tensor:
    """Returns the loss of each target."""
    losses = []
    for ids, targets in rows:
        with MatmulsInFloat32():
            logits = model.eval()(input_ids=ids[None], use_cache=False).logits[0]
        is_learnt = targets != IGNORE_INDEX
        losses.append(F.cross_entropy(logits[is_learnt].float(), targets[is_learnt], reduction="none"))
    return torch.cat(losses)


class MatmulsInFloat32(TorchDispatchMode):
    """Rounds only the result of a matmul, as a GPU does. Most CPUs multiply 16-bit numbers many times slower."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = op.overloadpacket.__name__, dict(kwargs or {})
        if name not in ("mm", "bmm", "addmm", "addmm_"):
            return op(*args, **options)
        out = args[0] if name == "addmm_" else options.pop("out", None)
        result = getattr(torch, name.rstrip("_"))(*(tensor.float() for tensor in args), **options)
        return result.to(args[-2].dtype) if out is None else out.copy_(result)
