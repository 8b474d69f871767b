"""Settles a job's schema: from the devices' censuses, or from a schema settled before."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from coordinator.job import Job
from fedling.compiler.errors import CompileError, SampleError
from fedling.data.census import MIN_ROWS, scaling_of
from fedling.data.names import joined_classes, key_of
from fedling.data.spec import Column, Schema, listed
from fedling.plan.format import Plan, Sample
from fedling.protocol.messages import Census

STRAY_SHARE = 0.05
USUAL_SIDES = 64, 32, 28, 96, 128, 224, 48, 160, 256, 16, 8


def agreed(
    job: Job, sample: Sample, columns: tuple[Column, ...], censuses: Sequence[Census]
) -> Schema:
    spec, alike = replace(job.spec, features=columns), [c for c in censuses if c.columns == columns]
    classes = job.data.classes or joined_classes((), (n for c in censuses for n in c.classes))
    outputs, inputs, targets = len(classes) or None, None, None
    if spec.format in ("table", "audio"):
        inputs = scaling_of((c.inputs for c in alike), len(columns) or spec.mels)
        if spec.format == "table" and spec.task == "regression":
            targets = scaling_of((c.targets for c in alike), outputs := len(listed(spec.label)))
        if inputs is None or (spec.task == "regression" and targets is None):
            raise SampleError(
                f"no device has the {MIN_ROWS} samples that it takes to share statistics"
            )
    return Schema(spec, classes, outputs, inputs, targets, bool(job.data.classes))


def carried_on(job: Job, old: Schema) -> Schema:
    settled = {name: getattr(old.spec, name) for name in ("features", "size", "colour")}
    return replace(old, spec=replace(job.spec, **settled))


def candidates(sample: Sample, schema: Schema) -> Iterator[tuple[Sample, Schema]]:
    """Images can be given any size and colour, so the model may choose where the job does not."""
    spec = schema.spec
    if spec.format != "images" or len(sample.shape) != 3:
        yield sample, schema
        return
    sizes = (
        [spec.sides] if spec.size else [sample.shape[1:], *((side, side) for side in USUAL_SIDES)]
    )
    colours = (
        ["grey", "rgb"][:: 1 if sample.shape[0] == 1 else -1]
        if spec.colour == "auto"
        else [spec.colour]
    )
    for size, colour in ((size, colour) for size in dict.fromkeys(sizes) for colour in colours):
        shape = 1 if colour == "grey" else 3, *size
        yield (
            Sample(shape, "float32"),
            replace(schema, spec=replace(spec, size=size, colour=colour)),
        )


def fitted_to_outputs(plan: Plan, censuses: Sequence[Census]) -> Plan:
    """Stray labels, such as a typing error's, give way where the model has no output for them."""
    schema, outputs, shape = plan.schema, math.prod(plan.output_shape), plan.recipe.sample.shape
    cure = "a function that takes `outputs` is told the number"
    if plan.recipe.task == "anomaly" and outputs != math.prod(shape):
        turns = f"turns a sample of shape {shape} into {plan.output_shape}"
        raise CompileError(f"task: anomaly needs an autoencoder, and this model {turns}")
    if schema.generated is not None:
        if outputs != math.prod(schema.generated):
            gives = f"this model gives {plan.output_shape} for samples of {schema.generated}"
            raise CompileError(f"task: generation needs a denoiser, and {gives}")
        return plan
    if schema.targets and (count := len(schema.targets.mean)) != outputs:
        raise CompileError(f"the model has {outputs} outputs for {count} targets; {cure}")
    if len(schema.classes) <= outputs:
        return plan
    counts = Counter[str]()
    for name, count in (each for census in censuses for each in census.classes.items()):
        counts[key_of(name)] += count
    kept = dict(counts.most_common(outputs))
    if schema.classes_are_listed or sum(kept.values()) <= (1 - STRAY_SHARE) * counts.total():
        classes = f"{len(schema.classes)} classes ({', '.join(schema.classes)[:200]})"
        raise SampleError(
            f"the model has {outputs} outputs for {classes}; {cure}, and data.classes picks some"
        )
    classes_kept = tuple(name for name in schema.classes if key_of(name) in kept)
    return replace(plan, schema=replace(schema, classes=classes_kept))
