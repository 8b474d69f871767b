"""How many bytes a delta may take, in either direction."""

import math
from collections.abc import Sequence

from coordinator.job import Job
from fedling.codec.encode import least_bytes, usual_bytes
from fedling.errors import FedlingError
from fedling.plan.format import TensorSpec

MESSAGE_BYTES = 450
"""For each direction: the round's messages around the delta, with their MQTT headers."""

DELTA_SHARE = 0.97
"""Of the rest, since a large delta takes several chunks."""

LEAST_WEIGHT_BYTES = 64

PRIVATE_BITS = 2
"""For each weight. Noise hides the few directions that would otherwise stand for a delta."""


def delta_limit_bytes(job: Job, specs: Sequence[TensorSpec], factor: float = 1) -> int | None:
    """None if deltas are exact. The factor applies only without a budget."""
    if job.bytes_per_round is None:
        return None if job.compression == "none" else round(factor * _usual_bytes(job, specs))
    least = 2 * (round((least_bytes(specs) + LEAST_WEIGHT_BYTES) / DELTA_SHARE) + MESSAGE_BYTES)
    if job.bytes_per_round < least:
        raise FedlingError(
            f"bytes_per_round is {job.bytes_per_round:,}, and this model needs at least {least:,} "
            "for its buffers and the round's messages"
        )
    return int((job.bytes_per_round / 2 - MESSAGE_BYTES) * DELTA_SHARE)


def _usual_bytes(job: Job, specs: Sequence[TensorSpec]) -> int:
    weights = sum(math.prod(spec.shape) for spec in specs if spec.role == "weight")
    return max(usual_bytes(specs), PRIVATE_BITS * weights // 8 if job.privacy else 0)
