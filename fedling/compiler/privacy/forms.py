"""The forms in which a weight's gradient is known for each sample, without always being stored.

Each gives every sample's squared norm, and the sum of the gradients under a factor for each sample.
So one backward pass serves both (book-keeping; Bu et al., 2023).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fedling.compiler.trace import Shape

ROUNDING = 4e-6


def pairs_are_fewer(uses: int, outputs: int, inputs: int) -> bool:
    """Whether a norm from all pairs of a weight's uses takes less work than its gradient would."""
    return uses * (outputs + inputs) < outputs * inputs or uses == 1


@dataclass(frozen=True)
class Stored:
    """Its first axis is the batch."""

    values: Tensor

    def stored(self) -> "Stored":
        return self

    def squares(self, mask: Tensor | None = None) -> Tensor:
        values = self.values if mask is None else self.values * mask
        squares = values * values
        return squares.sum(tuple(range(1, values.dim()))) if values.dim() > 1 else squares

    def total(self, factors: Tensor) -> Tensor:
        """Without a reshape, which would move values that are stored in another order."""
        return (self.values * factors.view(-1, *[1] * (self.values.dim() - 1))).sum(0)

    def projected(self, left: Tensor, right: Tensor) -> tuple["Stored", "Stored"]:
        matrices = self.values.flatten(2)
        return Stored(matrices @ right.T), Stored(left.T @ matrices)


@dataclass(frozen=True)
class Outer:
    """A sum of outer products, one for each use of the weight: each token, place or time step.

    Both sides are kept in pieces with the axes (sample, use, feature).
    """

    lefts: tuple[Tensor, ...]
    rights: tuple[Tensor, ...]
    shape: Shape

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self.lefts, 1), torch.cat(self.rights, 1)

    @property
    def saves_work(self) -> bool:
        (_, uses, outputs), (_, _, inputs) = (side.shape for side in self.sides)
        return pairs_are_fewer(uses, outputs, inputs)

    def stored(self) -> Stored:
        left, right = self.sides
        return Stored((left.mT @ right).reshape(len(left), *self.shape))

    def squares(self, mask: Tensor | None = None) -> Tensor:
        left, right = self.sides
        if left.shape[1] == 1:
            outputs, inputs = (side[:, 0] * side[:, 0] for side in (left, right))
            if mask is None:
                return outputs.sum(1) * inputs.sum(1)
            return (outputs @ mask.flatten(1) * inputs).sum(1)
        if mask is not None or not self.saves_work:
            return self.stored().squares(mask)
        return _bounded_sum(left @ left.mT * (right @ right.mT))

    def total(self, factors: Tensor) -> Tensor:
        if not self.saves_work:
            return self.stored().total(factors)
        left, right = self.sides
        scaled = left * factors[:, None, None]
        return (scaled.flatten(0, 1).T @ right.flatten(0, 1)).reshape(self.shape)

    def projected(self, left: Tensor, right: Tensor) -> tuple[Stored, Stored]:
        outputs, inputs = self.sides
        return Stored(outputs.mT @ (inputs @ right.T)), Stored((outputs @ left).mT @ inputs)


@dataclass(frozen=True)
class Rows:
    """An embedding's: `entries` of (sample, use, feature), each added to the row at its `index`."""

    index: Tensor
    entries: Tensor
    count: int

    def stored(self) -> Stored:
        marks = (self.index[:, None] == torch.arange(self.count)[:, None]).float()
        return Stored(marks @ self.entries)

    def squares(self, mask: Tensor | None = None) -> Tensor:
        same_row = (self.index[:, :, None] == self.index[:, None]).float()
        return _bounded_sum(self.entries @ self.entries.mT * same_row)

    def total(self, factors: Tensor) -> Tensor:
        scaled = (self.entries * factors[:, None, None]).flatten(0, 1)
        return torch.zeros(self.count, scaled.shape[1]).index_add(0, self.index.flatten(), scaled)


Form = Stored | Outer | Rows


def _bounded_sum(pairs: Tensor) -> Tensor:
    """Large terms may cancel, as after inputs with a large mean. What rounding can then hide is
    added, so that the norm is never too small."""
    own = (pairs * (torch.arange(pairs.shape[1])[:, None] == torch.arange(pairs.shape[1]))).sum(2)
    reach = own.sqrt().sum(1)
    return pairs.sum((1, 2)).abs() + ROUNDING * reach * reach


def added(first: Form, second: Form) -> Form:
    if isinstance(first, Outer) and isinstance(second, Outer):
        return Outer(first.lefts + second.lefts, first.rights + second.rights, first.shape)
    if isinstance(first, Rows) and isinstance(second, Rows):
        index = torch.cat([first.index, second.index], 1)
        return Rows(index, torch.cat([first.entries, second.entries], 1), first.count)
    return Stored(first.stored().values + second.stored().values)


def of_convolution(errors: Tensor, x: Tensor, shape: Shape, *geometry: list[int]) -> Outer:
    """`geometry` is the stride, the padding and the dilation. A signal is an image of one row."""
    kernel, stride, padding, dilation = (
        (neutral, *setting * ((x.dim() - 2) // len(setting)))[-2:]
        for neutral, setting in zip((1, 1, 0, 1), (list(shape[2:]), *geometry), strict=True)
    )
    images = x.reshape(*x.shape[:2], -1, x.shape[-1])
    patches = functional.unfold(images, kernel, dilation, padding, stride)
    return Outer((errors.flatten(2).mT,), (patches.mT,), shape)
