"""Opens rounds, hands out their tasks, and closes them on a quorum and a deadline."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from random import Random

from coordinator import schedule
from coordinator.aggregate import mix_of, taper_of
from coordinator.budget import delta_limit_bytes
from coordinator.curator import Curator
from coordinator.defence import Defence
from coordinator.delays import Delays
from coordinator.device import Device, Offer
from coordinator.gathering import Gathering
from coordinator.global_model import GlobalModel
from coordinator.history import History
from coordinator.job import Job
from coordinator.judge import Judge
from coordinator.roster import Roster
from coordinator.turnout import Turnout
from fedling.machine import Effects
from fedling.packing import digest
from fedling.plan.format import Plan
from fedling.protocol.messages import Task


@dataclass
class _Round:
    length_s: float
    deadline_s: float
    invited: set[str] = field(default_factory=set)
    awaited: set[str] = field(default_factory=set)
    overdue: bool = False


class Rounds:
    def __init__(
        self,
        job: Job,
        devices: dict[str, Device],
        model: GlobalModel,
        history: History,
        judge: Judge,
        defence: Defence,
        curator: Curator | None,
        plan: Plan,
        effects: Effects,
    ) -> None:
        self._job, self._devices, self._model = job, devices, model
        self._history, self._judge, self._plan, self._effects = history, judge, plan, effects
        self._defence, self._gathering, self._rng = defence, Gathering(effects), Random(job.seed)
        self._round: _Round | None = None
        self._turnout, self._curator = Turnout(job), curator
        self._limit_bytes = delta_limit_bytes(job, model.lineage.specs)
        # BatchNorm's statistics are those of the devices' own weights, which must therefore end
        # near the published ones. So its steps shrink on the devices, and not here.
        self._devices_taper = any(spec.role == "variance" for spec in plan.tensors)
        self.roster, self._delays = Roster(devices), Delays(devices)

    @property
    def number(self) -> int:
        return self._model.lineage.version + 1

    @property
    def ended(self) -> bool:
        return self._history.ended

    @property
    def started(self) -> bool:
        return self._round is not None

    @property
    def stalled(self) -> bool:
        short = len(self._model.updates) < self.quorum
        return self._round is not None and self._round.overdue and short

    @property
    def quorum(self) -> int:
        return schedule.quorum_of(self._job, self.roster.able)

    def advance(self, now_s: float) -> list[Device]:
        """Returns the devices for which there is news."""
        if self.ended:
            return []
        if self._round is None:
            roster = self.roster
            gathered = self._gathering.complete(roster.ready, roster.able, self.quorum, now_s)
            return self._open(now_s) if gathered else []
        self._delays.book(self._laggards(self._round), now_s)
        due = now_s >= self._round.deadline_s
        if len(self._model.updates) < self.quorum:
            # Others may take the seats of those who have not answered.
            return self._invite(self._reopened(now_s), now_s) if due else self._wait()
        if self._round.awaited and not due:
            return self._wait()
        if self._history.evaluating or not self._defence.is_ready():
            return []
        self._delays.book(set(), now_s)
        self._close(now_s)
        return list(self._devices.values()) if self.ended else self._open(now_s)

    def review(self, device: Device, now_s: float) -> None:
        """Brings the device's offer into line with what it has just said or delivered."""
        self.roster.note(device)
        offered = device.offer.task.round if device.offer else 0
        if (
            device.problem
            or (device.paused and not device.working_on)
            or offered != (device.working_on or self.number)
        ):
            device.offer = None
        if (current := self._round) is None:
            return
        if device.offer is None or device.paused:
            current.awaited.discard(device.name)
        others = len(current.invited) - (device.name in current.invited)
        if others < self._job.devices_per_round and self._is_free(device):
            self._offer(device, current, now_s)

    def release(self, name: str) -> None:
        if self._round:
            self._round.awaited.discard(name)

    def task_for(self, device: Device) -> Task | None:
        current = device.offer and device.offer.task.round == self.number
        return device.offer.task if device.offer and current and not device.working_on else None

    def _laggards(self, current: _Round) -> Set[str]:
        """Once most have answered, those who are still awaited share the blame for the wait. Past
        the deadline of a round that lacks its quorum, all who have not answered do."""
        updates = self._model.updates
        if self.stalled:
            return self._devices.keys() - updates.keys()
        return current.awaited if len(current.awaited) <= len(updates) else set()

    def _wait(self) -> list[Device]:
        assert self._round
        self._effects.wake_by(self._round.deadline_s)
        return []

    def _is_free(self, device: Device) -> bool:
        idle = device.offer is None and not device.working_on
        unheard = device.name not in self._model.updates and device.record.last_round < self.number
        return device.ready and idle and unheard

    def _open(self, now_s: float) -> list[Device]:
        self._history.start_clock(now_s)
        # Devices that are overdue may be gone, so they do not set the pace.
        paced = [
            device
            for device in self._devices.values()
            if device.ready and not (device.offer and now_s >= device.offer.overdue_at_s)
        ]
        length_s = schedule.round_length_s(self._job, paced, self.quorum)
        self._round = _Round(length_s, now_s + schedule.patience_s(self._job, length_s))
        return self._invite(self._round, now_s)

    def _reopened(self, now_s: float) -> _Round:
        assert self._round
        length_s = self._round.length_s
        deadline_s = now_s + max(schedule.patience_s(self._job, length_s), 1.0)
        self._round = replace(
            self._round,
            deadline_s=deadline_s,
            overdue=True,
            invited=set(self._model.updates),
            awaited=set(),
        )
        return self._round

    def _invite(self, current: _Round, now_s: float) -> list[Device]:
        free = [device for device in self._devices.values() if self._is_free(device)]
        chosen = schedule.sample(
            free, self._job.devices_per_round - len(current.invited), self._rng
        )
        current.awaited |= {d.name for d in chosen if self._offer(d, current, now_s).awaited}
        complete = len(self._model.updates) >= self.quorum and not current.awaited
        self._effects.wake_by(now_s if complete else current.deadline_s)
        return chosen

    def _offer(self, device: Device, current: _Round, now_s: float) -> schedule.Share:
        job, share = self._job, schedule.share_of(self._job, device, current.length_s)
        seed = int.from_bytes(digest(f"{job.seed} {self.number} {device.name}".encode())[:4], "big")
        model = self._model.lineage.digest
        rate, upload_s = job.learning_rate(self.number), schedule.upload_s(job, current.length_s)
        rate *= taper_of(self.number, job) if self._devices_taper else 1
        task = Task(
            self.number,
            model,
            share.steps,
            rate,
            self._limit_bytes,
            seed,
            upload_s,
            job.scores(self.number - 1, self._plan),
            self._model.lineage.oldest_base,
            job.rounds_after(self.number) if job.sample_privacy else 0,
        )
        device.offer = Offer(task, now_s, now_s + schedule.patience_s(job, share.expected_s))
        current.invited.add(device.name)
        return share

    def _close(self, now_s: float) -> None:
        number, updates = self.number, self._model.updates
        job, specs, turnout = self._job, self._model.lineage.specs, self._turnout
        turnout.note(len(updates), self.roster.able)
        averaged = turnout.averaged(number) if number == job.rounds else 0
        voices, contributions = self._defence.voices(number), {}
        mix = mix_of(voices, number, job, averaged, self._devices_taper)
        if self._curator:
            lengths = {name: self._model.lengths[name][0] for name in updates}
            mix = self._curator.protect(mix, lengths, job.rounds_after(number))
        for name, update in sorted(updates.items()):
            share = mix.factors[name].samples * voices[name].weights if name in voices else 0.0
            contributions[name] = self._devices[name].contribute(update, number, share)
        self._judge.close_version()
        self._limit_bytes = delta_limit_bytes(job, specs, turnout.widening)
        published_bytes = delta_limit_bytes(job, specs, max(averaged // 2, turnout.widening))
        self._model.advance(mix, published_bytes)
        for device in (
            d for d in self._devices.values() if d.name not in updates and (d.offer or d.paused)
        ):
            device.save()  # The round may have waited for it.
        totals = [device.record.total for device in self._devices.values()]
        self._history.log_round(number, contributions, totals, now_s)
        self._round = None
