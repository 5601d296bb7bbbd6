"""Parquet, Arrow files, and the folders that `datasets` saves."""

import json
from pathlib import Path

from fastfeed.source.files.formats.tensors import parsing
from fastfeed.source.refusals import Empty
from fastfeed.source.tables.columns import Columns, join
from fastfeed.source.values.stamps import Stamp


def parquet(path: Path) -> Columns:
    import pyarrow.parquet

    from fastfeed.source.memory.arrow import from_table

    with parsing("Parquet"), pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read()
        table.validate(full=True)
    return from_table(table)


def arrow(path: Path) -> Columns:
    import pyarrow

    from fastfeed.source.memory.arrow import from_table

    with parsing("Arrow"):
        mapped = pyarrow.memory_map(str(path))
        is_file = mapped.read_at(6, 0) == b"ARROW1"
        mapped.seek(0)
        table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(mapped).read_all()
        table.validate(full=True)
    return from_table(table, on_disk=True, maps=(Stamp(path),))


def saved_dataset(folder: Path) -> Columns:
    with parsing("a saved dataset"):
        state = json.loads((folder / "state.json").read_text(encoding="utf-8"))
        shards = [folder / Path(shard["filename"]).name for shard in state["_data_files"]]
    if not shards:
        raise Empty("the dataset is empty; there is nothing to serve")
    table = join([arrow(shard) for shard in shards])
    shown = None if state.get("_output_all_columns") else state.get("_format_columns")
    return {name: column for name, column in table.items() if not shown or name in shown}
