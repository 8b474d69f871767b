"""An autoencoder for a window of sensor readings. What it cannot rebuild is unusual."""

import math

from torch import nn

CODE = 2


def build(shape: tuple[int, ...]) -> nn.Module:
    size = math.prod(shape)
    encoder = nn.Flatten(), nn.Linear(size, 32), nn.Tanh(), nn.Linear(32, CODE), nn.Tanh()
    decoder = nn.Linear(CODE, 32), nn.Tanh(), nn.Linear(32, size), nn.Unflatten(1, shape)
    return nn.Sequential(*encoder, *decoder)
