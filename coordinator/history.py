"""The job's clock, its record of rounds, and the evaluation of each version."""

from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.job import Job
from coordinator.lineage import Lineage
from coordinator.records import (
    HELD_OUT_PREFIX,
    KEPT_DEVICE_ROUNDS,
    KEPT_ROUNDS,
    METRICS_PREFIX,
    PROGRESS_KEY,
    ROUND_PREFIX,
    Contribution,
    Cost,
    Progress,
    RoundRecord,
    numbered,
    progress_in,
)
from fedling.machine import Effects, Event, Saved, Work
from fedling.metrics import metrics_of
from fedling.packing import pack
from fedling.plan.format import Plan, Weights
from fedling.protocol.messages import Score


@dataclass(frozen=True)
class Evaluate(Work):
    plan: Plan
    version: int
    weights: Weights


@dataclass(frozen=True)
class Evaluated(Event):
    version: int
    score: Score
    skipped: dict[str, int]


class History:
    def __init__(self, job: Job, saved: Saved, effects: Effects) -> None:
        self._job, self._effects = job, effects
        self._progress = progress_in(saved)
        self._origin_s: float | None = None
        self._asked = False

    @property
    def ended(self) -> bool:
        return self._job.ends_at(self._progress.version, self._progress.stale_rounds)

    @property
    def threshold(self) -> float | None:
        return self._progress.threshold

    @property
    def evaluating(self) -> bool:
        """No round closes meanwhile, so after a crash only the newest version can lack metrics."""
        version = self._progress.version
        due = version % (self._job.evaluate_every or 1) == 0 or self.ended
        return bool(self._job.data.test) and due and self._progress.evaluated != version

    def start_clock(self, now_s: float) -> None:
        """The job's time runs from its first round, and only while a coordinator serves it."""
        if self._origin_s is None:
            self._origin_s = now_s - self._progress.time_s

    def time_s(self, now_s: float) -> float | None:
        """None until this coordinator opens a round."""
        return None if self._origin_s is None else now_s - self._origin_s

    def log_round(
        self, number: int, devices: dict[str, Contribution], totals: list[Cost], now_s: float
    ) -> None:
        assert self._origin_s is not None
        time_s, first = now_s - self._origin_s, self._progress.first_logged
        spent = sum(c.bytes_up + c.bytes_down for c in totals), sum(c.energy_mj for c in totals)
        record = RoundRecord(time_s, devices, *spent)
        self._effects.save[numbered(ROUND_PREFIX, number)] = pack(record)
        kept = max(min(KEPT_ROUNDS, KEPT_DEVICE_ROUNDS // max(len(devices), 1)), 1)
        for old in range(first, number - kept + 1):
            for prefix in (ROUND_PREFIX, METRICS_PREFIX, HELD_OUT_PREFIX):
                self._effects.save[numbered(prefix, old)] = None
        self._update(version=number, time_s=time_s, first_logged=max(first, number - kept + 1))
        if privacy := self._job.privacy:
            self._update(privacy=(privacy.level, privacy.delta))
        if not self.evaluating:
            self._effects.notes.append(f"round {number}")
        if self.ended and devices:
            self._effects.notes.append("that was the last round; devices now fetch the final model")

    def log_rollback(self, number: int, totals: list[Cost]) -> None:
        """A round without updates. The scores of the versions before no longer stand."""
        self.start_clock(0.0)
        privacy = self._progress.privacy  # The job file may have changed since.
        self._update(metrics={}, held_out={}, held_out_samples=0, best=0, stale_rounds=0)
        self.log_round(number, {}, totals, 0.0)
        self._update(privacy=privacy)

    def evaluate_if_due(self, plan: Plan, lineage: Lineage) -> None:
        if self.evaluating and not self._asked:
            self._asked = True
            self._effects.work.append(Evaluate(plan, lineage.version, lineage.weights))

    def on_evaluated(self, result: Evaluated) -> None:
        self._asked = False
        self._update(evaluated=result.version, test=result.score, test_skipped=result.skipped)
        self._log_test()
        self._note(f"round {result.version}", self._progress.metrics)

    def on_scored(self, version: int, score: Score, threshold: float | None, best: int) -> None:
        metrics = metrics_of(self._job.task, score, threshold := threshold or self.threshold)
        self._effects.save[numbered(HELD_OUT_PREFIX, version)] = pack(metrics)
        self._update(
            scored=version,
            held_out=metrics,
            held_out_samples=score.samples,
            threshold=threshold,
            best=best,
        )
        if threshold and self._progress.evaluated == version:
            self._log_test()
        if not self.ended:
            self._note(f"round {version}, held out", metrics)

    @property
    def progress(self) -> Progress:
        return self._progress

    def note_privacy(self, spent: float, epsilon: float) -> None:
        self._update(privacy_spent=spent, epsilon=epsilon)

    def note_stale_rounds(self, count: int) -> None:
        self._update(stale_rounds=count)

    def _log_test(self) -> None:
        metrics = metrics_of(self._job.task, self._progress.test, self.threshold)
        self._effects.save[numbered(METRICS_PREFIX, self._progress.evaluated)] = pack(metrics)
        self._update(metrics=metrics)

    def _note(self, subject: str, metrics: dict[str, float]) -> None:
        figures = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        self._effects.notes.append(f"{subject}: {figures}")

    def _update(self, **changes: object) -> None:
        self._progress = replace(self._progress, **changes)
        self._effects.save[PROGRESS_KEY] = pack(self._progress)
