"""The embedded amqtt broker. It admits enrolled devices, each to its own two topics."""

import asyncio
import hmac
import logging
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from amqtt.adapters import ReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker
from amqtt.contexts import Action
from amqtt.errors import BrokerError
from amqtt.plugins.base import BaseAuthPlugin, BaseTopicPlugin
from amqtt.session import Session

from coordinator.certificates import Authority
from coordinator.endpoints import Broker as BrokerSettings
from coordinator.fleet import Fleet
from fedling.errors import FedlingError
from fedling.protocol.messages import HEARTBEAT_S
from fedling.protocol.topics import COORDINATOR
from fedling.transport.access import Address

MAX_PACKET_BYTES = 65_536
SILENCE_S = 2 * HEARTBEAT_S


class Doorman(BaseAuthPlugin, BaseTopicPlugin):  # type: ignore[misc]
    @dataclass
    class Config:
        fleet: Any

    async def authenticate(self, *, session: Session) -> bool:
        expected = self.config.fleet().password_of(session.username)
        given = (session.password or "").encode()
        return expected is not None and hmac.compare_digest(expected.encode(), given)

    async def topic_filtering(
        self,
        *,
        session: Session | None = None,
        topic: str | None = None,
        action: Action | None = None,
    ) -> bool:
        fleet, user = self.config.fleet(), session.username if session else None
        if action == Action.RECEIVE:
            return True  # It subscribed while enrolled, and may still hear that it is no longer.
        own = fleet.topics.up(user) if action == Action.PUBLISH else fleet.topics.down(user)
        return user == COORDINATOR or (user in fleet.keys and topic == own)


class _WatchedReader(ReaderAdapter):  # type: ignore[misc]
    """amqtt itself never drops a silent client, and reads a packet of any size from anyone."""

    def __init__(
        self, reader: asyncio.StreamReader, drop: Callable[[], None], silence_s: float
    ) -> None:
        self._reader, self._drop, self._silence_s = reader, drop, silence_s
        self.timer = asyncio.get_running_loop().call_later(silence_s, drop)

    async def read(self, n: int = -1) -> bytes:
        if not 0 <= n <= MAX_PACKET_BYTES:
            self._drop()
            raise asyncio.IncompleteReadError(b"", n)
        data = await self._reader.readexactly(n)
        self.timer.cancel()
        self.timer = asyncio.get_running_loop().call_later(self._silence_s, self._drop)
        return data

    def feed_eof(self) -> None:
        self._reader.feed_eof()


class _WatchfulBroker(Broker):  # type: ignore[misc]
    silence_s: float

    async def stream_connected(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, listener_name: str
    ) -> None:
        watched = _WatchedReader(reader, writer.transport.abort, self.silence_s)
        try:
            await self.external_connected(watched, StreamWriterAdapter(writer), listener_name)
        finally:
            watched.timer.cancel()
            writer.close()


def start_broker(settings: BrokerSettings, fleet: Callable[[], Fleet]) -> None:
    """Returns once it listens. It keeps nothing, so it simply ends with the process."""
    for chatty in ("amqtt", "transitions", "asyncio"):
        logging.getLogger(chatty).setLevel(logging.CRITICAL + 1)
    address, identity = settings.listen_address, Authority(fleet().secret).broker()
    listener: dict[str, Any] = {"type": "tcp", "bind": address.host_and_port}
    config = {
        "listeners": {"default": listener},
        "plugins": {f"{__name__}.Doorman": {"fleet": fleet}},
    }
    with tempfile.NamedTemporaryFile("w") as pem:
        if settings.serves_tls:
            print(identity.certificate + identity.key, file=pem, flush=True)
            listener |= {"ssl": True, "certfile": pem.name, "keyfile": pem.name}
        _listen(config, address, max(SILENCE_S, 2 * settings.keepalive_s))


def _listen(config: dict[str, Any], address: Address, silence_s: float) -> None:
    listening: Future[None] = Future()

    async def serve() -> None:
        try:
            broker = _WatchfulBroker(config)
            broker.silence_s = silence_s
            await broker.start()
        except Exception as error:
            listening.set_exception(error)
            return
        listening.set_result(None)
        await asyncio.Event().wait()

    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    try:
        listening.result()
    except BrokerError as error:
        cause = error.__cause__
        number = cause.errno if isinstance(cause, OSError) else None
        reason = os.strerror(number) if number and number > 0 else cause
        raise FedlingError(
            f"cannot listen on {address.host_and_port}: {reason}; change `broker.listen`, or name "
            "a running broker with `broker.url`"
        ) from None
