"""Named tensors, exactly as they are, for a program's own saved state."""

import math

import numpy as np
from msgspec import Struct

from fedling.plan.format import Array, Weights


class SavedTensor(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


SavedTensors = dict[str, SavedTensor]


def freeze(tensors: Weights) -> SavedTensors:
    return {name: SavedTensor(t.dtype.name, t.shape, t.tobytes()) for name, t in tensors.items()}


def thaw(saved: SavedTensors) -> Weights:
    return {name: np.frombuffer(t.data, t.dtype).reshape(t.shape) for name, t in saved.items()}


def length_of(tensor: Array) -> float:
    flat = tensor.ravel()
    return math.sqrt(np.einsum("i,i->", flat, flat, dtype=np.float64))
