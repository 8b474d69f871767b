"""Bounds what each update counts for, and keeps the evidence against each device.

A device that holds rare classes stands out by its length and its loss, so neither shuts one out.
Only the gateway's trusted samples can.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from coordinator.aggregate import MAX_STEP_GAIN, Voice
from coordinator.device import Device
from coordinator.editions import Editions
from coordinator.evidence import Fit, contradiction, usual_recalls
from coordinator.global_model import GlobalModel
from coordinator.job import Job
from coordinator.records import Conduct, Measure
from fedling.machine import Effects, Event, Saved, Work
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights
from fedling.protocol.messages import Update

USUAL_KEY = "usual"

TOLERANCE, BUFFER_TOLERANCE = 2.0, 4.0
"""In usual lengths. The further an update goes past that, the nearer to one it is cut."""

HIGH_LOSS, LEARNERS_TOLERANCE, ABSURD = 3.0, 4.0, 8.0
"""With so many times the usual loss, a device has more to learn than the others, and may go so many
times as far as was ever usual. No training explains an absurd length, so there an update fades."""

FULL_ROUND = 5
PAIR_FLOOR = 0.05
"""Of the model's length. Between two devices the shorter update is the usual one, down to this."""

DOUBT_MEMORY, SHUT_OUT, LET_IN = 0.7, 0.45, 0.2

MAX_SHARES, MAX_SHARE = {1: 1.0, 2: 3 / 4, 3: 2 / 5, 4: 1 / 3}, 1 / 4
"""Of a round's samples, by the number of its updates."""

DOUBTED_SHARE = 0.05
"""Of its samples, for a device that contradicts its peers. If it is right, it can still show it."""


@dataclass(frozen=True)
class Vet(Work):
    """Try each device's delta by itself on the trusted samples, with its weights scaled up."""

    plan: Plan
    weights: Weights
    deltas: dict[str, tuple[bytes, float]]


@dataclass(frozen=True)
class Vetted(Event):
    fits: dict[str, Fit]


class _Usual(Struct, frozen=True):
    """Medians over the fleet's latest updates, and the highest that the first has been."""

    weights: float = 0.0
    buffers: float = 0.0
    loss: float = 0.0
    longest: float = 0.0

    def after(self, measures: list[Measure], model_length: float) -> "_Usual":
        """No device sets the standard by itself."""
        if len(measures := [each for each in measures if each.weights]) < 2:
            return self
        weights, buffers, loss = (
            statistics.median_low([each[i] for each in measures if each[i]] or [0.0])
            for i in range(3)
        )
        weights = max(weights, PAIR_FLOOR * model_length * (len(measures) == 2))
        return _Usual(weights, buffers, loss, max(weights, self.longest))

    def kept(self, measure: Measure, reach: float) -> tuple[float, float]:
        """The shares of an update's weights and buffers that count."""
        learning = measure.loss > HIGH_LOSS * self.loss
        most = LEARNERS_TOLERANCE * self.longest if learning else TOLERANCE * self.weights
        return (
            _kept(measure.weights, most, self.weights / reach, self.longest),
            _kept(measure.buffers, BUFFER_TOLERANCE * self.buffers, self.buffers, self.buffers),
        )


class Defence:
    def __init__(
        self,
        job: Job,
        devices: dict[str, Device],
        model: GlobalModel,
        editions: Editions,
        saved: Saved,
        effects: Effects,
    ) -> None:
        self._job, self._devices, self._model, self._effects = job, devices, model, effects
        self._usual = unpack(saved.get(USUAL_KEY, pack({})), _Usual)
        self._fits: dict[str, Fit] = {}
        self._editions, self._asked = editions, False

    def is_ready(self) -> bool:
        """Starts on the updates that are yet to be tried."""
        updates = self._model.updates if self._job.data.trusted else {}
        untried = {n: (u.delta, self._reach(u)) for n, u in updates.items() if n not in self._fits}
        if untried and not self._asked:
            self._asked, plan = True, self._editions.setup.plan
            self._effects.work.append(Vet(plan, self._model.lineage.weights, untried))
        return not (untried or self._asked)

    def on_vetted(self, result: Vetted) -> None:
        self._asked = False
        self._fits |= {
            name: fit for name, fit in result.fits.items() if name in self._model.updates
        }

    def forget(self, name: str) -> None:
        self._fits.pop(name, None)

    def voices(self, number: int) -> dict[str, Voice]:
        """Of the updates that count in the round that is closing."""
        steps, voices = self._job.training.local_steps, {}
        # Then no update may change what another counts for, and clipping is the defence.
        alike = self._job.device_privacy
        for name, update in self._model.updates.items():
            samples: float = 1 if alike else update.samples
            voices[name] = Voice(samples, min(update.steps, steps), number - update.round)
        records = {name: self._devices[name].record for name in voices}
        if self._job.defences == "none" or alike:
            for record in records.values():
                record.conduct = Conduct()
            return voices
        reaches = {name: self._reach(update) for name, update in self._model.updates.items()}
        for name, record in records.items():
            (weights, buffers), loss = self._model.lengths[name], self._model.updates[name].loss
            measure = Measure(weights * reaches[name], buffers, loss)
            record.conduct = replace(record.conduct, measure=measure)
        self._learn_usual()
        kept = {n: self._usual.kept(r.conduct.measure, reaches[n]) for n, r in records.items()}
        # Under privacy a long update shows only that its device has few samples, and much noise.
        self._weigh_evidence({n for n in kept if kept[n][0] < 1 and not self._job.privacy})
        claims = {n: voices[n].samples for n, r in records.items() if not r.conduct.is_left_out}
        most = most_samples(claims)
        for name, claim in claims.items():
            conduct = records[name].conduct
            records[name].conduct = replace(conduct, counted_samples=round(min(claim, most)))
            samples = min(claim, most) * (DOUBTED_SHARE if conduct.is_doubted else 1)
            voices[name] = Voice(samples, voices[name].steps, voices[name].late, *kept[name])
        return {name: voices[name] for name in claims}

    def _learn_usual(self) -> None:
        """A small round leans on the others' last updates, which in a large fleet would be old."""
        names = self._model.updates if len(self._model.updates) >= FULL_ROUND else self._devices
        conducts = (self._devices[name].record.conduct for name in names)
        heeded, alone = (
            [each.measure for each in conducts if each.is_heeded],
            len(self._devices) < 2,
        )
        self._usual = _Usual() if alone else self._usual.after(heeded, self._model.length)
        self._effects.save[USUAL_KEY] = pack(self._usual)

    def _reach(self, update: Update) -> float:
        """About how much further a full count of steps would have gone."""
        return math.sqrt(min(max(self._job.training.local_steps / update.steps, 1), MAX_STEP_GAIN))

    def _weigh_evidence(self, shortened: set[str]) -> None:
        """Trusted samples overrule the majority, so with them the peers have no say."""
        by_peers = self._job.task == "classification" and not self._job.data.trusted
        scores = [d.record.score for d in self._devices.values() if d.record.score and by_peers]
        recalls, fits, self._fits = usual_recalls(scores), self._fits, {}
        best = max((fit.after for fit in fits.values()), default=0)
        for name in self._model.updates:
            record, fit = self._devices[name].record, fits.get(name)
            old, score = record.conduct, record.score
            stretch = old.measure.weights / (self._usual.weights or math.inf)
            harmful = fit is not None and fit.is_harmful(best, stretch > TOLERANCE)
            harm = _blended(old.harmful, harmful) if fit else 0.0
            # A good model hides the harm of one short update, so that clears no doubt.
            harm = max(harm, old.harmful) if fit and fit.weakens else harm
            accuracies = contradiction(score, recalls) if score else None
            first = (old.contradicted or (score.version,))[0] if score else 0
            record.conduct = new = Conduct(
                measure=old.measure,
                stretch=stretch,
                overlong=_blended(old.overlong, name in shortened),
                harmful=harm,
                is_shut_out=harm > (LET_IN if old.is_shut_out else SHUT_OUT),
                was_harmful=harmful,
                fit=(fit.before, fit.after) if fit and harmful else old.fit,
                contradicted=(first, score.version) if score and accuracies else None,
                accuracies=accuracies,
            )
            if bool(new.evidence) != bool(old.evidence):
                self._effects.notes.append(f"{name}: {new.evidence or 'no longer a suspect'}")


def most_samples(claims: Mapping[str, float]) -> float:
    """The highest cap on each count that keeps every share within its limit."""
    share, rest = MAX_SHARES.get(len(claims), MAX_SHARE), sum(claims.values())
    for capped, claim in enumerate(sorted(claims.values(), reverse=True)):
        if claim <= (cap := share * rest / (1 - share * capped)):
            return cap
        rest -= claim
    return math.inf


def _kept(length: float, tolerated: float, least: float, longest: float) -> float:
    if not 0 < tolerated < length:
        return 1.0
    return max((tolerated / length) ** 2, least / length) * min(ABSURD * longest / length, 1) ** 2


def _blended(share: float, event: bool) -> float:
    return DOUBT_MEMORY * share + (1 - DOUBT_MEMORY) * event
