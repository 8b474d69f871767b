"""Turns the mean of a round's updates into the model's step.

`momentum` is FedAvgM (Hsu et al., 2019), and `adam` is FedAdam (Reddi et al., 2021). `spectral`
evens out the singular values of each matrix's momentum, as Muon does (Jordan et al., 2024). Skewed
devices mostly push along a few directions, in which they undo each other; what they agree on lies
in the faint ones.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from coordinator.aggregate import Mean, Mix
from fedling.codec.approximate import MIN_NORM, decomposed
from fedling.codec.tensors import length_of
from fedling.plan.format import Array, Weights

MAX_COASTING = 3.0
"""In lengths of the round's own step. A steady course reaches half of that."""

ADAM_MEMORY, ADAM_EPSILON = 0.99, 1e-3

EVENED_DIRECTIONS, FAINTEST = 32, 0.01
"""No direction gains more than a hundredfold on the strongest."""


@dataclass
class Optimizer:
    velocity: Weights = field(default_factory=dict)
    squares: Weights = field(default_factory=dict)

    def step(self, mean: Mean, mix: Mix) -> Weights:
        """Of the weights alone."""
        momentum, velocity, squares, step = self._braked(mean.weights, mix), {}, {}, {}
        for name, change in mean.weights.items():
            moved = change + momentum * self.velocity.get(name, 0)
            if mix.momentum:
                velocity[name] = moved
            if mix.optimizer == "adam":
                square = np.square(change / mix.taper)
                squares[name] = square + ADAM_MEMORY * (self.squares.get(name, square) - square)
                moved = moved / (np.sqrt(squares[name]) + ADAM_EPSILON)
            if mix.optimizer != "spectral":
                moved = moved * mix.rate
            elif moved.ndim > 1 and 1 < len(moved) < moved.size:
                moved = _evened(change + momentum * moved, mix.rate * mean.lengths[name])
            step[name] = moved
        self.velocity, self.squares = velocity, squares
        return step

    def _braked(self, change: Weights, mix: Mix) -> float:
        """Devices that have all but converged send little, and the old velocity would then carry
        the model far past their optimum."""
        own, old = (math.hypot(*map(length_of, each.values())) for each in (change, self.velocity))
        return min(mix.momentum, MAX_COASTING * own / mix.taper / (old or MIN_NORM))


def _evened(tensor: Array, length: float) -> Array:
    """Directions past the leading ones gain as much as the last of those."""
    if (norm := length_of(tensor)) < MIN_NORM:
        return tensor
    matrix = tensor.reshape(len(tensor), -1)
    wide = matrix.T if (tall := len(matrix) > matrix.shape[1]) else matrix
    short, long = decomposed(wide, min(EVENED_DIRECTIONS, len(wide)), norm)
    values = np.linalg.norm(long, axis=1)
    gains = 1 / (values + FAINTEST * values.max())
    evened = wide * np.float32(gains.max() / norm) + (short.T * (gains - gains.max())) @ long
    evened *= np.float32(length / length_of(evened))
    result: Array = (evened.T if tall else evened).reshape(tensor.shape)
    return result
