"""An update's tensors as the coordinator holds them. A matrix that came as singular vectors stays
so: its length follows from them, and a round's are multiplied out together.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from fedling.codec.decode import factors_in, parse, step_in, values_of
from fedling.codec.format import MAX_RANK, Numbers
from fedling.codec.tensors import length_of
from fedling.plan.format import Array, TensorSpec
from fedling.protocol.plausibility import MAX_CHANGE

MAX_CANCELLING = 2 * math.sqrt(MAX_RANK)
"""The lengths of a matrix's terms, summed, in lengths of the matrix. Orthogonal terms reach half of
it. Past it, rounding could hide the true length, so such a matrix is multiplied out exactly."""

RANK_AT_ONCE = 256


@dataclass(frozen=True)
class Factored:
    """The matrix `left @ right`. No value of it is beyond the limit on a weight's change."""

    left: Array
    right: Array
    length: float

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.right.nbytes


Change = Array | Factored
Changed = dict[str, Change]


def read_changes(payload: bytes, specs: Sequence[TensorSpec], weights: Container[str]) -> Changed:
    """Only the named `weights` may stay factored."""
    changed: Changed = {}
    for spec, entry in parse(payload, specs):
        factored = None
        if spec.name in weights and isinstance(entry, Numbers) and entry.form > 0:
            factored = _factored(entry, spec)
        changed[spec.name] = factored or values_of(entry, spec)
    return changed


def length_in(change: Change) -> float:
    return change.length if isinstance(change, Factored) else length_of(change)


def _factored(numbers: Numbers, spec: TensorSpec) -> Factored | None:
    step, (left, right) = float(step_in(numbers, spec)), factors_in(numbers, spec)
    overlaps = (left.T @ left) * (right @ right.T)
    steps, terms = math.sqrt(max(overlaps.sum(), 0)), np.sqrt(overlaps.diagonal())
    if not (terms.all() and terms.sum() <= MAX_CANCELLING * steps):
        return None
    if steps * step > MAX_CHANGE["weight"]:
        return None
    narrowest = np.min_scalar_type(-int(np.abs(right).max()) - 1)
    return Factored((left * step).astype(np.float32), right.astype(narrowest), steps * step)


class Sum:
    """Of one tensor's changes, each times its own factor."""

    def __init__(self, spec: TensorSpec) -> None:
        self._total = np.zeros(spec.shape, spec.dtype)
        self._lefts: list[Array] = []
        self._rights: list[Array] = []
        self._rank = 0

    def add(self, change: Change, factor: float) -> None:
        if not isinstance(change, Factored):
            self._total += np.float32(factor) * change
            return
        self._lefts.append(np.float32(factor) * change.left)
        self._rights.append(change.right)
        self._rank += len(change.right)
        if self._rank >= RANK_AT_ONCE:
            self._multiply_out()

    def total(self) -> Array:
        if self._rank:
            self._multiply_out()
        return self._total

    def _multiply_out(self) -> None:
        product = np.hstack(self._lefts) @ np.concatenate(self._rights, dtype=np.float32)
        self._total += product.reshape(self._total.shape)
        self._lefts, self._rights, self._rank = [], [], 0
