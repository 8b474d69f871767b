"""The examples of docs/wire.md. If one fails, the protocol has changed and needs a new version."""

import json
from pathlib import Path

import msgspec
import numpy as np
import pytest

from fedling.codec.decode import added, decode, model_digest, zeros
from fedling.codec.integers import unpack_integers
from fedling.packing import pack
from fedling.plan.format import TensorSpec
from fedling.protocol import messages
from fedling.protocol.session import Handshake, read_greeting

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())


def test_a_session():
    given = VECTORS["session"]
    key, message = bytes.fromhex(given["key"]), bytes.fromhex(given["message"])
    device = Handshake(key, *map(bytes.fromhex, given["device"]))
    hello = read_greeting(device.frame, key)
    gateway = Handshake(key, *map(bytes.fromhex, given["coordinator"]), hello)
    up = device.channel(read_greeting(gateway.frame, key, device.frame))
    frames = device.frame, gateway.frame, up.seal(message), gateway.channel(hello).seal(message)
    assert [frame.hex() for frame in frames] == [
        given[n] for n in ("hello", "welcome", "up", "down")
    ]


@pytest.mark.parametrize("name", VECTORS["messages"])
def test_a_message(name):
    given = VECTORS["messages"][name]
    message = msgspec.convert(given["fields"], getattr(messages, name), str_keys=True)
    assert pack(message).hex() == given["bytes"]


def test_a_delta_with_every_kind_of_entry():
    given = VECTORS["delta"]
    specs = msgspec.convert(given["tensors"], list[TensorSpec])
    model = added(zeros(specs), decode(bytes.fromhex(given["bytes"]), specs))
    assert {name: t.ravel().tolist() for name, t in model.items()} == given["added_to_zeros"]
    assert model_digest(model).hex() == given["digest"]


class PlainReader:
    """The stream as the document words it, a bit at a time."""

    def __init__(self, data):
        self.bits = (byte >> place & 1 for byte in data for place in range(7, -1, -1))

    def number(self, width):
        return sum(next(self.bits) << place for place in reversed(range(width)))

    def answers(self, n):
        yeses = self.number(n.bit_length())
        rarer, c, place = 2 * yeses <= n, min(yeses, n - yeses), -1
        answers, k = [not rarer] * n, c and ((3 * n - 2 * c) // (3 * c)).bit_length() - 1
        for high in [len(list(iter(self.bits.__next__, 1))) for _ in range(c)]:
            place += (high << k) + self.number(k) + 1
            answers[place] = rarer
        return answers

    def vector(self, n):
        digits = {i: "" for i, nonzero in enumerate(self.answers(n)) if nonzero}
        left = list(digits)
        while left := [i for i, more in zip(left, self.answers(len(left)), strict=True) if more]:
            digits |= {i: f"{next(self.bits)}{digits[i]}" for i in left}
        values = {i: int(f"1{low}", 2) * (-1) ** next(self.bits) for i, low in digits.items()}
        return [values.get(i, 0) for i in range(n)]

    def sequence(self, count):
        classes = np.cumsum(self.vector(-(-count // 128)))
        blocks = np.zeros((len(classes), 128), int)
        for each in sorted({*classes} - {0}):
            blocks[classes == each] = np.reshape(
                self.vector(128 * list(classes).count(each)), (-1, 128)
            )
        return blocks.ravel()[:count].tolist()


@pytest.mark.parametrize("given", VECTORS["streams"], ids=lambda given: len(given["integers"]))
def test_a_stream(given):
    data, integers = bytes.fromhex(given["bytes"]), given["integers"]
    assert unpack_integers(data, len(integers)).tolist() == integers
    assert PlainReader(data).sequence(len(integers)) == integers
