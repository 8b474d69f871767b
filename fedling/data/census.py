"""How a fleet agrees on columns, classes and scaling. The device's half sums its data up, and the
coordinator's half joins the summaries. No sample is among them."""

import math
from collections.abc import Iterable

import numpy as np

from fedling.data.blocks import DataError
from fedling.data.dataset import is_faulty, missing_labels, why_empty
from fedling.data.selection import Selection
from fedling.data.spec import Scaling
from fedling.data.stock import Stock
from fedling.packing import pack
from fedling.plan.format import Array
from fedling.protocol.messages import Census, Moments

MIN_ROWS = 10
"""The mean and variance of fewer would say too much of each."""

MAX_CENSUS_BYTES = 36_000
CONSTANT = 1e-7
"""A column that varies by less than this much of its size is not stretched."""


def take_census(stock: Stock, asked: bytes) -> Census:
    spec, layout = stock.spec, stock.layout
    chosen = Selection(
        stock, spec.holdout, lambda y: missing_labels(y, stock), lambda y: is_faulty(y, stock)
    )
    if not chosen.train:
        raise DataError(why_empty(stock, stock.skipped))
    inputs, targets, codes, rows_seen = list[Moments](), list[Moments](), set[float](), 0
    for rows in stock.chunks(2 * layout.rows["x"].itemsize):
        if layout.named and spec.task == "classification":
            codes.update(np.unique(_complete(stock.y[rows])).tolist())
        if spec.format in ("table", "audio") and len(rows := rows[chosen.trains_on(rows)]):
            x, rows_seen = stock.x[rows], rows_seen + len(rows)
            x = x.swapaxes(2, 3).reshape(-1, spec.mels) if spec.format == "audio" else x
            inputs = _joined([*inputs, _moments(x)])
            if spec.task == "regression" and len(y := _complete(stock.y[rows])):
                targets = _joined([*targets, _moments(y)])
    shared = (
        m[0] if m and min(rows_seen, m[0].count) >= MIN_ROWS else None for m in (inputs, targets)
    )
    classes = tuple(stock.names[int(code)] for code in sorted(codes))
    return checked(Census(asked, layout.columns, classes, *shared))


def checked(census: Census) -> Census:
    if len(pack(census)) > MAX_CENSUS_BYTES:
        raise DataError("the names of its classes and columns are too many or too long to send")
    return census


def scaling_of(summaries: Iterable[Moments | None], width: int) -> Scaling | None:
    joined = _joined([each for each in summaries if each and len(each.mean) == width])
    if not joined:
        return None
    pairs = list(zip(joined[0].mean, map(math.sqrt, joined[0].variance), strict=True))
    return Scaling(
        joined[0].mean, tuple(s if s > CONSTANT * abs(m) + 1e-30 else 1.0 for m, s in pairs)
    )


def _complete(y: Array) -> Array:
    complete: Array = y[~np.isnan(y).any(1)]
    return complete


def _moments(rows: Array) -> Moments:
    mean, variance = rows.mean(0, np.float64), rows.var(0, np.float64)
    return Moments(len(rows), tuple(mean.tolist()), tuple(variance.tolist()))


def _joined(parts: list[Moments]) -> list[Moments]:
    """One, or none of none."""
    if len(parts) < 2:
        return parts
    counts, means = [part.count for part in parts], np.array([part.mean for part in parts])
    mean = np.average(means, 0, counts)
    variance = np.average(np.square(means - mean) + [part.variance for part in parts], 0, counts)
    return [Moments(sum(counts), tuple(mean.tolist()), tuple(variance.tolist()))]
