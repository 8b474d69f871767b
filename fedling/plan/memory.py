"""How much memory an agent needs to take part in a job with a plan, besides itself and its data."""

import math
from collections.abc import Iterable

import numpy as np

from fedling.plan.format import Plan, Precision, TensorSpec
from fedling.plan.slots import optimizer_slots

MIB = 2**20

MEMORY_SHARE = 0.8

STARTED_MIB = 115
"""What the agent has claimed once its libraries are ready."""

RESERVE_MIB = 52
"""What it claims later: its threads' stacks, TLS and SQLite."""

FRAGMENTATION = 1.15
"""What a frugal session takes from the heap, for each byte that is in use."""

READER_MIB = {"arrays": 1, "table": 72, "images": 32, "audio": 24}
"""For the library that reads each format, and the file in hand."""

FETCHED_COPIES = 4
"""A whole model as it came, as a record, unpacked, and summed."""

GENERATED_BYTES = 2**22

POOL_FACTOR = 2
"""onnxruntime doubles its pool each time that it runs out."""


def need_mib(plan: Plan, precision: Precision | None = None, pooled: bool = False) -> int:
    """For one precision, or else for the plan's most modest. A session that keeps a pool of
    buffers is faster, and takes more."""
    sizes = plan.graph_bytes
    graph_bytes = sizes.get(precision, 0) if precision else min(sizes.values(), default=0)
    model, trained = _size(plan.tensors), _size(plan.trained.values())
    state = trained + _size(optimizer_slots(plan).values())
    batch = 3 * 8 * plan.recipe.batch_size * math.prod(plan.recipe.sample.shape)
    noise = sum(np.dtype(each.dtype).itemsize * math.prod(each.shape) for each in plan.noise)
    # The last checkpoint, the step's own inputs, and the sum of the parts' gradients.
    training = 2 * state + trained * bool(plan.update) + batch + noise + graph_bytes
    # Masks, noise, and the gradients that are rebuilt from the noisy sums.
    training += 3 * trained * bool(plan.recipe.privacy)
    # A checkpoint, once as a row and twice within SQLite, while the trainer waits.
    saving = 5 * state
    fetching = FETCHED_COPIES * model
    if pooled:
        pool = POOL_FACTOR * (graph_bytes + state + trained * bool(plan.update))
        training, saving = training + pool - graph_bytes, saving + pool
    kept = model + trained  # The published model, and the residual.
    remedies = plan.remedies
    kept += trained * (remedies.personal_pull is not None) + 2 * remedies.shared_bytes
    if remedies.generator:
        kept += GENERATED_BYTES + 2 * len(remedies.generator.graph)
    return math.ceil(FRAGMENTATION * (kept + max(training, saving, fetching)) / MIB)


def model_need_mib(plan: Plan) -> int:
    """To hold the model and take in new versions of it, without training."""
    return math.ceil(FRAGMENTATION * (1 + FETCHED_COPIES) * _size(plan.tensors) / MIB)


def scoring_need_mib(plan: Plan) -> int:
    """The evaluation graph holds frozen int8 layers as floats, and onnxruntime packs a copy."""
    floats = sum(4 * math.prod(spec.shape) for spec in plan.tensors)
    return math.ceil((2 * _size(plan.tensors) + _size(plan.trained.values()) + 2 * floats) / MIB)


def board_limit_mib(memory_mib: int) -> int:
    return int(MEMORY_SHARE * memory_mib)


def modelled_room_mib(limit_mib: int) -> int:
    return limit_mib - STARTED_MIB - RESERVE_MIB


def rounded_room_mib(room_mib: int) -> int:
    """Down to four significant bits, so that similar devices share one plan."""
    dropped = max(room_mib.bit_length() - 4, 0)
    return max(room_mib, 0) >> dropped << dropped


def _size(specs: Iterable[TensorSpec]) -> int:
    return sum(spec.size_bytes for spec in specs)
