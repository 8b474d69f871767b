"""A convolutional classifier that is small enough for a whole study on two cores."""

from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 24, 4, stride=4), nn.ReLU()),
            *(nn.Conv2d(24, 32, 3), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True), nn.Flatten()),
            *(nn.Linear(32 * 3 * 3, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.layers(4 * (pixels - pixels.mean((1, 2, 3), keepdim=True)))
        return logits


def build(shape: tuple[int, int, int]) -> nn.Module:
    """For sides of 28 to 32 pixels."""
    return Classifier(shape[0])
