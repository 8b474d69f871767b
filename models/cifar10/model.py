"""A small CNN for photos of any size and any number of classes, with pixels in [0, 1]."""

from torch import Tensor, nn


class Centre(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - 0.47) / 0.25


def build(shape: tuple[int, int, int], outputs: int) -> nn.Module:
    channels, height, width = shape
    layers: list[nn.Module] = [Centre()]
    while min(height, width) > 4:
        wider = min(max(2 * channels, 16), 64)
        layers += [nn.Conv2d(channels, wider, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        channels, height, width = wider, height // 2, width // 2
    head = nn.Linear(channels * height * width, 128), nn.ReLU(), nn.Linear(128, outputs)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), *head)
