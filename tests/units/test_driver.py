"""Events that share a commit."""

from types import SimpleNamespace

from fedling.driver import Driver
from fedling.machine import Datagram, Effects
from fleet_lab.simulation.node import MemoryDisk


class Echo:
    """Saves each message under its sender's name, and sends it back. An empty one erases."""

    def __init__(self, saved):
        self.began_with = dict(saved)

    def handle(self, event, now_s):
        if not isinstance(event, Datagram):
            return Effects()
        save = {event.device: event.payload or None}
        return Effects(save, send=[event], wake_at_s=now_s + 1, done=event.payload == b"end")


def echoing():
    disk, sent = MemoryDisk(), []
    world = SimpleNamespace(send=lambda d: sent.append((d.payload, dict(disk.rows))), note=print)
    return Driver(Echo, disk, world), disk, sent


def timed(*messages):
    return ((Datagram(*message), float(index)) for index, message in enumerate(messages))


def test_no_answer_goes_out_before_all_rows_are_on_disk():
    driver, disk, sent = echoing()
    driver.feed_all(timed(("a", b"1"), ("b", b"2"), ("a", b"3"), ("b", b"")))
    assert sent == [(payload, {"a": b"3"}) for payload in (b"1", b"2", b"3", b"")]
    assert (disk.written_bytes, driver.wake_at_s) == (1, 4)


def test_a_failed_commit_answers_none_of_its_events():
    driver, disk, sent = echoing()
    driver.feed(Datagram("a", b"1"), 0)
    disk.full = True
    driver.feed_all(timed(("a", b"2"), ("b", b"3")))
    assert (len(sent), driver.machine.began_with) == (1, {"a": b"1"})


def test_a_machine_that_is_done_is_fed_no_more():
    driver, disk, _ = echoing()
    driver.feed_all(timed(("a", b"end"), ("b", b"1")))
    assert (driver.done, disk.rows) == (True, {"a": b"end"})
