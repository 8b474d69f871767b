"""A TCP proxy on loopback that shapes, counts and cuts one device's link."""

import asyncio
import socket
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from fedling.transport.access import Address
from fleet_lab.fleet_file import Link
from fleet_lab.wire import Wire, wires_of

SEGMENT_BYTES = 4096
QUEUED_SEGMENTS = 1024

T = TypeVar("T")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Network:
    """The thread on which all of a run's proxies work."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.servers: list[asyncio.Server] = []

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def close(self) -> None:
        if not self._loop.is_closed():
            self.run(self._end_all())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _end_all(self) -> None:
        for server in self.servers:
            server.close()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Proxy:
    def __init__(self, network: Network, link: Link) -> None:
        self._network = network
        self.up, self.down = wires_of(link)
        self.connections = 0
        self._cut = False
        self._relays: set[asyncio.Task[Any]] = set()

    def front(self, broker: Address) -> Address:
        """Returns the address at which the device reaches that broker."""
        starting = asyncio.start_server(partial(self._relay, broker), "127.0.0.1", 0)
        server = self._network.run(starting)
        self._network.servers.append(server)
        return Address("127.0.0.1", server.sockets[0].getsockname()[1], broker.tls)

    def set_cut(self, cut: bool) -> None:
        """A cut drops what is in flight and turns new connections away."""

        async def apply() -> None:
            self._cut = cut
            for relay in self._relays if cut else ():
                relay.cancel()

        self._network.run(apply())

    async def _relay(
        self, broker: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        relay, writers = asyncio.current_task(), [writer]
        pumps: list[asyncio.Task[None]] = []
        assert relay
        self._relays.add(relay)
        with suppress(OSError, asyncio.CancelledError):
            if not self._cut:
                far_reader, far_writer = await asyncio.open_connection(broker.host, broker.port)
                writers.append(far_writer)
                self.connections += 1
                pumps = [*_pump(reader, far_writer, self.up), *_pump(far_reader, writer, self.down)]
                await asyncio.wait(pumps[1::2], return_when=asyncio.FIRST_COMPLETED)
        self._relays.discard(relay)
        for pump in pumps:
            pump.cancel()
        for end in writers:
            end.close()


def _pump(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, wire: Wire
) -> tuple[asyncio.Task[None], asyncio.Task[None]]:
    """The second task ends when the stream has."""
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(QUEUED_SEGMENTS)

    async def take() -> None:
        with suppress(OSError):
            while data := await reader.read(SEGMENT_BYTES):
                await in_flight.put((wire.arrival_s(len(data), time.monotonic()), data))
                if (busy_s := wire.free_at_s - time.monotonic()) > 0.005:
                    await asyncio.sleep(busy_s)
        await in_flight.put((0.0, b""))

    async def give() -> None:
        with suppress(OSError):
            while (segment := await in_flight.get())[1]:
                if (early_s := segment[0] - time.monotonic()) > 0:
                    await asyncio.sleep(early_s)
                writer.write(segment[1])
                await writer.drain()

    return asyncio.create_task(take()), asyncio.create_task(give())
