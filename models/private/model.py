"""A small network with tanh, which bears noise better than a large one with ReLU does.

Its layers are those of Tramer and Boneh, "Differentially Private Learning Needs Better Features".
"""

from torch import Tensor, nn

PIXEL_MEAN, PIXEL_STD = 0.286, 0.353


class Standardize(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - PIXEL_MEAN) / PIXEL_STD


def build() -> nn.Module:
    first = nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
    second = nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)
    head = nn.Flatten(), nn.Linear(32 * 4 * 4, 32), nn.Tanh(), nn.Linear(32, 10)
    return nn.Sequential(Standardize(), *first, *second, *head)
