"""Class-conditional diffusion (Ho et al., 2020), sampled as in DDIM (Song et al., 2021).

A denoiser takes one row: a noisy sample's values, the level of noise from 0 to 1, and the class as
one-hot. It gives the clean sample's values.
"""

from collections.abc import Callable

import numpy as np

from fedling.plan.format import Array

SAMPLING_STEPS = 12


def noised(x: Array, labels: Array, classes: int, rng: np.random.Generator) -> Array:
    """What a denoiser learns from."""
    clean, levels = x.reshape(len(x), -1), rng.random((len(x), 1), np.float32)
    noisy = _mixed(clean, rng.standard_normal(clean.shape, np.float32), levels)
    return _rows(noisy, levels, labels, classes)


def generate(
    denoise: Callable[[Array], Array],
    labels: Array,
    classes: int,
    size: int,
    rng: np.random.Generator,
) -> Array:
    """A row of `size` values for each label."""
    noisy = rng.standard_normal((len(labels), size), np.float32)
    for step in range(SAMPLING_STEPS, 0, -1):
        levels = np.full((len(labels), 1), step / SAMPLING_STEPS, np.float32)
        clean = denoise(_rows(noisy, levels, labels, classes)).reshape(noisy.shape)
        noise = (noisy - np.cos(levels * np.pi / 2) * clean) / np.sin(levels * np.pi / 2)
        noisy = _mixed(clean, noise, levels - 1 / SAMPLING_STEPS)
    return clean


def _mixed(clean: Array, noise: Array, levels: Array) -> Array:
    mixed: Array = np.cos(levels * np.pi / 2) * clean + np.sin(levels * np.pi / 2) * noise
    return mixed


def _rows(noisy: Array, levels: Array, labels: Array, classes: int) -> Array:
    return np.hstack([noisy, levels, labels[:, None] == np.arange(classes)], dtype=np.float32)
