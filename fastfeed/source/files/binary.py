"""Read the flat, little-endian token files of nanoGPT, llm.c, Megatron and datatrove. The tokens stay on disk."""

import os
import struct
from pathlib import Path

import numpy as np
import numpy.typing as npt

from fastfeed.source.disk import Stamp, from_file
from fastfeed.source.slices import Lazy, Reads, offsets_of
from fastfeed.source.tokens import Tokens

LLMC_TOKENS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # the dtype for each magic number and version
LLMC_OTHERS = (20240326, 20240327, 20240328, 20240522, 20240527, 20240803)  # checkpoints, tokenizers and evaluations
LLMC_MAGICS = tuple(struct.pack("<i", magic) for magic in (*(magic for magic, _ in LLMC_TOKENS), *LLMC_OTHERS))
LLMC_HEADER = 1024  # bytes
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document boundaries
MEGATRON_DTYPES = dict(enumerate(["<u1", "<i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
DATATROVE_SIDE_FILES = (".index", ".metadata", ".loss")
LARGEST_VOCABULARY = 1 << 20  # four times the largest in use


class Stored(Lazy):
    """A one-dimensional array that stays in its file.

    Slices are read, not mapped, so a failing disk raises OSError instead of crashing, and nothing stays resident.
    """

    def __init__(self, path: Path, dtype: npt.DTypeLike, count: int, offset: int = 0) -> None:
        self.path = path.absolute()
        self._dtype = self.piece_dtype = np.dtype(dtype)
        self.size = count
        self._offset = offset
        self.stamp = Stamp(path)
        status = path.stat()
        if count < 0 or offset + count * self._dtype.itemsize > status.st_size:
            raise ValueError(
                f"its header claims {count:,} values of {self._dtype.itemsize} bytes from byte {offset:,} on, "
                f"but {path.name} has {status.st_size:,} bytes; it is truncated or damaged, so write or copy it again"
            )

    def mapping(self) -> np.ndarray:
        return np.memmap(self.path, self._dtype, "r", self._offset, (self.size,))

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, self._dtype)
        with open(self.path, "rb") as file:
            file.seek(self._offset + start * self._dtype.itemsize)
            if file.readinto(out.view(np.uint8).data) != out.nbytes:
                raise self.stamp.error()
            self.stamp.check(os.fstat(file.fileno()))  # after the read, so that no write can slip in between
        return out

    def read_pieces(self, pieces: Reads, out: np.ndarray) -> None:
        with open(self.path, "rb", buffering=0) as file:
            from_file(file, self._offset, pieces, out, self)
            self.stamp.check(os.fstat(file.fileno()))


def checked_offsets(offsets: np.ndarray, end: int, what: str) -> np.ndarray:
    offsets = offsets.astype(np.int64)
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != end or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its {what} do not rise from 0 to {end:,}; it is empty, truncated or damaged")
    return offsets


def headerless(path: Path, dtype: np.dtype | None) -> Tokens:
    """Read a file of raw ids. Without a `dtype`, their width is inferred from their values."""
    size = path.stat().st_size
    if dtype is None:
        _refuse_floats(path, size)
        dtype = _infer_dtype(path, size)
    if size % dtype.itemsize:
        raise ValueError(
            f"{size:,} bytes are not a whole number of {dtype.name} ids; it is truncated, or needs another token_dtype"
        )
    return Tokens(Stored(path, dtype, size // dtype.itemsize), on_disk=True)


def _sample(path: Path, dtype: str, count: int) -> np.ndarray:
    """Read 16 runs of values, spread evenly over the file."""
    values = Stored(path, dtype, count)
    return np.concatenate([values[at : at + 4096] for at in np.linspace(0, max(count - 4096, 0), 16, dtype=int)])


def _refuse_floats(path: Path, size: int) -> None:
    """Raise if the file holds floats: whole numbers, or values of modest size. Ids read as floats are neither."""
    for dtype in map(np.dtype, ("<f4", "<f8")):
        if size % dtype.itemsize:
            continue
        values = _sample(path, dtype.str, size // dtype.itemsize)
        values = np.abs(values[values.view(f"u{dtype.itemsize}") != 0])
        with np.errstate(invalid="ignore"):
            are_ids = (values >= 1) & (values < LARGEST_VOCABULARY) & (values == np.floor(values))
            are_modest = (values > 1e-6) & (values < 1e6)
        distinct = len(np.unique(values))
        if (distinct >= 2 and are_ids.all()) or (distinct >= 32 and are_modest.mean() > 0.99):
            raise ValueError(
                f"it has no header, and seems to hold {dtype.name} values, not ids; save them as integers, or if it "
                "does hold 16-bit ids, state that with token_dtype='uint16' (--token-dtype on the command line)"
            )


def _infer_dtype(path: Path, size: int) -> np.dtype:
    """Tell 16-bit ids from wider ones, in which every second 16-bit value is tiny. Raise if that is in doubt."""
    sample = _sample(path, "<u4", size // 4)
    small = sample < LARGEST_VOCABULARY
    negative = sample >> 16 == 0xFFFF
    if not sample.any() or np.mean((small | negative)[sample != 0]) < 0.9:  # zeros read alike at any width
        return np.dtype("<u2")
    if small.all() and sample.max() >> 16 and np.median(sample & 0xFFFF) > 255 and sample[1::2].any():
        return np.dtype("<u4")
    likely = "int64" if not sample[1::2][~negative[1::2]].any() else "int32" if negative.any() else "uint32"
    raise ValueError(
        f"it has no header, and its width is in doubt: it could hold uint16 or {likely} ids; "
        f"state it with token_dtype='{likely}' or 'uint16' (--token-dtype on the command line)"
    )


def llmc(path: Path) -> Tokens:
    magic, version, count = Stored(path, "<i4", LLMC_HEADER // 4)[:3].tolist()
    if magic in LLMC_OTHERS:
        raise ValueError("it is an llm.c model checkpoint, tokenizer or evaluation file, not tokens; pass the data")
    if (magic, version) not in LLMC_TOKENS:
        raise ValueError(f"it is an llm.c token file of the unknown version {version}; upgrade fastfeed")
    dtype = np.dtype(LLMC_TOKENS[magic, version])
    ids = Stored(path, dtype, count, LLMC_HEADER)
    if extra := path.stat().st_size - LLMC_HEADER - count * dtype.itemsize:
        raise ValueError(f"it has {extra:,} bytes after the {count:,} tokens that its header claims; it is damaged")
    return Tokens(ids, on_disk=True)


def megatron(index: Path) -> Tokens:
    header = Stored(index, "u1", MEGATRON_HEADER.size)[:].tobytes()
    magic, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(header)
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
        raise ValueError(f"{index.name} is not a known Megatron index (version {version}, dtype code {code})")
    if index.stat().st_size == len(header) - 8 + 12 * sequences:
        raise ValueError(f"{index.name} has no document table, as from fairseq; pass the tokens as an array instead")
    dtype = np.dtype(MEGATRON_DTYPES[code])
    at = len(header)
    documents = Stored(index, "<i8", boundaries, at + 12 * sequences)[:]
    lengths = Stored(index, "<i4", sequences, at)[:]
    pointers = Stored(index, "<i8", sequences, at + 4 * sequences)[:]
    offsets = offsets_of(lengths)
    data = index.with_suffix(".bin")
    if (lengths < 0).any() or not np.array_equal(pointers, offsets[:-1] * dtype.itemsize):
        raise ValueError(f"the lengths and offsets in {index.name} disagree; it is damaged")
    if (size := data.stat().st_size) != offsets[-1] * dtype.itemsize:
        raise ValueError(
            f"{index.name} claims {offsets[-1] * dtype.itemsize:,} bytes and {data.name} has {size:,}; "
            "one of them is truncated, or they do not belong together"
        )
    starts = offsets[checked_offsets(documents, sequences, "document boundaries")]
    return Tokens(Stored(data, dtype, int(offsets[-1])), offsets=starts, on_disk=True)


def beside(path: Path, suffix: str) -> Path:
    """Append `suffix` to the whole name, as in `a.ds.index`."""
    return path.with_name(path.name + suffix)


def is_datatrove(path: Path) -> bool:
    return beside(path, ".index").exists()


def datatrove(path: Path) -> Tokens:
    index, metadata, loss = (beside(path, suffix) for suffix in DATATROVE_SIDE_FILES)
    ends = Stored(index, "<i8", -(-index.stat().st_size // 8))[:]
    size = path.stat().st_size
    count = int(ends[-1]) if len(ends) else 0
    stated = metadata.read_bytes().split(b"\n")[0].rpartition(b"|")[2].strip() if metadata.exists() else b""
    widths = [int(stated)] if stated in (b"2", b"4") else [2, 4]
    if (width := next((width for width in widths if width * count == size), None)) is None:
        raise ValueError(f"it has {size:,} bytes, and {index.name} claims {count:,} tokens; one of them is truncated")
    offsets = checked_offsets(np.concatenate([[0], ends]), count, "document ends")
    mask_size = loss.stat().st_size if loss.exists() else 0
    if mask_size not in (0, count):
        raise ValueError(
            f"{loss.name} has {mask_size:,} bytes for {count:,} tokens, and needs one for each; "
            "it is truncated, or belongs to another shard"
        )
    loss_mask = Stored(loss, "u1", count) if mask_size else None
    return Tokens(Stored(path, f"<u{width}", count), offsets=offsets, loss_mask=loss_mask, on_disk=True)
