"""One version of a model, from raw files or samples to predictions that people read."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from fedling.data.blocks import Block, DataError, Reading
from fedling.data.scaling import model_inputs, unscaled
from fedling.data.sources import Source, features_of
from fedling.data.spec import DataSpec
from fedling.plan.binding import check_samples
from fedling.plan.format import Array, Plan
from fedling.scoring import anomaly_scores, log_chances

Place = tuple[str | None, int | None]


class Prediction(Struct, frozen=True, omit_defaults=True):
    """`line` counts from 1. It ends a table's window, or is an array's place in its file."""

    version: int
    file: str | None = None
    line: int | None = None
    label: str | None = None
    confidence: float | None = None
    value: float | list[float] | None = None
    error: float | None = None
    anomalous: bool | None = None


@dataclass(frozen=True)
class Inference:
    plan: Plan
    version: int
    run: Callable[[Array], Array]
    threshold: float | None
    is_personal: bool = False

    def __post_init__(self) -> None:
        if self.plan.recipe.task == "generation":
            raise DataError("this job trains a generator, which predicts nothing")

    def of_sample(self, sample: ArrayLike) -> Prediction:
        x = features_of(sample, self.plan.schema.spec)
        if x.dtype.kind not in "biuf" or not (np.abs(x) <= np.finfo(np.float32).max).all():
            raise DataError("a sample must hold finite numbers")
        return self._predictions(x[None], [(None, None)])[0]

    def of_files(self, path: Path, skipped: Counter[str]) -> Iterator[Prediction]:
        samples = _samples(Source(path), self.plan.schema.spec, skipped)
        while batch := list(islice(samples, self.plan.recipe.batch_size)):
            # uint8 is scaled and other types are not, so they are never stacked together.
            for _, alike in groupby(batch, lambda each: (each[0].dtype, each[0].shape)):
                xs, places = zip(*alike, strict=True)
                yield from self._predictions(np.stack(xs), places)

    def _predictions(self, raw: Array, places: Sequence[Place]) -> list[Prediction]:
        check_samples(self.plan.recipe.sample, raw)
        if self.plan.recipe.sample.dtype == "int64" and raw.dtype.kind not in "iu":
            raise DataError("the model takes whole numbers as indices")
        schema, outputs = self.plan.schema, self.run(x := model_inputs(raw, self.plan))
        results: Iterable[dict[str, Any]]
        if self.plan.recipe.task == "classification":
            logits = outputs[:, : len(schema.classes) or None]
            chances = np.exp(log_chances(logits).max(1)).tolist()
            labels = (schema.classes[i] if schema.classes else str(i) for i in logits.argmax(1))
            results = ({"label": a, "confidence": b} for a, b in zip(labels, chances, strict=True))
        elif self.plan.recipe.task == "regression":
            values = unscaled(outputs, schema.targets).tolist()
            results = ({"value": row if len(row) > 1 else row[0]} for row in values)
        else:
            errors, threshold = anomaly_scores(outputs, x).tolist(), self.threshold
            results = (
                {"error": e, "anomalous": not e < threshold if threshold else None} for e in errors
            )
        return [Prediction(self.version, *p, **r) for p, r in zip(places, results, strict=True)]


def _samples(
    source: Source, spec: DataSpec, skipped: Counter[str]
) -> Iterator[tuple[Array, Place]]:
    read, reading, root = (
        source.reader(spec.format),
        Reading(spec, False, None, skipped),
        source.root,
    )
    for name in source.names(spec.format, skipped):
        blocks, file = read(name, reading), str(root / name)
        for x, line in _windows(blocks, spec.window) if spec.window else _rows(blocks):
            yield x, (file, line)


def _rows(blocks: Iterable[Block]) -> Iterator[tuple[Array, int | None]]:
    for block in blocks:
        yield from zip(
            block.x, repeat(None) if block.lines is None else block.lines.tolist(), strict=False
        )


def _windows(blocks: Iterable[Block], window: int) -> Iterator[tuple[Array, int | None]]:
    """One ends at every row that has enough before it, whatever stride training took."""
    before: list[Array] = []
    for block in blocks:
        rows, carried = np.concatenate([*before, block.x]), sum(map(len, before))
        depth = np.zeros(len(block.x)) if block.depth is None else block.depth
        for i in np.flatnonzero(depth >= window - 1):
            line = None if block.lines is None else int(block.lines[i])
            yield rows[carried + i + 1 - window : carried + i + 1], line
        before = [rows[-window:]]
