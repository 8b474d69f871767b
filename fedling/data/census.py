"""How a fleet agrees on columns, classes and scaling. The device's half sums its data up, and the
coordinator's half joins the summaries. No sample is among them."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from fedling.data.blocks import BLOCK_BYTES, DataError
from fedling.data.dataset import is_faulty, missing_labels, why_empty
from fedling.data.names import key_of
from fedling.data.selection import Selection
from fedling.data.spec import DataSpec, Scaling
from fedling.data.stock import Stock
from fedling.packing import pack
from fedling.plan.format import Array, Sample
from fedling.protocol.messages import Census, Moments

MIN_ROWS = 10
"""The mean and variance of fewer would say too much of each."""

WILD = 20
"""In lengths of the range that holds 98% of a column."""

MAX_FRACTIONS = 10
MAX_CENSUS_BYTES = 36_000
CONSTANT = 1e-7
"""A column that varies by less than this much of its size is not stretched."""


def take_census(stock: Stock, asked: bytes) -> Census:
    spec, inputs, targets = stock.spec, None, None
    chosen = Selection(
        stock, spec.holdout, lambda y: missing_labels(y, stock), lambda y: is_faulty(y, stock)
    )
    if not chosen.train:
        raise DataError(why_empty(stock, Counter(stock.skipped) + chosen.skipped))
    if spec.format in ("table", "audio"):
        inputs = _summary(stock, chosen, partial(_features, stock))
    if spec.format == "table" and spec.task == "regression":
        targets = _summary(stock, chosen, lambda rows: _complete(stock.y[rows]))
    classes = _classes(stock) if stock.layout.named and spec.task == "classification" else {}
    return checked(Census(asked, stock.layout.columns, classes, inputs, targets))


def public_sample(spec: DataSpec, stock: Stock) -> Sample:
    """An array's shape stands in its file's header. The size of photos and the columns of a table
    depend on the samples, so there the job decides."""
    return stock.sample if spec.format == "arrays" else Sample((3, 64, 64), "float32")


def _classes(stock: Stock) -> dict[str, int]:
    labels = (_complete(stock.y[rows]).ravel().astype(int) for rows in stock.chunks())
    counts = sum(np.bincount(some, minlength=len(stock.names)) for some in labels)
    classes = {name: int(n) for name, n in zip(stock.names, np.asarray(counts), strict=True) if n}
    fractions = sum(bool(re.fullmatch(r"-?\d*[.,]\d+", key_of(name))) for name in classes)
    if fractions > min(MAX_FRACTIONS, max(sum(classes.values()) / 2, 2)):
        raise DataError("its labels are measured values, and not classes; set task: regression")
    return classes


def _summary(
    stock: Stock, chosen: Selection, values_of: Callable[[Array], Array]
) -> Moments | None:
    """Of the training rows, less any with a value far outside the rest of its column."""
    row_bytes = 2 * stock.layout.rows["x"].itemsize
    count = min(len(chosen.train), max(BLOCK_BYTES // row_bytes, 100), 5000)
    typical = values_of(chosen.train[np.arange(count) * len(chosen.train) // count])
    low, high = np.quantile(typical.astype(float), [0.01, 0.99], 0, method="nearest")
    reach = np.where(high > low, WILD * (high - low), np.inf)
    total, seen = list[Moments](), 0
    for rows in stock.chunks(row_bytes):
        values, seen = values_of(rows := rows[chosen.trains_on(rows)]), seen + len(rows)
        if len(values := values[((low - reach <= values) & (values <= high + reach)).all(1)]):
            total = _joined([*total, _moments(values)])
    return total[0] if total and min(seen, total[0].count) >= MIN_ROWS else None


def _features(stock: Stock, rows: Array) -> Array:
    """A recording gives a row for each frame."""
    x = stock.x[rows]
    return x.swapaxes(2, 3).reshape(-1, stock.spec.mels) if stock.spec.format == "audio" else x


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
