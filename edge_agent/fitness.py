"""Whether the device can train, and how fast: the profile that the coordinator is told."""

import math
from random import Random

from msgspec.structs import replace

from edge_agent.work import Calibration, Survey, Surveyed
from fedling.data.spec import DataSpec
from fedling.machine import Effects, Saved
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights
from fedling.plan.memory import need_mib
from fedling.protocol.backoff import backoff_s
from fedling.protocol.messages import Profile, printable

CALIBRATION_KEY = "calibration"
FIRST_REST_S = 2.0
LONGEST_REST_S = 40.0
RETREAT = 0.8
SURVEY_GAP_S = 3600.0
"""Memory that was short may be free by then, so the device looks again."""


class Fitness:
    def __init__(self, profile: Profile, rng: Random, saved: Saved, effects: Effects) -> None:
        self.profile, self._rng, self._effects = profile, rng, effects
        row = saved.get(CALIBRATION_KEY)
        self.calibration = unpack(row, Calibration) if row else None
        self.rests_until_s = -math.inf
        self.ceiling_mib: int | None = None
        self.spec: DataSpec | None = None
        self._surveyed, self._failures, self._review_at_s = False, 0, math.inf

    def survey_due(
        self, job: bytes, plan: Plan | None, weights: Weights, now_s: float
    ) -> Survey | None:
        if now_s >= self._review_at_s:
            self._surveyed, self.ceiling_mib, self._review_at_s = False, None, math.inf
        self._review_at_s = min(self._review_at_s, now_s + SURVEY_GAP_S)
        if self._surveyed and not (plan and weights and not self.calibration):
            return None
        return Survey(plan, weights, self.calibration, self.ceiling_mib, self.spec, job)

    def read_by(self, spec: DataSpec | None) -> None:
        if spec and spec != self.spec:
            self.forget()
        self.spec = spec

    def on_surveyed(self, result: Surveyed) -> None:
        self._surveyed = True
        self.profile = replace(self.profile, sample=result.sample, problem="")
        if found := result.calibration:
            if found != self.calibration:
                self._effects.save[CALIBRATION_KEY] = pack(found)
                remarks = filter(None, (found.describe(), found.choice.economy))
                self._effects.notes.append("; ".join(remarks))
            self.calibration = found
            self.profile = replace(
                self.profile,
                precision=found.precision,
                steps_per_s=found.steps_per_s,
                choice=found.choice,
            )

    def tell(self, **facts: object) -> None:
        self.profile = replace(self.profile, **facts)

    def on_out_of_memory(self, plan: Plan, now_s: float) -> None:
        """What seemed to fit did not. First the pool and the cache go, and then the plan."""
        room_mib = self.profile.room_mib or 0
        tried = [self.calibration.precision] if self.calibration else list(plan.steps)
        needs = [need_mib(plan, p, pooled) for p in tried for pooled in (False, True)]
        if not (fitting := [need for need in needs if need <= room_mib]):
            return
        used_mib = room_mib if plan.features else max(fitting)
        lower = [need for need in fitting if need < used_mib]
        # An estimate that seems far off is more likely a passing shortage.
        self.ceiling_mib = max(int(RETREAT * used_mib), room_mib // 4, *lower)
        self._review_at_s = now_s + SURVEY_GAP_S
        self.tell(room_mib=self.ceiling_mib)

    def succeed(self) -> None:
        self._failures = 0

    def fail(self, problem: str, now_s: float) -> None:
        if problem != self.profile.problem:
            self._effects.notes.append(f"cannot train: {problem}")
        if self.calibration and self.calibration.choice.engine != "cpu":
            # The GPU may be what failed, and new trials would then leave it out.
            self.calibration = self._effects.save[CALIBRATION_KEY] = None
        self.rest(
            problem, now_s + backoff_s(FIRST_REST_S, self._failures, LONGEST_REST_S, self._rng)
        )
        self._failures += 1

    def rest(self, problem: str, until_s: float) -> None:
        """The survey that follows the rest clears the problem, or finds it again."""
        self._surveyed, self.rests_until_s = False, until_s
        self.tell(problem=printable(problem))

    def forget(self) -> None:
        """What held for the last plan says nothing of the next."""
        self.calibration = self._effects.save[CALIBRATION_KEY] = None
        self._surveyed, self._failures, self.rests_until_s = False, 0, -math.inf
        old = self.profile
        self.profile = Profile(
            old.board, old.emulated, room_mib=old.room_mib, paused=old.paused, slowed=old.slowed
        )
