"""Paints any number of spans into one row of cells for each device."""

from collections.abc import Collection

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from coordinator.records import Span

TROUBLES = "paused", "offline", "failing"
ACTIVITIES = "waiting", "training", "receiving", "sending", *TROUBLES
CELLS, MIN_COLUMNS, MAX_COLUMNS = 200_000, 100, 1000

Table = NDArray[np.float64]


class Lanes(Struct, frozen=True):
    """Each digit of a lane is an equal slice of time, and an index into `ACTIVITIES`."""

    start_s: float
    end_s: float
    lanes: dict[str, str]


class Painter:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def table(self, spans: list[Span]) -> Table:
        rows = [
            (self._number(s.device), ACTIVITIES.index(s.activity), s.start_s, s.end_s)
            for s in spans
        ]
        return np.array(rows, np.float64).reshape(-1, 4)

    def lanes(self, tables: list[Table], names: Collection[str], since_s: float) -> Lanes:
        """A cell shows what went on at its middle, or any trouble within it, however short."""
        spans = np.concatenate([table[table[:, 3] > since_s] for table in tables])
        if not len(spans):
            return Lanes(since_s, since_s, {})
        numbers = {name: self._number(name) for name in names}
        start_s = max(since_s, float(spans[:, 2].min()))
        end_s = max(float(spans[:, 3].max()), start_s + 0.01)
        columns = min(max(CELLS // len(self._numbers), MIN_COLUMNS), MAX_COLUMNS)
        cells = np.zeros(len(self._numbers) * columns + 1, np.uint8)
        for code, activity in enumerate(ACTIVITIES):
            own = spans[spans[:, 1] == code]
            edges = (own[:, 2:] - start_s) / (end_s - start_s) * columns
            edges += np.array([-0.499, 0.499]) * (activity in TROUBLES)
            first, last = (edges.round().clip(0, columns) + own[:, :1] * columns).astype(int).T
            depth = np.bincount(first, None, len(cells)) - np.bincount(last, None, len(cells))
            cells[depth.cumsum() > 0] = code
        digits = (cells + ord("0")).tobytes().decode()
        lanes = {name: digits[n * columns : (n + 1) * columns] for name, n in numbers.items()}
        return Lanes(start_s, end_s, lanes)

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(name, len(self._numbers))
