"""Encodes a delta within a number of bytes. What it leaves out, the sender adds to the next."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import zstandard

from fedling.codec.approximate import Approximation, short_floats
from fedling.codec.decode import from_numbers
from fedling.codec.format import CODEC_FORMAT, MAX_RANK, Coded, Delta, Numbers, Raw, matrix_shape
from fedling.codec.integers import pack_integers
from fedling.packing import pack
from fedling.plan.format import Array, TensorSpec, Weights

BYTES_PER_SIDE = 1.25
"""For each row and each column of each weight: about four singular vectors of each."""

SMALL_MODEL_PARAMETERS = 10_000
SMALL_DELTA_BYTES, LEAST_SAVING = 5000, 55
"""To save on a delta this small is not worth any accuracy, unless it is a 55th of the model."""

NORM_POWER = 0.5
"""A tensor that moves less gets a finer step, but not in proportion."""

BIT_WORTH = 0.13
"""The squared error, in squared steps, that one bit must remove."""

_TRIALS, _NARROW = 16, 1.06
_NEAR_ENOUGH, _WELL_USED = 0.95, 0.8

_Attempt = tuple[bytes, dict[str, Numbers]]

# Quantized values hold no repeats worth a match, so zstd serves as an entropy coder.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


@dataclass
class Hint:
    """The coarseness that suited a sender's last delta, for a limit of one byte. The next search
    starts there, and often ends there."""

    coarseness: float = 0.4


def usual_bytes(specs: Sequence[TensorSpec]) -> int:
    """The limit under `compression: auto`. A small model's is never reached."""
    weights = [spec for spec in specs if spec.role == "weight"]
    raw_bytes = sum(spec.size_bytes for spec in specs if spec.role != "frozen")
    if sum(math.prod(spec.shape) for spec in weights) < SMALL_MODEL_PARAMETERS:
        return raw_bytes // 4 + least_bytes(specs) + 256
    needed = least_bytes(specs) + round(BYTES_PER_SIDE * _sides(weights))
    return max(needed, min(SMALL_DELTA_BYTES, raw_bytes // LEAST_SAVING))


def least_bytes(specs: Sequence[TensorSpec]) -> int:
    """Roughly what a delta takes that leaves out every weight."""
    buffers = (spec for spec in specs if spec.role not in ("weight", "frozen"))
    return (
        24 + len(specs) + sum(s.size_bytes // (4 if _is_statistic(s) else 1) + 4 for s in buffers)
    )


def encode(
    delta: Weights, specs: Sequence[TensorSpec], limit_bytes: int | None, hint: Hint | None = None
) -> tuple[bytes, Weights]:
    """Returns the payload, and each weight's residual. Without a limit, it is exact. Only buffers,
    which cannot wait, can take it past the limit."""
    if limit_bytes is None:
        return encode_exactly(delta, specs), {}
    given = [spec for spec in specs if spec.name in delta]
    weights = [spec for spec in given if spec.role == "weight"]
    rank = min(6 + 12 * limit_bytes // max(_sides(weights), 1), MAX_RANK)
    tensors = {s.name: Approximation(delta[s.name].reshape(matrix_shape(s)), rank) for s in weights}
    buffers = {s.name: _buffer(delta[s.name], s) for s in given if s.role != "weight"}
    norm = math.hypot(*(tensor.norm for tensor in tensors.values())) or 1.0

    def attempt(coarseness: float, worth: float) -> _Attempt:
        steps = {n: coarseness * norm * (t.norm / norm) ** NORM_POWER for n, t in tensors.items()}
        numbers = {name: tensor.at(steps[name], worth) for name, tensor in tensors.items()}
        return payload_of(numbers | buffers, specs), numbers

    payload, numbers = _finest_within(limit_bytes, attempt, hint or Hint())
    return payload, {
        s.name: np.asarray(delta[s.name] - from_numbers(numbers[s.name], s)) for s in weights
    }


def _finest_within(
    limit_bytes: int, attempt: Callable[[float, float], _Attempt], hint: Hint
) -> _Attempt:
    """The size is close to a power of the coarseness, so a few guesses find it.

    At a `cliff`, a whole tensor stops being worth its bits at once, as noise does. Past it bits
    are made cheaper as the step grows, so that the limit is still used.
    """
    best, coarseness = None, hint.coarseness / math.sqrt(limit_bytes)
    too_fine, fitting, cliff = 0.0, math.inf, math.inf
    for trial in range(_TRIALS):
        tried = attempt(coarseness, BIT_WORTH * min(cliff / coarseness, 1) ** 6)
        share = len(tried[0]) / limit_bytes
        finest = best is not None and tried[0] == best[0] and not too_fine
        if _NEAR_ENOUGH <= share <= 1 or finest:
            best, fitting = tried, fitting if finest else coarseness
            break
        if share > 1:
            too_fine = coarseness
        else:
            best, fitting = max(tried, best or tried, key=lambda each: len(each[0])), coarseness
        if fitting < _NARROW * too_fine:
            if (best and len(best[0]) > _WELL_USED * limit_bytes) or cliff < math.inf:
                break
            cliff, fitting, coarseness = too_fine, math.inf, _NARROW * fitting
            continue
        # Where the size hardly answers, the guesses grow bolder.
        boldness = 1 if cliff < math.inf or (too_fine and best) else 2**trial
        factor = (2 * share / (1 + _NEAR_ENOUGH)) ** (0.7 * min(boldness, 16))
        coarseness *= min(max(factor, 0.1 if best else 1.05**trial**2), 10)
        if not too_fine < coarseness < fitting:
            coarseness = math.sqrt(too_fine * fitting)
    if best:
        hint.coarseness = min(max(min(fitting, cliff) * math.sqrt(limit_bytes), 0.01), 2)
    return best or attempt(1e9, BIT_WORTH)


def encode_exactly(delta: Weights, specs: Sequence[TensorSpec]) -> bytes:
    return payload_of({s.name: raw(delta[s.name], s) for s in specs if s.name in delta}, specs)


def payload_of(coded: Mapping[str, Coded | Numbers], specs: Sequence[TensorSpec]) -> bytes:
    entries = [coded.get(spec.name) for spec in specs]
    streamed = [entry for entry in entries if isinstance(entry, Numbers)]
    parts = [entry.head for entry in streamed] + [entry.body for entry in streamed]
    stream = pack_integers(np.concatenate(parts, dtype=np.int32)) if parts else b""
    tensors = [entry.form if isinstance(entry, Numbers) else entry for entry in entries]
    packed = pack(Delta(CODEC_FORMAT, tensors, stream))
    return zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY).compress(packed)


def raw(tensor: Array, spec: TensorSpec) -> Raw:
    return Raw(np.asarray(tensor, spec.dtype).tobytes())


def _buffer(tensor: Array, spec: TensorSpec) -> Raw | Numbers:
    return short_floats(tensor) if _is_statistic(spec) else raw(tensor, spec)


def _is_statistic(spec: TensorSpec) -> bool:
    """Training pulls BatchNorm's back to the data, so their errors do not add up."""
    return spec.role == "variance" or (spec.role == "buffer" and spec.name.endswith("running_mean"))


def _sides(weights: Sequence[TensorSpec]) -> int:
    return sum(sum(matrix_shape(spec)) for spec in weights)
