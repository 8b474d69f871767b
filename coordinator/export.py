"""Turns a job's saved rows into a standalone ONNX model."""

import msgspec
from msgspec.structs import replace

from coordinator.editions import Setup
from coordinator.judge import BEST_KEY, Standing
from coordinator.lineage import KEPT_KEY, SNAPSHOT_KEY, VERSION_PREFIX, Lineage
from coordinator.records import PROGRESS_KEY, SETUP_KEY, Progress
from fedling.codec.decode import model_digest
from fedling.compiler.export import export_model
from fedling.data.spec import MAX_INPUT, listed
from fedling.errors import FedlingError
from fedling.machine import Effects, Saved
from fedling.packing import pack, unpack
from fedling.plan.format import Plan

EXPORT_PREFIXES = SETUP_KEY, SNAPSHOT_KEY, VERSION_PREFIX, PROGRESS_KEY, BEST_KEY, KEPT_KEY

_PREPROCESSING = {
    "arrays": (),
    "table": ("features", "label", "window", "horizon"),
    "images": ("size", "colour"),
    "audio": ("seconds", "mels", "max_hz"),
}


def last_model(rows: Saved) -> bytes:
    return plan_and_model(rows)[1]


def plan_and_model(rows: Saved, best: bool = False) -> tuple[Plan, bytes]:
    """A published version: the very weights that the devices held."""
    plan = unpack(rows[SETUP_KEY], Setup).plan if SETUP_KEY in rows else None
    lineage = Lineage(plan.tensors, rows, Effects()) if plan else None
    if plan is None or lineage is None or lineage.version == 0:
        raise FedlingError("the job has finished no round yet, so there is no model to export")
    progress = unpack(rows[PROGRESS_KEY], Progress)
    version, weights, threshold = lineage.version, lineage.weights, progress.threshold
    if best and not progress.best:
        raise FedlingError("no device has scored a version on held-out data yet, so none is best")
    if best and progress.best != version:
        version, weights = progress.best, lineage.kept_weights(rows)
        threshold = unpack(rows.get(BEST_KEY, pack({})), Standing).threshold
    metadata = {
        "task": plan.recipe.task,
        "round": str(version),
        "digest": model_digest(weights).hex(),
    }
    described = {
        "classes": plan.schema.classes,
        "preprocessing": preprocessing_of(plan),
        "threshold": threshold,
        "generated": plan.schema.generated,
    }
    metadata |= {
        key: msgspec.json.encode(value).decode() for key, value in described.items() if value
    }
    return plan, export_model(plan, weights, metadata)


def preprocessing_of(plan: Plan) -> dict[str, object]:
    spec = replace(plan.schema.spec, label=listed(plan.schema.spec.label))
    steps = {name: getattr(spec, name) for name in ("format", *_PREPROCESSING[spec.format])}
    scalings = {"inputs": plan.schema.inputs, "targets": plan.schema.targets}
    steps |= {"clip": MAX_INPUT} if plan.schema.inputs else {}
    return steps | {name: scaling for name, scaling in scalings.items() if scaling}
