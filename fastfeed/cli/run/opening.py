"""The one way to open a saved model, for `--model`, `--resume`, `eval`, `chat` and `export`. It only reads."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from fastfeed import atomic, pretrained
from fastfeed.cli import weights
from fastfeed.cli.run import formats
from fastfeed.cli.run.formats import DamagedError
from fastfeed.cli.settings import Settings
from fastfeed.notices import quoted


def resume_command(folder: Path) -> str:
    return f"fastfeed train --resume --out {quoted(folder)}"


class SavedModel:
    """A model on the hub or in a folder. The folder may be a run's, and may hold only adapters."""

    def __init__(self, name: str, base: str | None = None, reads_weights: bool = True) -> None:
        """`base` names the adapters' base, in place of the name that is saved with them."""
        if base:
            self.base = base
        self.name = name
        self.path = Path(name)
        self.is_run = (self.path / formats.SETTINGS).is_file()
        self.has_adapters = (self.path / weights.ADAPTER_CONFIG).exists()
        if reads_weights and (self.path / atomic.COMMITTED).exists():
            cure = f"try again or, if it was killed, run {resume_command(self.path)}"
            raise ValueError(f"{name} is in the middle of a save; {cure}")

    @cached_property
    def settings(self) -> Settings | None:
        """The settings with which the model was trained, if it is a run."""
        try:
            return formats.read_settings(self.path)[0] if self.is_run else None
        except DamagedError as error:
            cure = "put back a copy, or move it away to use the model as if trained without --4bit and --system"
            raise ValueError(f"{self.path / formats.SETTINGS} is damaged ({error}); {cure}") from error

    @cached_property
    def base(self) -> str:
        """The name of the whole model: the one under the adapters, or else this one."""
        if not self.has_adapters:
            return self.name
        named = self.adapter_config().base_model_name_or_path
        # If the base has moved, a resume records its new place in run.json, and peft's users do so in peft's config.
        if self.settings is None or (Path(named).is_dir() and not Path(self.settings.model).is_dir()):
            return named
        return self.settings.model

    def adapter_config(self) -> Any:
        import peft

        with self.reading():
            return pretrained.load(peft.PeftConfig, self.name)

    def tokenizer(self) -> Any:
        """Returns the model's own tokenizer, or the base's for adapters that were saved without one."""
        has_own = not self.has_adapters or self.is_run or any(self.path.glob("tokenizer*"))
        return pretrained.tokenizer(self.name if has_own else self.base)

    def config(self) -> PreTrainedConfig:
        with self._reading_base():
            return pretrained.load(AutoConfig, self.base)

    def is_text_only(self) -> bool:
        """Whether the weights are named as in a model with no vision tower, though the base may have one."""
        if self.has_adapters:
            return not any(".language_model." in key or ".text_model." in key for key in self.adapter_weights())
        return any(name.endswith("ForCausalLM") for name in self.config().architectures or ())

    def load(self, dtype: torch.dtype | str, device: torch.device, four_bit: bool = False) -> Any:
        """Returns the model. Adapters come unmerged, in peft's wrapper, over a base that is checked to be theirs."""
        model = self.load_base(dtype, device, four_bit)
        return self.with_adapters(model) if self.has_adapters else model

    def load_base(
        self, dtype: torch.dtype | str, device: torch.device, four_bit: bool = False, like: "SavedModel | None" = None
    ) -> PreTrainedModel:
        """`like` holds weights that were trained from this model, and whose names it must have."""
        config = self.config()
        kind = weights.auto_class(config, bool(config.sub_configs) and (like or self).is_text_only())
        with self._reading_base():
            model, missing = weights.load(kind, self.base, config, dtype, device, four_bit)
            if missing and self.is_run:
                raise OSError(f"its weights lack {missing[0]}")
        if missing:
            cure = "name a whole language model, or load and save this one with transformers to start them at random"
            raise ValueError(f"{self.base} lacks {len(missing)} of its weights, such as {missing[0]}; {cure}")
        return model

    def adapter_weights(self) -> dict[str, torch.Tensor]:
        import peft

        with self.reading(), pretrained.loading(self.name):
            return dict(peft.load_peft_weights(self.name, device="cpu", local_files_only=True))

    def check_base(self) -> None:
        """Refuses a base whose weights have changed since the adapters were trained."""
        with self.reading():
            checksum = formats.read_base_checksum(self.path)
        if checksum is not None and checksum != formats.base_checksum(self.base):
            raise self._other_base()

    def with_adapters(self, base: PreTrainedModel, to_train: Any = None) -> Any:
        """`to_train` is their `adapter_config`, with any changes, if they are to be trained."""
        import peft

        saved = self.adapter_weights()
        with self.reading():
            if not all(tensor.isfinite().all() for tensor in saved.values()):
                raise DamagedError("its adapters hold NaN or infinity")
            if (self.path / weights.GENERATION_CONFIG).exists():  # peft reads only the base's, which may lack the stops
                base.generation_config = pretrained.load(GenerationConfig, self.name)
        self.check_base()
        # Another program may have added tokens. It then saves the embeddings with the adapters.
        embedding = base.get_input_embeddings()
        place = next(name for name, module in base.named_modules() if module is embedding)
        for key, tensor in saved.items():
            if f".{place}." in key and key.endswith(".weight"):
                setattr(base, weights.HAS_ADAPTERS_EMBEDDINGS, True)
                if len(tensor) != len(base.get_input_embeddings().weight):
                    base.resize_token_embeddings(len(tensor), mean_resizing=False)
        try:
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", "(?s).*missing adapter keys")  # peft would leave them untrained
                adapted = peft.PeftModel.from_pretrained(
                    base, self.name, is_trainable=bool(to_train), config=to_train, torch_device=str(base.device)
                )
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, Warning) as error:
            raise self._other_base() from error
        if self.is_run and weights.Adapters(adapted).state_dict().keys() != saved.keys():
            raise self._other_base()
        return adapted

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Reports a failure to load a run's own files as damage, since no name and no network is at fault."""
        try:
            yield
        except (DamagedError, OSError) as error:
            if not self.is_run:
                raise
            cure = "put back a copy, or train it again"
            raise ValueError(f"the run in {self.name} is damaged ({_reason(error)}); {cure}") from error

    @contextlib.contextmanager
    def _reading_base(self) -> Iterator[None]:
        try:
            if self.has_adapters and Path(self.base).is_absolute() and not Path(self.base).is_dir():
                raise FileNotFoundError("the folder is gone")
            yield
        except OSError as error:
            if not self.has_adapters:
                raise
            raise ValueError(
                f"cannot load {self.base}, the base of {self.name} ({_reason(error)}); {self._cure()}"
            ) from error

    def _other_base(self) -> ValueError:
        return ValueError(
            f"the adapters in {self.name} were trained on another model than {self.base} now is; {self._cure()}"
        )

    def _cure(self) -> str:
        if self.is_run:
            return f"put it back or, if it has moved, run {resume_command(self.path)} --model NEW_PLACE"
        return f"put it back, or name its new place in {weights.ADAPTER_CONFIG}"


def _reason(error: Exception) -> str:
    """Returns the first line of an error, without the advice on names and networks that `pretrained` wraps it in."""
    cause = error.__cause__ if isinstance(error, OSError) else None
    return str(cause or error).strip().partition("\n")[0]
