"""Randomness that nobody can predict or repeat. It comes from the operating system alone."""

import os

import numpy as np

from fedling.plan.format import Array
from fedling.privacy.gaussian import KEY_BYTES, Gaussian


def secret_gaussian() -> Gaussian:
    return Gaussian(os.urandom(KEY_BYTES))


def secret_generator() -> np.random.Generator:
    """For choices that are never shown. Make a new one for each step."""
    return np.random.default_rng(int.from_bytes(os.urandom(KEY_BYTES), "little"))


def poisson_sample(samples: int, rate: float) -> Array:
    """Each position is in it with that chance, whatever becomes of the others."""
    rng = secret_generator()
    return rng.choice(samples, rng.binomial(samples, rate), replace=False)
