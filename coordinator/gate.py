"""The coordinator's side of every session. Only what an enrolled device sealed gets past it."""

import math
from dataclasses import dataclass, field

from fedling.errors import FormatError
from fedling.machine import Datagram, Effects, Entropy
from fedling.packing import pack, unpack_union
from fedling.protocol import session
from fedling.protocol.messages import HEARTBEAT_S, Reply, Request
from fedling.protocol.session import Channel, Handshake, Kind

MAX_OFFERS = 4
REMEMBERED_BOOTS = 16
KNOCK_GAP_S = 0.5
CLONE_BAN_S = SILENCE_S = 2.5 * HEARTBEAT_S

CLONED = "cloned: its bundle is in use on two devices at once: enroll each under a name of its own"


@dataclass(frozen=True)
class _Offer:
    """An answered greeting. It becomes the session when a frame proves that the greeter is live,
    so a replayed greeting displaces nobody."""

    boot: bytes
    welcome: bytes
    channel: Channel


@dataclass
class _Door:
    key: bytes
    session: _Offer | None = None
    offers: dict[bytes, _Offer] = field(default_factory=dict)
    boots: list[bytes] = field(default_factory=list)
    banned: set[bytes] = field(default_factory=set)
    heard_at_s: float = -math.inf
    knocked_at_s: float = -math.inf
    cloned_at_s: float = -math.inf
    mismatch: str = ""
    absence_s: float = 0.0


class Gate:
    def __init__(self, entropy: Entropy, effects: Effects) -> None:
        self._entropy, self._effects = entropy, effects
        self._boot = entropy(session.BOOT_BYTES)
        self._doors: dict[str, _Door] = {}
        self.refused = 0

    def admit(self, keys: dict[str, bytes]) -> None:
        """Any session whose key is not among these ends."""
        kept = {name: door for name, door in self._doors.items() if keys.get(name) == door.key}
        for name in sorted(self._doors.keys() - kept.keys()):
            self._emit(name, session.KNOCK)
            self._emit(name, session.STRANGER)
        self._doors = {name: kept.get(name) or _Door(key) for name, key in keys.items()}

    def in_session(self, name: str) -> bool:
        return self._doors[name].session is not None

    def is_silent(self, name: str, now_s: float) -> bool:
        return now_s > self._doors[name].heard_at_s + SILENCE_S

    def take_absence_s(self, name: str) -> float:
        """Once for each new session: how long the device had been silent before it."""
        absence_s, self._doors[name].absence_s = self._doors[name].absence_s, 0.0
        return absence_s

    def alarm(self, name: str, now_s: float) -> str:
        door = self._doors[name]
        return CLONED if now_s < door.cloned_at_s + CLONE_BAN_S else door.mismatch

    def send(self, name: str, reply: Reply) -> None:
        if live := self._doors[name].session:
            self._emit(name, live.channel.seal(pack(reply)))

    def knock(self, name: str, now_s: float) -> None:
        door = self._doors[name]
        if now_s >= door.knocked_at_s + KNOCK_GAP_S:
            door.knocked_at_s = now_s
            self._emit(name, session.KNOCK)

    def receive(self, datagram: Datagram, now_s: float) -> Request | None:
        name, frame = datagram.device, datagram.payload
        door = self._doors.get(name)
        try:
            if frame[0] == Kind.HELLO:
                self._on_hello(name, door, frame, now_s)
            elif door is None:
                self._emit(name, session.KNOCK)
            elif message := self._open(name, door, frame, now_s):
                request: Request = unpack_union(message, Request)
                return request
        except FormatError:
            self.refused += 1
        return None

    def _on_hello(self, name: str, door: _Door | None, frame: bytes, now_s: float) -> None:
        try:
            if door is None:
                raise FormatError("not enrolled")
            hello = session.read_greeting(frame, door.key)
        except FormatError:
            self._emit(name, session.STRANGER)
            raise
        if hello.boot in door.banned and now_s < door.heard_at_s + CLONE_BAN_S:
            door.cloned_at_s = now_s
            return
        if frame not in door.offers:
            answer = Handshake(door.key, self._boot, self._entropy(session.KEY_BYTES), hello)
            door.offers[frame] = _Offer(hello.boot, answer.frame, answer.channel(hello))
            door.offers = dict(list(door.offers.items())[-MAX_OFFERS:])
        self._emit(name, door.offers[frame].welcome)
        if hello.protocol != session.PROTOCOL:
            door.mismatch = session.mismatch(hello.protocol, session.PROTOCOL)

    def _open(self, name: str, door: _Door, frame: bytes, now_s: float) -> bytes | None:
        for offer in filter(None, [door.session, *door.offers.values()]):
            try:
                message = offer.channel.open(frame)
            except FormatError:
                continue
            if offer is not door.session:
                self._confirm(name, door, offer, now_s)
            if message:
                door.heard_at_s, door.mismatch = now_s, ""
            return message
        self.knock(name, now_s)
        raise FormatError("not a frame of any session")

    def _confirm(self, name: str, door: _Door, offer: _Offer, now_s: float) -> None:
        """Every offer is newer than the last session. So a process that returns after another
        took its place was alive both before and after that one: a clone, and never a restart."""
        if offer.boot in door.boots[:-1]:
            door.cloned_at_s, door.banned = now_s, set(door.boots) - {offer.boot}
            self._effects.notes.append(f"{name}: {CLONED}")
        earlier = [boot for boot in door.boots if boot != offer.boot]
        door.boots = [*earlier, offer.boot][-REMEMBERED_BOOTS:]
        door.session, door.offers, door.absence_s = offer, {}, now_s - door.heard_at_s

    def _emit(self, name: str, frame: bytes) -> None:
        self._effects.send.append(Datagram(name, frame))
