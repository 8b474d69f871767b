"""A small denoiser. It takes a noisy sample's values, the level of noise, and a one-hot class."""

import math

from torch import Tensor, nn

WIDTH = 256


class Denoiser(nn.Module):
    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.size = size
        self.sample, self.condition = nn.Linear(size, WIDTH), nn.Linear(1 + classes, WIDTH)
        self.layers = nn.Sequential(
            nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, size)
        )

    def forward(self, row: Tensor) -> Tensor:
        noisy, condition = row[:, : self.size], row[:, self.size :]
        signal = 1 - condition[:, :1]
        clean: Tensor = self.layers(self.sample(signal * noisy) + self.condition(4 * condition))
        return clean


def build(shape: tuple[int, ...], outputs: int) -> nn.Module:
    return Denoiser(math.prod(shape), outputs)
