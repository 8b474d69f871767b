"""The devices of `load.py`: the agent's own state machine, with recorded updates for training.

Each has its own TLS connection, certificate and session. It downloads every plan and model that it
is told to, but decodes no model, and answers a task at once. All share one asyncio loop, so they
speak MQTT through the few lines here and not through paho, which needs a thread a connection.
"""

import asyncio
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from random import Random

from msgspec.structs import replace

from edge_agent.assignment import Assignment
from edge_agent.machine import AgentMachine
from edge_agent.meter import Meter, Reading
from edge_agent.replica import Replica
from edge_agent.work import Calibration, Progress, Restraint, Surveyed, Tally, Train, Trained
from fedling.board_files import GENERIC, load_board
from fedling.machine import Datagram, Effects, Event, LinkChanged, Tick, Work
from fedling.packing import pack, unpack
from fedling.protocol.backoff import reconnect_wait_s
from fedling.protocol.bundle import Bundle
from fedling.protocol.messages import ModelParcel, Profile, Update
from fedling.protocol.topics import Topics
from fedling.transport.access import Address
from fedling.transport.connection import CONNECT_TIMEOUT_S, tls_context

CONNECT, PUBLISH, SUBSCRIBE, SUBACK = 0x10, 0x30, 0x82, 0x90
ROOM_MIB, STEPS_PER_S = 4096, 60_000.0
BOARD = load_board(GENERIC)


class UndecodedReplica(Replica):
    def install(self, data: bytes) -> None:
        parcel = unpack(data, ModelParcel)
        if parcel.base in (b"", self.digest):
            self.digest, self.version = parcel.model, parcel.version
            self.weights = dict.fromkeys(spec.name for spec in self.specs)


class RecordedAssignment(Assignment):
    def __init__(self, recorded: Sequence[Update], rng: Random) -> None:
        super().__init__({}, Effects())
        self._recorded, self._rng = recorded, rng
        self.rounds: list[int] = []

    def complete(self, progress: Progress, _replica: Replica, meter: Meter, *_: float) -> None:
        self.abandon()
        task = progress.task
        suited = [update for update in self._recorded if bool(update.score) == task.scored]
        update = self._rng.choice(suited or self._recorded)
        score = update.score and replace(update.score, version=task.round - 1)
        own = {"round": task.round, "model": task.model, "steps": task.steps, "train_ms": 1}
        self._set_outbox(pack(replace(update, **own, usage=meter.usage(), score=score)))
        self.rounds.append(task.round)


class LoadDevice:
    def __init__(self, bundle: Bundle, recorded: Sequence[Update]) -> None:
        self.name, self._topics, self._rng = bundle.name, Topics(bundle.fleet), Random(bundle.name)
        self._address, self._tls = Address.parse(bundle.broker.urls[0]), tls_context(bundle.broker)
        meter, profile = Meter(BOARD, Reading, {}, os.urandom), Profile(BOARD.name, emulated=True)
        self.machine = AgentMachine(bundle, profile, Restraint(), meter, os.urandom, {})
        self.machine.holdings.replica = UndecodedReplica((), {}, Effects())
        self.machine.assignment = self.assignment = RecordedAssignment(recorded, self._rng)
        self.takes_tasks = True
        self._writer: asyncio.StreamWriter | None = None
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def is_uploading(self) -> bool:
        return self.assignment.upload(1) is not None

    async def stay_connected(self) -> None:
        failures = 0
        while True:
            with suppress(OSError, EOFError):
                await self._converse()
            failures = 0 if self._writer else failures + 1
            self._writer = None
            self._feed(LinkChanged(up=False))
            await asyncio.sleep(reconnect_wait_s(failures, self._rng))

    async def _converse(self) -> None:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            host, port = self._address.host, self._address.port
            reader, writer = await asyncio.open_connection(host, port, ssl=self._tls)
        try:
            # Protocol level 4, a clean session, and no keepalive.
            writer.write(_packet(CONNECT, _text("MQTT"), b"\4\2\0\0", _text(secrets.token_hex(8))))
            writer.write(_packet(SUBSCRIBE, b"\0\1", _text(self._topics.down(self.name)), b"\0"))
            while True:
                kind, body = await _read_packet(reader)
                if kind == SUBACK:
                    self._writer = writer
                    self._feed(LinkChanged(up=True))
                elif kind == PUBLISH:
                    self._feed(Datagram(self.name, body[2 + int.from_bytes(body[:2]) :]))
        finally:
            writer.transport.abort()

    def _feed(self, event: Event) -> None:
        effects, loop = self.machine.handle(event, time.monotonic()), asyncio.get_running_loop()
        for datagram in effects.send if self._writer else ():
            self._writer.write(
                _packet(PUBLISH, _text(self._topics.up(self.name)), datagram.payload)
            )
        if self._alarm:
            self._alarm.cancel()
        wait_s = min(effects.wake_at_s - time.monotonic(), 3600)
        self._alarm = loop.call_later(wait_s, self._feed, Tick())
        for work in effects.work:
            if self.takes_tasks:
                loop.call_soon(self._feed, _result_of(work))


def _result_of(work: Work) -> Event:
    if isinstance(work, Train):
        task = work.progress.task
        return Trained(Progress(task, Tally(task.steps)))
    calibration = Calibration("float32", STEPS_PER_S) if work.weights else None
    return Surveyed(work.plan and work.plan.data_sample, calibration, ROOM_MIB)


def _text(text: str) -> bytes:
    return len(text).to_bytes(2) + text.encode()


def _packet(kind: int, *parts: bytes) -> bytes:
    header, size = [kind], sum(map(len, parts))
    while size >= 128:
        size, digit = divmod(size, 128)
        header.append(digit | 128)
    return b"".join([bytes([*header, size]), *parts])


async def _read_packet(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    kind, digit = await reader.readexactly(2)
    size, scale = digit & 127, 128
    while digit & 128:
        (digit,) = await reader.readexactly(1)
        size, scale = size + scale * (digit & 127), scale * 128
    return kind, await reader.readexactly(size)
