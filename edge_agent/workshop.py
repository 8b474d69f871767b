"""Does the agent's slow work: reads the data, times the plan's variants and trains."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edge_agent.assessment import NO_ROOM, assess
from edge_agent.engine import Engine, spare_mib
from edge_agent.features import FeatureCache
from edge_agent.library import Library, StillReading
from edge_agent.own_model import beats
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
    Restraint,
    Survey,
    Surveyed,
    Train,
    Trained,
)
from fedling.data.census import checked, take_census
from fedling.data.dataset import Dataset
from fedling.data.lessons import Lessons
from fedling.data.shelf import Shelf
from fedling.errors import OUT_OF_MEMORY, FedlingError
from fedling.machine import Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import Plan
from fedling.plan.memory import READER_MIB, need_mib, rounded_room_mib, scoring_need_mib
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
            result = self._failed(str(error), work)
        except MemoryError:
            result = self._failed(OUT_OF_MEMORY, work)
        except Exception as error:
            # Nobody can reach the board, so the agent outlives even a fault of its own.
            log.exception("training failed")
            result = self._failed(
                f"training failed with {type(error).__name__}: see the agent's log", work
            )
        self._engine.release()
        return result

    def _failed(self, problem: str, work: Chore) -> Failed:
        self._cache = None
        return Failed(problem, self._room_for(work), self._findings)

    def _room_for(self, work: Chore) -> int:
        reader_mib = READER_MIB[work.plan.schema.spec.format] if work.plan else 0
        room_mib = rounded_room_mib(self._room_mib - reader_mib)
        return room_mib if work.ceiling_mib is None else min(room_mib, work.ceiling_mib)

    def _dataset(self, plan: Plan, room_mib: int, afresh: bool = True) -> Dataset:
        """Within a task, the samples stay as they were."""
        data = self._data if self._data and self._data.plan is plan else None
        if data is None or afresh:
            self._findings = Findings()
            stock = self._library.stock(plan.schema.spec)
            if data is None or data.stock is not stock:
                self._data = self._cache = self._lessons = None
                data = self._data = Dataset(stock, plan)
        unscored = (
            {NO_ROOM: len(data.held)} if data.held and scoring_need_mib(plan) > room_mib else {}
        )
        unknown = dict.fromkeys(data.unknown_classes, 0)
        census = checked(Census(classes=unknown)) if unknown else None
        self._findings = Findings(data.skipped | unscored, census)
        data.require(data.train)
        return data

    def _survey(self, work: Survey) -> Surveyed:
        before_mib, self._room_mib = self._room_for(work), self._gauge()
        plan, room_mib = work.plan, self._room_for(work)
        if not work.calibration or room_mib < before_mib:
            self._cache = None
        if plan is None:
            self._findings = Findings()
            if work.spec is None:
                return Surveyed(None, None, room_mib)
            stock = self._library.stock(work.spec)
            census = take_census(stock, digest(pack(work.spec)))
            return Surveyed(stock.sample, None, room_mib, Findings(stock.skipped, census))
        data, found = self._dataset(plan, room_mib), work.calibration
        _check_room(need_mib(plan), room_mib)
        current = found and found.equipment == self._engine.equipment
        if not work.weights:
            found = None
        elif not (found and current and need_mib(plan, found.precision) <= room_mib):
            batch = data.train[np.arange(min(plan.recipe.batch_size, len(data.train)))]
            trials = Trials(self._engine, plan, room_mib, work.weights, batch.x, batch.y)
            found = trials.calibrate(self._pace)
        return Surveyed(data.stock.sample, found, room_mib, self._findings)

    def _last_scores(self, work: Assess) -> Assessed:
        """The coordinator waits for it, so even a device without data gives one."""
        try:
            data = self._dataset(work.plan, room_mib := self._room_for(work))
        except (FedlingError, OSError):
            return Assessed(Score(work.version))
        rest, own = (work.version, 1, room_mib, self._pace), work.own.under(work.plan)
        score = assess(data, work.weights, *rest)
        personal = assess(data, work.weights | own.tensors, *rest) if own.tensors else None
        is_better = beats(work.plan.recipe.task, personal, score)
        return Assessed(score, personal, replace(own, is_better=is_better))

    def _train(self, work: Train) -> Trained:
        plan, room_mib, precision = work.plan, self._room_for(work), work.calibration.precision
        data = self._dataset(plan, room_mib, afresh=not work.progress.tally.has_begun)
        _check_room(need_mib(plan, precision), room_mib)
        lessons = self._lessons = self._lessons or Lessons(data)
        if plan.features and lessons.repeat and not self._cache:
            self._cache = FeatureCache(len(data.train), spare_mib(plan, precision, room_mib))
        means = self._engine, self._pace, self._stopping, self._restraint
        progress, own = Slice(work, lessons, self._cache, room_mib, *means).run()
        return Trained(progress, self._findings, own)


def _check_room(need_mib: int, room_mib: int) -> None:
    if need_mib > room_mib:
        raise FedlingError(
            f"too little memory: the plan needs {need_mib} MiB, and {room_mib} are left beside "
            "the agent, its data and other programs; if no smaller plan follows, use a smaller "
            "model, or freeze most of it with fine_tune"
        )
