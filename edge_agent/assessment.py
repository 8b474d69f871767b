"""Scores the published model on the device's held-out samples."""

import logging

import numpy as np
from msgspec.structs import replace

from edge_agent.pace import Pace
from fedling.data.dataset import Dataset
from fedling.data.selection import MIN_HELD
from fedling.errors import FedlingError
from fedling.plan.format import Weights
from fedling.plan.memory import scoring_need_mib
from fedling.plan.predictor import Predictor
from fedling.plan.runtime import Resources
from fedling.protocol.messages import Score
from fedling.scoring import score_of

NO_ROOM = "held-out samples that it lacks the memory to score"

log = logging.getLogger(__name__)


def assess(
    data: Dataset, weights: Weights, version: int, threads: int, room_mib: int, pace: Pace
) -> Score:
    """It is empty where none can be had, since a device can train all the same."""
    plan = data.plan
    count = min(len(data.held), plan.scored_samples)
    if count < MIN_HELD or scoring_need_mib(plan) > room_mib:
        return Score(version)
    started_s = pace.now_s()
    try:
        model = Predictor(plan, Resources(threads, frugal=True)).load(weights)
        score = score_of(model, plan, data.held, np.arange(count) * len(data.held) // count)
    except (FedlingError, MemoryError) as error:
        log.warning("version %d is not scored: %s", version, error or "out of memory")
        return Score(version)
    steps = count * plan.forward_flops / max(plan.uncached_step_flops, 1)
    pace.after_step(plan.uncached_step_flops, started_s, steps)
    return replace(score, version=version)
