"""The `fastfeed` command: its arguments, and how its errors reach the user.

Each command imports its own module when it runs, so that `--help` is quick.
"""

import math
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from fastfeed.cli import config as config_file
from fastfeed.cli.terminal import discard_if_closed, one_line, outlived
from fastfeed.constants import OVERFLOWS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Model = Annotated[str | None, Option(help="A name, a folder or a run.  [default: distilbert/distilgpt2]")]
PadId = Annotated[int | None, Option(help="The id that pads the rows of a token file.")]
TokenDtype = Annotated[str | None, Option(help="The width of a headerless token file, such as uint32.")]
TextColumn = Annotated[str | None, Option(help="The field or column that holds the text.  [default: text]")]
Me = Annotated[str | None, Option(help="In a chat export, the name or Telegram id whose answers are learnt.")]
Plain = Annotated[bool | None, Option("--plain", help="Read chat exports and prompts as plain text.")]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt of every conversation.")]
Fields = Annotated[
    list[str] | None,
    Option(
        "--field", metavar="ROLE=NAME", help="A column's role in a conversation, as in question=problem; repeat it."
    ),
]
Overflow = Annotated[
    str | None,
    Option(
        metavar="|".join(OVERFLOWS),
        help="For a document longer than a row.  [default: split; for chats, cut between turns]",
    ),
]
Device = Annotated[str | None, Option(help="Such as cuda:1 or cpu.  [default: the best present]")]
SeqLen = Annotated[int | None, Option(min=2, help="Tokens a row.  [default: as `fastfeed train` would]")]
AsJson = Annotated[bool, Option("--json", help="For a program to read.")]


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that have a value, with lists of paths as lists of strings."""
    given = {name: value for name, value in arguments.items() if value not in (None, [])}
    return {name: list(map(str, value)) if isinstance(value, list) else value for name, value in given.items()}


def _finite(value: float | None) -> float | None:
    """Refuses NaN and infinity, which may pass an option's `min`."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


@app.callback(invoke_without_command=True)
def _commands(context: typer.Context) -> None:
    """Feed a GPU from its own memory, and fine-tune a language model with a fused loss."""
    if context.invoked_subcommand is None:
        print(context.get_help())
    elif context.invoked_subcommand in ("train", "prepare", "export"):  # their result is on the disk
        context.with_resource(outlived())


@app.command()
def train(
    context: typer.Context,
    data: Annotated[
        list[Path] | None, Argument(help="Files, folders or a hub dataset's name. Without any, Python's manual.")
    ] = None,
    model: Model = None,
    steps: Annotated[int | None, Option(min=1, help="Optimizer steps; overrides --epochs.")] = None,
    epochs: Annotated[int | None, Option(min=1, help="Passes over the data.  [default: 1]")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Rows a batch.  [default: what fits]")] = None,
    seq_len: Annotated[
        int | None, Option(min=2, help="Tokens a row.  [default: 512 on CUDA, else 128; for chats, what fits]")
    ] = None,
    accumulate: Annotated[
        int | None, Option(min=1, help="Batches an optimizer step.  [default: 1, or more to make up for a small batch]")
    ] = None,
    checkpointing: Annotated[
        bool | None,
        Option("--checkpointing/--no-checkpointing", help="Recompute activations.  [default: if nothing else fits]"),
    ] = None,
    shard: Annotated[
        bool | None,
        Option("--shard/--no-shard", help="Spread the model over torchrun's GPUs.  [default: if a copy does not fit]"),
    ] = None,
    memory: Annotated[
        float | None, Option(metavar="GB", help="Plan for a GPU with this much free.  [default: the device's own]")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan and the number of steps, and stop.")] = False,
    lr: Annotated[
        float | None, Option(min=0, callback=_finite, help="Peak learning rate.  [default: 1e-4; with --lora, 5e-4]")
    ] = None,
    warmup: Annotated[
        float | None,
        Option(min=0, callback=_finite, help="Steps of warm-up or, below 1, their share of the run.  [default: 0.05]"),
    ] = None,
    weight_decay: Annotated[
        float | None, Option(min=0, callback=_finite, help="AdamW's, for matrices only.  [default: 0.01]")
    ] = None,
    eval_every: Annotated[int | None, Option(min=1, help="Steps between validations and checkpoints.")] = None,
    patience: Annotated[int | None, Option(min=0, help="Stop after this many with no gain.  [default: 3]")] = None,
    seed: Annotated[int | None, Option(help="For the order and dropout.  [default: 0]")] = None,
    pack: Annotated[bool | None, Option("--pack/--no-pack", help="Several documents a row.  [default: pack]")] = None,
    compile: Annotated[bool | None, Option("--compile/--no-compile", help="Use torch.compile; slow to start.")] = None,
    graphs: Annotated[
        bool | None, Option("--graphs/--no-graphs", help="Replay the layers as CUDA graphs.  [default: where it helps]")
    ] = None,
    pad_id: PadId = None,
    token_dtype: TokenDtype = None,
    column: TextColumn = None,
    me: Me = None,
    system: System = None,
    fields: Fields = None,
    overflow: Overflow = None,
    plain: Plain = None,
    validation: Annotated[list[Path] | None, Option(help="Held-out data.  [default: 5% of the data]")] = None,
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="Train adapters of this rank, and not the model.")
    ] = None,
    lora_targets: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The layers to adapt, as in q_proj,v_proj.  [default: all linear layers]"),
    ] = None,
    lora_alpha: Annotated[
        float | None, Option(callback=_finite, help="Adapters are scaled by this over the rank.  [default: 2 x rank]")
    ] = None,
    lora_dropout: Annotated[
        float | None, Option(callback=_finite, help="Dropout on the adapters' input.  [default: 0]")
    ] = None,
    four_bit: Annotated[bool | None, Option("--4bit", help="With --lora, hold the frozen model in 4 bits.")] = None,
    fp8: Annotated[
        bool | None, Option("--fp8/--no-fp8", help="With --lora, run the frozen matmuls in fp8; faster, less exact.")
    ] = None,
    tensorboard: Annotated[
        bool | None, Option("--tensorboard/--no-tensorboard", help="Write the losses, learning rate and speed.")
    ] = None,
    device: Device = None,
    out: Annotated[Path, Option(help="The run's folder.")] = Path("runs/fastfeed"),
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out, and its settings.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", is_eager=True, callback=config_file.read, help="Any of these, in TOML; flags win."),
    ] = None,
) -> None:
    """Fine-tune a language model."""
    options = _given(locals() | dict.fromkeys(config_file.overruled(context)))
    from fastfeed.cli.train.command import run

    raise typer.Exit(run(options))


@app.command("eval")
def evaluate(
    data: Annotated[list[Path], Argument(help="Anything that `fastfeed train` takes.")],
    model: Model = None,
    batch_size: Annotated[int | None, Option(min=1, help="Rows a batch.  [default: 16 on CUDA, else 4]")] = None,
    seq_len: SeqLen = None,
    four_bit: Annotated[bool | None, Option("--4bit", help="Hold the model in 4 bits, as a --4bit run is.")] = None,
    pad_id: PadId = None,
    token_dtype: TokenDtype = None,
    column: TextColumn = None,
    me: Me = None,
    system: System = None,
    fields: Fields = None,
    overflow: Overflow = None,
    plain: Plain = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Print a model's loss, perplexity and bits per byte."""
    options = _given(locals())
    from fastfeed.cli.evaluate import evaluate as measure

    measure(options)


@app.command()
def prepare(
    data: Annotated[list[Path], Argument(help="Text, JSON Lines or CSV files, or folders of them.")],
    out: Annotated[Path | None, Option(help="[default: the first input, with .safetensors]")] = None,
    model: Annotated[str | None, Option("--model", "--tokenizer", help="Whose tokenizer to use, as for train.")] = None,
    pad_id: PadId = None,
    token_dtype: TokenDtype = None,
    column: TextColumn = None,
    me: Me = None,
    system: System = None,
    fields: Fields = None,
    overflow: Overflow = None,
    plain: Plain = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out.")] = False,
) -> None:
    """Tokenize data into a file that opens with no further work."""
    options = _given(locals())
    from fastfeed.cli.show import prepare

    prepare(options)


@app.command()
def show(
    data: Annotated[list[Path], Argument(help="Anything that `fastfeed train` takes.")],
    model: Model = None,
    me: Me = None,
    system: System = None,
    fields: Fields = None,
    overflow: Overflow = None,
    seq_len: SeqLen = None,
    rows: Annotated[int, Option(min=0, help="How many to print.")] = 3,
    pack: Annotated[bool, Option("--pack/--no-pack", help="Several documents a row.")] = True,
    plain: Plain = None,
    pad_id: PadId = None,
    token_dtype: TokenDtype = None,
    column: TextColumn = None,
) -> None:
    """Print what a model would be trained on."""
    options = _given(locals())
    from fastfeed.cli.show import show

    show(options)


@app.command()
def chat(
    run: Annotated[str, Argument(help="A run's folder, or a model's name.")],
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, Option(min=0, callback=_finite, help="0 always takes the likeliest word.")] = 0.7,
    seed: Annotated[int | None, Option(help="For the same replies again.")] = None,
    device: Device = None,
) -> None:
    """Talk to a model. Each line, typed or from a pipe, is a message."""
    from fastfeed.cli.chat import chat as converse

    if seed is not None:
        torch.manual_seed(seed % 2**64)
    converse(run, device, system, max_tokens, temperature)


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[Path, Argument(help="The folder to write.")],
    dtype: Annotated[
        str | None, Option(metavar="float32|bfloat16|float16", help="The weights' type.  [default: their own]")
    ] = None,
) -> None:
    """Write a run as a plain model, check it against the run, and say how to serve it."""
    from fastfeed.cli.export.command import export as write_model

    write_model(run, out, dtype)


@app.command("doctor")
def diagnose(as_json: AsJson = False) -> None:
    """Say which device and backend will be used, why, and how to do better."""
    from fastfeed.cli.doctor import run

    raise typer.Exit(run(as_json))


def main() -> None:
    """Runs the command. An error that a user can cause becomes one line on stderr, unless FASTFEED_DEBUG is set."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print("note:", one_line(str(message)), file=sys.stderr)
            sys.exit(app(prog_name="fastfeed", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        discard_if_closed(sys.stdout)
        sys.exit(0)
    except Exception as error:
        if os.environ.get("FASTFEED_DEBUG"):
            raise
        status = getattr(error, "exit_code", 1)
        if hasattr(error, "format_message"):  # a usage error; typer does not export their class
            message = error.format_message()
        elif isinstance(error, torch.OutOfMemoryError):
            message = "the device ran out of memory; free it of other programs, or use a smaller model or --device cpu"
        elif isinstance(error, ValueError | TypeError | OSError):
            message = str(error)
        else:
            raise
        print("error:", one_line(message), file=sys.stderr)
        sys.exit(status)
