"""The `arrays` format: `x` and `y` in an .npz file, or in a pair of .npy or IDX files."""

import gzip
import io
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, cast

import numpy as np

from fedling.data.blocks import BLOCK_BYTES, NO_LABEL, Block, DataError, Reading
from fedling.plan.format import Array

IDX_NAME = re.compile(r"idx\d[-.]?[a-z]+(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)
_X_WORD = re.compile(r"(?<![a-z])(x|images|features)(?![a-z])", re.IGNORECASE)
_Y_WORD = re.compile(r"(?<![a-z])(y|labels|targets)(?![a-z])", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_DAMAGE = ValueError, EOFError, RuntimeError, TokenError, zipfile.error, zlib.error, struct.error
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class _Stream:
    """An array that is read from front to back."""

    file: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def take(self, rows: int) -> Array:
        if len(data := self.file.read(rows * self.row_bytes)) < rows * self.row_bytes:
            raise EOFError("it is cut short")
        return np.frombuffer(data, self.dtype).reshape(rows, *self.shape[1:])


def holds_labels(name: str) -> bool:
    """Whether it is the second file of a pair."""
    return not name.lower().endswith(".npz") and bool(_Y_WORD.search(name))


def partner_of(file: Path) -> Path | None:
    """train_y.npy for train_x.npy, and the labels of an IDX file of images."""
    if file.suffix.lower() == ".npz" or not _X_WORD.search(file.name):
        return None
    name = re.sub(r"idx\d", "idx1", file.name)
    words = ("y", "Y", "labels", "Labels", "targets")
    partners = (file.with_name(_X_WORD.sub(word, name)) for word in words)
    return next(filter(Path.exists, partners), None)


def read_arrays(file: Path, reading: Reading) -> Iterator[Block]:
    try:
        with ExitStack() as stack:
            x, y = _open(file, reading, stack)
            if not x.shape or (y and y.shape[:1] != x.shape[:1]):
                raise DataError(
                    f"{file}: x has shape {x.shape} and y {y and y.shape}; their lengths must match"
                )
            step = max(BLOCK_BYTES // max(x.row_bytes + (y.row_bytes if y else 0), 1), 1)
            for first in range(0, x.shape[0], step):
                rows = min(step, x.shape[0] - first)
                yield array_block(
                    x.take(rows), y.take(rows) if y else None, reading, str(file), first
                )
    except MemoryError:
        raise DataError(f"{file} does not fit in memory; save it in C order") from None
    except (OSError, *_DAMAGE) as error:
        kind = ".npy or IDX file, or pair," if _is_single(file) else ".npz file"
        # numpy's own text may quote the file.
        cause = getattr(error, "strerror", None) or "it is damaged, cut short or of another kind"
        raise DataError(f"{file} is not a readable {kind} of numbers: {cause}") from None


def array_block(x: Array, y: Array | None, reading: Reading, where: str, first: int = 0) -> Block:
    """Samples with NaN or infinity are left out. Text in `y` names classes."""
    kinds = "biuf" if reading.spec.task == "regression" else "biufUS"
    for name, array, allowed in (("x", x, "biuf"), ("y", y, kinds)):
        if array is not None and array.dtype.kind not in allowed:
            raise DataError(f"{where}: {name} must hold numbers, not {array.dtype.name}")
    lines, kept = np.arange(len(x)) + first + 1, _finite(x) & (True if y is None else _finite(y))
    if not kept.all():
        reading.skipped["samples with NaN or infinite values"] += int((~kept).sum())
        x, y, lines = x[kept], None if y is None else y[kept], lines[kept]
    if y is None or reading.spec.task == "regression":
        return Block(x, y, lines=lines)
    if y.size != len(y):
        raise DataError(
            f"{where}: y has rows of shape {y.shape[1:]}; give one label a sample, not one-hot rows"
        )
    if y.dtype.kind in "US":
        names, codes = np.unique(np.char.strip(y.ravel().astype(str)), return_inverse=True)
        if np.char.isdecimal(names).all():
            return Block(x, names.astype(float)[codes], lines=lines)
        return Block(
            x, np.where(names[codes] == "", NO_LABEL, codes), tuple(map(str, names)), lines=lines
        )
    if y.dtype.kind == "f" and (y != np.rint(y)).any():
        raise DataError(
            f"{where}: y holds fractions; give whole class numbers, or use task: regression"
        )
    return Block(x, y.ravel(), lines=lines)


def _finite(array: Array) -> Array:
    if array.dtype.kind != "f":
        return np.ones(len(array), bool)
    largest = min(_LARGEST, float(np.finfo(array.dtype).max))
    return np.asarray((np.abs(array) <= largest).all(tuple(range(1, array.ndim))))


def _open(file: Path, reading: Reading, stack: ExitStack) -> tuple[_Stream, _Stream | None]:
    needs_y = reading.labelled and reading.spec.task != "anomaly"
    if not _is_single(file):
        archive = stack.enter_context(zipfile.ZipFile(file))
        names = {name.lower().removesuffix(".npy"): name for name in sorted(archive.namelist())}
        if "x" not in names or (needs_y and "y" not in names):
            raise DataError(f"{file} must hold arrays 'x' and 'y'; it has {list(names)[:8]}")
        wanted = ["x", "y"] if reading.labelled and "y" in names else ["x"]
        streams = [_npy(stack.enter_context(archive.open(names[name]))) for name in wanted]
    else:
        partner = partner_of(file) if reading.labelled else None
        if needs_y and partner is None:
            raise DataError(f"{file} has no labels beside it; name a pair like a_x.npy and a_y.npy")
        streams = [_single(path, stack) for path in (file, partner) if path]
    return streams[0], streams[1] if len(streams) > 1 else None


def _is_single(file: Path) -> bool:
    return file.suffix.lower() == ".npy" or bool(IDX_NAME.search(file.name))


def _single(path: Path, stack: ExitStack) -> _Stream:
    opened = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    file = cast(IO[bytes], stack.enter_context(opened))
    if path.suffix.lower() == ".npy":
        return _npy(file)
    zero, kind, axes = struct.unpack(">HBB", file.read(4))
    if zero or kind not in _IDX_TYPES:
        raise ValueError("it has no IDX header")
    shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    # IDX images have no axis for their one channel, which a convolution needs.
    return _Stream(
        file, (shape[0], 1, *shape[1:]) if axes == 3 else shape, np.dtype(_IDX_TYPES[kind])
    )


def _npy(file: IO[bytes]) -> _Stream:
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, by_columns, dtype = read_header(file)
    if dtype.hasobject:
        raise OSError(0, "it holds Python objects; save numbers, or text with astype(str)")
    if by_columns:
        whole = _Stream(file, shape[::-1], dtype).take(shape[-1]).T
        file = io.BytesIO(whole.tobytes())
    return _Stream(file, shape, dtype)
