"""Replaces a few torch functions while tracing, before autograd sees them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedling.compiler.errors import Unsupported
from fedling.compiler.tracing.recorder import READS_VALUES

# These get at a tensor's memory without an operator, so the recorder would miss them.
_ESCAPES = frozenset({"numpy", "tolist", "__array__", "__dlpack__"})


class Substitutes(TorchFunctionMode):
    """`shares` tells real samples from padding; it is None in evaluation."""

    def __init__(self, shares: Tensor | None, varies: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._shares = shares
        self._varies = varies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _ESCAPES and self._varies(args[0]):
            raise Unsupported(READS_VALUES)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Unsupported("assigns to a tensor's .data")
        if func is functional.batch_norm:
            return _batch_norm(self._shares, *args, **kwargs)
        if func is functional.pad:
            return _pad(*args, **kwargs)
        if func is functional.one_hot:
            return _one_hot(*args, **kwargs)
        return func(*args, **kwargs)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the labels into Python, to check their range."""
    if num_classes < 0:
        raise Unsupported("calls one_hot without num_classes")
    return (tensor[..., None] == torch.arange(num_classes)).long()


def _batch_norm(
    shares: Tensor | None,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch normalization whose statistics leave out the rows that pad a short batch."""
    if running_mean is None or running_var is None or (training and shares is None):
        raise Unsupported("predicts from the batch's statistics; set track_running_stats=True")
    weight = torch.ones_like(running_var) if weight is None else weight
    bias = torch.zeros_like(running_mean) if bias is None else bias
    if shares is None or not training:
        scale = weight * torch.rsqrt(running_var + eps)
        return _scaled(x, scale, bias - running_mean * scale)
    present = _present_rows(shares, len(x)).view(-1, *[1] * (x.dim() - 1))
    count = present.sum() * x[0, 0].numel()
    with torch.no_grad():
        mean = _channel_sums(x, present) / count
        centred = x - _per_channel(mean, x)
        variance = _channel_sums(centred * centred, present) / count
        running_mean += momentum * (mean - running_mean)
        unbiased = variance * count / (count - 1).clamp(min=1)
        # One value says nothing about a variance.
        running_var += momentum * (count > 1) * (unbiased - running_var)
    result: Tensor = _Normalize.apply(
        x, weight, bias, centred, torch.rsqrt(variance + eps), present, count
    )
    return result


class _Normalize(torch.autograd.Function):
    """Its backward pass goes over the batch half as often as the one that autograd would derive."""

    @staticmethod
    def forward(ctx: Any, _x: Tensor, weight: Tensor, bias: Tensor, *statistics: Tensor) -> Tensor:
        centred, inverse_deviation, *_ = ctx.statistics = statistics
        ctx.scale = weight * inverse_deviation
        return _scaled(centred, ctx.scale, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        centred, inverse_deviation, present, count = ctx.statistics
        axes = [0, *range(2, gradient.dim())]
        to_bias = gradient.sum(axes)
        to_weight = (gradient * centred).sum(axes) * inverse_deviation
        through_statistics = _scaled(
            centred, to_weight * inverse_deviation / count, to_bias / count
        )
        to_x = (gradient - through_statistics) * (_per_channel(ctx.scale, gradient) * present)
        return to_x, to_weight, to_bias, None, None, None, None


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def _scaled(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(_per_channel(shift, x), x, _per_channel(scale, x))


def _present_rows(shares: Tensor, rows: int) -> Tensor:
    if rows % len(shares):
        raise Unsupported("normalizes a tensor whose first axis is not the batch")
    return (shares > 0).float()[:, None].expand(-1, rows // len(shares)).reshape(rows, 1)


def _channel_sums(x: Tensor, present: Tensor) -> Tensor:
    lines = x.sum(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x
    return (lines * present).sum(0).flatten()


def _pad(x: Tensor, pad: list[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Padding that copies from the input, as a lookup, whose gradient torch can work out."""
    if mode == "constant":
        return functional.pad(x, pad, mode, value)
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        size = x.shape[-axis]
        index = torch.arange(-before, size + after)
        if mode == "reflect":
            index = size - 1 - (size - 1 - index.abs()).abs()
        elif mode == "replicate":
            index = index.clamp(0, size - 1)
        else:
            index = index + size * (index < 0) - size * (index >= size)
        x = x.index_select(-axis, index)
    return x
