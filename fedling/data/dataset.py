"""Prepared rows as a model's samples: windowed, scaled, and labelled as the fleet agreed."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from fedling.data.blocks import DataError
from fedling.data.diffusion import noised
from fedling.data.names import key_of
from fedling.data.scaling import model_inputs, scaled
from fedling.data.selection import Runs, Selection
from fedling.data.spec import MAX_TARGET, DataSpec, counted, listed
from fedling.data.stock import Stock
from fedling.plan.format import Array, Plan

COUNTED_LABELS = 100_000
USUAL_NORMAL = "0", "normal", "ok", "good", "healthy", "false", "no"
UNLABELLED, UNKNOWN_CLASS = "samples without a label", "samples of a class that the model lacks"
WILD_TARGET = f"samples with a target over {MAX_TARGET} standard deviations out"


@dataclass(frozen=True)
class Batch:
    """For anomalies the targets are the inputs, and `faulty` marks those labelled as anomalous."""

    x: Array
    y: Array
    faulty: Array


class Dataset:
    def __init__(self, stock: Stock, plan: Plan, all_held: bool = False) -> None:
        """Raises unless the model takes such samples."""
        self.stock, self.plan = stock, plan
        _check_shapes(stock, plan)
        outputs = {key_of(name): i for i, name in enumerate(plan.schema.classes)}
        self._outputs = np.array([outputs.get(key_of(n), -1) for n in stock.names] + [-1])
        self._unknown = set[int]()
        share = 1 if all_held else plan.schema.spec.holdout
        chosen = Selection(stock, share, self._unusable, lambda y: is_faulty(y, stock))
        self.skipped = dict(Counter(stock.skipped) + chosen.skipped)
        self.train, self.held = Samples(self, chosen.train), Samples(self, chosen.held)
        self.unknown_classes = [stock.names[code] for code in sorted(self._unknown)]

    def require(self, samples: "Samples") -> None:
        if not samples:
            raise DataError(why_empty(self.stock, self.skipped))

    def batch(self, ends: Array, rng: np.random.Generator | None = None) -> Batch:
        stock, plan = self.stock, self.plan
        spec, y = stock.spec, stock.y[ends]
        rows = (
            ends[:, None] + np.arange(1 - spec.span, 1 - spec.horizon)
            if spec.window
            else ends - spec.horizon
        )
        x = model_inputs(stock.x[rows], plan)
        if spec.task == "classification":
            targets = self.labels(y)
        else:
            targets = x if spec.task == "anomaly" else scaled(y, plan.schema.targets)
            targets = targets.reshape(len(ends), *plan.output_shape).astype(np.float32, copy=False)
        if plan.recipe.task == "generation":
            # Held-out batches keep their noise.
            rng, clean = rng or np.random.default_rng(ends), x.reshape(len(x), *plan.output_shape)
            x, targets = noised(x, targets, self.classes, rng), clean
        return Batch(x, targets, is_faulty(y, stock))

    @property
    def classes(self) -> int:
        plan = self.plan
        return len(plan.schema.classes) if plan.schema.generated else plan.output_shape[0]

    def labels(self, y: Array) -> Array:
        return self._outputs[_codes(y)] if self.stock.layout.named else y[:, 0].astype(np.int64)

    def _unusable(self, y: Array) -> dict[str, Array]:
        reasons = missing_labels(y, self.stock)
        if targets := self.plan.schema.targets:
            return reasons | {
                WILD_TARGET: np.asarray((abs(scaled(y, targets)) > MAX_TARGET).any(1))
            }
        if self.stock.spec.task != "classification":
            return reasons
        if self.stock.layout.named:
            unknown = (self._outputs[_codes(y)] < 0) & ~np.isnan(y[:, 0])
            self._unknown.update(np.unique(_codes(y)[unknown]).tolist())
            return reasons | {UNKNOWN_CLASS: unknown}
        outside = np.asarray(((y < 0) | (y >= (count := self.classes))).any(1))
        if self.stock.spec.private:  # A failure would betray the sample.
            return reasons | {UNKNOWN_CLASS: outside}
        if outside.any():
            raise DataError(f"y has labels outside 0 to {count - 1}, the model's {count} outputs")
        return reasons


@dataclass(frozen=True)
class Samples:
    """One side of the split."""

    data: Dataset
    ends: Runs

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, positions: Array) -> Batch:
        return self.data.batch(self.ends[positions])

    def class_shares(self) -> Array:
        count = min(len(self), COUNTED_LABELS)
        y = self.data.stock.y[self.ends[np.arange(count) * len(self) // count]]
        return np.bincount(self.data.labels(y), minlength=self.data.classes) / count


def missing_labels(y: Array, stock: Stock) -> dict[str, Array]:
    """A table's reader has counted its own."""
    reason = "" if stock.spec.format == "table" else UNLABELLED
    return {} if stock.spec.task == "anomaly" else {reason: np.asarray(np.isnan(y).any(1))}


def is_faulty(y: Array, stock: Stock) -> Array:
    """A sample without a label counts as normal."""
    if stock.spec.task != "anomaly":
        return np.zeros(len(y), bool)
    normal = _normal_keys(stock.spec)
    if stock.layout.named:
        faults = np.array([key_of(name) not in normal for name in stock.names] + [False])
        return faults.take(_codes(y))
    numbers = [int(key) for key in normal if key.removeprefix("-").isdecimal()]
    return np.asarray(~np.isin(y[:, 0], numbers) & ~np.isnan(y[:, 0]))


def why_empty(stock: Stock, skipped: dict[str, int]) -> str:
    causes = [f"skipped {counted(skipped)}"] * bool(skipped)
    if stock.spec.span > 1:
        causes.append(f"a sample needs {stock.spec.span} rows of one series, with no gap")
    return "; ".join(["no usable samples", *causes])


def _normal_keys(spec: DataSpec) -> set[str]:
    return {key_of(str(name)) for name in listed(spec.normal) or USUAL_NORMAL}


def _codes(y: Array) -> Array:
    codes: Array = np.nan_to_num(y[:, 0], nan=-1).astype(np.int64)
    return codes


def _check_shapes(stock: Stock, plan: Plan) -> None:
    given, wanted, outputs = stock.sample, plan.data_sample, math.prod(plan.output_shape)
    if given.shape != wanted.shape:
        raise DataError(f"x has samples of shape {given.shape}, not {wanted.shape}")
    if wanted.dtype == "int64" and given.dtype != "int64":
        raise DataError("x holds fractions or uint8, but the model takes int64 indices")
    if plan.recipe.task == "regression" and stock.layout.y_shape != (outputs,):
        raise DataError(f"y has rows of shape {stock.layout.y_shape}, not {plan.output_shape}")
    schema, named = plan.schema, stock.layout.named
    if (
        plan.recipe.task == "classification"
        and named != bool(schema.classes)
        and not schema.classes_are_listed
    ):
        own, fleets = ("names", "numbers") if named else ("numbers", "names")
        raise DataError(f"y holds {own}, and this job's labels are {fleets}; list data.classes")
