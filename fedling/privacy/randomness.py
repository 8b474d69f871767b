"""Randomness that nobody can predict or repeat. It comes from the operating system alone."""

import math
import os
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from fedling.plan.format import Array

KEY_BYTES = 32

_AT_ONCE = 2**14
"""Pairs of values, whose working arrays then stay in the cache."""


def secret_generator() -> np.random.Generator:
    """For choices that are never shown. Make a new one for each step."""
    return np.random.default_rng(int.from_bytes(os.urandom(KEY_BYTES), "little"))


def poisson_sample(samples: int, rate: float) -> Array:
    """Each position is in it with that chance, whatever becomes of the others."""
    rng = secret_generator()
    return rng.choice(samples, rng.binomial(samples, rate), replace=False)


class Gaussian:
    """Standard normal values from ChaCha20, which is much quicker than asking the kernel for each.
    Only a caller that must repeat its noise after a restart gives the key."""

    def __init__(self, key: bytes | None = None) -> None:
        cipher = algorithms.ChaCha20(key or os.urandom(KEY_BYTES), bytes(16))
        self._stream = Cipher(cipher, None).encryptor()

    def draw(self, shape: Sequence[int], deviation: float) -> Array:
        """By the Box-Muller transform. 32 bits reach 6.7 deviations."""
        count = math.prod(shape)
        values = np.empty(count + count % 2, np.float32)
        for first in range(0, count, 2 * _AT_ONCE):
            pairs = values[first : first + 2 * _AT_ONCE].reshape(2, -1)
            bits = np.frombuffer(self._stream.update(bytes(pairs.nbytes)), "<u4")
            heights, turns = (bits.astype(np.float32).reshape(2, -1) + 0.5) * np.float32(2**-32)
            radii, angles = np.sqrt(-2 * np.log(heights)) * deviation, turns * (2 * math.pi)
            np.multiply(radii, np.cos(angles), out=pairs[0])
            np.multiply(radii, np.sin(angles), out=pairs[1])
        return values[:count].reshape(shape)
