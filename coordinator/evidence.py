"""Signs that a device's labels are wrong, which skewed classes do not give."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fedling.protocol.messages import Score

CHANCE = 0.5

MIN_PEERS, MIN_CLASS_SAMPLES, MIN_EXPECTED = 3, 3, 5
"""A class's usual recall is the median of so many devices, with so many samples of it each."""


@dataclass(frozen=True)
class Fit:
    """How well the model tells a device's classes apart on the trusted samples, without its update
    and with it. A fall of the share of its `margin` that is left shows harm sooner."""

    before: float
    after: float
    margin: float

    @property
    def weakens(self) -> bool:
        return self.margin < 0.8

    def is_harmful(self, best: float, overlong: bool) -> bool:
        """Wrong labels undo what the model knows, or teach a new model nothing where the round's
        `best` update teaches much."""
        loss, known = self.before - self.after, max(self.before - CHANCE, 0)
        teaches_nothing = self.after < CHANCE + 0.1 and loss > -0.02 and best > CHANCE + 0.2
        undoes = (
            loss > known / 5 + 0.02
            or self.margin < 0.5
            or (overlong and (loss > 0.05 or self.weakens))
        )
        return undoes or teaches_nothing


def usual_recalls(scores: list[Score]) -> dict[int, float]:
    recalls = defaultdict[int, list[float]](list)
    for label, (true, _, right) in (item for score in scores for item in score.counts.items()):
        if true >= MIN_CLASS_SAMPLES:
            recalls[label].append(min(right / true, 1))
    return {k: statistics.median_low(each) for k, each in recalls.items() if len(each) >= MIN_PEERS}


def contradiction(score: Score, usual: Mapping[int, float]) -> tuple[float, float] | None:
    """The model's accuracy on a device and on its peers, if the first is under a quarter of the
    second. Rare classes have no usual recall, and so speak for the device."""
    expected = sum(true * usual.get(label, 0) for label, (true, _, _) in score.counts.items())
    right = sum(right for _, _, right in score.counts.values())
    if expected < max(MIN_EXPECTED, score.samples / 2) or right >= expected / 4:
        return None
    return right / max(score.samples, 1), expected / max(score.samples, 1)
