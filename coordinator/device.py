"""What the coordinator knows of one device."""

from dataclasses import dataclass
from typing import Literal

from msgspec.structs import astuple

from coordinator.records import DEVICE_PREFIX, Activity, Contribution, Cost, DeviceRecord
from fedling.machine import Effects
from fedling.packing import pack
from fedling.protocol.messages import Profile, Task, Update, Usage

REMEMBERED_ROUNDS = 5


@dataclass(frozen=True)
class Offer:
    task: Task
    made_at_s: float
    overdue_at_s: float


@dataclass
class Device:
    """Only the record is saved. A restarted coordinator learns the rest from the next status."""

    name: str
    record: DeviceRecord
    effects: Effects
    present: bool = False
    job: bytes = b""
    misfit: str = ""
    plan: bytes = b""
    has_plan: bool = False
    model: bytes = b""
    working_on: int = 0
    offer: Offer | None = None
    transfer: Literal["", "receiving", "sending"] = ""

    @property
    def problem(self) -> str:
        own = self.record.profile.problem if self.present and self.record.profile else ""
        return own or self.misfit

    @property
    def paused(self) -> bool:
        return bool(self.present and self.record.profile and self.record.profile.paused)

    @property
    def activity(self) -> Activity:
        """If it is online."""
        if self.paused or self.problem:
            return "paused" if self.paused else "failing"
        return self.transfer or ("training" if self.offer or self.working_on else "waiting")

    @property
    def room_mib(self) -> int | None:
        return self.record.profile.room_mib if self.record.profile else None

    @property
    def ready(self) -> bool:
        profile = self.record.profile
        calibrated = profile is not None and profile.steps_per_s is not None
        return self.present and self.has_plan and calibrated and not (self.problem or self.paused)

    @property
    def speeds(self) -> list[float]:
        """Steps a second in its last few tasks, or else as it first timed itself."""
        profile = self.record.profile
        return self.record.speeds or [(profile.steps_per_s if profile else None) or 1.0]

    @property
    def overhead_s(self) -> float:
        return self.record.overhead_s

    def save(self) -> None:
        self.effects.save[DEVICE_PREFIX + self.name] = pack(self.record)

    def take_profile(self, profile: Profile) -> None:
        record, old = self.record, self.record.profile or profile
        if old.steps_per_s != profile.steps_per_s and profile.steps_per_s is not None:
            record.speeds = []
        if bool(old.slowed) != bool(profile.slowed):
            record.speeds = [self.speeds[-1] * (0.5 if profile.slowed else 2)]
        if profile.restraint and profile.restraint != (record.profile and old.restraint):
            self.effects.notes.append(f"{self.name} is {profile.restraint}")
        record.profile, record.last_pause = profile, profile.paused or record.last_pause
        record.spending = profile.spending or record.spending
        self.note_problem()
        self.save()

    def note_problem(self) -> None:
        """It stays in view until the device's next good update."""
        if self.problem and self.problem != self.record.last_error:
            self.record.last_error = self.problem
            self.effects.notes.append(f"{self.name}: {self.problem}")
            self.save()

    def book(self, usage: Usage) -> None:
        """A meter falls back to its last saved value in a crash, so each total keeps its peak."""
        record = self.record
        before = astuple(record.reading if usage.meter == record.reading.meter else Usage())[1:]
        peaks = list(map(max, before, astuple(usage)[1:]))
        totals = zip(astuple(record.total), peaks, before, strict=True)
        record.total = Cost(*(min(total + peak - old, 2**62) for total, peak, old in totals))
        record.reading = Usage(usage.meter, *peaks)

    def contribute(self, update: Update, number: int, share: float) -> Contribution:
        """Books its part in the round that is closing."""
        record = self.record
        totals = zip(astuple(record.total), astuple(record.total_logged), strict=True)
        cost = Cost(*(now - before for now, before in totals))
        record.total_logged, record.staleness = record.total, number - update.round
        record.updates_applied += bool(share)
        record.updates_left_out += not share
        self.save()
        return Contribution(update.steps, record.staleness, update.loss, cost, round(share, 4))

    def learn_pace(self, update: Update, now_s: float) -> None:
        record, train_s = self.record, max(update.train_ms, 1) / 1000
        record.speeds = [*record.speeds, update.steps / train_s][-REMEMBERED_ROUNDS:]
        if self.offer and self.offer.task.round == update.round:
            overhead_s = max(now_s - self.offer.made_at_s - train_s, 0.0)
            record.overheads_s = [*record.overheads_s, overhead_s][-REMEMBERED_ROUNDS:]
