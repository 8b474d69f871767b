"""Which rows end a sample, and which samples are held out from training.

A sample is held out if its ticket is under a bound. A file that is appended to or arrives only
lowers that bound or moves a series' tail forward, so what was trained on stays so.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from fedling.data.blocks import TICKETS
from fedling.data.stock import Stock
from fedling.plan.format import Array

MIN_GROUPS = 5
"""With fewer, one group is too much to hold out."""

MIN_HELD, MAX_HELD = 3, 20_000
MAX_EXCESS = 0.25
FAULTS = "samples whose label is not in data.normal"

Verdicts = Callable[[Array], dict[str, Array]]
"""For rows of `y`: masks of those that are of no use, by reason. One of "" is not counted."""


class Runs:
    """Row numbers, kept as runs of equal steps, so that a long series takes no memory."""

    def __init__(self, step: int) -> None:
        self._step, self._count = step, 0
        self._parts: list[Array] = [np.zeros((2, 0), np.int64)]

    def __len__(self) -> int:
        return self._count

    def extend(self, rows: Array) -> None:
        if len(rows):
            starts = np.append(0, np.flatnonzero(np.diff(rows) != self._step) + 1)
            self._parts.append(np.stack([starts + self._count, rows[starts]]))
            self._count += len(rows)

    def __getitem__(self, positions: Array) -> Array:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts, 1)]
        offsets, firsts = self._parts[0]
        runs = offsets.searchsorted(positions, "right") - 1
        rows: Array = firsts[runs] + (positions - offsets[runs]) * self._step
        return rows


class Selection:
    def __init__(
        self,
        stock: Stock,
        holdout: float,
        unusable: Verdicts,
        untrainable: Callable[[Array], Array],
    ) -> None:
        self._stock, self._unusable, self._untrainable = stock, unusable, untrainable
        self._field = "group" if _has_groups(stock) else "ticket"
        bounds = self._bounds_for(holdout) if 0 < holdout < 1 else [int(holdout * TICKETS)]
        for self._bound in bounds:
            most = (holdout + MAX_EXCESS) * self._split()
            if self.train and len(self.held) <= most:
                break

    def trains_on(self, rows: Array) -> Array:
        usual: Array = ~self._untrainable(self._stock.y[rows]) & (
            self._tickets(rows) >= self._bound
        )
        return usual

    def _split(self) -> int:
        """No training sample shares a row with one that is held out. Returns the count of all."""
        stride, back, count = self._stock.spec.stride, self._stock.spec.span - 1, 0
        self.train, self.held, self.skipped = Runs(stride), Runs(stride), Counter[str]()
        for ends in self._ends(self.skipped):
            held, count = self._tickets(ends - back) < self._bound, count + len(ends)
            self.train.extend(ends[self.trains_on(ends)])
            self.held.extend(ends[held])
            self.skipped[FAULTS] += int(self._untrainable(self._stock.y[ends[~held]]).sum())
        return count

    def _bounds_for(self, holdout: float) -> list[int]:
        """To be tried in turn. The least holds a few samples of the kind that is trained on."""
        count, lowest, back = 0, np.zeros(0, np.uint32), self._stock.spec.span - 1
        for ends in self._ends(Counter()):
            count += len(ends := ends[~self._untrainable(self._stock.y[ends])])
            lowest = np.sort(np.append(lowest, self._tickets(ends - back)))[:MIN_HELD]
        if count < 4 * MIN_HELD:
            return [0]
        least = int(lowest[-1]) + 1
        return [max(int(min(holdout, MAX_HELD / count) * TICKETS), least), least, 0]

    def _ends(self, skipped: Counter[str]) -> Iterator[Array]:
        spec = self._stock.spec
        for rows in self._stock.chunks(4 * self._stock.layout.y_shape[0]):
            spare = self._stock.marks[rows]["depth"] - (spec.span - 1)
            ends = rows[(spare >= 0) & (spare % spec.stride == 0)]
            kept = np.ones(len(ends), bool)
            for reason, mask in self._unusable(self._stock.y[ends]).items():
                if reason and mask.any():
                    skipped[reason] += int(mask.sum())
                kept &= ~mask
            yield ends[kept]

    def _tickets(self, rows: Array) -> Array:
        return self._stock.marks[rows][self._field].astype(np.int64)


def _has_groups(stock: Stock) -> bool:
    groups = set[int]()
    for rows in stock.chunks() if stock.spec.group != () or stock.spec.pattern else ():
        groups.update(np.unique(stock.marks[rows]["group"])[: MIN_GROUPS + 1].tolist())
    return len(groups) >= MIN_GROUPS and 0 not in groups
