"""Training and scoring in torch, for Flower and the bare loop alike: one thread, channels-last."""

import time
from pathlib import Path

import numpy as np
import torch
from model import build
from torch import Tensor, nn

SCORING_BATCH = 64

Samples = tuple[Tensor, Tensor]
State = dict[str, Tensor]

torch.set_num_threads(1)


def read_samples(path: str) -> Samples:
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"].ravel()).long()


def first_state() -> State:
    torch.manual_seed(0)
    return dict(build().state_dict())


def train(state: State, samples: Samples, steps: int, batch_size: int, rate: float) -> State:
    module, (x, y) = _module(state), samples
    optimizer = torch.optim.SGD(module.parameters(), rate)
    rows = np.resize(np.random.default_rng().permutation(len(y)), (steps, batch_size))
    for batch in torch.from_numpy(rows):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(_pixels(x[batch])), y[batch]).backward()
        optimizer.step()
    return dict(module.state_dict())


@torch.inference_mode()
def count_correct(state: State, samples: Samples) -> int:
    module, (x, y) = _module(state).eval(), samples
    guesses = [module(_pixels(batch)).argmax(1) for batch in x.split(SCORING_BATCH)]
    return int((torch.cat(guesses) == y).sum())


def log_score(path: str, steps: int, accuracy: float) -> None:
    """`steps` are all that have gone into the model. The clock is the same in every process."""
    with Path(path).open("a") as log:
        print(time.monotonic(), steps, accuracy, file=log)


def _module(state: State) -> nn.Module:
    module: nn.Module = build().to(memory_format=torch.channels_last)
    module.load_state_dict(state)
    return module


def _pixels(x: Tensor) -> Tensor:
    scaled = x / 255 if x.dtype == torch.uint8 else x
    return scaled.contiguous(memory_format=torch.channels_last)
