"""Traces the two things that a plan does: a training pass and an evaluation."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedling.compiler.errors import CompileError, Unsupported, one_line, refusal
from fedling.compiler.objective import Loss, sample_losses
from fedling.compiler.trace import Trace
from fedling.compiler.tracing.layers import Layers, first_output
from fedling.compiler.tracing.recorder import Recorder
from fedling.compiler.tracing.substitutes import Substitutes
from fedling.data.spec import Task
from fedling.plan import ports

_CHANGES_IN_EVALUATION = "changes a buffer in evaluation mode"


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers in the plan's order. A tied tensor appears under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def trace_training(
    module: nn.Module,
    x: Tensor,
    y: Tensor,
    task: Task,
    own_loss: Loss | None,
    known: Container[str],
    offsets: Tensor | None = None,
) -> Trace:
    """The loss, each weight's gradient, and the next value of each buffer that changes."""
    shares = torch.full((len(x),), 1 / len(x))
    weights = {i: t for i, t in enumerate(named_tensors(module).values()) if t.requires_grad}
    supervision = (y, shares) if offsets is None else (y, shares, offsets)
    with _recording(module.train(), x, known, *supervision) as recorder:
        with Substitutes(shares, lambda tensor: _varies(recorder, tensor)):
            output = first_output(module(x))
            output = output if offsets is None else output + offsets
            try:
                losses = sample_losses(output, y, task, own_loss)
            except Unsupported as error:
                raise refusal("training.loss", error) from error
        if not losses.requires_grad:
            raise Unsupported("has no trainable parameter that its output depends on")
        seeds: list[Tensor] = []
        losses.register_hook(seeds.append)  # type: ignore[no-untyped-call]
        loss = (losses * shares).sum()
        gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    read = recorder.memory.read
    outputs = {ports.LOSS: read(loss)}
    for port, tensor in _ported(module).items():
        if read(tensor) is not recorder.inputs[port]:
            outputs[port + ports.NEXT] = read(tensor)
    used = {i: read(g) for i, g in zip(weights, gradients, strict=True) if g is not None}
    noise = tuple(recorder.noise)
    return Trace(tuple(recorder.calls), recorder.inputs, outputs, used, read(seeds[0]), noise)


def trace_evaluation(module: nn.Module, x: Tensor, known: Container[str]) -> Trace:
    with (
        torch.no_grad(),
        _recording(module.eval(), x, known) as recorder,
        Substitutes(None, lambda tensor: _varies(recorder, tensor)),
    ):
        output = first_output(module(x))
    outputs = {ports.OUTPUT: recorder.memory.read(output)}
    return Trace(tuple(recorder.calls), recorder.inputs, outputs, {}, None, ())


def _ported(module: nn.Module) -> dict[str, Tensor]:
    return {ports.tensor(i): tensor for i, tensor in enumerate(named_tensors(module).values())}


def _varies(recorder: Recorder, tensor: Tensor) -> bool:
    with torch._C._DisableTorchDispatch():
        return recorder.memory.read(tensor).varies


@contextmanager
def _recording(
    module: nn.Module, x: Tensor, known: Container[str], *supervision: Tensor
) -> Iterator[Recorder]:
    layers = Layers(module)
    recorder = Recorder(layers, known, training=bool(supervision))
    for port, tensor in zip(
        (ports.SAMPLES, ports.TARGETS, ports.SHARES, ports.OFFSETS), (x, *supervision), strict=False
    ):
        recorder.declare(port, tensor)
    for port, tensor in _ported(module).items():
        if isinstance(tensor, nn.Parameter):
            recorder.declare(port, tensor, "changes a parameter during its forward pass")
        else:
            recorder.declare(port, tensor, None if supervision else _CHANGES_IN_EVALUATION)
    try:
        with layers.following(), recorder:
            yield recorder
    except CompileError:
        raise
    except Unsupported as error:
        raise refusal(recorder.failed_layer or layers.current, error) from error
    except Exception as error:
        raise refusal(
            recorder.failed_layer or layers.current, f"cannot be traced ({one_line(error)})"
        ) from error
