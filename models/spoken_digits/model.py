"""Convolutions over time, for log-mel features of shape (1, mels, frames)."""

from torch import Tensor, nn


class Listener(nn.Module):
    def __init__(self, mels: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv1d(mels, 64, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv1d(64, 64, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv1d(64, 64, 5, stride=2, padding=2), nn.ReLU()),
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(64, classes))

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.body(features[:, 0]).amax(2))
        return logits


def build(shape: tuple[int, int, int], outputs: int) -> nn.Module:
    return Listener(shape[1], outputs)
