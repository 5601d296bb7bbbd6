"""`--config FILE`: reads a command's options from TOML. They become its defaults, so flags win over them."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import typer

# A flag also wins over the key that would overrule or contradict it.
RIVALS = {"epochs": "steps", "resume": "overwrite", "overwrite": "resume"}


def read(context: typer.Context, path: Path | None) -> None:
    """The values go in as text, so that they are checked exactly as flags are."""
    if path is None:
        return
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot read --config {path} ({error}); give a TOML file with lines like lora = 16"
        ) from error
    known = {each.opts[0].removeprefix("--"): each for each in context.command.params if each.name != "config"}
    defaults: dict[str, Any] = {}
    for key, value in table.items():
        if (option := known.get(key.replace("_", "-"))) is None:
            near = difflib.get_close_matches(key.replace("_", "-"), known, 1)
            cure = f"did you mean {near[0]}?" if near else "the keys are the options of --help, without their dashes"
            raise ValueError(f"{path} has the unknown key {key!r}; {cure}")
        values = value if isinstance(value, list) else [value]
        takes_several = option.multiple or option.nargs != 1
        if any(isinstance(each, dict | list) for each in values) or (values is value and not takes_several):
            raise ValueError(
                f"{key} in {path} is {value!r}; give {'a list of values' if takes_several else 'one value'}"
            )
        if str(option.name) in defaults:
            raise ValueError(f"{path} has {key} twice, in two spellings; keep one")
        defaults[str(option.name)] = list(map(str, values)) if takes_several else str(value)
    context.default_map = defaults


def overruled(context: typer.Context) -> set[str]:
    """Names the options from the file that a rival flag wins over."""
    sources = {name: getattr(context.get_parameter_source(name), "name", None) for name in context.params}
    return {key for flag, key in RIVALS.items() if (sources[flag], sources[key]) == ("COMMANDLINE", "DEFAULT_MAP")}
