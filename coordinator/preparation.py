"""Before a job is compiled, the devices tell the shape of a sample, and what their data holds."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from coordinator.device import Device
from coordinator.gate import Gate
from coordinator.gathering import Gathering
from coordinator.job import Job
from coordinator.schedule import quorum_of
from fedling.data.spec import Column
from fedling.machine import Effects, Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import Sample
from fedling.protocol.messages import Census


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
    """The model takes no such sample."""

    sample: Sample
    reason: str


class Preparation:
    """Tries the commonest shape and columns first."""

    def __init__(self, job: Job, gate: Gate, effects: Effects) -> None:
        self._gate, self._asked = gate, digest(pack(job.spec))
        self._job, self._effects, self._gathering = job, effects, Gathering(effects)
        self._rejections: dict[Sample | None, str] = {}
        self._compiling = False

    def on_rejected(self, rejected: Rejected) -> None:
        self._compiling, self._rejections[rejected.sample] = False, rejected.reason

    def advance(self, devices: Collection[Device], now_s: float) -> None:
        votes, censuses, reading = Counter[tuple[Sample, tuple[Column, ...]]](), [], False
        for device in devices:
            # A device that still holds another job has not looked at its data afresh.
            profile = device.record.profile if device.present and not device.job else None
            census = (
                profile.census
                if profile and profile.census and profile.census.asked == self._asked
                else None
            )
            sample = profile.sample if profile and census else None
            device.misfit = self._rejections.get(sample, "")
            if device.misfit:
                device.note_problem()
            elif sample and census and not device.problem:
                votes[sample, census.columns] += 1
                censuses.append(census)
            elif device.present and not device.problem:
                reading |= not self._gate.is_silent(device.name, now_s)
        # A slow reader may hold classes that no other has.
        if self._compiling or (reading and any(c.classes or c.inputs for c in censuses)):
            return
        able = sum(not device.problem for device in devices)
        if self._gathering.complete(votes.total(), able, quorum_of(self._job, able), now_s):
            self._compiling = True
            # A device that has more columns than are chosen can still take part.
            sample, columns = max(votes, key=lambda vote: (votes[vote], -len(vote[1])))
            self._effects.work.append(Prepare(sample, columns, censuses))
