"""The shape of a state machine: an event and the time go in, and effects come out.

Times are seconds on a monotonic clock of any origin. A machine never stores or sends one.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

Saved = Mapping[str, bytes]
Changes = dict[str, bytes | None]
"""Rows to write in one transaction. None deletes a row."""

Entropy = Callable[[int], bytes]
"""Gives that many unguessable bytes."""

LOG_PREFIX = "log/"
"""Rows that a machine writes for people to read, and is not given back when it starts."""


class Event:
    """Each program adds its own kinds, such as the results of its work."""


@dataclass(frozen=True)
class Datagram(Event):
    """A message to or from the named device. It may be lost, repeated or overtaken."""

    device: str
    payload: bytes


@dataclass(frozen=True)
class LinkChanged(Event):
    up: bool
    reason: str = ""


@dataclass(frozen=True)
class DiskFailed(Event):
    """A save failed, and this machine was made anew from what the disk still holds.

    It must save nothing until `retry_at_s`.
    """

    reason: str
    retry_at_s: float


class Tick(Event):
    """The machine has started, or the time that it asked for has come."""


class Stopping(Event):
    """The last event of an orderly exit."""


class Work:
    """Something slow or impure. It runs off the machine's thread and returns an event."""


@dataclass
class Effects:
    """Carried out in the order of the fields, so nothing is said that the disk does not know."""

    save: Changes = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    send: list[Datagram] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    wake_at_s: float = math.inf
    done: bool = False

    def take(self) -> "Effects":
        """Hands over what has gathered, and starts afresh."""
        taken = Effects(**vars(self))
        vars(self).update(vars(Effects()))
        return taken

    def extend(self, later: "Effects") -> None:
        """Carrying out the sum leaves the disk as carrying out each in turn would."""
        self.save |= later.save
        self.notes += later.notes
        self.send += later.send
        self.work += later.work
        self.wake_at_s, self.done = later.wake_at_s, later.done

    def wake_by(self, time_s: float) -> None:
        self.wake_at_s = min(self.wake_at_s, time_s)


class Machine(Protocol):
    def handle(self, event: Event, now_s: float) -> Effects: ...


def rows_under(saved: Saved, prefix: str) -> dict[str, bytes]:
    """The rows whose keys start with the prefix, in order and without it."""
    return {
        key[len(prefix) :]: saved[key] for key in sorted(k for k in saved if k.startswith(prefix))
    }
