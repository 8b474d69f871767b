"""Chooses which device gets each sample."""

import math

import numpy as np

from fedling.errors import FedlingError
from fedling.plan.format import Array


def split_rows(labels: Array, devices: int, split: str, seed: int) -> list[Array]:
    """Every row goes to exactly one device, and every device gets at least one."""
    if len(labels) < devices:
        raise FedlingError(f"{len(labels)} samples are too few for {devices} devices")
    rng = np.random.default_rng(seed)
    kind, _, argument = split.partition(":")
    if split == "iid" or kind == "features":
        return np.array_split(rng.permutation(len(labels)), devices)
    if kind == "quantity":
        chances = rng.dirichlet([_positive(argument, split)] * devices)
        sizes = 1 + rng.multinomial(len(labels) - devices, chances)
        return np.split(rng.permutation(len(labels)), np.cumsum(sizes)[:-1])
    if kind not in ("dirichlet", "classes") and split != "disjoint":
        raise FedlingError(
            f"unknown split '{split}'; use iid, dirichlet:ALPHA, classes:K, disjoint, "
            "quantity:ALPHA, features:STRENGTH or folders"
        )
    if labels.size != len(labels) or (labels != np.rint(labels)).any():
        raise FedlingError(f"the split '{split}' needs class labels; use iid or folders")
    classes, y = np.unique(labels.ravel(), return_inverse=True)
    if kind == "dirichlet":
        shares = rng.dirichlet([_positive(argument, split)] * devices, len(classes))
    elif kind == "disjoint":
        if len(classes) < devices:
            raise FedlingError(f"{len(classes)} classes are too few for {devices} disjoint devices")
        shares = np.eye(devices)[rng.permutation(len(classes)) % devices]
    else:
        shares = _class_shares(len(classes), devices, _positive(argument, split), rng)
    owners = np.empty(len(labels), np.int64)
    for label, share in enumerate(shares):
        rows = rng.permutation(np.flatnonzero(y == label))
        ends = np.cumsum(share / share.sum())[:-1] * len(rows)
        owners[rows] = np.searchsorted(ends, np.arange(len(rows)) + 0.5)
    for empty in np.setdiff1d(np.arange(devices), owners):
        owners[np.argmax(owners == np.bincount(owners).argmax())] = empty
    return [np.flatnonzero(owners == device) for device in range(devices)]


def gains_of(split: str, devices: int) -> list[float]:
    """What each device's inputs are multiplied by."""
    kind, _, argument = split.partition(":")
    if (strength := _positive(argument, split) if kind == "features" else 0) >= 1:
        raise FedlingError(f"the split '{split}' needs a strength under 1")
    return [1 - strength * device / max(devices - 1, 1) for device in range(devices)]


def _class_shares(classes: int, devices: int, each: float, rng: np.random.Generator) -> Array:
    if each != int(each) or not classes / devices <= each <= classes:
        least = math.ceil(classes / devices)
        raise FedlingError(
            f"{classes} classes on {devices} devices need a whole K from {least} to {classes}"
        )
    turns = np.arange(devices * int(each))
    shares = np.zeros((classes, devices))
    shares[rng.permutation(classes)[turns % classes], turns // int(each)] = 1
    return shares


def _positive(text: str, split: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise FedlingError(f"the split '{split}' needs a number above 0 after its colon")
