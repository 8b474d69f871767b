"""Bounds what each update counts for, and keeps the evidence against each device.

No update is dropped for its length or its count of samples, since a device that holds rare classes
stands out in just those ways. Only the gateway's trusted samples can shut one out.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.aggregate import MAX_STEP_GAIN, Voice
from coordinator.device import Device
from coordinator.editions import Editions
from coordinator.evidence import Fit, contradiction, usual_recalls
from coordinator.global_model import GlobalModel
from coordinator.job import Job
from coordinator.records import Conduct
from fedling.machine import Effects, Event, Saved, Work
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights
from fedling.protocol.messages import Update

USUAL_KEY = "usual"

TOLERANCE, BUFFER_TOLERANCE = 2.0, 4.0
"""In usual lengths. The further an update goes past that, the nearer to one it is cut."""

USUAL_MEMORY = 0.97
"""The usual length falls slowly, or devices that have nothing left to learn would hold back one
that has."""

MAX_SHARES, MAX_SHARE = {1: 1.0, 2: 3 / 4, 3: 2 / 5, 4: 1 / 3}, 1 / 4
"""Of a round's samples, by the number of its updates."""

DOUBT_MEMORY = 0.7
DOUBTED_SHARE = 0.05
"""Of its samples, for a device that contradicts its peers. If it is right, it can still show it."""


@dataclass(frozen=True)
class Vet(Work):
    """Try each device's update by itself on the trusted samples."""

    plan: Plan
    weights: Weights
    updates: dict[str, Update]


@dataclass(frozen=True)
class Vetted(Event):
    fits: dict[str, Fit]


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
        self._usual = unpack(saved.get(USUAL_KEY, pack((0.0, 0.0))), tuple[float, float])
        self._fits: dict[str, Fit] = {}
        self._editions, self._asked = editions, False

    def is_ready(self) -> bool:
        """Starts on the updates that are yet to be tried."""
        updates = self._model.updates if self._job.data.trusted else {}
        untried = {name: update for name, update in updates.items() if name not in self._fits}
        if untried and not self._asked:
            self._asked = True
            self._effects.work.append(
                Vet(self._editions.setup.plan, self._model.lineage.weights, untried)
            )
        return not (untried or self._asked)

    def on_vetted(self, result: Vetted) -> None:
        self._asked = False
        self._fits |= result.fits

    def forget(self, name: str) -> None:
        self._fits.pop(name, None)

    def voices(self, number: int) -> dict[str, Voice]:
        """Of the updates that count in the round that is closing."""
        steps, voices = self._job.training.local_steps, {}
        for name, update in self._model.updates.items():
            voices[name] = Voice(update.samples, min(update.steps, steps), number - update.round)
        if self._job.defences == "none":
            for name in voices:
                self._devices[name].record.conduct = Conduct()
            return voices
        for name, voice in voices.items():
            record, (weights, buffers) = self._devices[name].record, self._model.lengths[name]
            # Fewer steps go less far, and are scaled up.
            weights *= math.sqrt(min(steps / voice.steps, MAX_STEP_GAIN))
            record.conduct = replace(record.conduct, lengths=(weights, buffers))
        self._learn_usual_lengths()
        self._weigh_evidence()
        voices = {name: voice for name, voice in voices.items() if self._passes(name)}
        self._fits = {}
        most = most_samples({name: voice.samples for name, voice in voices.items()})
        return {name: self._bounded(name, voice, most) for name, voice in voices.items()}

    def _learn_usual_lengths(self) -> None:
        conducts = (device.record.conduct for device in self._devices.values())
        known = [conduct.lengths for conduct in conducts if conduct.is_heeded]
        weights, buffers = (
            max(statistics.median_low([e[i] for e in known if e[i]] or [0.0]), USUAL_MEMORY * old)
            for i, old in enumerate(self._usual)
        )
        self._usual = weights, buffers
        self._effects.save[USUAL_KEY] = pack(self._usual)

    def _weigh_evidence(self) -> None:
        """Trusted samples overrule the majority, so with them the peers have no say."""
        by_peers = self._job.task == "classification" and not self._job.data.trusted
        scores = [d.record.score for d in self._devices.values() if d.record.score and by_peers]
        recalls = usual_recalls(scores)
        best = max((fit.after for fit in self._fits.values()), default=0)
        for name in self._model.updates:
            record, fit = self._devices[name].record, self._fits.get(name)
            old, stretch, score = record.conduct, self._stretches(name)[0], record.score
            harmful = fit is not None and fit.is_harmful(best, stretch > TOLERANCE)
            accuracies = contradiction(score, recalls) if score else None
            first = (old.contradicted or (score.version,))[0] if score else 0
            record.conduct = new = Conduct(
                lengths=old.lengths,
                stretch=stretch,
                overlong=_blended(old.overlong, stretch > TOLERANCE),
                harmful=_blended(old.harmful, harmful) if fit else 0.0,
                was_harmful=harmful,
                fit=(fit.before, fit.after) if fit and harmful else old.fit,
                contradicted=(first, score.version) if score and accuracies else None,
                accuracies=accuracies,
            )
            if bool(new.evidence) != bool(old.evidence):
                self._effects.notes.append(f"{name}: {new.evidence or 'no longer a suspect'}")

    def _passes(self, name: str) -> bool:
        conduct = self._devices[name].record.conduct
        return not (conduct.was_harmful or conduct.is_shut_out)

    def _stretches(self, name: str) -> list[float]:
        pairs = zip(self._devices[name].record.conduct.lengths, self._usual, strict=True)
        return [length / usual if usual else 1.0 for length, usual in pairs]

    def _bounded(self, name: str, voice: Voice, most_samples: float) -> Voice:
        record, (weights, buffers) = self._devices[name].record, self._stretches(name)
        if voice.samples > most_samples:
            record.conduct = replace(record.conduct, counted_samples=round(most_samples))
        kept = _kept(weights, TOLERANCE), _kept(buffers, BUFFER_TOLERANCE)
        share = DOUBTED_SHARE if record.conduct.is_doubted else 1
        return Voice(share * min(voice.samples, most_samples), voice.steps, voice.late, *kept)


def most_samples(claims: Mapping[str, float]) -> float:
    """The highest cap on each count that keeps every share within its limit."""
    share, rest = MAX_SHARES.get(len(claims), MAX_SHARE), sum(claims.values())
    for capped, claim in enumerate(sorted(claims.values(), reverse=True)):
        if claim <= (cap := share * rest / (1 - share * capped)):
            return cap
        rest -= claim
    return math.inf


def _kept(stretch: float, tolerance: float) -> float:
    return max((tolerance / stretch) ** 2, 1 / stretch) if stretch > tolerance else 1.0


def _blended(share: float, event: bool) -> float:
    return DOUBT_MEMORY * share + (1 - DOUBT_MEMORY) * event
