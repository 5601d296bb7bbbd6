"""The settings of a training run, and the records that it keeps."""

from dataclasses import dataclass, field

import torch

DEMO_STEPS = 20  # with no data given: under three minutes on two CPU cores


@dataclass(frozen=True)
class Settings:
    batch_size: int
    seq_len: int
    data: list[str] = field(default_factory=list)
    model: str = "distilbert/distilgpt2"
    steps: int | None = None
    epochs: int | None = None
    accumulate: int = 1
    lr: float = 1e-4
    eval_every: int | None = None
    patience: int = 3
    seed: int = 0
    pack: bool = True
    compile: bool = False
    pad_id: int | None = None
    token_dtype: str | None = None
    column: str | None = None
    most_held_out: int | None = None  # tokens; the device that a run begins on decides
    validation: list[str] = field(default_factory=list)  # held-out data, in place of a part of `data`
    lora: int | None = None  # the adapters' rank
    me: str | None = None
    plain: bool = False  # whether to read as plain text whatever can be read so
    began: str | None = None  # the date, which some chat templates print
    # These three fix the held-out rows, so that none that a run has trained on ever enters its validation.
    holds_out_end: bool = False  # the end of the data is held out, in place of a random part
    splits_fitting_chats: bool = True  # conversations that fit no row take no part in the choice
    held_out_count: int | None = None  # the documents or conversations that are held out, if it is whole ones
    graphs: bool | None = None  # as for `fuse`
    four_bit: bool = False
    checkpointing: bool = False
    tensorboard: bool = False
    trained_tokens: list[str] = field(default_factory=list)  # whose rows are trained beside the adapters
    first_precision: str | None = None  # in which the loss before training was taken, where that is known
    system: str | None = None  # the system prompt of every conversation
    fields: list[str] = field(default_factory=list)  # each as ROLE=NAME
    overflow: str | None = None
    reasoning: bool | None = None  # whether the answers reason first; None without chats, or if unknown
    bf16_weights: bool = False  # whether the trained weights are in bf16, with the rest of their bits in the optimizer

    @property
    def columns_by_role(self) -> dict[str, str]:
        """`fields`, as `chats` takes it."""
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
        """The run's length, unless that is counted in epochs."""
        if self.steps is None and self.epochs is None and not self.data:
            return DEMO_STEPS
        return self.steps

    def weights_dtype(self, precision: torch.dtype) -> torch.dtype:
        """Of the model's own weights. A checkpoint in fp32 stays so: GPT-2's head does not survive rounding."""
        return precision if self.lora or self.bf16_weights else torch.float32

    def steps_between_validations(self, total_steps: int) -> int:
        return self.eval_every or min(max(total_steps // 10, 10), 1000)


@dataclass
class History:
    step: int = 0
    training: list[tuple[int, float]] = field(default_factory=list)  # (step, loss)
    validation: list[tuple[int, float]] = field(default_factory=list)  # the first is from before training
    superseded: list[tuple[int, float]] = field(default_factory=list)  # validations from before the data was corrected

    @property
    def is_validated(self) -> bool:
        """Whether the last validation is of the present step."""
        return self.validation[-1][0] == self.step

    @property
    def best(self) -> tuple[int, float] | None:
        """The best validation of a trained model."""
        return min(self.validation[1:], key=lambda entry: entry[1], default=None)

    def out_of_patience(self, patience: int) -> bool:
        best = self.best
        return best is not None and 0 < patience <= sum(step > best[0] for step, _ in self.validation)
