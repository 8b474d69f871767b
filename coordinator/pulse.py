"""Says how the job stands and why, for `fedling status`. It is saved only when that changes."""

import math
from collections.abc import Iterable

from coordinator.campaign import Campaign
from coordinator.device import Device
from coordinator.gate import Gate
from coordinator.nudges import Nudges
from coordinator.records import NO_BROKER, PULSE_KEY, Pulse
from coordinator.timeline import Timeline
from fedling.machine import Effects
from fedling.packing import pack
from fedling.protocol.messages import Request, Status, Upload

PULSE_S = 1.0
COUNT_SAVE_S = 60.0
"""Strangers can raise the count of refused messages, so it alone seldom causes a write."""

NAMED_DEVICES = 5


class PulseTaker:
    def __init__(
        self,
        devices: dict[str, Device],
        gate: Gate,
        nudges: Nudges,
        timeline: Timeline,
        effects: Effects,
    ) -> None:
        self._nudges, self._timeline = nudges, timeline
        self._devices, self._gate, self._effects = devices, gate, effects
        self.link_trouble = ""
        self._saved: Pulse | None = None
        self._next_s = self._count_next_s = self._stall_saved_s = -math.inf

    def on_heard(
        self, campaign: Campaign | None, device: Device, request: Request, now_s: float
    ) -> None:
        """A device that greets anew was offline, and one whose update arrives was sending."""
        told_s = request.away_s if isinstance(request, Status) else 0
        absence_s = max(self._gate.take_absence_s(device.name), told_s)
        if campaign and (time_s := campaign.history.time_s(now_s)):
            if absence_s:
                offline_s = self._timeline.backdate(device, "offline", absence_s, time_s)
                device.record.offline_s += offline_s
            elif isinstance(request, Upload) and device.activity == "training":
                self._timeline.backdate(device, "sending", math.inf, time_s)

    def observe(self, campaign: Campaign | None, devices: Iterable[Device], now_s: float) -> None:
        if campaign and (time_s := campaign.history.time_s(now_s)) is not None:
            for device in devices:
                activity = "offline" if self._is_away(device, now_s) else device.activity
                self._timeline.observe(
                    device, "waiting" if campaign.rounds.ended else activity, time_s
                )

    def take(self, campaign: Campaign | None, now_s: float, last: bool) -> None:
        if now_s >= self._next_s or last:
            self.observe(campaign, self._devices.values(), now_s)
            if campaign and (time_s := campaign.history.time_s(now_s)) is not None:
                stale = campaign.rounds.stalled and now_s >= self._stall_saved_s + COUNT_SAVE_S
                self._timeline.save(self._devices, time_s, at_once=last or stale)
                if stale:  # No round will close to save what the stall is costing.
                    self._stall_saved_s = now_s
                    for device in self._devices.values():
                        device.save()
            self._next_s = now_s + PULSE_S
            pulse, before = self._pulse(campaign, now_s), self._saved
            if before is None or (
                pulse != before and self._worth_saving(pulse, before, now_s, last)
            ):
                if pulse.reason and (before is None or pulse.state != before.state):
                    self._effects.notes.append(f"{pulse.state}: {pulse.reason}")
                self._saved, self._effects.save[PULSE_KEY] = pulse, pack(pulse)
        self._effects.wake_by(self._next_s)

    def _worth_saving(self, pulse: Pulse, before: Pulse, now_s: float, last: bool) -> bool:
        if (pulse.state, pulse.reason, pulse.devices) != (
            before.state,
            before.reason,
            before.devices,
        ):
            return True
        if now_s < self._count_next_s and not last:
            return False
        self._count_next_s = now_s + COUNT_SAVE_S
        return True

    def _pulse(self, campaign: Campaign | None, now_s: float) -> Pulse:
        states = {name: self._state_of(device, now_s) for name, device in self._devices.items()}
        unwell = {name: state for name, state in states.items() if state}
        refused = self._gate.refused
        if campaign and campaign.finished:
            return Pulse("finished", "", unwell, refused)
        if self.link_trouble:
            return Pulse("stalled", f"{NO_BROKER}: {self.link_trouble}", unwell, refused)
        if not self._devices:
            return Pulse("waiting", "no device is enrolled: run `fedling enroll`", {}, refused)
        why = self._why(unwell)
        if campaign and campaign.rounds.stalled:
            rounds, have = campaign.rounds, len(campaign.model.updates)
            short = f"round {rounds.number} has {have} of the {rounds.quorum} updates that it needs"
            return Pulse("stalled", short + why, unwell, refused)
        if campaign and (campaign.rounds.started or campaign.rounds.ended):
            return Pulse("training", "", unwell, refused)
        if all(device.problem for device in self._devices.values()):
            return Pulse("stalled", f"no device can train{why}", unwell, refused)
        needed = f", and a round needs {campaign.rounds.quorum}" if campaign else ""
        present = f"{len(states) - len(unwell)} of {len(states)} devices are here{needed}"
        return Pulse("waiting", present + why, unwell, refused)

    def _state_of(self, device: Device, now_s: float) -> str:
        if alarm := self._gate.alarm(device.name, now_s):
            return alarm
        if device.record.profile is None:
            return "never seen"
        if self._is_away(device, now_s):
            return "offline"
        if device.problem:
            return "cannot train"
        if device.paused:
            return device.record.profile.restraint
        if device.record.profile.sample is None and not device.job:
            return "reading its data"
        return "overdue" if device.offer and now_s >= device.offer.overdue_at_s else ""

    def _is_away(self, device: Device, now_s: float) -> bool:
        silent = self._gate.is_silent(device.name, now_s) or self._nudges.unanswered(device.name)
        return silent or not device.present

    def _why(self, unwell: dict[str, str]) -> str:
        causes = [
            f"{name}: {cause}"
            for name, device in self._devices.items()
            if (cause := device.problem or unwell.get(name) or device.record.last_error)
        ]
        more = [f"and {len(causes) - NAMED_DEVICES} more"] * (len(causes) > NAMED_DEVICES)
        return "".join(f"; {cause}" for cause in causes[:NAMED_DEVICES] + more)
