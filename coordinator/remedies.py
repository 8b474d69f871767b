"""Makes a plan's remedies from the job file, and refuses those that do not suit its samples."""

import json
import math
from pathlib import Path

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from torch import nn

from coordinator.evaluation import every_sample
from coordinator.export import preprocessing_of
from coordinator.job_file import JobFile
from fedling.compiler.tracing.passes import named_tensors
from fedling.data.augment import time_axis
from fedling.data.lessons import outputs_of
from fedling.data.names import key_of
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.data.spec import Scaling
from fedling.errors import FedlingError
from fedling.plan import ports
from fedling.plan.format import Plan
from fedling.plan.remedies import Anchor, Augment, Generator, Remedies
from fedling.plan.runtime import Session
from fedling.plan.screening import screen_graph

MAX_SHARED_BYTES = 7 * 2**20
"""For the anchor set, and for the generator. With both, a plan stays within its own limit."""

_GENERATOR_KEYS = "classes", "generated", "preprocessing"
_NORMS = nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm


def remedies_for(job_file: JobFile, plan: Plan, module: nn.Module) -> Remedies:
    training, data = job_file.job.training, job_file.job.data
    _check_augment(training.augment, plan)
    return Remedies(
        training.proximal,
        training.personal_pull,
        _norms(module, plan) if training.local_norms else (),
        training.augment,
        _anchor(job_file.resolve(data.anchor), plan) if data.anchor else None,
        _generator(job_file.resolve(data.generator), plan) if data.generator else None,
    )


def _check_augment(augment: Augment, plan: Plan) -> None:
    shape, spec = plan.recipe.sample.shape, plan.schema.spec
    if augment != Augment() and plan.recipe.sample.dtype != "float32":
        raise FedlingError("training.augment cannot vary indices, which this model takes")
    if (augment.crop or augment.flip) and (len(shape) < 2 or spec.format in ("table", "audio")):
        raise FedlingError("training.augment: crop and flip are for images; use shift or noise")
    if augment.shift and (not shape or (spec.format == "table" and not spec.window)):
        raise FedlingError("training.augment.shift needs samples that span time: set data.window")
    sides = {"crop": min(shape[-2:], default=1), "shift": (1, *shape)[time_axis(spec)]}
    for key, side in sides.items():
        if getattr(augment, key) >= side:
            raise FedlingError(f"training.augment.{key} must be under a sample's length of {side}")


def _norms(module: nn.Module, plan: Plan) -> tuple[int, ...]:
    layers = (layer for layer in module.modules() if isinstance(layer, _NORMS))
    inside = {id(tensor) for layer in layers for tensor in named_tensors(layer).values()}
    tensors = list(named_tensors(module).values())
    local = [i for i, s in plan.trained.items() if id(tensors[i]) in inside and s.role != "counter"]
    if not local:
        raise FedlingError("training.local_norms: this model trains no normalization layer")
    return tuple(local)


def _anchor(path: Path, plan: Plan) -> Anchor:
    stock = stock_of(Source(path), plan.schema.spec)
    samples, scaled = every_sample(stock, plan, path), stock.layout.x_type == "uint8"
    first = samples[np.arange(1)]
    most = MAX_SHARED_BYTES // ((first.x.size if scaled else first.x.nbytes) + first.y.nbytes)
    if len(samples) > most:
        raise FedlingError(f"data.anchor has {len(samples):,} samples, and {most:,} is the most")
    batch = samples[np.arange(len(samples))]
    if batch.faulty.any():
        raise FedlingError("data.anchor is trained on, so it may hold only normal samples")
    x = np.rint(255 * batch.x).astype(np.uint8) if scaled else batch.x
    return Anchor(x.tobytes(), batch.y.tobytes(), scaled)


def _generator(path: Path, plan: Plan) -> Generator:
    if path.stat().st_size > MAX_SHARED_BYTES:
        raise FedlingError(f"data.generator is over {MAX_SHARED_BYTES:,} bytes")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        about = {entry.key: entry.value for entry in model.metadata_props}
        classes, shape, steps = (json.loads(about[key]) for key in _GENERATOR_KEYS)
        inputs = msgspec.convert(steps.get("inputs"), Scaling | None)
    except (DecodeError, KeyError, ValueError):
        raise FedlingError(
            f"{path} is no generator: `fedling export` one from a job with task: generation"
        ) from None
    sample = plan.recipe.sample
    if (tuple(shape), "float32") != (sample.shape, sample.dtype):
        takes = f"this model takes {sample.dtype} of {sample.shape}"
        raise FedlingError(f"{path} makes float32 samples of shape {tuple(shape)}, and {takes}")
    for key, own in preprocessing_of(plan).items():
        theirs, ours = (
            key_of(json.dumps(msgspec.to_builtins(each))) for each in (steps.get(key), own)
        )
        if key not in ("label", "inputs") and theirs != ours:
            raise FedlingError(f"{path} was trained with data.{key} {theirs}, and not {ours}")
    model.ClearField("metadata_props")
    graph, row = model.SerializeToString(), math.prod(shape) + 1 + len(classes)
    if max(outputs_of(generator := Generator(graph, tuple(classes), inputs), plan)) < 0:
        raise FedlingError(f"{path} makes none of this job's classes, but {', '.join(classes)}")
    screen_graph(graph)
    Session(graph).run({ports.SAMPLES: np.zeros((1, row), np.float32)})
    return generator
