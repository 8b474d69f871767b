"""DP-SGD (Abadi et al., 2016). The plan's step clips and sums, and the noise is added here."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fedling.plan import ports
from fedling.plan.batches import parts
from fedling.plan.format import Array, Plan, Weights
from fedling.plan.trainer import Guidance, Learner, PartLearner, draw
from fedling.privacy.projection import carriers_of, masks_of, rebuilt, released_shapes
from fedling.privacy.randomness import secret_gaussian, secret_generator


def suited_to(plan: Plan, learner: PartLearner) -> Learner:
    return PrivateTrainer(plan, learner) if plan.recipe.privacy else learner


class PrivateTrainer(Learner):
    """Its caller draws each batch by Poisson sampling, and accounts for the steps."""

    def __init__(self, plan: Plan, inner: PartLearner) -> None:
        assert plan.recipe.privacy
        self._plan, self._inner, self._clip_norm = plan, inner, plan.recipe.privacy.clip_norm
        self._shapes = {
            port: shape
            for projection in plan.projections
            for port, shape in released_shapes(plan, projection).items()
        }

    def load(
        self,
        weights: Weights,
        optimizer_state: Weights | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        self._inner.load(weights, optimizer_state, guidance)
        self._masks = masks_of(self._plan, weights)
        self._noise = (guidance or Guidance(weights)).noise

    def features(self, x: Array) -> list[Array]:
        return self._inner.features(x)

    def step(
        self,
        x: Array,
        y: Array,
        learning_rate: float,
        rng: np.random.Generator,
        features: Sequence[Array] = (),
    ) -> float:
        """The batch may be empty. The loss stays unknown, and `rng`, which others may know, unused.
        The sums are divided by the batch's expected size, since its true size is secret."""
        plan, gaussian = self._plan, secret_gaussian()
        ranked = any(projection.rank for projection in plan.projections)
        carriers = carriers_of(plan, self.weights(), secret_generator()) if ranked else {}
        sums = self.clipped_sums(x, y, carriers, features)
        for port, total in sums.items():
            total += gaussian.draw(total.shape, self._noise * self._clip_norm)
            total *= self._masks.get(ports.mask(port), 1) / np.float32(plan.recipe.batch_size)
        gradients = {
            ports.gradient(each.position): rebuilt(plan, each, sums, carriers)
            for each in plan.projections
        }
        self._inner.descend(gradients, learning_rate)
        return 0.0

    def clipped_sums(
        self, x: Array, y: Array, carriers: Mapping[str, Array], features: Sequence[Array] = ()
    ) -> dict[str, Array]:
        """A sample whose gradient is not finite adds nothing, since a failure would betray it."""
        given, luck = {**self._masks, **carriers}, partial(draw, rng=secret_generator())
        sums: dict[str, Array] = {}
        for part in parts(self._plan, x, y):
            while len(part.rows):
                results = self._inner.run_part(x, part, given, luck, features)
                if (sound := np.isfinite(results.pop(ports.NORMS))[: len(part.rows)]).all():
                    for port, total in results.items():
                        sums[port] = (
                            np.add(sums[port], total, out=sums[port]) if port in sums else total
                        )
                    break
                part = part.only(sound)
        return sums or {port: np.zeros(shape, np.float32) for port, shape in self._shapes.items()}

    def weights(self) -> Weights:
        return self._inner.weights()

    def optimizer_state(self) -> Weights:
        return self._inner.optimizer_state()

    def cancel(self) -> None:
        self._inner.cancel()
