"""Normal noise from a secret key."""

import math
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from fedling.plan.format import Array

KEY_BYTES = 32

_AT_ONCE = 2**14
"""Pairs of values, whose working arrays then stay in the cache."""


class Gaussian:
    """ChaCha20 stretches the key, which is much quicker than asking the kernel for every value."""

    def __init__(self, key: bytes) -> None:
        cipher = algorithms.ChaCha20(key, bytes(16))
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
