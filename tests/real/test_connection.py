"""Brokers and clients that misbehave cost one connection, and no more."""

import queue
import socket
import threading
from contextlib import closing, suppress

import pytest
from support.programs import Mosquitto, wait_for

from coordinator import broker as embedded
from coordinator.endpoints import Broker
from coordinator.fleet import Fleet
from fedling.machine import Datagram
from fedling.transport import link
from fedling.transport.access import Access, Address
from fedling.transport.client import Traffic
from fedling.transport.connection import Connection
from fleet_lab.proxy import free_port

ACCEPTED, SUBSCRIBED = b"\x20\x02\x00\x00", b"\x90\x03\x00\x01\x00"


@pytest.mark.parametrize("packet", [b"\x30\x01\x00", b"\x30\xff\xff\xff\x7f", b"\xf0\x00"])
def test_a_malformed_or_oversized_packet_ends_the_connection(packet):
    subscribed, over = threading.Event(), threading.Event()

    def broker():
        with server.accept()[0] as client:
            for answer in (ACCEPTED, SUBSCRIBED):
                client.recv(1000)
                client.sendall(answer)
            subscribed.wait()
            client.sendall(packet)
            over.wait()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=broker, daemon=True).start()
        address = Address("127.0.0.1", server.getsockname()[1])
        connection = Connection(address, Access((str(address),)), "t", print, Traffic())
        subscribed.set()
        assert connection.lost.wait(20)
        connection.close()
        over.set()


def test_the_link_outlives_a_fault_and_leaves_a_broker_where_nobody_answers(programs, monkeypatch):
    brokers, faults = [Mosquitto(programs).start() for _ in range(2)], [RuntimeError("no thread")]
    dialled, events = [], queue.Queue()

    def connect(address, *more):
        if faults:
            raise faults.pop()
        dialled.append(address.port)
        return Connection(address, *more)

    monkeypatch.setattr(link, "Connection", connect)
    monkeypatch.setattr(link, "DEAF_S", 0.4)
    with closing(link.Link(Access(tuple(b.url for b in brokers)), "down", str)) as device:
        device.open(events.put)
        assert [events.get(timeout=20).up for _ in range(2)] == [False, True]
        wait_for(lambda: device.send(Datagram("up", b"anyone?")) or len(dialled) > 1)
    assert dialled[:2] == [brokers[1].port, brokers[0].port]


@pytest.mark.parametrize("opening", [b"", b"\x10\xff\xff\xff\x7f\x00\x04MQTT\x04\x02\x00\x00"])
def test_the_embedded_broker_drops_a_silent_client(monkeypatch, opening):
    monkeypatch.setattr(embedded, "SILENCE_S", 1)
    settings = Broker(listen=f"127.0.0.1:{free_port()}", keepalive_s=1)
    embedded.start_broker(settings, lambda: Fleet(bytes(32), {}))
    with socket.create_connection(("127.0.0.1", settings.listen_address.port), 20) as client:
        client.sendall(opening)
        with suppress(ConnectionResetError):
            assert client.recv(100) == b""
