"""Runs a plan's evaluation graph, with numpy and onnxruntime alone."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fedling.plan import ports
from fedling.plan.binding import bind_weights, check_samples
from fedling.plan.format import Array, Plan, Weights
from fedling.plan.runtime import Resources, Session


class Predictor:
    def __init__(self, plan: Plan, resources: Resources | None = None) -> None:
        self._plan, self._resources = plan, resources

    def load(self, weights: Weights) -> Callable[[Array], Array]:
        """A function that gives the module's outputs in evaluation mode, a row for each sample.

        The graph is loaded anew for these weights: onnxruntime repacks and fuses only constant
        ones, which repays the loading within a few batches.
        """
        return partial(self._run, Session(bind_weights(self._plan, weights), self._resources))

    def outputs(self, weights: Weights, x: Array) -> Array:
        return self.load(weights)(x)

    def _run(self, session: Session, x: Array) -> Array:
        plan = self._plan
        check_samples(plan.recipe.sample, x)
        outputs = np.empty((len(x), *plan.output_shape), np.float32)
        # Whatever has the memory to train on so many samples has the memory to evaluate them.
        frugal = plan.features or (self._resources and self._resources.frugal)
        size = plan.front_size if frugal else plan.part_size
        for rows in (slice(start, start + size) for start in range(0, len(x), size)):
            batch = np.ascontiguousarray(x[rows], plan.recipe.sample.dtype)
            outputs[rows] = session.run({ports.SAMPLES: batch})[ports.OUTPUT]
        return outputs
