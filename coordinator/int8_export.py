"""Calibrates an int8 model on some of the gateway's samples, and scores it on others."""

from pathlib import Path

import numpy as np
from rich.filesize import decimal

from coordinator.evaluation import every_sample
from coordinator.job_file import JobFile
from fedling.compiler.int8_export import float_share, quantize_model
from fedling.data.dataset import Samples
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.errors import FedlingError
from fedling.metrics import metrics_of
from fedling.plan import ports
from fedling.plan.format import Array, Plan
from fedling.plan.runtime import Session
from fedling.protocol.messages import Score
from fedling.scoring import batches_of, score_of

HEADLINES = {
    "classification": ("accuracy", ".2%"),
    "regression": ("rmse", ".4g"),
    "anomaly": ("error", ".4g"),
}
CALIBRATION_SAMPLES = 512
NOTABLE_FLOAT_SHARE = 0.05


def calibrated_model(
    job_file: JobFile, plan: Plan, exported: bytes, calibration_path: Path | None
) -> tuple[bytes, str]:
    """The int8 form of the exported model, and a report that compares the two."""
    paths = [path for path in (calibration_path, job_file.test) if path]
    if not paths:
        raise FedlingError(
            "--int8 needs samples on the gateway: give --calibration PATH, or set data.test"
        )
    sets = [every_sample(stock_of(Source(path), plan.schema.spec), plan, path) for path in paths]
    calibration, test = _set_apart(sets[0], sets[-1], plan)
    if not _score(exported, plan, sets[0], calibration).samples:
        raise FedlingError(f"cannot calibrate: the model's outputs on {paths[0]} are not finite")
    quantized = quantize_model(exported, (b.x for b in batches_of(plan, sets[0], calibration)))

    metric, form = HEADLINES[plan.recipe.task]
    lines = [
        f"Calibrated on {len(calibration):,} samples from {paths[0].name}, "
        f"and scored on {len(test):,} others from {paths[-1].name}.",
        f"{'':8}{metric:>10}{'size':>12}",
    ]
    for name, model in (("float32", exported), ("int8", quantized)):
        value = metrics_of(plan.recipe.task, _score(model, plan, sets[-1], test)).get(
            metric, np.nan
        )
        lines.append(f"{name:8}{value:>10{form}}{decimal(len(model)):>12}")
    if (share := float_share(quantized)) >= NOTABLE_FLOAT_SHARE:
        lines.append(
            f"{share:.0%} of the weights stay in float32. Integer kernels serve Conv1d, Conv2d "
            "and x @ weight, but not transposed convolutions or other uses of a weight."
        )
    return quantized, "\n".join(lines)


def _set_apart(pool: Samples, test: Samples, plan: Plan) -> tuple[Array, Array]:
    """A random draw from the pool, and the test samples that equal none of it: at least half."""
    drawn = np.random.default_rng(0).permutation(len(pool))[:CALIBRATION_SAMPLES]
    marks = _marks(plan, test, np.arange(len(test)))
    while len(drawn):
        unseen = ~np.isin(marks, _marks(plan, pool, drawn))
        if unseen.mean() >= 0.5:
            return drawn, np.flatnonzero(unseen)
        drawn = drawn[: len(drawn) // 2]
    raise FedlingError("too few different samples to calibrate on some and score on others")


def _marks(plan: Plan, samples: Samples, positions: Array) -> list[int]:
    return [hash(x.tobytes()) for batch in batches_of(plan, samples, positions) for x in batch.x]


def _score(model: bytes, plan: Plan, samples: Samples, positions: Array) -> Score:
    session = Session(model)
    return score_of(
        lambda x: session.run({ports.SAMPLES: x})[ports.OUTPUT], plan, samples, positions
    )
