"""Ordinary small classifiers, at sizes that are common on small boards."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedling.compiler.loading import load_module

FRAMES, COEFFICIENTS, KEYWORDS = 49, 10, 12
"""One second of speech as cepstral coefficients, and the words to tell apart."""


def mlp() -> nn.Module:
    hidden = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(200, 10))


def narrow_mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def normed() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 24, 4, stride=4), nn.BatchNorm2d(24), nn.ReLU()),
        *(nn.Conv2d(24, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def group_normed() -> nn.Module:
    layers = normed()
    layers[1], layers[4] = nn.GroupNorm(4, 24), nn.GroupNorm(4, 32)
    return layers


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def reference() -> nn.Module:
    return load_module(Path(__file__).parents[1] / "models/fashion_mnist/model.py", "build", seed=0)


def sensor_cnn() -> nn.Module:
    """Six activities, from 128 readings of nine inertial channels."""
    return nn.Sequential(
        *(nn.Conv1d(9, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 3), nn.ReLU()),
        *(nn.Dropout(0.5), nn.MaxPool1d(2), nn.Flatten()),
        *(nn.Linear(64 * 62, 100), nn.ReLU(), nn.Linear(100, 6)),
    )


def _normalized(
    width_in: int, width: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(width_in, width, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width))


def _rectified(width_in: int, width: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(_normalized(width_in, width, size, stride, groups), nn.ReLU())


def _separable(width_in: int, width: int, stride: int = 1) -> nn.Module:
    depthwise = _rectified(width_in, width_in, 3, stride, groups=width_in)
    return nn.Sequential(depthwise, _rectified(width_in, width, 1))


def _pooled_head(width: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def ds_cnn() -> nn.Module:
    """A depthwise-separable keyword spotter: four blocks of 64 channels."""
    return nn.Sequential(
        *(nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout(0.2)),
        *(_separable(64, 64) for _ in range(4)),
        *(nn.Dropout(0.4), _pooled_head(64, KEYWORDS)),
    )


class Residual(nn.Module):
    def __init__(self, width_in: int, width: int, stride: int) -> None:
        super().__init__()
        first = _rectified(width_in, width, 3, stride)
        self.body = nn.Sequential(first, _normalized(width, width, 3))
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(width_in, width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet8() -> nn.Module:
    """Three residual blocks of 16, 32 and 64 channels, for CIFAR-10."""
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    return nn.Sequential(_rectified(3, 16, 3), *blocks, _pooled_head(64, 10))


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.GRU(COEFFICIENTS, 128, batch_first=True)
        self.head = nn.Linear(128, KEYWORDS)

    def forward(self, frames: Tensor) -> Tensor:
        logits: Tensor = self.head(self.recurrent(frames)[0][:, -1])
        return logits


class RowGru(nn.Module):
    """Reads a 28x28 image a row at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.recurrent = nn.GRU(28, 128, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.head(self.recurrent(image[:, 0])[0][:, -1])
        return logits


def small() -> nn.Module:
    """LeNet's two stages and one dense layer: 5,142 parameters."""
    return nn.Sequential(*lenet()[:7], nn.Linear(256, 10))


class Transformer(nn.Module):
    """Two encoder layers of width 64 with four heads, and torch's default dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(COEFFICIENTS, 64)
        self.positions = nn.Parameter(0.02 * torch.randn(FRAMES, 64))
        layers = (nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2))
        self.encoder = nn.Sequential(*layers)
        self.head = nn.Linear(64, KEYWORDS)

    def forward(self, frames: Tensor) -> Tensor:
        logits: Tensor = self.head(self.encoder(self.embed(frames) + self.positions).mean(1))
        return logits


def vgg() -> nn.Module:
    """Three stages of two convolutions each, for CIFAR-10."""
    layers: list[nn.Module] = []
    for width_in, width in ((3, 32), (32, 64), (64, 128)):
        layers += nn.Conv2d(width_in, width, 3, padding=1), nn.ReLU()
        layers += nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 128), nn.ReLU(), nn.Linear(128, 10))


def mobilenet() -> nn.Module:
    """MobileNet at a quarter of its width, which says whether a 96x96 image shows a person."""
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, *[1] * 5, 2, 1]
    blocks = map(_separable, widths, widths[1:], strides)
    return nn.Sequential(_rectified(3, 8, 3, 2), *blocks, _pooled_head(256, 2))


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]


TUNED = {
    "mlp": Model(mlp, (1, 28, 28)),
    "lenet": Model(lenet, (1, 28, 28)),
    "reference": Model(reference, (1, 28, 28)),
    "sensor_cnn": Model(sensor_cnn, (9, 128)),
    "ds_cnn": Model(ds_cnn, (1, FRAMES, COEFFICIENTS)),
    "resnet8": Model(resnet8, (3, 32, 32)),
    "gru": Model(Gru, (FRAMES, COEFFICIENTS)),
    "transformer": Model(Transformer, (FRAMES, COEFFICIENTS)),
}
HELD_OUT = {"vgg": Model(vgg, (3, 32, 32)), "mobilenet": Model(mobilenet, (3, 96, 96))}
"""The compiler is not tuned on these, so they show how its speed carries over."""
MODELS = TUNED | HELD_OUT
