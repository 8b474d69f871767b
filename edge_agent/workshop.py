"""Does the agent's slow work: reads the data, times the plan's variants and trains."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edge_agent.assessment import NO_ROOM, Assessor
from edge_agent.discretion import Discretion
from edge_agent.engine import Engine, spare_mib
from edge_agent.features import FeatureCache
from edge_agent.library import Library, StillReading
from edge_agent.pace import Pace
from edge_agent.training import Slice
from edge_agent.trials import Trials
from edge_agent.work import (
    Assess,
    Assessed,
    Chore,
    Failed,
    Findings,
    Postponed,
    Progress,
    Restraint,
    Survey,
    Surveyed,
    Train,
    Trained,
)
from fedling.data.census import checked, public_sample, take_census
from fedling.data.dataset import Dataset
from fedling.data.lessons import Lessons
from fedling.data.shelf import Shelf
from fedling.data.spec import DataSpec, counted
from fedling.errors import OUT_OF_MEMORY, FedlingError, PrivacyError, Shortage
from fedling.machine import Event, Work
from fedling.packing import digest, pack
from fedling.plan.batches import blank_batch
from fedling.plan.format import Array, Plan
from fedling.plan.memory import READER_MIB, need_mib, rounded_room_mib, scoring_need_mib
from fedling.privacy.allowance import Allowance
from fedling.protocol.messages import Census, Score

WORK_LIMIT_S = 600.0
"""For one slice of training, or for timing the variants."""

log = logging.getLogger(__name__)


class Workshop:
    def __init__(
        self,
        shelf: Shelf,
        gauge: Callable[[], int],
        pace: Pace,
        engine: Engine,
        discretion: Discretion,
        stopping: threading.Event,
        restraint: Callable[[], Restraint] = Restraint,
    ) -> None:
        """`gauge` tells the MiB for the data and the plan together."""
        self._pace, self._engine, self._stopping = pace, engine, stopping
        self._library, self._gauge, self._room_mib = Library(shelf, stopping), gauge, gauge()
        self._data: Dataset | None = None
        self._findings, self._restraint = Findings(), restraint
        self._cache: FeatureCache | None = None
        self._lessons: Lessons | None = None
        self._discretion, self._refused = discretion, False

    def perform(self, work: Work) -> Event:
        assert isinstance(work, Chore)
        result: Event
        try:
            with self._engine.time_limit(WORK_LIMIT_S):
                if isinstance(work, Assess):
                    result = self._last_scores(work)
                else:
                    result = self._survey(work) if isinstance(work, Survey) else self._train(work)
            if isinstance(result, Trained) and not result.progress.complete:
                return result
        except StillReading:
            result = Postponed()
        except (FedlingError, OSError) as error:
            result = self._failed(error, str(error), work)
        except MemoryError as error:
            result = self._failed(error, OUT_OF_MEMORY, work)
        except Exception as error:
            # Nobody can reach the board, so the agent outlives even a fault of its own.
            log.exception("training failed")
            text = f"training failed with {type(error).__name__}: see the agent's log"
            result = self._failed(error, text, work)
        self._engine.release()
        return result

    def _failed(self, error: Exception, text: str, work: Chore) -> Failed:
        self._cache, self._refused = None, isinstance(error, PrivacyError)
        asked = work.asked if isinstance(work, Survey) else None
        problem = self._discretion.problem(
            error, text, work.plan.schema.spec if work.plan else asked
        )
        return Failed(problem, self._room_for(work), self._findings)

    def _room_for(self, work: Chore) -> int:
        reader_mib = READER_MIB[work.plan.schema.spec.format] if work.plan else 0
        room_mib = rounded_room_mib(self._room_mib - reader_mib)
        return room_mib if work.ceiling_mib is None else min(room_mib, work.ceiling_mib)

    def _dataset(self, plan: Plan, room_mib: int, afresh: bool = True) -> Dataset:
        """Within a task, the samples stay as they were."""
        self._findings = Findings()
        self._discretion.admit(plan.schema.spec, plan)
        data = self._data if self._data and self._data.plan is plan else None
        if data is None or afresh:
            stock = self._library.stock(plan.schema.spec)
            if data is None or data.stock is not stock:
                self._data = self._cache = self._lessons = None
                data = self._data = Dataset(stock, plan)
        if plan.schema.spec.private:
            self._discretion.note(f"skipped {counted(data.skipped)}" * bool(data.skipped))
        else:
            self._findings = _findings_of(data, room_mib)
        if not plan.recipe.privacy:  # Or a job could ask, for nothing, whether a sample is there.
            data.require(data.train)
        return data

    def _tell_spending(self, allowance: Allowance) -> None:
        self._findings = replace(self._findings, spending=allowance.spending())

    def _first_look(self, spec: DataSpec | None, room_mib: int) -> Surveyed:
        self._findings = Findings()
        if spec is None:
            return Surveyed(None, None, room_mib)
        self._discretion.admit(spec, None)
        stock, asked = self._library.stock(spec), digest(pack(spec))
        if spec.private:
            return Surveyed(public_sample(spec, stock), None, room_mib, Findings({}, Census(asked)))
        findings = Findings(stock.skipped, take_census(stock, asked))
        return Surveyed(stock.sample, None, room_mib, findings)

    def _survey(self, work: Survey) -> Surveyed:
        before_mib, self._room_mib = self._room_for(work), self._gauge()
        plan, room_mib = work.plan, self._room_for(work)
        if not work.calibration or room_mib < before_mib:
            self._cache = None
        if plan is None:
            return self._first_look(work.asked, room_mib)
        data, found = self._dataset(plan, room_mib), work.calibration
        if allowance := self._discretion.allowance(work.job, plan):
            self._tell_spending(allowance)
            # A spent budget is no problem until a task is refused for it.
            if self._refused:
                allowance.check()
        self._refused = False
        _check_room(need_mib(plan), room_mib)
        current = found and found.equipment == self._engine.equipment
        if not work.weights:
            found = None
        elif not (found and current and need_mib(plan, found.precision) <= room_mib):
            trials = Trials(self._engine, plan, room_mib, work.weights, *_trial_batch(data))
            found = trials.calibrate(self._pace)
        sample = plan.data_sample if plan.schema.spec.private else data.stock.sample
        return Surveyed(sample, found, room_mib, self._findings)

    def _last_scores(self, work: Assess) -> Assessed:
        """The coordinator waits for it, so even a device without data gives one."""
        try:
            data = self._dataset(work.plan, room_mib := self._room_for(work))
        except (FedlingError, OSError):
            return Assessed(Score(work.version))
        return Assessor(data, 1, room_mib, self._pace).assess(work.weights, work.own, work.version)

    def _train(self, work: Train) -> Trained:
        plan, room_mib, precision = work.plan, self._room_for(work), work.calibration.precision
        data = self._dataset(plan, room_mib, afresh=not work.progress.tally.has_begun)
        _check_room(need_mib(plan, precision), room_mib)
        lessons = self._lessons = self._lessons or Lessons(data)
        if plan.features and lessons.repeat and not self._cache:
            self._cache = FeatureCache(len(data.train), spare_mib(plan, precision, room_mib))
        if allowance := self._discretion.allowance(work.job, plan):
            self._tell_spending(allowance)
            work = replace(work, progress=_dosed(work, allowance, len(data.train)))
        means = self._engine, self._pace, self._stopping, self._restraint
        progress, own = Slice(work, lessons, self._cache, room_mib, *means).run()
        if allowance and progress.complete:
            assert progress.tally.dose
            allowance.charge(progress.task, progress.tally.dose)
            self._tell_spending(allowance)
        return Trained(progress, self._findings, own)


def _findings_of(data: Dataset, room_mib: int) -> Findings:
    unscored = len(data.held) * (scoring_need_mib(data.plan) > room_mib)
    unknown = dict.fromkeys(data.unknown_classes, 0)
    census = checked(Census(classes=unknown)) if unknown else None
    return Findings(data.skipped | ({NO_ROOM: unscored} if unscored else {}), census)


def _trial_batch(data: Dataset) -> tuple[Array, Array]:
    """Trials compare losses, and their outcome is told. So under privacy they run on zeros."""
    size = data.plan.recipe.batch_size
    if data.plan.recipe.privacy:
        return blank_batch(data.plan, size)
    batch = data.train[np.arange(min(size, len(data.train)))]
    return batch.x, batch.y


def _dosed(work: Train, allowance: Allowance, samples: int) -> Progress:
    """A task keeps the dose with which it began."""
    done = work.progress
    dose = done.tally.dose or allowance.dose(done.task, samples, work.plan.recipe.batch_size)
    return replace(done, tally=replace(done.tally, dose=dose))


def _check_room(need_mib: int, room_mib: int) -> None:
    if need_mib > room_mib:
        raise Shortage(
            f"too little memory: the plan needs {need_mib} MiB, and {room_mib} are left beside "
            "the agent, its data and other programs; if no smaller plan follows, use a smaller "
            "model, or freeze most of it with fine_tune"
        )
