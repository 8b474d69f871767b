"""Signs that a device's labels are wrong, which skewed classes do not give."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.records import Conduct
from fedling.protocol.messages import Score

CHANCE = 0.5

DOUBT_MEMORY, SHUT_OUT, LET_IN = 0.7, 0.45, 0.2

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


def blended(share: float, event: bool) -> float:
    return DOUBT_MEMORY * share + (1 - DOUBT_MEMORY) * event


def after_trial(old: Conduct, fit: Fit | None, best: float, overlong: bool) -> Conduct:
    """Without trusted samples there is no fit, and nobody is shut out."""
    if fit is None:
        return replace(old, harmful=0.0, is_shut_out=False, was_harmful=False)
    harm = blended(old.harmful, harmful := fit.is_harmful(best, overlong))
    # A good model hides the harm of one short update, so that clears no doubt.
    harm = max(harm, old.harmful) if fit.weakens else harm
    return replace(
        old,
        harmful=harm,
        is_shut_out=harm > (LET_IN if old.is_shut_out else SHUT_OUT),
        was_harmful=harmful,
        fit=(fit.before, fit.after) if harmful else old.fit,
    )


def after_peers(old: Conduct, score: Score | None, usual: Mapping[int, float]) -> Conduct:
    if score is None or (accuracies := contradiction(score, usual)) is None:
        return replace(old, contradicted=None, accuracies=None)
    first = old.contradicted[0] if old.contradicted else score.version
    return replace(old, contradicted=(first, score.version), accuracies=accuracies)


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
