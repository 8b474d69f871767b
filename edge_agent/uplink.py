"""The agent's side of the conversation: a session, and one request repeated until answered.

One chunk in flight, sized to about a second of the link, never starves MQTT's keepalive.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable
from random import Random

from edge_agent.meter import ByteKind
from fedling.errors import FormatError
from fedling.machine import Datagram, Effects, Entropy, LinkChanged
from fedling.packing import pack, unpack_union
from fedling.protocol import session
from fedling.protocol.backoff import backoff_s
from fedling.protocol.messages import (
    MAX_CHUNK_BYTES,
    Chunk,
    Fetch,
    Order,
    Reply,
    Request,
    Status,
    Upload,
)
from fedling.protocol.session import Channel, Handshake, Kind

FIRST_CHUNK_BYTES = 4096
MIN_CHUNK_BYTES = 512
CHUNK_S = 1.0
REMEMBERED_CHUNKS = 3
PATIENCE_S = 2.0
LONGEST_PATIENCE_S = 40.0
GREETING_GAP_S = 0.5
DOUBT_GAP_S = 5.0

NO_COORDINATOR = "the broker is up, but no coordinator answers: start `fedling serve`"
UNKNOWN_KEY = (
    "the coordinator does not know this device's key: it was revoked or enrolled anew, so join "
    "with a new bundle"
)


class Uplink:
    def __init__(
        self,
        name: str,
        key: bytes,
        count: Callable[[ByteKind, int], None],
        entropy: Entropy,
        effects: Effects,
    ) -> None:
        self._count, self._furthest_sent = count, (b"", 0)
        self._name, self._key, self._entropy, self._effects = name, key, entropy, effects
        self._boot, self._rng = entropy(session.BOOT_BYTES), Random(entropy(8))
        self._link_up = False
        self._channel: Channel | None = None
        self._handshake: Handshake | None = None
        self._request: Request | None = None
        self._asked_at_s = self._greeted_at_s = self._retry_at_s = -math.inf
        self._tries = 0
        self._saw_foreign_frame, self._doubted_at_s = False, -math.inf
        self._latency_s, self._round_trip_s = math.inf, 0.0
        self.chunk_bytes = FIRST_CHUNK_BYTES
        self._rates = {kind: deque[float](maxlen=REMEMBERED_CHUNKS) for kind in (Upload, Chunk)}
        self.sessions = 0
        self.heard_at_s = -math.inf
        self.trouble = ""

    @property
    def upload_bytes_per_s(self) -> float:
        """The best of late, since a lost message or a busy gateway also slows an answer. Before
        the first upload, downloads stand in."""
        return max(self._rates[Upload] or self._rates[Chunk], default=math.inf)

    def link_changed(self, change: LinkChanged) -> None:
        self._link_up, self.trouble = change.up, change.reason
        self._start_over(-math.inf)

    def ask(self, request: Request | None, now_s: float) -> None:
        """Says what the agent now wants answered. It is sent when new, and again when overdue."""
        if not self._link_up:
            return
        if self._channel is None:
            self._greet(now_s)
        elif request is not None:
            if self._request is None or _subject(request) != _subject(self._request):
                self._request, self._asked_at_s = request, now_s
                self._tries, self._retry_at_s = 0, now_s
            if now_s >= self._retry_at_s:
                if self._tries >= 3 and not self.trouble:
                    self._complain(NO_COORDINATOR)
                if self._tries and not isinstance(request, Status):
                    self.chunk_bytes = max(self.chunk_bytes // 2, MIN_CHUNK_BYTES)
                frame = self._channel.seal(pack(request))
                self._count_sent(request, len(frame))
                self._send(frame, now_s)
            self._effects.wake_by(self._retry_at_s)

    def receive(self, frame: bytes, now_s: float) -> Reply | None:
        try:
            if frame == session.KNOCK:
                self._channel = None
                self._start_over(self._greeted_at_s + GREETING_GAP_S)
            elif frame == session.STRANGER and self._channel is None:
                self._complain(UNKNOWN_KEY)
            elif frame[0] == Kind.WELCOME and self._handshake:
                self._welcomed(self._handshake, frame, now_s)
            elif frame[0] == Kind.DATA and self._channel and (message := self._channel.open(frame)):
                reply: Reply = unpack_union(message, Reply)
                self._learn_from(reply, now_s)
                return reply
        except FormatError:
            self._saw_foreign_frame = True
        return None

    def in_doubt(self, now_s: float) -> bool:
        """Whether another session's frames are coming here. A clone may have taken this one's
        place, and speaking up is what lets the coordinator see that there are two."""
        doubt = self._saw_foreign_frame and now_s >= self._doubted_at_s + DOUBT_GAP_S
        self._saw_foreign_frame = False
        if doubt:
            self._doubted_at_s = now_s
        return doubt

    def _start_over(self, at_s: float) -> None:
        self._request, self._tries, self._retry_at_s = None, 0, at_s

    def _greet(self, now_s: float) -> None:
        if now_s >= self._retry_at_s:
            if self._handshake is None:
                self._handshake = Handshake(self._key, self._boot, self._entropy(session.KEY_BYTES))
            if self._tries >= 2 and not self.trouble:
                self._complain(NO_COORDINATOR)
            self._greeted_at_s = now_s
            self._send(self._handshake.frame, now_s)
        self._effects.wake_by(self._retry_at_s)

    def _welcomed(self, handshake: Handshake, frame: bytes, now_s: float) -> None:
        welcome = session.read_greeting(frame, self._key, handshake.frame)
        if welcome.protocol != session.PROTOCOL:
            self._complain(session.mismatch(session.PROTOCOL, welcome.protocol))
            return
        self._channel, self._handshake = handshake.channel(welcome), None
        self.sessions, self.heard_at_s, self.trouble = self.sessions + 1, now_s, ""
        self._start_over(now_s)

    def _send(self, frame: bytes, now_s: float) -> None:
        self._effects.send.append(Datagram(self._name, frame))
        # The last round trip may have been a download, on a link that is much slower upward.
        sending_s = min(len(frame) / self.upload_bytes_per_s, 10.0)
        patience_s = PATIENCE_S + 2 * max(self._round_trip_s, sending_s)
        self._retry_at_s = now_s + backoff_s(patience_s, self._tries, LONGEST_PATIENCE_S, self._rng)
        self._tries += 1

    def _count_sent(self, request: Request, frame_bytes: int) -> None:
        if not isinstance(request, Upload):
            self._count("resent", frame_bytes * (self._tries > 0))
            return
        digest, furthest = self._furthest_sent
        furthest, end = furthest * (digest == request.digest), request.offset + len(request.data)
        fresh = min(max(end - furthest, 0), len(request.data))
        self._count("update", fresh)
        self._count("resent", len(request.data) - fresh if fresh else frame_bytes)
        self._furthest_sent = request.digest, max(furthest, end)

    def _learn_from(self, reply: Reply, now_s: float) -> None:
        self.heard_at_s, self.trouble = now_s, ""
        request = self._request
        awaited = request is not None and _answers(reply, request)
        if isinstance(reply, Chunk):
            self._count("model" if awaited else "resent", len(reply.data))
        if not awaited:
            return
        self._request = None
        took_s = now_s - self._asked_at_s
        self._latency_s, self._round_trip_s = min(self._latency_s, took_s), min(took_s, 10.0)
        moved = reply if isinstance(reply, Chunk) else request
        if not isinstance(moved, Chunk | Upload):
            return
        bytes_per_s = len(moved.data) / max(took_s - self._latency_s, 1e-3)
        if 2 * len(moved.data) >= MIN_CHUNK_BYTES:
            self._rates[type(moved)].append(bytes_per_s)
        if 2 * len(moved.data) >= self.chunk_bytes:
            fitting = int(bytes_per_s * max(CHUNK_S, self._latency_s))
            eased = min(max(fitting, self.chunk_bytes // 2), self.chunk_bytes * 2)
            self.chunk_bytes = min(max(eased, MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)

    def _complain(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._effects.notes.append(trouble)


def _subject(request: Request) -> Hashable:
    if isinstance(request, Status):
        return request.serial
    return request.parcel.digest if isinstance(request, Fetch) else request.digest, request.offset


def _answers(reply: Reply, request: Request) -> bool:
    if isinstance(reply, Order):
        return reply.answers == _subject(request)
    if isinstance(reply, Chunk):
        return (reply.digest, reply.offset) == _subject(request)
    return (
        isinstance(request, Upload)
        and reply.digest == request.digest
        and (reply.offset != request.offset)
    )
