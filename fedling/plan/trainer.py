"""Runs a plan's training step, with numpy and onnxruntime alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedling.errors import FedlingError
from fedling.plan import ports
from fedling.plan.batches import Part, parts
from fedling.plan.binding import checked_tensors
from fedling.plan.format import Array, Noise, Plan, Precision, Weights
from fedling.plan.runtime import Resources, Session
from fedling.plan.slots import Slots, optimizer_slots

Draw = Callable[[Noise], Array]


@dataclass(frozen=True)
class Guidance:
    """Each gradient gains `pull` times the weight's distance from the `centre` (FedProx; Li et al.,
    2020), and the logits gain the `offsets`. The plan's recipe says which of them it takes.
    A private step adds `noise` of so many clipping norms."""

    centre: Weights
    pull: float = 0.0
    offsets: Array | None = None
    noise: float = 1.0


class Learner(Protocol):
    """A model's weights and optimizer state, and the step that moves them."""

    def load(
        self,
        weights: Weights,
        optimizer_state: Weights | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        """Starts over from these weights, with a fresh optimizer unless its state is given.
        The arrays are never written to."""

    def features(self, x: Array) -> list[Array]:
        """What the model's frozen front makes of the samples, if it has one. A caller may keep
        these rows and hand them to `step`."""

    def step(
        self,
        x: Array,
        y: Array,
        learning_rate: float,
        rng: np.random.Generator,
        features: Sequence[Array] = (),
    ) -> float:
        """Trains on one batch, which may be short, and returns its mean loss."""

    def weights(self) -> Weights:
        """Copies of the tensors that the plan trains."""

    def optimizer_state(self) -> Weights:
        """What `load` needs to go on where training stopped. Plain SGD has none."""

    def cancel(self) -> None:
        """From any thread: ends a step that takes too long. The learner is of no use after."""


class PartLearner(Learner, Protocol):
    """One whose step can be taken apart, so that noise can come between its halves."""

    def run_part(
        self,
        x: Array,
        part: Part,
        given: Mapping[str, Array],
        draw: Draw,
        features: Sequence[Array] = (),
    ) -> dict[str, Array]:
        """The outputs of the plan's step, which is also `given` these inputs."""

    def descend(self, gradients: Mapping[str, Array], learning_rate: float) -> None:
        """The optimizer's half. Gradients go by their ports."""


class Trainer(PartLearner):
    def __init__(
        self, plan: Plan, precision: Precision, resources: Resources | None = None
    ) -> None:
        if precision not in plan.steps:
            raise FedlingError(f"this copy of the plan has no {precision} step")
        self._plan = plan
        self._step = Session(plan.steps[precision], resources)
        self._front = Session(plan.features[precision], resources) if plan.features else None
        self._update = Session(plan.update, resources) if plan.update else None
        self._optimizer_slots = optimizer_slots(plan)
        self._state: dict[str, Array] = {}

    def load(
        self,
        weights: Weights,
        optimizer_state: Weights | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        self._state = {}
        if optimizer_state is None:
            specs = self._optimizer_slots.values()
            optimizer_state = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs}
        tensors = {ports.tensor(i): spec for i, spec in enumerate(self._plan.tensors)}
        self._state = _filled(tensors, weights) | _filled(self._optimizer_slots, optimizer_state)
        guidance = guidance or Guidance(weights)
        if self._plan.recipe.pulled:
            centres = {ports.centre(i): spec for i, spec in self._plan.trained.items()}
            self._state |= _filled(centres, guidance.centre)
            self._state[ports.PULL] = np.array(guidance.pull, np.float32)
        if self._plan.recipe.label_aware:
            even = np.zeros(self._plan.output_shape, np.float32)
            self._state[ports.OFFSETS] = even if guidance.offsets is None else guidance.offsets

    def features(self, x: Array) -> list[Array]:
        if self._front is None:
            return []
        size, pieces = self._plan.front_size, []
        for start in range(0, len(x), size):
            rows = np.minimum(np.arange(start, start + size), len(x) - 1)
            pieces.append(self._front.run(self._loaded() | self._samples(x, rows)).values())
        return [np.concatenate(column)[: len(x)] for column in zip(*pieces, strict=True)]

    def step(
        self,
        x: Array,
        y: Array,
        learning_rate: float,
        rng: np.random.Generator,
        features: Sequence[Array] = (),
    ) -> float:
        return self.step_with_noise(x, y, learning_rate, lambda noise: draw(noise, rng), features)

    def step_with_noise(
        self, x: Array, y: Array, learning_rate: float, draw: Draw, features: Sequence[Array] = ()
    ) -> float:
        """As `step`, with the caller's array for each entry of the plan's `noise`."""
        if self._plan.recipe.privacy:
            raise FedlingError("a private plan needs a PrivateTrainer")
        loss = 0.0
        rate = {ports.LEARNING_RATE: np.array(learning_rate, np.float32)}
        gradients: dict[str, Array] = {}
        for part in parts(self._plan, x, y):
            results = self.run_part(x, part, rate, draw, features)
            loss += float(results.pop(ports.LOSS))
            self._absorb(results, gradients)
        if self._update:
            self.descend(gradients, learning_rate)
        return loss

    def run_part(
        self,
        x: Array,
        part: Part,
        given: Mapping[str, Array],
        draw: Draw,
        features: Sequence[Array] = (),
    ) -> dict[str, Array]:
        part = part.padded(self._plan.part_size)
        feed = {**self._loaded(), **given, **self._samples(x, part.rows)}
        feed[ports.TARGETS], feed[ports.SHARES] = part.targets, part.shares
        columns = [f[part.rows] for f in features] or self.features(feed[ports.SAMPLES])
        feed.update((ports.feature(i), column) for i, column in enumerate(columns))
        feed.update((ports.noise(i), draw(noise)) for i, noise in enumerate(self._plan.noise))
        return self._step.run(feed)

    def descend(self, gradients: Mapping[str, Array], learning_rate: float) -> None:
        assert self._update
        rate = {ports.LEARNING_RATE: np.array(learning_rate, np.float32)}
        self._absorb(self._update.run({**self._loaded(), **rate, **gradients}), {})

    def weights(self) -> Weights:
        return self._copies({ports.tensor(i): spec for i, spec in self._plan.trained.items()})

    def optimizer_state(self) -> Weights:
        return self._copies(self._optimizer_slots)

    def cancel(self) -> None:
        for session in filter(None, (self._front, self._step, self._update)):
            session.cancel()

    def _samples(self, x: Array, rows: Array) -> dict[str, Array]:
        return {ports.SAMPLES: np.ascontiguousarray(x[rows], self._plan.recipe.sample.dtype)}

    def _absorb(self, results: dict[str, Array], gradients: dict[str, Array]) -> None:
        """Empties `results`, so that they are gone before the next part needs the memory."""
        while results:
            name, array = results.popitem()
            if name.endswith(ports.NEXT):
                self._state[name.removesuffix(ports.NEXT)] = array
            elif name in gradients:
                gradients[name] += array
            else:
                gradients[name] = array

    def _copies(self, slots: Slots) -> Weights:
        """A graph's own output would keep its session's whole pool of memory alive."""
        state = self._loaded()
        return {spec.name: state[port].copy() for port, spec in slots.items()}

    def _loaded(self) -> dict[str, Array]:
        if not self._state:
            raise FedlingError("the trainer has no weights: call load() first")
        return self._state


def draw(noise: Noise, rng: np.random.Generator) -> Array:
    if noise.distribution == "bernoulli":
        # Sixteen bits for each entry of a mask are five times as quick to draw as a float.
        count = math.prod(noise.shape)
        bits = rng.bit_generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
        return (bits < round(noise.chance * 2**16)).reshape(noise.shape)
    if noise.distribution == "uniform":
        return rng.random(noise.shape, np.float32)
    return rng.standard_normal(noise.shape, np.float32)


def _filled(slots: Slots, given: Weights) -> dict[str, Array]:
    return dict(zip(slots, checked_tensors(slots.values(), given), strict=True))
