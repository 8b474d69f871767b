"""Does the agent's slow work: reads the data, times the plan's variants and trains."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator

import numpy as np

from edge_agent.assessment import NO_ROOM, assess
from edge_agent.engine import Engine, spare_mib
from edge_agent.features import FeatureCache
from edge_agent.library import Library, StillReading
from edge_agent.pace import Pace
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
    Tally,
    Train,
    Trained,
)
from fedling.data.census import checked, take_census
from fedling.data.dataset import Dataset
from fedling.data.shelf import Shelf
from fedling.errors import OUT_OF_MEMORY, FedlingError
from fedling.machine import Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import Array, Plan
from fedling.plan.memory import READER_MIB, need_mib, rounded_room_mib, scoring_need_mib
from fedling.protocol.messages import Census, Score

SLICE_S = 5.0
"""The most training that a power cut can cost, while the write allowance lasts."""

MAX_SHUFFLED = 2**19
"""With more samples each batch is drawn by itself, since their order would fill memory."""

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

    def perform(self, work: Work) -> Event:
        assert isinstance(work, Chore)
        result: Event
        try:
            with self._engine.time_limit(WORK_LIMIT_S):
                if isinstance(work, Assess):
                    result = Assessed(self._last_score(work))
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
                self._data = self._cache = None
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

    def _last_score(self, work: Assess) -> Score:
        """The coordinator waits for it, so even a device without data gives one."""
        try:
            data = self._dataset(work.plan, room_mib := self._room_for(work))
        except (FedlingError, OSError):
            return Score(work.version)
        return assess(data, work.weights, work.version, 1, room_mib, self._pace)

    def _train(self, work: Train) -> Trained:
        plan, done, task = work.plan, work.progress, work.progress.task
        room_mib, score = self._room_for(work), done.tally.score
        data = self._dataset(plan, room_mib, afresh=not done.tally.steps)
        precision, choice, samples = work.calibration.precision, work.calibration.choice, data.train
        _check_room(need_mib(plan, precision), room_mib)
        if task.scored and not done.tally.steps:
            score = assess(
                data, work.published, task.round - 1, choice.threads, room_mib, self._pace
            )
        trainer = self._engine.trainer(plan, precision, choice, room_mib)
        trainer.load(work.published | done.weights, done.optimizer or None)
        cache_mib = spare_mib(plan, precision, room_mib)
        cache = self._cache = self._cache or FeatureCache(
            len(samples) * bool(plan.features), cache_mib
        )
        steps, loss_sum, began_s = done.tally.steps, done.tally.loss_sum, self._pace.now_s()
        for rows in batches(len(samples), plan.recipe.batch_size, task.seed, steps):
            started_s, rng = self._pace.now_s(), np.random.default_rng([task.seed, 1, steps])
            batch = samples[rows]
            features, computed = cache.get(rows, batch.x, trainer) if plan.features else ([], 0)
            loss_sum += trainer.step(batch.x, batch.y, task.learning_rate, rng, features)
            flops = plan.step_flops + plan.feature_flops * computed / len(rows)
            self._pace.after_step(flops, started_s)
            if self._restraint().slowed:
                self._stopping.wait(self._pace.now_s() - started_s)
            steps += 1
            took_s = self._pace.now_s() - began_s
            interrupted = self._stopping.is_set() or self._restraint().paused
            if steps >= task.steps or took_s >= SLICE_S or interrupted:
                break
        tally = Tally(steps, len(samples), loss_sum, done.tally.train_s + took_s, score)
        return Trained(
            Progress(task, tally, trainer.weights(), trainer.optimizer_state()), self._findings
        )


def _check_room(need_mib: int, room_mib: int) -> None:
    if need_mib > room_mib:
        raise FedlingError(
            f"too little memory: the plan needs {need_mib} MiB, and {room_mib} are left beside "
            "the agent, its data and other programs; if no smaller plan follows, use a smaller "
            "model, or freeze most of it with fine_tune"
        )


def batches(samples: int, batch_size: int, seed: int, first_step: int) -> Iterator[Array]:
    """Shuffled passes. A step's rows depend on its number alone, so a resumed task takes the
    same ones. Each pass leaves out a different remainder."""
    size = min(batch_size, samples)
    for step in itertools.count(first_step) if samples > MAX_SHUFFLED else ():
        yield np.random.default_rng([seed, 0, step]).choice(samples, size, replace=False)
    epoch, start = divmod(first_step, samples // size)
    while True:
        order = np.random.default_rng([seed, 0, epoch]).permutation(samples)
        for index in range(start, samples // size):
            yield order[index * size : (index + 1) * size]
        epoch, start = epoch + 1, 0
