"""The usual length of the fleet's updates, and how much of a longer one counts."""

import statistics
from collections.abc import Callable

from msgspec import Struct

from coordinator.records import Measure

TOLERANCE, BUFFER_TOLERANCE = 2.0, 4.0
"""In usual lengths. The further an update goes past that, the nearer to one it is cut."""

HIGH_LOSS, LEARNERS_TOLERANCE, ABSURD = 3.0, 4.0, 8.0
"""With so many times the usual loss, a device has more to learn than the others, and may go so many
times as far as was ever usual. No training explains an absurd length, so there an update fades."""

PAIR_FLOOR = 0.05
"""Of the model's length. Between two devices the shorter update is the usual one, down to this."""


class Usual(Struct, frozen=True):
    """Medians over the fleet's latest updates, and the highest that the first has been."""

    weights: float = 0.0
    buffers: float = 0.0
    loss: float = 0.0
    longest: float = 0.0

    def after(self, measures: list[Measure], model_length: Callable[[], float]) -> "Usual":
        """No device sets the standard by itself."""
        if len(measures := [each for each in measures if each.weights]) < 2:
            return self
        weights, buffers, loss = (
            statistics.median_low([each[i] for each in measures if each[i]] or [0.0])
            for i in range(3)
        )
        if len(measures) == 2:
            weights = max(weights, PAIR_FLOOR * model_length())
        return Usual(weights, buffers, loss, max(weights, self.longest))

    def kept(self, measure: Measure, reach: float) -> tuple[float, float]:
        """The shares of an update's weights and buffers that count."""
        learning = measure.loss > HIGH_LOSS * self.loss
        most = LEARNERS_TOLERANCE * self.longest if learning else TOLERANCE * self.weights
        return (
            _kept(measure.weights, most, self.weights / reach, self.longest),
            _kept(measure.buffers, BUFFER_TOLERANCE * self.buffers, self.buffers, self.buffers),
        )


def _kept(length: float, tolerated: float, least: float, longest: float) -> float:
    if not 0 < tolerated < length:
        return 1.0
    return max((tolerated / length) ** 2, least / length) * min(ABSURD * longest / length, 1) ** 2
