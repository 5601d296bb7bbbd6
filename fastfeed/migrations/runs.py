"""Upgrade the settings and the checkpoint in a run's folder."""

from collections.abc import Mapping
from typing import Any

from fastfeed.migrations.states import EARLY_CORRECTIONS, LATE_CORRECTIONS

RUN_SETTINGS = 9
RUN_CHECKPOINT = 5

# The traits that were misread under each of the `rules` that runs recorded: c21d359's, and 67afed9's.
MISREAD_UNDER = {1: frozenset(EARLY_CORRECTIONS), 2: frozenset({"chats"})}

# The settings that each version of run.json added, with the values that a run from before it has.
ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"rules": 1, "most_held_out": None},
    3: {"validation": [], "lora": None, "me": None, "plain": True, "began": None, "holds_out_end": True},
    4: {
        "graphs": False,
        "four_bit": False,
        "checkpointing": None,
        "tensorboard": False,
        "trained_tokens": [],
        "first_precision": None,
    },
    5: {"system": None, "fields": [], "overflow": None, "reasoning": None},
    6: {"bf16_weights": False},
    7: {"held_out_count": None},
    8: {
        "lora_targets": [],
        "lora_alpha": None,
        "lora_dropout": 0.0,
        "first_adapters": None,
        "weight_decay": 0.01,
        "warmup": 0.05,
        "fp8": False,
    },
    9: {"shard": None},  # it also says that the data was read with the late corrections
}
CPU_HELD_OUT_TOKENS = 1 << 11  # the `most_held_out` of every run that began on a CPU
LARGE_BATCH = 2 * 16 * 512  # tokens: before version 4, chats in larger batches were checkpointed unasked


def run_settings(version: int, saved: Mapping[str, Any]) -> tuple[dict[str, Any], frozenset[str]]:
    """Upgrade the settings in run.json. Also returns the traits of data that the run's release misread."""
    settings = dict(saved)
    for later in range(version + 1, RUN_SETTINGS + 1):
        settings = ADDED_SETTINGS[later] | settings
    if version >= 7:
        return settings, frozenset(LATE_CORRECTIONS if version < 9 else ())
    misread = MISREAD_UNDER.get(settings.pop("rules"), frozenset())
    settings.pop("fp16_base", None)
    settings["splits_fitting_chats"] = not misread
    if version < 6 and settings["graphs"] is False:  # that was the default, and no choice
        settings["graphs"] = None
    if settings["checkpointing"] is None:
        is_large = settings["batch_size"] * settings["seq_len"] > LARGE_BATCH
        settings["checkpointing"] = is_large and not settings["plain"]
    if not settings["first_precision"] and settings["most_held_out"] == CPU_HELD_OUT_TOKENS:
        settings["first_precision"] = "torch.float32"
    return settings, misread.union(LATE_CORRECTIONS)


def run_checkpoint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade checkpoint.pt. Version 1 has no checksum of the data, and none before 5 has shards."""
    added = {"data_checksum": 2, "shards_checksum": 5}
    return {name: None for name, version in added.items() if saved["version"] < version} | dict(saved)
