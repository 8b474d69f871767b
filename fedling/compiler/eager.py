"""Runs the user's module as torch would, to learn its output and to find what no trace shows."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedling.compiler.errors import CompileError, SampleError, Unsupported, one_line, refusal
from fedling.compiler.trace import Shape
from fedling.compiler.tracing.layers import Layers, describe, first_output
from fedling.compiler.tracing.passes import named_tensors
from fedling.plan.format import Recipe, Sample


@contextmanager
def plain_torch() -> Iterator[None]:
    """Quiet, repeatable, and free of the fused kernels that hide an LSTM's or attention's parts."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        yield


@contextmanager
def refusing(module: nn.Module) -> Iterator[None]:
    """Whatever goes wrong in the block becomes a `CompileError`."""
    try:
        with plain_torch():
            yield
    except CompileError:
        raise
    except Unsupported as error:
        raise refusal(describe("", module), error) from error
    except Exception as error:
        # User code runs inside torch's autograd here, so any exception at all can surface.
        raise refusal(describe("", module), f"failed with {one_line(error)}") from error


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Puts back the module's tensors and modes."""
    layers = [(layer, layer.training, dict(layer._buffers)) for layer in module.modules()]
    tensors = [
        (tensor, tensor.detach().clone())
        for tensor in named_tensors(module).values()
        if not nn.parameter.is_lazy(tensor)
    ]
    try:
        yield
    finally:
        for layer, training, buffers in layers:
            layer.training = training
            for name, buffer in buffers.items():
                layer._buffers[name] = buffer
        for tensor, value in tensors:
            tensor.data.copy_(value)


def random_samples(sample: Sample, count: int) -> Tensor:
    """Positive values suit logarithms and roots, and every embedding has rows 0 and 1."""
    shape = (count, *sample.shape)
    return torch.randint(2, shape) if sample.dtype == "int64" else torch.rand(shape)


def random_targets(recipe: Recipe, output_shape: Shape, count: int) -> Tensor:
    if recipe.task == "classification":
        return torch.randint(output_shape[0], (count,))
    return torch.rand((count, *output_shape))


def run(module: nn.Module, x: Tensor, on_output: Callable[[str, Any], None] | None = None) -> Any:
    layers = Layers(module)
    try:
        with layers.following(on_output):
            return first_output(module(x.clone()))
    except CompileError:
        raise
    except (Exception, SystemExit) as error:
        kind = str(x.dtype).removeprefix("torch.")
        raise SampleError(
            f"{layers.current} fails on a batch of {len(x)} {kind} samples "
            f"of shape {tuple(x.shape[1:])}: {one_line(error)}"
        ) from error


def materialize(module: nn.Module, sample: Sample) -> None:
    """Gives lazy layers their weights."""
    with restoring(module), torch.no_grad():
        run(module.eval(), random_samples(sample, 2))


def find_output_shape(module: nn.Module, recipe: Recipe) -> Shape:
    """One sample's output. As a side effect, lazy layers get their weights."""
    shapes = set()
    for training, count in ((False, 2), (False, 3), (True, recipe.largest_part)):
        with restoring(module), torch.no_grad():
            output = run(module.train(training), random_samples(recipe.sample, count))
        shapes.add(_checked_output(describe("", module), output, count, recipe))
    if len(shapes) > 1:
        reason = f"gives outputs whose shape depends on the mode or batch: {sorted(shapes)}"
        raise refusal(describe("", module), reason)
    return shapes.pop()


def _checked_output(model: str, output: Any, count: int, recipe: Recipe) -> Shape:
    if not isinstance(output, Tensor) or output.dtype != torch.float32:
        found = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise refusal(model, f"returns {found}, and it must return a float32 tensor")
    shape = tuple(output.shape)
    returned = f"returns shape {shape} for a batch of {count}"
    if shape[:1] != (count,):
        raise refusal(model, f"{returned}, and the first axis must be the batch")
    if recipe.task == "classification" and (len(shape) != 2 or shape[1] < 2):
        raise refusal(model, f"{returned}, and a classifier needs a logit for each class")
    return shape[1:]


def refuse_python_state(module: nn.Module, x: Tensor) -> None:
    """A trace would freeze one outcome of a Python counter or random generator for good."""
    for training in (True, False):
        first = _energies(module, x, training)  # may fill caches, which is harmless
        before = _python_state(module)
        with restoring(module), torch.no_grad():
            run(module.train(training), x, _generator_watch())
        for (layer, name), value in _python_state(module).items():
            if before.get((layer, name)) != value:
                raise refusal(layer, f"changes its attribute {name!r} on every call")
        for (layer, old), (_, new) in zip(first, _energies(module, x, training), strict=False):
            if not np.isclose(old, new, rtol=1e-5, equal_nan=True):
                raise refusal(layer, "keeps state between calls outside a registered buffer")


def _generator_watch() -> Callable[[str, Any], None]:
    def generators() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = generators()

    def check(layer: str, _output: Any) -> None:
        if generators() != before:
            raise refusal(layer, "draws random numbers outside torch, or follows code that does")

    return check


def _python_state(module: nn.Module) -> dict[tuple[str, str], bytes]:
    watched = (bool, int, float, str, random.Random, np.random.Generator, np.random.RandomState)
    return {
        (describe(path, layer), name): pickle.dumps(value)
        for path, layer in module.named_modules()
        for name, value in vars(layer).items()
        if type(value) in watched
    }


def find_mixing_layer(module: nn.Module, sample: Sample) -> str | None:
    """The first layer whose output for one sample depends on another, in evaluation mode.

    Without mixing, the outputs for [a, b] are half of those for [a, a] and half of those for
    [b, b], whichever axis holds the batch. Sums of squares show whether they are.
    """
    pair = random_samples(sample, 2)
    mixed, firsts, seconds = (_energies(module, pair[rows]) for rows in ([0, 1], [0, 0], [1, 1]))
    for (layer, both), (_, first), (_, second) in zip(mixed, firsts, seconds, strict=False):
        if not np.isclose(2 * both, first + second, rtol=1e-4):
            return layer
    return None


def _energies(module: nn.Module, x: Tensor, training: bool = False) -> list[tuple[str, float]]:
    """The sum of squares of each layer's output, with the same luck in dropout every time."""
    energies = []

    def note(layer: str, output: Any) -> None:
        if isinstance(output, Tensor):
            energies.append((layer, float(output.double().square().sum())))

    with restoring(module), plain_torch(), torch.no_grad():
        run(module.train(training), x, note)
    return energies
