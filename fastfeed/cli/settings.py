"""The settings that a command works with, and the history of a run. Their field names are a stored format."""

import dataclasses
import importlib
import reprlib
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field

DEMO_STEPS = 20  # with no data given: under three minutes on two CPU cores
LORA_LEARNING_RATE = 5e-4  # adapters start from nothing, so they take a higher rate than a whole model
# The settings that a resumed run cannot change, with their flags. The data's checksum guards the others.
FIXED = {
    "seed": "--seed",
    "lora": "--lora",
    "lora_targets": "--lora-targets",
    "lora_alpha": "--lora-alpha",
    "lora_dropout": "--lora-dropout",
    "first_adapters": "--model",
    "four_bit": "--4bit",
    "system": "--system",
    "fields": "--field",
    "overflow": "--overflow",
}

TOO_LARGE = 2**63  # for the integers of numpy and torch
Count = Annotated[int, Field(ge=1, lt=TOO_LARGE)]


@dataclass(frozen=True)
class Settings:
    """The command's options, and the choices that a run must remember. The bounds apply when run.json is read."""

    __pydantic_config__ = ConfigDict(revalidate_instances="always")

    batch_size: Count = 0  # 0 until a default has been chosen for the device and the data
    seq_len: Count = 0  # likewise
    data: list[str] = field(default_factory=list)
    model: str = "distilbert/distilgpt2"
    steps: Count | None = None
    epochs: Count | None = None
    accumulate: Count = 1
    lr: Annotated[float, Field(ge=0)] = 1e-4
    eval_every: Count | None = None
    patience: Annotated[int, Field(ge=0)] = 3
    seed: int = 0
    pack: bool = True
    compile: bool = False
    pad_id: int | None = None
    token_dtype: str | None = None
    column: str | None = None
    most_held_out: Count | None = None  # the limit on held-out tokens, set by the device on which the run began
    validation: list[str] = field(default_factory=list)  # held-out data, in place of a part of `data`
    lora: Count | None = None  # the adapters' rank
    me: str | None = None
    plain: bool = False  # whether to read as plain text whatever can be read so
    began: str | None = None  # the date on which the run began, which some chat templates print
    # These three fix the held-out rows, so that no row that a run has trained on ever enters its validation.
    holds_out_end: bool = False  # the end of the data is held out, in place of a random part
    splits_fitting_chats: bool = True  # conversations that fit no row take no part in the choice
    held_out_count: Count | None = None  # how many whole documents or conversations are held out
    graphs: bool | None = None  # passed to `fuse`
    four_bit: bool = False
    checkpointing: bool = False
    tensorboard: bool = False
    trained_tokens: list[str] = field(default_factory=list)  # their output rows are trained beside the adapters
    first_precision: str | None = None  # the dtype in which the loss before training was measured, if known
    system: str | None = None  # the system prompt of every conversation
    fields: list[str] = field(default_factory=list)  # each is ROLE=NAME
    overflow: str | None = None
    reasoning: bool | None = None  # whether the answers reason first; None without chats, or if unknown
    bf16_weights: bool = False  # whether the trained weights are in bf16, with their low bits in the optimizer
    lora_targets: list[str] = field(default_factory=list)  # how the adapted layers' names end; empty for all
    lora_alpha: Annotated[float, Field(gt=0)] | None = None  # None for twice the rank
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    first_adapters: str | None = None  # the folder of the adapters that the run trains on; `model` is their base
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    warmup: Annotated[float, Field(ge=0)] = 0.05  # steps or, below 1, their share of the run
    fp8: bool = False  # passed to `fuse`
    shard: bool | None = None  # None leaves it to the plan

    @property
    def columns_by_role(self) -> dict[str, str]:
        columns: dict[str, str] = {}
        for given in self.fields:
            role, equals, name = given.partition("=")
            if not equals:
                raise ValueError(f"--field {given} is not ROLE=NAME; pass one such as --field question={given}")
            if columns.setdefault(role.strip(), name) != name:
                raise ValueError(f"--field names two columns for {role!r}; pass one")
        return columns

    @property
    def fixed_steps(self) -> int | None:
        """The run's length in steps, or None if it is counted in epochs."""
        if self.steps is None and self.epochs is None and not self.data:
            return DEMO_STEPS
        return self.steps

    def weights_dtype(self, precision: torch.dtype) -> torch.dtype:
        """Returns the dtype of the model's own weights. fp32 ones stay so: GPT-2's head does not survive rounding."""
        return precision if self.lora or self.bf16_weights else torch.float32


@dataclass
class History:
    step: int = 0
    training: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    validation: list[tuple[int, float]] = field(default_factory=list)  # the first is from before training
    superseded: list[tuple[int, float]] = field(default_factory=list)  # validations from before the data was corrected

    @property
    def is_validated(self) -> bool:
        """Whether the present step has been validated."""
        return self.validation[-1][0] == self.step

    @property
    def best(self) -> tuple[int, float] | None:
        """The step and the loss of the best validation since training began."""
        return min(self.validation[1:], key=lambda entry: entry[1], default=None)

    def is_out_of_patience(self, patience: int) -> bool:
        best = self.best
        return best is not None and 0 < patience <= sum(step > best[0] for step, _ in self.validation)


def from_options(options: dict[str, Any], saved: Settings | None = None) -> Settings:
    """Lays the options on the command line over the settings of a resumed run, or else over the defaults."""
    chosen = {each.name: options[each.name] for each in dataclasses.fields(Settings) if each.name in options}
    for name, value in chosen.items():
        if isinstance(value, int) and value >= TOO_LARGE and name != "seed":
            raise ValueError(f"--{name.replace('_', '-')} {value} is too large; pass a number below 2^63")
    if "fields" in chosen:
        chosen["fields"] = sorted(set(chosen["fields"]))
    if "lora_targets" in chosen:
        chosen["lora_targets"] = target_names(chosen["lora_targets"])
    if not chosen.get("lora_alpha", 1) > 0:
        raise ValueError(f"--lora-alpha {chosen['lora_alpha']:g} would switch the adapters off; pass more than 0")
    if not 0 <= chosen.get("lora_dropout", 0) < 1:
        raise ValueError(f"--lora-dropout {chosen['lora_dropout']:g} is no share; pass from 0 to below 1, such as 0.05")
    if "epochs" in chosen:
        chosen.setdefault("steps", None)
    if saved is None:
        if "lora" in chosen:
            chosen.setdefault("lr", LORA_LEARNING_RATE)
        elif dials := [FIXED[name] for name in chosen if name.startswith("lora_")]:
            raise ValueError(f"{dials[0]} is for adapters; add --lora 16, or leave it out")
        return Settings(**chosen)
    for name, flag in FIXED.items():
        value = getattr(saved, name)
        if chosen.get(name, value) != value:
            is_off = value is False or value in (None, [])
            began = f"without {flag}" if is_off else f"with {flag} {reprlib.repr(value)}"
            raise ValueError(f"the run began {began}, and its checkpoint depends on that; leave {flag} out")
    return dataclasses.replace(saved, **chosen)


def target_names(given: list[str]) -> list[str]:
    """Splits the values of --lora-targets at commas and spaces. "all-linear" is peft's word for the default."""
    names = set(" ".join(given).replace(",", " ").split())
    return [] if names == {"all-linear"} else sorted(names)


def require(package: str, extra: str, needed_by: str) -> None:
    """Raises unless a package that only some options need is installed."""
    try:
        importlib.import_module(package)
    except ImportError as error:
        cure = f"pip install {package}, or fastfeed's extra [{extra}]"
        raise ValueError(f"{needed_by} needs {package}; {cure}") from error
