"""A dataset on the Hugging Face hub as the commands' data. It is read from the Arrow files that `datasets` caches."""

import re
from pathlib import Path

from fastfeed.cli import extras
from fastfeed.source.files import paths

NAME = re.compile(r"(?P<dataset>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(?::(?P<config>[^:]+))?")
TRAINING = ("train",)
HELD_OUT = ("validation", "valid", "dev", "test")


def is_name(given: str | Path) -> bool:
    """`owner/name` or `owner/name:config`, unless it is more likely a mistyped path."""
    name = NAME.fullmatch(Path(given).as_posix())
    is_file_name = str(given).lower().endswith(paths.TOKENS + paths.TEXT + paths.COMPRESSED + (".zip",))
    return bool(name and not is_file_name and not Path(name["owner"]).exists())


def files_of(names: list[str], splits: tuple[str, ...] = TRAINING) -> list[Path]:
    """Of a dataset, those of the first of `splits` that it has. Any other name is a path already."""
    return [path for name in names for path in (_download(name, splits) if is_name(name) else [Path(name)])]


def _download(given: str, splits: tuple[str, ...]) -> list[Path]:
    missing = f"{given} does not exist here"
    extras.require("datasets", "datasets", f"{missing}; check the path. Reading it from the hub")
    import datasets

    name = NAME.fullmatch(Path(given).as_posix())
    assert name is not None
    try:
        found = datasets.load_dataset(name["dataset"], name["config"])
    except Exception as error:  # the hub's client and each file format raise their own
        reason = " ".join(str(error).split())[:300]
        raise FileNotFoundError(
            f"{missing}, and does not load from the hub ({reason}); check the path, or give a dataset as "
            "OWNER/NAME or OWNER/NAME:CONFIG"
        ) from error
    if (split := next((split for split in splits if split in found), None)) is None:
        raise ValueError(
            f"the dataset {given} has no split {splits[0]!r}, only {list(found)}; "
            "save one of those with datasets' save_to_disk, and pass that folder"
        )
    return [Path(file["filename"]) for file in found[split].cache_files]
