"""The best whole numbers for one tensor at a given coarseness, by rate and distortion.

A matrix is sent value by value, or as its leading singular vectors (PowerSGD; Vogels, Karimireddy
and Jaggi, 2019). Each vector that is sent must remove more squared error than its bits are worth.
"""

import math

import numpy as np

from fedling.codec.format import DENSE, DROPPED_BITS, SHORT_FLOATS, Numbers, code_of, step_of
from fedling.codec.tensors import length_of
from fedling.plan.format import Array

FINEST_STEP = 0.25
"""In units of the tensor's RMS. A finer one trains no better."""

ROUNDING = 0.3
"""Under a half, since a number nearer to zero costs fewer bits."""

HEAD_BITS = 16
MIN_NORM = 1e-25
_SAMPLED_VALUES = 2**13
_NOTHING = Numbers(0, np.zeros(0, np.int32), np.zeros(0, np.int32))


class Approximation:
    """Holds the tensor's decomposition, so that trying another coarseness is cheap."""

    def __init__(self, matrix: Array, rank: int) -> None:
        self._matrix = matrix
        self.norm = length_of(matrix)
        self._tall = matrix.shape[0] > matrix.shape[1]
        self._rank = min(rank, *matrix.shape) if min(matrix.shape) > 1 else 0
        if self.norm < MIN_NORM:
            return
        self._sample = matrix.ravel()
        # A sample would miss the few rows that changed in an embedding.
        if matrix.size > _SAMPLED_VALUES and np.count_nonzero(matrix) > matrix.size // 8:
            self._sample = np.random.default_rng(0).choice(self._sample, _SAMPLED_VALUES)
        if self._rank:
            self._short, self._long = decomposed(
                matrix.T if self._tall else matrix, self._rank, self.norm
            )

    def at(self, step: float, worth: float) -> Numbers:
        """`worth` is the squared error, in squared steps, that one bit must remove."""
        if self.norm < MIN_NORM or step > 2 * self.norm:
            return _NOTHING
        step = max(step, FINEST_STEP * self.norm / math.sqrt(self._matrix.size))
        counts = _counts(values := self._sample[None] / np.float32(step))
        gain = (
            _gains(values, counts, worth)[0] * self._matrix.size / values.size - worth * HEAD_BITS
        )
        factored_gain, factored = self._factored(step, worth) if self._rank else (0, _NOTHING)
        return self._dense(step) if gain > factored_gain else factored

    def _dense(self, step: float) -> Numbers:
        values = self._matrix.ravel()
        counts = _counts(values / np.float32(step))
        # The step that fits these counts best is a little larger than the one that chose them.
        fitted = float(values @ counts) / max(float(counts @ counts), 1)
        return Numbers(DENSE, np.array([code_of(fitted)]), counts.astype(np.int32))

    def _factored(self, step: float, worth: float) -> tuple[float, Numbers]:
        """Quantizes each long vector, and then fits the short one to it."""
        values = self._long * np.float32(self.norm / step)
        long = _counts(values)
        lengths = np.maximum(np.linalg.norm(long, axis=1), 1)
        # In these units, an error in a short vector costs as much as one in a long vector.
        short = self._short * ((values * long).sum(1) / lengths)[:, None]
        gains = _gains(short, _counts(short), worth) - worth * (_bits(long) + HEAD_BITS)
        if not (kept := gains > 0).any():
            return 0, _NOTHING
        long, short, lengths = long[kept], short[kept], lengths[kept]
        code = code_of(step / (4 * lengths.max()))
        exact = step / lengths / step_of(code)
        multipliers = np.rint(exact)
        short = _counts(short * (exact / multipliers)[:, None])
        body = np.concatenate([long, short] if self._tall else [short, long], None)
        head = np.array([code, *multipliers], np.int32)
        return gains[kept].sum(), Numbers(len(long), head, body.astype(np.int32))


def short_floats(tensor: Array) -> Numbers:
    """Each value toward zero, to within an eighth of itself, whatever the others' size."""
    values = tensor.astype(np.float32).ravel()
    codes = np.abs(values).view(np.int32) >> DROPPED_BITS
    base = codes[codes > 0].min(initial=codes.max(initial=1)) - 1
    body = np.sign(values).astype(np.int32) * np.maximum(codes - base, 0)
    return Numbers(SHORT_FLOATS, np.array([base]), body)


def decomposed(wide: Array, rank: int, norm: float) -> tuple[Array, Array]:
    """The leading left singular vectors by subspace iteration, and the matrix of unit norm in
    their basis. No product is of two unscaled factors, which could overflow or vanish."""
    scale = np.float32(1 / norm)
    basis: Array = np.random.default_rng(0).standard_normal((len(wide), rank + 4), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(wide @ (basis.T @ wide * scale).T * scale)[0]
    projected = basis.T @ wide * scale
    rotation = np.linalg.eigh(projected @ projected.T)[1][:, : -rank - 1 : -1].T
    return rotation @ basis.T, rotation @ projected


def _counts(values: Array) -> Array:
    counts: Array = np.trunc(values + np.copysign(np.float32(ROUNDING), values))
    return counts


def _gains(values: Array, counts: Array, worth: float) -> Array:
    """For each row, the squared error that it removes, less the worth of its bits."""
    gains: Array = (counts * (2 * values - counts)).sum(1) - worth * _bits(counts)
    return gains


def _bits(counts: Array) -> Array:
    """For each row, as if its magnitudes were geometric."""
    mean = np.abs(counts).mean(1, np.float64) + 1e-12
    each = (1 + mean) * np.log2(1 + mean) - mean * np.log2(mean) + mean / (1 + mean)
    bits: Array = each * counts.shape[1]
    return bits
