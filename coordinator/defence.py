"""Bounds what each update counts for, and keeps the evidence against each device.

A device that holds rare classes stands out by its length and its loss, so neither shuts one out.
Only the gateway's trusted samples can.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.aggregate import MAX_STEP_GAIN, Voice
from coordinator.device import Device
from coordinator.editions import Editions
from coordinator.evidence import Fit, after_peers, after_trial, blended, usual_recalls
from coordinator.global_model import GlobalModel
from coordinator.job import Job
from coordinator.records import Conduct, Measure
from coordinator.usual import TOLERANCE, Usual
from fedling.machine import Effects, Event, Saved, Work
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights
from fedling.protocol.messages import Update

USUAL_KEY = "usual"

FULL_ROUND = 5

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
        self._usual = unpack(saved.get(USUAL_KEY, pack({})), Usual)
        self._fits: dict[str, Fit] = {}
        self._editions, self._asked = editions, False

    def is_ready(self) -> bool:
        """Starts on the updates that are yet to be tried."""
        if self._asked or not self._job.data.trusted:
            return not self._asked
        updates = self._model.updates
        untried = {n: (u.delta, self._reach(u)) for n, u in updates.items() if n not in self._fits}
        if untried:
            self._asked, plan = True, self._editions.setup.plan
            self._effects.work.append(Vet(plan, self._model.lineage.weights, untried))
        return not untried

    def on_vetted(self, result: Vetted) -> None:
        self._asked = False
        self._fits |= {
            name: fit for name, fit in result.fits.items() if name in self._model.updates
        }

    def forget(self, name: str) -> None:
        self._fits.pop(name, None)

    def voices(self, number: int) -> dict[str, Voice]:
        """Of the updates that count in the round that is closing."""
        claims = {name: self._claim(u, number) for name, u in self._model.updates.items()}
        # Under privacy no update may change what another counts for, and clipping is the defence.
        if self._job.defences == "none" or self._job.device_privacy:
            for name in claims:
                self._devices[name].record.conduct = Conduct()
            return claims
        voices = self._shortened(claims)
        # Under privacy a long update shows only that its device has few samples, and much noise.
        self._weigh_evidence({n for n in voices if voices[n].weights < 1 and not self._job.privacy})
        return self._capped({n: v for n, v in voices.items() if not self._conduct(n).is_left_out})

    def _claim(self, update: Update, number: int) -> Voice:
        samples = 1 if self._job.device_privacy else update.samples
        steps = min(update.steps, self._job.training.local_steps)
        return Voice(samples, steps, number - update.round)

    def _shortened(self, voices: dict[str, Voice]) -> dict[str, Voice]:
        """Measures each update against the usual one, which this round's help to set."""
        updates, shortened = self._model.updates, {}
        for name, update in updates.items():
            weights, buffers = self._model.lengths[name]
            self._amend(name, measure=Measure(weights * self._reach(update), buffers, update.loss))
        self._learn_usual()
        for name, update in updates.items():
            weights, buffers = self._usual.kept(self._conduct(name).measure, self._reach(update))
            shortened[name] = replace(voices[name], weights=weights, buffers=buffers)
        return shortened

    def _capped(self, voices: dict[str, Voice]) -> dict[str, Voice]:
        most, capped = most_samples({name: voice.samples for name, voice in voices.items()}), {}
        for name, voice in voices.items():
            samples = min(voice.samples, most)
            self._amend(name, counted_samples=round(samples))
            trust = DOUBTED_SHARE if self._conduct(name).is_doubted else 1
            capped[name] = replace(voice, samples=samples * trust)
        return capped

    def _conduct(self, name: str) -> Conduct:
        return self._devices[name].record.conduct

    def _amend(self, name: str, **changes: object) -> None:
        self._devices[name].record.conduct = replace(self._conduct(name), **changes)

    def _learn_usual(self) -> None:
        """A small round leans on the others' last updates, which in a large fleet would be old."""
        names = self._model.updates if len(self._model.updates) >= FULL_ROUND else self._devices
        heeded = [conduct.measure for conduct in map(self._conduct, names) if conduct.is_heeded]
        alone = len(self._devices) < 2
        self._usual = Usual() if alone else self._usual.after(heeded, lambda: self._model.length)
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
            record = self._devices[name].record
            old = record.conduct
            stretch = old.measure.weights / (self._usual.weights or math.inf)
            overlong = blended(old.overlong, name in shortened)
            new = replace(old, stretch=stretch, overlong=overlong, counted_samples=None)
            new = after_trial(new, fits.get(name), best, stretch > TOLERANCE)
            record.conduct = new = after_peers(new, record.score, recalls)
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
