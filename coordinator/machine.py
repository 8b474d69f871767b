"""The coordinator's state machine: it keeps the roll, and passes each event to its part."""

import math
from dataclasses import dataclass
from functools import partial
from random import Random

from coordinator.campaign import Campaign
from coordinator.defence import Vetted
from coordinator.device import Device
from coordinator.editions import Economized, Reissued
from coordinator.gate import Gate
from coordinator.history import Evaluated
from coordinator.job import Job
from coordinator.nudges import Nudges
from coordinator.preparation import Preparation, Prepared, Rejected
from coordinator.pulse import PulseTaker
from coordinator.records import DEVICE_PREFIX, SETUP_KEY, DeviceRecord
from coordinator.sweeps import Sweeps
from coordinator.timeline import Timeline
from fedling.machine import (
    Datagram,
    DiskFailed,
    Effects,
    Entropy,
    Event,
    LinkChanged,
    Saved,
    Stopping,
    rows_under,
)
from fedling.packing import unpack
from fedling.protocol.messages import Fetch, Order, Request, Status

FAREWELL_S = 8.0
"""How long `--exit-when-done` waits for the devices' last records."""


@dataclass(frozen=True)
class Enrolled(Event):
    """Every device that is enrolled now, with its key."""

    keys: dict[str, bytes]


class CoordinatorMachine:
    def __init__(
        self, job: Job, keys: dict[str, bytes], exit_when_done: bool, entropy: Entropy, saved: Saved
    ) -> None:
        self._job, self._exit_when_done = job, exit_when_done
        self._effects = effects = Effects()
        rows = rows_under(saved, DEVICE_PREFIX)
        self._records = {name: unpack(row, DeviceRecord) for name, row in rows.items()}
        self.devices: dict[str, Device] = {}
        self._nudges = Nudges(Random(entropy(8)), effects)
        self._gate = Gate(entropy, effects)
        self._preparation = Preparation(job, self._gate, effects)
        self._pulse = PulseTaker(
            self.devices, self._gate, self._nudges, Timeline(saved, effects), effects
        )
        self._paused_until_s, self._exit_at_s = -math.inf, math.inf
        self._farewells = Sweeps(effects)
        self._begin = partial(Campaign, job, self.devices, entropy=entropy, effects=effects)
        self.campaign = self._begin(saved) if SETUP_KEY in saved else None
        self._keys: dict[str, bytes] | None = keys

    def handle(self, event: Event, now_s: float) -> Effects:
        if isinstance(event, DiskFailed):
            self._paused_until_s = event.retry_at_s
        elif isinstance(event, Enrolled):
            self._keys = event.keys
        if now_s < self._paused_until_s:
            return Effects(wake_at_s=self._paused_until_s)
        if self._keys is not None:
            self._enroll(self._keys, now_s)
        self._on(event, now_s)
        self._advance(now_s)
        self._nudge_due(now_s)
        self._pulse.take(
            self.campaign, now_s, last=isinstance(event, Stopping) or self._effects.done
        )
        return self._effects.take()

    def _on(self, event: Event, now_s: float) -> None:
        if isinstance(event, Datagram):
            if request := self._gate.receive(event, now_s):
                self._pulse.on_heard(
                    self.campaign, device := self.devices[event.device], request, now_s
                )
                self._on_request(device, request, now_s)
                self._pulse.observe(self.campaign, [device], now_s)
        elif isinstance(event, LinkChanged):
            self._pulse.link_trouble = event.reason
            self._nudges.start(self.devices.values() if event.up else [], now_s)
        elif isinstance(event, Prepared):
            self._effects.save.update(event.rows)
            for device in self.devices.values():
                device.misfit = ""
            self.campaign = self._begin(event.rows)
            self._nudges.start(self.devices.values(), now_s)
        elif isinstance(event, Rejected):
            self._preparation.on_rejected(event)
        elif isinstance(event, Evaluated) and self.campaign:
            self.campaign.history.on_evaluated(event)
        elif isinstance(event, Vetted) and self.campaign:
            self.campaign.defence.on_vetted(event)
        elif isinstance(event, Economized) and self.campaign:
            self.campaign.editions.on_economized(event)
            self._nudges.start([d for d in self.devices.values() if not d.has_plan], now_s)
        elif isinstance(event, Reissued) and self.campaign:
            self.campaign.editions.on_reissued(event)
            self._nudges.start(self.devices.values(), now_s)
        elif isinstance(event, Stopping):
            for device in self.devices.values():
                device.save()

    def _enroll(self, keys: dict[str, bytes], now_s: float) -> None:
        self._keys = None
        self._gate.admit(keys)
        pending = self.campaign.model.updates if self.campaign else {}
        for name in sorted({*self.devices, *pending} - keys.keys()):
            self.devices.pop(name, None)
            self._nudges.stop(name)
            if self.campaign:
                self.campaign.forget(name)
        for name in (name for name in keys if name not in self.devices):
            record = self._records.setdefault(name, DeviceRecord())
            self.devices[name] = Device(name, record, self._effects)
            self._nudges.start([self.devices[name]], now_s)
            if self.campaign:
                self.campaign.rounds.roster.note(self.devices[name])

    def _on_request(self, device: Device, request: Request, now_s: float) -> None:
        campaign = self.campaign
        if isinstance(request, Status):
            self._on_status(device, request, now_s)
            self._nudges.stop(device.name)
            self._gate.send(device.name, self._order_for(device, request.serial))
        elif campaign is None:
            return
        elif isinstance(request, Fetch):
            if request.parcel == campaign.order_for(device, 0).parcel:
                self._nudges.stop(device.name)
            self._gate.send(device.name, campaign.on_fetch(device, request))
        elif receipt := campaign.on_upload(device, request, now_s):
            self._gate.send(device.name, receipt)

    def _on_status(self, device: Device, status: Status, now_s: float) -> None:
        record, problem = device.record, device.problem
        device.present, device.job, record.temperature_c = True, status.job, status.temperature_c
        if status.profile and status.profile != record.profile:
            device.take_profile(status.profile)
        if self.campaign:
            device.misfit = self.campaign.editions.problem_of(device)
            if device.problem != problem:
                device.note_problem()
            self.campaign.on_status(device, status, now_s)

    def _order_for(self, device: Device, answers: int) -> Order:
        if self.campaign:
            return self.campaign.order_for(device, answers)
        return Order(answers, b"", False, None, None, self._job.spec)

    def _advance(self, now_s: float) -> None:
        if self.campaign is None:
            self._preparation.advance(self.devices.values(), now_s)
            return
        self._nudges.start(self.campaign.advance(now_s), now_s)
        if self._exit_when_done and self.campaign.is_spent:
            self._effects.notes.append("no device has any privacy budget left, so the job stops")
            self._effects.done = True
        elif self._exit_when_done and self.campaign.finished:
            self._exit_at_s = min(self._exit_at_s, now_s + FAREWELL_S)
            self._effects.wake_by(self._exit_at_s)
            present = (device for device in self.devices.values() if device.present)
            due = self._farewells.is_due(len(self.devices), now_s)
            served = due and all(map(self.campaign.is_served, present))
            self._effects.done = served or now_s >= self._exit_at_s

    def _nudge_due(self, now_s: float) -> None:
        for device in self._nudges.due(now_s):
            if self._gate.in_session(device.name):
                self._gate.send(device.name, self._order_for(device, 0))
            else:
                self._gate.knock(device.name, now_s)
