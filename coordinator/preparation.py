"""Before a job is compiled, the devices tell the shape of a sample, and what their data holds."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.device import Device
from coordinator.gate import Gate
from coordinator.gathering import Gathering
from coordinator.job import Job
from coordinator.schedule import quorum_of
from coordinator.sweeps import Sweeps
from fedling.data.spec import Column
from fedling.machine import Effects, Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import Sample
from fedling.protocol.messages import Census

READING_S = 1800.0
"""How long devices that have read their data wait for one that has not."""


@dataclass(frozen=True)
class Prepare(Work):
    sample: Sample
    columns: tuple[Column, ...] = ()
    censuses: Sequence[Census] = ()


@dataclass(frozen=True)
class Prepared(Event):
    rows: dict[str, bytes]


@dataclass(frozen=True)
class Rejected(Event):
    """The model takes no such data."""

    work: Prepare
    reason: str


class _Vote(NamedTuple):
    sample: Sample
    columns: tuple[Column, ...]
    named_classes: bool


class Preparation:
    """Tries the commonest shape and columns first."""

    def __init__(self, job: Job, gate: Gate, effects: Effects) -> None:
        self._job, self._effects, self._gathering = job, effects, Gathering(effects)
        self._gate, self._asked = gate, digest(pack(job.spec))
        self._rejected: dict[str, tuple[object, str]] = {}
        self._tried: dict[str, tuple[Sample, Census]] = {}
        self._patient_until_s, self._sweeps = math.inf, Sweeps(effects)

    def on_rejected(self, rejected: Rejected) -> None:
        """A device is tried again once it tells of other data."""
        for name, told in self._tried.items():
            if told[0] == rejected.work.sample:
                self._rejected[name] = told, rejected.reason
        self._tried = {}

    def advance(self, devices: Collection[Device], now_s: float) -> None:
        if not self._sweeps.is_due(len(devices), now_s):
            return
        ready, reading = {}, False
        for device in devices:
            told, (refused, reason) = (
                self._told_by(device),
                self._rejected.get(device.name, (0, "")),
            )
            device.misfit = reason if told == refused else ""
            if device.misfit:
                device.note_problem()
            elif told and not device.problem:
                ready[device.name] = told
            elif device.present and not device.problem:
                reading |= not self._gate.is_silent(device.name, now_s)
        # A slow reader may hold classes that no other has.
        if reading and any(census.classes or census.inputs for _, census in ready.values()):
            self._patient_until_s = min(self._patient_until_s, now_s + READING_S)
            if now_s < self._patient_until_s:
                return
        able = sum(not device.problem for device in devices)
        if not self._tried and self._gathering.complete(
            len(ready), able, quorum_of(self._job, able), now_s
        ):
            self._tried = ready
            self._start(ready.values())

    def _told_by(self, device: Device) -> tuple[Sample, Census] | None:
        """A device that still holds another job has not looked at its data afresh."""
        profile = device.record.profile if device.present and not device.job else None
        if profile and profile.sample and profile.census and profile.census.asked == self._asked:
            return profile.sample, profile.census
        return None

    def _start(self, told: Collection[tuple[Sample, Census]]) -> None:
        votes = Counter(_Vote(sample, c.columns, bool(c.classes)) for sample, c in told)
        # In a tie, a device that lacks a column says so, where the loss of a feature would not.
        chosen = max(votes, key=lambda vote: (votes[vote], len(vote.columns)))
        if unused := {column for vote in votes for column in vote.columns} - {*chosen.columns}:
            names = ", ".join(sorted(map(str, unused)))
            self._effects.notes.append(f"left out, since most devices lack them: {names}")
        censuses = [census for _, census in told if bool(census.classes) == chosen.named_classes]
        self._effects.work.append(Prepare(chosen.sample, chosen.columns, censuses))
