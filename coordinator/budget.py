"""How many bytes a delta may take, in either direction."""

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


def delta_limit_bytes(job: Job, specs: Sequence[TensorSpec], factor: float = 1) -> int | None:
    """None if deltas are exact. The factor applies only without a budget."""
    if job.bytes_per_round is None:
        return None if job.compression == "none" else round(factor * usual_bytes(specs))
    least = 2 * (round((least_bytes(specs) + LEAST_WEIGHT_BYTES) / DELTA_SHARE) + MESSAGE_BYTES)
    if job.bytes_per_round < least:
        raise FedlingError(
            f"bytes_per_round is {job.bytes_per_round:,}, and this model needs at least {least:,} "
            "for its buffers and the round's messages"
        )
    return int((job.bytes_per_round / 2 - MESSAGE_BYTES) * DELTA_SHARE)
