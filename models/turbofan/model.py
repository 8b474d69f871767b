"""A dense network for a window of sensor readings, of shape (window, features)."""

import math

from torch import nn


def build(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(64, 32), nn.ReLU()),
        nn.Linear(32, outputs),
    )
