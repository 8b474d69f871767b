"""Hands out a file's rows series by series, with their depth and tickets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedling.data.blocks import BLOCK_BYTES, DataError, Reading, hash_of, tail_tickets
from fedling.data.table.order import STEP_ROWS, Order, order_of
from fedling.data.table.rows import Rows
from fedling.data.table.spool import Spool
from fedling.plan.format import Array

GAP_STEPS = 5


def in_order(
    file: Path, parts: Iterator[Rows], reading: Reading
) -> Iterator[tuple[Rows, Array, Array]]:
    with ExitStack() as files:
        spools, count = [Spool(reading.scratch, files) for _ in Rows._fields], 0
        for part in parts:
            count += len(part.x)
            for spool, array in zip(spools, part, strict=True):
                spool.append(array)
        if not count:
            return

        def release() -> None:
            for spool in spools:
                spool.release()

        rows = Rows(*(spool.whole() for spool in spools))
        try:
            order = order_of(rows, release)
        except MemoryError:
            raise DataError(
                f"{file.name}: there is too little memory to sort its {count:,} rows; "
                "split the file, or save it group by group in time order"
            ) from None
        yield from _series(rows, order, reading, release)


def _series(
    rows: Rows, order: Order, reading: Reading, release: Callable[[], None]
) -> Iterator[tuple[Rows, Array, Array]]:
    def part(array: Array, start: int, end: int) -> Array:
        return array[start:end].copy() if order.rows is None else array[order.rows[start:end]]

    def usual_step(start: int, end: int) -> float:
        """The median, or for a long series the median of its parts' medians."""
        medians = []
        for at in range(start, end, STEP_ROWS):
            steps = np.diff(part(rows.times, at, min(at + STEP_ROWS + 1, end)))
            if len(steps := steps[steps > 0]):
                medians.append(_median(steps))
            release()
        return _median(np.array(medians)) if medians else np.inf

    bounds, spec = order.bounds, reading.spec
    salts, gaps = np.zeros(len(bounds) - 1, np.uint32), np.full(len(bounds) - 1, np.inf)
    for i, (start, end) in enumerate(pairwise(bounds.tolist())):
        salts[i] = hash_of(part(rows.x, start, start + 1).tobytes())
        if spec.time != ():
            # The margin keeps rounding from making a gap of exactly that many steps.
            gaps[i] = GAP_STEPS * usual_step(start, end) * 1.001
    size, restart = min(BLOCK_BYTES // rows.x[0].nbytes, STEP_ROWS), 0
    time, losses = rows.times[0], rows.losses[0]
    for start in range(0, len(rows.x), size):
        end = min(start + size, len(rows.x))
        block, at = Rows(*(part(array, start, end) for array in rows)), np.arange(start, end)
        sizes = np.diff(bounds.clip(start, end))
        firsts, lengths, gap, salt = (
            np.repeat(each, sizes) for each in (bounds[:-1], np.diff(bounds), gaps, salts)
        )
        breaks = (at == firsts) | (np.diff(block.times, prepend=time) > gap)
        if order.breaks is None:
            breaks |= np.diff(block.losses, prepend=losses) != 0
        else:
            breaks |= order.breaks[start:end]
        restarts = np.maximum.accumulate(np.where(breaks, at, restart))
        time, losses, restart = block.times[-1], block.losses[-1], int(restarts[-1])
        release()
        tickets = tail_tickets(at - firsts, lengths, spec.span, salt)
        yield block, (at - restarts).astype(np.int32), tickets


def _median(values: Array) -> float:
    """Several times quicker than numpy's, on the short or even steps that are usual."""
    values = np.sort(values)
    return float(values[len(values) // 2] + values[(len(values) - 1) // 2]) / 2
