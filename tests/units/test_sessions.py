"""The two ends of a session, with the test in the broker's place."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.gate import CLONED, Gate
from edge_agent.uplink import UNKNOWN_KEY, Uplink
from fedling.errors import FormatError
from fedling.machine import Datagram, Effects, LinkChanged
from fedling.packing import digest, pack, unpack_union
from fedling.protocol import session
from fedling.protocol.messages import Receipt, Reply, Request, Upload
from fedling.protocol.transfer import Assembly

KEYS = {"a": b"a" * 32, "b": b"b" * 32}
SECRET = Upload(b"12345678", 10, 0, b"the update")


class Relay:
    """Its clock moves ten seconds with every call, so that every retry is due."""

    def __init__(self):
        self.effects, self.entropy, self.now_s = Effects(), Random(0).randbytes, 0
        self.restart_coordinator()

    def restart_coordinator(self):
        self.gate = Gate(self.entropy, self.effects)
        self.gate.admit(KEYS)

    def boot(self, name, key=None):
        device = Uplink(name, key or KEYS[name], lambda *_: None, self.entropy, self.effects)
        device.link_changed(LinkChanged(up=True))
        return device

    def frames(self):
        return [datagram.payload for datagram in self.effects.take().send]

    def says(self, device):
        self.now_s += 100
        device.ask(SECRET, self.now_s)
        return self.frames()[0]

    def deliver(self, name, frame, to=None):
        request = self.gate.receive(Datagram(name, frame), self.now_s)
        for answer in self.frames():
            if to:
                to.receive(answer, self.now_s)
        return request

    def connect(self, name, device):
        """Returns the frames that it took to get one request through."""
        sent = []
        while len(sent) < 3:
            sent.append(self.says(device))
            if self.deliver(name, sent[-1], device) == SECRET:
                return sent
        return None


@pytest.fixture
def relay():
    return Relay()


def test_a_message_is_unreadable_and_costs_22_bytes(relay):
    _, frame = relay.connect("a", relay.boot("a"))
    assert SECRET.data not in frame
    assert len(frame) - len(pack(SECRET)) == 22


def test_without_the_key_nobody_gets_in(relay):
    impostor = relay.boot("a", key=KEYS["b"])
    assert relay.connect("a", impostor) is None
    assert impostor.trouble == UNKNOWN_KEY


def test_a_device_can_neither_speak_as_another_nor_read_its_messages(relay):
    a, b = relay.boot("a"), relay.boot("b")
    assert relay.connect("a", a) and relay.connect("b", b)
    assert relay.deliver("b", relay.says(a)) is None
    relay.gate.send("a", Receipt(b"", 1))
    (for_a,) = relay.frames()
    assert b.receive(for_a, relay.now_s) is None
    assert b.receive(relay.says(b), relay.now_s) is None
    assert a.receive(for_a, relay.now_s) == Receipt(b"", 1)
    assert a.receive(for_a, relay.now_s) is None


def test_replays_never_count_and_displace_nobody(relay):
    device = relay.boot("a")
    recorded = relay.connect("a", device)
    assert [relay.deliver("a", frame) for frame in recorded] == [None, None]
    assert relay.deliver("a", relay.says(device)) == SECRET
    relay.restart_coordinator()
    assert [relay.deliver("a", frame) for frame in recorded] == [None, None]


def test_no_two_lives_share_a_keystream(relay):
    """The same bundle and the same message, as after a crash, a restore or a copied card."""
    frames = set()
    for _ in range(20):
        relay.restart_coordinator()
        frames.add(relay.connect("a", relay.boot("a"))[-1][:-16])
    assert len(frames) == 20


def test_restarts_and_duplicates_are_no_clone_but_a_return_is(relay):
    recorded = []
    for _ in range(5):
        recorded += relay.connect("a", first := relay.boot("a"))
        for frame in recorded:
            relay.deliver("a", frame)
    assert relay.connect("a", second := relay.boot("a"))
    assert relay.gate.alarm("a", relay.now_s) == ""
    assert relay.connect("a", first)
    assert relay.gate.alarm("a", relay.now_s) == CLONED
    assert relay.connect("a", second) is None


def test_a_revoked_device_gets_nothing_more(relay):
    assert relay.connect("a", device := relay.boot("a"))
    relay.gate.admit({"b": KEYS["b"]})
    assert relay.frames() == [session.KNOCK, session.STRANGER]
    assert relay.connect("a", device) is None


@given(st.integers(0, 1), st.integers(0, 57), st.integers(0, 255), st.booleans())
def test_a_changed_or_shortened_frame_is_refused(which, at, flip, shorten):
    relay = Relay()
    frame = bytearray(relay.says(device := relay.boot("a")))
    if which:
        relay.deliver("a", bytes(frame), device)
        frame = bytearray(relay.says(device))
    at %= len(frame) - 1
    frame[at] ^= flip
    changed = bytes(frame[: at + 1] if shorten or not flip else frame)
    assert relay.deliver("a", changed) is None
    assert relay.gate.refused == 1


@given(st.binary(min_size=1, max_size=80), st.integers(1, 3))
def test_any_bytes_are_ignored_by_both_ends(noise, kind):
    relay = Relay()
    assert relay.connect("a", device := relay.boot("a"))
    assert relay.deliver("a", bytes([kind]) + noise) is None
    assert device.receive(bytes([kind]) + noise, relay.now_s) is None
    assert relay.deliver("a", relay.says(device)) == SECRET


scalars = st.none() | st.booleans() | st.integers(-5, 2**63) | st.floats() | st.binary(max_size=9)


@given(
    st.integers(0, 5),
    st.lists(st.recursive(scalars | st.text(), st.lists, max_leaves=8), max_size=8),
)
def test_any_sealed_content_is_a_message_or_a_format_error(tag, fields):
    try:
        assert unpack_union(pack([tag, *fields]), Request | Reply).__struct_config__.tag == tag
    except FormatError as error:
        assert str(error).startswith("malformed")


@given(
    st.binary(min_size=1, max_size=60), st.lists(st.tuples(st.integers(0, 9), st.integers(1, 20)))
)
def test_a_transfer_survives_repeats_and_restarts(content, pieces):
    effects, saved, whole = Effects(), {}, None
    for back, length in [*pieces, (0, 60)]:
        assembly = Assembly("t/", saved, effects)
        assembly.expect(digest(content))
        offset = max(assembly.offset - back % 3, 0)
        whole = assembly.add(offset, content[offset : offset + length], len(content))
        saved = {key: row for key, row in (saved | effects.take().save).items() if row}
        if whole:
            break
    assert (whole, saved) == (content, {})
