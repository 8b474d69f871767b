"""One slice of a task: the device's personal model first, if it has one, and then the fleet's."""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from edge_agent.assessment import Assessor
from edge_agent.engine import Engine
from edge_agent.features import FeatureCache
from edge_agent.own_model import OwnModel
from edge_agent.pace import Pace
from edge_agent.work import Progress, Restraint, Tally, Train
from fedling.data.lessons import Lessons
from fedling.plan.format import Array, Weights
from fedling.plan.trainer import Guidance, Learner
from fedling.privacy.randomness import poisson_sample, secret_generator

SLICE_S = 5.0
"""The most training that a power cut can cost, while the write allowance lasts."""

MAX_SHUFFLED = 2**19
"""With more samples each batch is drawn by itself, since their order would fill memory."""


@dataclass(frozen=True)
class Slice:
    work: Train
    lessons: Lessons
    cache: FeatureCache | None
    room_mib: int
    engine: Engine
    pace: Pace
    stopping: threading.Event
    restraint: Callable[[], Restraint]

    def run(self) -> tuple[Progress, OwnModel | None]:
        """With the device's own model, if that has changed."""
        work, done = self.work, self.work.progress
        tally, own = done.tally, work.own.under(work.plan)
        if done.task.scored and not tally.has_begun:
            threads = work.calibration.choice.threads
            assessor = Assessor(self.lessons.data, threads, self.room_mib, self.pace)
            found = assessor.assess(work.published, own, done.task.round - 1)
            tally = replace(tally, score=found.score, personal=found.personal)
            own = found.own or own
        pull = work.plan.remedies.personal_pull
        if pull is not None and tally.personal_steps < done.task.steps:
            return self._personal(tally, own, pull)
        return self._shared(tally, own)

    def _personal(self, tally: Tally, own: OwnModel, pull: float) -> tuple[Progress, OwnModel]:
        """It is meant to favour the device's own classes, so it takes no offsets."""
        task = self.work.progress.task
        learner = self._learner(own.tensors, pull, None)
        steps, _, took_s = self._steps(learner, tally.personal_steps)
        tally = replace(tally, personal_steps=steps, train_s=tally.train_s + took_s)
        optimizer, trained = learner.optimizer_state(), learner.weights()
        # One that has diverged starts again from the fleet's.
        if not all(np.isfinite(tensor).all() for tensor in trained.values()):
            own, optimizer, trained = replace(own, is_better=False), {}, {}
        progress = Progress(task, tally, {}, optimizer if steps < task.steps else {})
        return progress, replace(own, personal=trained)

    def _shared(self, tally: Tally, own: OwnModel) -> tuple[Progress, OwnModel | None]:
        plan, done = self.work.plan, self.work.progress
        start = done.weights if tally.steps else done.weights | own.norms
        learner = self._learner(start, plan.remedies.proximal, self.lessons.offsets)
        steps, loss_sum, took_s = self._steps(learner, tally.steps)
        tally = replace(
            tally,
            steps=steps,
            samples=tally.dose.samples if tally.dose else len(self.lessons.data.train),
            loss_sum=tally.loss_sum + loss_sum,
            train_s=tally.train_s + took_s,
        )
        progress = Progress(done.task, tally, learner.weights(), learner.optimizer_state())
        if not (plan.remedies.local and progress.complete):
            return progress, None if own.is_better == self.work.own.is_better else own
        names = (plan.tensors[i].name for i in plan.remedies.local if i in plan.trained)
        return progress, replace(own, norms={name: progress.weights[name] for name in names})

    def _learner(self, start: Weights, pull: float, offsets: Array | None) -> Learner:
        work, found = self.work, self.work.calibration
        learner = self.engine.trainer(work.plan, found.precision, found.choice, self.room_mib)
        # A stronger pull would overshoot in a single step.
        pull = min(pull, 1 / (work.progress.task.learning_rate or 1))
        guidance, dose = Guidance(work.published, pull, offsets), work.progress.tally.dose
        guidance = replace(guidance, noise=dose.noise) if dose else guidance
        learner.load(work.published | start, work.progress.optimizer or None, guidance)
        return learner

    def _steps(self, learner: Learner, steps: int) -> tuple[int, float, float]:
        """Returns the count of steps so far, and this slice's sum of losses and time."""
        plan, task, pace = self.work.plan, self.work.progress.task, self.pace
        loss_sum, began_s = 0.0, pace.now_s()
        for rows, rng in self._draws(steps):
            started_s, (x, y) = pace.now_s(), self.lessons.batch(rows, rng)
            cache = self.cache if len(rows) else None
            features, computed = cache.get(rows, x, learner) if cache else ([], len(x))
            loss_sum += learner.step(x, y, task.learning_rate, rng, features)
            front_flops = plan.feature_flops * computed / max(len(x), 1)
            pace.after_step(plan.step_flops + front_flops, started_s)
            if self.restraint().slowed:
                self.stopping.wait(pace.now_s() - started_s)
            steps, took_s = steps + 1, pace.now_s() - began_s
            interrupted = self.stopping.is_set() or self.restraint().paused
            if steps >= task.steps or took_s >= SLICE_S or interrupted:
                break
        return steps, loss_sum, took_s

    def _draws(self, first_step: int) -> Iterator[tuple[Array, np.random.Generator]]:
        """Each step's rows, and its luck. No seed reaches those of a private step."""
        samples, recipe = len(self.lessons.data.train), self.work.plan.recipe
        seed, dose = self.work.progress.task.seed, self.work.progress.tally.dose
        while dose:
            yield poisson_sample(samples, dose.rate), secret_generator()
        rows = batches(samples, recipe.batch_size, seed, first_step)
        for step, batch in enumerate(rows, first_step):
            yield batch, np.random.default_rng([seed, 1, step])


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
