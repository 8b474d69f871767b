"""What a plan says of differential privacy."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

MIN_EPSILON, MAX_EPSILON = 0.05, 100.0
MIN_DELTA, MAX_DELTA, USUAL_DELTA = 1e-12, 0.01, 1e-5

MAX_PART_SIZE = 64

JOB_IS_SPENT = "its privacy budget for this job is spent; raise privacy.epsilon to go on"
LIMIT_IS_REACHED = "it has reached its owner's limit on epsilon"


class Budget(Struct, frozen=True):
    epsilon: Annotated[float, Meta(ge=MIN_EPSILON, le=MAX_EPSILON)]
    delta: Annotated[float, Meta(ge=MIN_DELTA, le=MAX_DELTA)] = USUAL_DELTA

    def __str__(self) -> str:
        return f"epsilon {self.epsilon:g} at delta {self.delta:g}"


class Privacy(Budget, frozen=True):
    """Each sample's gradient is clipped to `clip_norm`. With a `rank` it is first projected, and
    with a `sparsity` that share of the weights or units is left out."""

    clip_norm: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    rank: Annotated[int, Meta(ge=0, le=1024)] = 0
    sparsity: Annotated[float, Meta(ge=0, le=0.99)] = 0.0


class Dose(Struct, frozen=True):
    """How a task is made private. Each step takes each sample at the `rate`. Noise is in
    sensitivities, and `samples` a noisy count."""

    samples: int
    count_noise: float
    rate: float
    noise: float


class Projection(Struct, frozen=True, array_like=True):
    """What is released of the gradient of the weight at this `position`.

    With a `rank`, it is the gradient's products with two carriers. `drops` says what the mask
    leaves out, and the product of the tensors at the `guides` says what is least important.
    """

    position: int
    rank: int = 0
    drops: Literal["nothing", "entries", "outputs", "inputs", "units"] = "nothing"
    guides: tuple[int, ...] = ()


def private_part_size(batch_size: int) -> int:
    """A Poisson batch varies in size, so its parts leave room for nine batches in ten."""
    most = batch_size + 1.3 * math.sqrt(batch_size)
    return 8 * math.ceil(most / math.ceil(most / MAX_PART_SIZE) / 8)
