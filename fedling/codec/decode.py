"""Decoding, which gives the same bits on every CPU.

Products are of integers that float64 holds, so they are exact in any order of summation. All else
is one elementwise IEEE operation at a time.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from fedling.codec.format import (
    CODEC_FORMAT,
    DENSE,
    DROPPED_BITS,
    MAX_STEP_CODE,
    SHORT_FLOATS,
    Coded,
    Delta,
    Drawn,
    Numbers,
    Raw,
    lengths,
    matrix_shape,
    step_of,
)
from fedling.codec.integers import unpack_integers
from fedling.errors import FormatError
from fedling.packing import decompress, digest, unpack
from fedling.plan.format import Array, TensorSpec, Weights

_VALUES_AT_ONCE = 2**16


def size_limit(specs: Sequence[TensorSpec]) -> int:
    """The most bytes that a delta of this model can need, packed or not."""
    raw_bytes = sum(spec.size_bytes + 32 for spec in specs)
    return raw_bytes + raw_bytes // 100 + 1024


def decode(payload: bytes, specs: Sequence[TensorSpec]) -> Weights:
    """Returns the tensors that the delta changes."""
    return {spec.name: values_of(entry, spec) for spec, entry in parse(payload, specs)}


def parse(payload: bytes, specs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, Coded | Numbers]]:
    """Undoes the entropy code, and multiplies nothing out."""
    delta = unpack(decompress(payload, size_limit(specs)), Delta)
    if delta.format != CODEC_FORMAT:
        raise FormatError(f"malformed: codec format {delta.format}, expected {CODEC_FORMAT}")
    if len(delta.tensors) != len(specs):
        raise FormatError(f"wrong shape: {len(delta.tensors)} tensors, expected {len(specs)}")
    pairs = list(zip(specs, delta.tensors, strict=True))
    streamed = _split(delta.stream, [(s, form) for s, form in pairs if isinstance(form, int)])
    return [(s, streamed[s.name] if isinstance(c, int) else c) for s, c in pairs if c is not None]


def values_of(entry: Coded | Numbers, spec: TensorSpec) -> Array:
    return from_numbers(entry, spec) if isinstance(entry, Numbers) else _stated(entry, spec)


def _split(stream: bytes, forms: list[tuple[TensorSpec, int]]) -> dict[str, Numbers]:
    for spec, form in forms:
        roles = ("buffer", "variance") if form == SHORT_FLOATS else ("weight",)
        if spec.role not in roles or form > min(matrix_shape(spec)):
            raise FormatError(f"malformed: {spec.name} may not have the form {form}")
    sizes = [lengths(form, spec) for spec, form in forms]
    ends = [0, *itertools.accumulate([head for head, _ in sizes] + [body for _, body in sizes])]
    integers = unpack_integers(stream, ends[-1])
    parts = [integers[start:end] for start, end in itertools.pairwise(ends)]
    return {s.name: Numbers(f, parts[i], parts[len(forms) + i]) for i, (s, f) in enumerate(forms)}


def from_numbers(numbers: Numbers, spec: TensorSpec) -> Array:
    form, head, body = numbers
    if form == 0:
        return np.zeros(spec.shape, np.float32)
    if form == SHORT_FLOATS:
        sizes = ((np.abs(body) + head[0]).astype(np.uint32) << DROPPED_BITS).view(np.float32)
        signed: Array = np.where(body, np.copysign(sizes, body, dtype=np.float32), 0)
        return signed.reshape(spec.shape)
    step = step_in(numbers, spec)
    counts = body.astype(np.float32) if form == DENSE else _product(*factors_in(numbers, spec))
    with np.errstate(all="ignore"):
        counts *= step
    return counts.reshape(spec.shape)


def step_in(numbers: Numbers, spec: TensorSpec) -> np.float32:
    if abs(code := int(numbers.head[0])) > MAX_STEP_CODE:
        raise FormatError(f"malformed: {spec.name} has an impossible step")
    with np.errstate(all="ignore"):
        return np.float32(step_of(code))


def factors_in(numbers: Numbers, spec: TensorSpec) -> tuple[Array, Array]:
    """Of a tensor whose form is a rank: whole numbers in float64, whose product counts steps."""
    rank, vectors = numbers.form, numbers.body.astype(float)
    middle = rank * matrix_shape(spec)[0]
    left = vectors[:middle].reshape(rank, -1).T * numbers.head[1:]
    right = vectors[middle:].reshape(rank, -1)
    if np.abs(left).max(0) @ np.abs(right).max(1) >= 2**52:
        raise FormatError(f"malformed: the factors of {spec.name} are too large")
    return left, right


def _product(left: Array, right: Array) -> Array:
    rows, columns = len(left), right.shape[1]
    counts, band = np.empty((rows, columns), np.float32), -(-_VALUES_AT_ONCE // columns)
    for top in range(0, rows, band):
        counts[top : top + band] = left[top : top + band] @ right
    return counts


def _stated(coded: Coded, spec: TensorSpec) -> Array:
    rows, columns = matrix_shape(spec)
    if isinstance(coded, Raw):
        return _matrix(coded.values, spec.dtype, rows, columns, spec).reshape(spec.shape)
    if spec.role != "weight":
        raise FormatError(f"malformed: {spec.name} may not be quantized")
    if isinstance(coded, Drawn):
        levels = _matrix(coded.levels, "float32", 1, max(len(coded.levels) // 4, 1), spec)
        picks = np.frombuffer(hashlib.shake_128(coded.seed).digest(math.prod(spec.shape)), np.uint8)
        return np.resize(levels, 256)[picks].reshape(spec.shape)
    steps = _matrix(coded.steps, "float32", 1 if len(coded.steps) == 4 else rows, 1, spec)
    counts = _matrix(coded.values, "int8", rows, columns, spec).astype(np.float32)
    with np.errstate(all="ignore"):
        counts *= steps
    return counts.reshape(spec.shape)


def _matrix(data: bytes, dtype: str, rows: int, columns: int, spec: TensorSpec) -> Array:
    if len(data) != rows * columns * np.dtype(dtype).itemsize:
        raise FormatError(f"wrong shape: the values for {spec.name} do not fill {spec.shape}")
    return np.frombuffer(data, dtype).reshape(rows, columns)


def zeros(specs: Sequence[TensorSpec]) -> Weights:
    return {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs}


def added(weights: Weights, delta: Weights) -> Weights:
    """Leaves its arguments as they are.

    A sum that starts from zeros never holds -0.0, so the sign of a decoded zero, which does
    depend on the order of summation, never reaches a model.
    """
    return weights | {name: np.asarray(weights[name] + change) for name, change in delta.items()}


def model_digest(weights: Weights) -> bytes:
    layout = repr([(name, tensor.shape) for name, tensor in weights.items()]).encode()
    return digest(layout, *(np.ascontiguousarray(tensor).data for tensor in weights.values()))
