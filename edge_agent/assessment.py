"""Scores the published model, and the device's own, on its held-out samples."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from edge_agent.own_model import OwnModel
from edge_agent.pace import Pace
from edge_agent.work import Assessed
from fedling.data.dataset import Dataset
from fedling.data.selection import MIN_HELD
from fedling.errors import FedlingError
from fedling.metrics import badness
from fedling.plan.format import Weights
from fedling.plan.memory import scoring_need_mib
from fedling.plan.predictor import Predictor
from fedling.plan.runtime import Resources
from fedling.protocol.messages import Score
from fedling.scoring import score_of

NO_ROOM = "held-out samples that it lacks the memory to score"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assessor:
    data: Dataset
    threads: int
    room_mib: int
    pace: Pace

    def assess(self, weights: Weights, own: OwnModel, version: int) -> Assessed:
        own, task = own.under(self.data.plan), self.data.plan.recipe.task
        score = self._score(weights, version)
        personal = self._score(weights | own.tensors, version) if own.tensors else None
        if personal and personal.samples and score.samples:
            is_better = badness(task, personal) < badness(task, score)
            return Assessed(score, personal, replace(own, is_better=is_better))
        return Assessed(score, personal, replace(own, is_better=False))

    def _score(self, weights: Weights, version: int) -> Score:
        """It is empty where none can be had, since a device can train all the same."""
        plan, held = self.data.plan, self.data.held
        count = min(len(held), plan.scored_samples)
        if count < MIN_HELD or scoring_need_mib(plan) > self.room_mib:
            return Score(version)
        started_s = self.pace.now_s()
        try:
            model = Predictor(plan, Resources(self.threads, frugal=True)).load(weights)
            score = score_of(model, plan, held, np.arange(count) * len(held) // count)
        except (FedlingError, MemoryError) as error:
            log.warning("version %d is not scored: %s", version, error or "out of memory")
            return Score(version)
        steps = count * plan.forward_flops / max(plan.uncached_step_flops, 1)
        self.pace.after_step(plan.uncached_step_flops, started_s, steps)
        return structs.replace(score, version=version)
