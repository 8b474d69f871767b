"""The job's plan, and the editions of it that are compiled for devices with less memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from coordinator.device import Device
from coordinator.records import SETUP_KEY
from fedling.data.names import joined_classes
from fedling.machine import Effects, Event, Saved, Work, rows_under
from fedling.packing import digest, pack, unpack
from fedling.plan.format import Plan
from fedling.plan.memory import need_mib, rounded_room_mib
from fedling.protocol.messages import Parcel

EDITION_PREFIX = "edition/"


class Setup(Struct, frozen=True):
    """`source` stands for the `files` and settings that make the model, and `shaping` for all
    else that goes into its plan. `identity` stands for the model itself, and survives an edit
    that changes nothing. `meaning` stands for the job's."""

    job: bytes
    files: list[str]
    source: bytes
    shaping: bytes
    identity: bytes
    plan: Plan
    signed_plan: bytes
    meaning: bytes = b""


class Edition(Struct, frozen=True, dict=True):
    signed_plan: bytes
    need_mib: int

    @cached_property
    def parcel(self) -> Parcel:
        return Parcel("plan", 0, 0, len(self.signed_plan), digest(self.signed_plan))


@dataclass(frozen=True)
class Economize(Work):
    setup: Setup
    room_mib: int


@dataclass(frozen=True)
class Economized(Event):
    room_mib: int
    edition: Edition | None
    problem: str = ""


@dataclass(frozen=True)
class Reissue(Work):
    """Sign the plan again, with more classes."""

    setup: Setup
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Reissued(Event):
    setup: Setup


class Editions:
    def __init__(self, setup: Setup, saved: Saved, effects: Effects) -> None:
        self.setup, self._effects, self._reissuing = setup, effects, False
        self._full = Edition(setup.signed_plan, need_mib(setup.plan))
        self._full_mib = max(need_mib(setup.plan, precision) for precision in setup.plan.steps)
        self._problems: dict[int, str] = {}
        rows = rows_under(saved, EDITION_PREFIX)
        self._by_room: dict[int, Edition | None] = {
            int(room): unpack(row, Edition) for room, row in rows.items()
        }

    def for_device(self, device: Device) -> Edition | None:
        """None until the device has told its memory, and its edition is compiled. If nothing
        fits, it gets the smallest, and declines that itself."""
        if device.room_mib is None:
            return None
        if self._full_mib <= device.room_mib:
            return self._full
        room_mib = rounded_room_mib(device.room_mib)
        if room_mib not in self._by_room and not self._reissuing:
            self._by_room[room_mib] = None
            self._effects.work.append(Economize(self.setup, room_mib))
        return self._by_room.get(room_mib)

    def admit_classes(self, names: Iterable[str]) -> None:
        """A class that turns up late takes a spare output of the model, if it has one."""
        plan = self.setup.plan
        classes = joined_classes(plan.schema.classes, names)[: math.prod(plan.output_shape)]
        is_open = plan.schema.classes and not plan.schema.classes_are_listed
        if is_open and classes != plan.schema.classes and not self._reissuing:
            self._reissuing = True
            self._effects.work.append(Reissue(self.setup, classes))

    def on_reissued(self, result: Reissued) -> None:
        known, self.setup = len(self.setup.plan.schema.classes), result.setup
        self._full, self._reissuing = Edition(self.setup.signed_plan, self._full.need_mib), False
        self._effects.save.update({f"{EDITION_PREFIX}{room}": None for room in self._by_room})
        self._effects.save[SETUP_KEY], self._by_room = pack(self.setup), {}
        self._effects.notes.append(
            f"new classes: {', '.join(self.setup.plan.schema.classes[known:])}"
        )

    def on_economized(self, result: Economized) -> None:
        """A failure is not saved, so that a restart tries again."""
        self._by_room[result.room_mib] = result.edition
        if result.edition:
            self._effects.save[f"{EDITION_PREFIX}{result.room_mib}"] = pack(result.edition)
        else:
            self._problems[result.room_mib] = result.problem

    def problem_of(self, device: Device) -> str:
        """Why no edition could be compiled for it."""
        waiting = device.room_mib is not None and self.for_device(device) is None
        return self._problems.get(rounded_room_mib(device.room_mib or 0), "") if waiting else ""

    def content(self, parcel: Parcel) -> bytes:
        editions = filter(None, (self._full, *self._by_room.values()))
        return next((e.signed_plan for e in editions if e.parcel == parcel), b"")
