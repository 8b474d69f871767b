"""A device runs no plan that is unsigned, strange or too costly."""

import threading

import numpy as np
import onnx
import pytest
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from onnx import helper, numpy_helper

from coordinator.editions import Setup
from edge_agent import workshop
from edge_agent.discretion import Discretion
from edge_agent.engine import Engine
from edge_agent.pace import Pace
from edge_agent.work import Failed, Survey
from fedling.codec.decode import zeros
from fedling.data.shelf import Shelf
from fedling.data.sources import Source
from fedling.errors import FormatError
from fedling.packing import unpack
from fedling.plan.format import TensorSpec
from fedling.plan.operators import ALLOWED_OPERATORS
from fedling.plan.ports import LEARNING_RATE
from fedling.plan.screening import screen
from fedling.privacy.ledger import Ledger
from fedling.protocol.signed_plan import open_plan, sign_plan, verifying_key

KEY = bytes(range(32))


@pytest.fixture(scope="module")
def plan(compiled):
    return unpack(compiled["auto"]["setup"], Setup).plan


def changed(plan, change):
    model = onnx.load_from_string(plan.steps["int8"])
    change(model)
    return replace(plan, steps={"int8": model.SerializeToString()})


def external():
    tensor = onnx.TensorProto(name="key", data_type=onnx.TensorProto.UINT8, dims=[32])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="identity.db")
    return tensor


def test_only_the_fleets_signature_opens_a_plan(plan):
    assert open_plan(sign_plan(plan, KEY), verifying_key(KEY)) == plan
    with pytest.raises(FormatError, match="not signed"):
        open_plan(sign_plan(plan, bytes(32)), verifying_key(KEY))


def test_a_signed_bomb_is_refused_unopened():
    body = zstandard.compress(bytes(100_000_000))
    with pytest.raises(FormatError, match="oversized"):
        open_plan(Ed25519PrivateKey.from_private_bytes(KEY).sign(body) + body, verifying_key(KEY))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.graph.initializer.append(external()),
        lambda m: m.graph.node[0].attribute.append(helper.make_attribute("value", external())),
        lambda m: m.graph.node[0].attribute.append(
            helper.make_attribute("body", onnx.GraphProto(name="g"))
        ),
        lambda m: m.graph.sparse_initializer.add().values.CopyFrom(external()),
        lambda m: m.functions.add(name="Add"),
        lambda m: m.metadata_props.add(key="ort_config", value="{}"),
        lambda m: m.graph.node.add(op_type="Loop"),
        lambda m: m.graph.node.add(op_type="Add", domain="com.example"),
    ],
)
def test_a_signed_plan_with_anything_extra_is_refused(plan, change):
    with pytest.raises(FormatError, match="the plan is refused"):
        open_plan(sign_plan(changed(plan, change), KEY), verifying_key(KEY))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2**20, 2**20), "float32"), ((-1,), "float32"), ((1,), "object")]
)
def test_impossible_tensors_are_refused(plan, shape, dtype):
    with pytest.raises(FormatError, match="the plan is refused"):
        screen(replace(plan, tensors=(TensorSpec("w", shape, dtype, "weight"),)))


@given(st.data())
def test_whatever_passes_is_harmless_to_the_real_parser(plan, data):
    graph = bytearray(plan.steps["int8"])
    graph[data.draw(st.integers(0, len(graph) - 1))] = data.draw(st.integers(0, 255))
    try:
        screen(replace(plan, steps={"int8": bytes(graph)}))
        model = onnx.load_from_string(bytes(graph))
    except (FormatError, DecodeError):
        return
    assert {(node.domain, node.op_type) for node in model.graph.node} <= ALLOWED_OPERATORS
    assert not any(tensor.external_data for tensor in model.graph.initializer)


def test_a_plan_that_runs_too_long_is_stopped(plan, job, monkeypatch):
    def grind(model):
        model.graph.initializer.append(numpy_helper.from_array(np.array([1000, 1000]), "side"))
        nodes = [helper.make_node("Expand", [LEARNING_RATE, "side"], ["m0"])]
        nodes += [helper.make_node("MatMul", [f"m{i}", "m0"], [f"m{i + 1}"]) for i in range(3000)]
        model.graph.node.extend(nodes)
        model.graph.output.append(
            helper.make_tensor_value_info("m3000", onnx.TensorProto.FLOAT, None)
        )

    monkeypatch.setattr(workshop, "WORK_LIMIT_S", 3)
    shop = workshop.Workshop(
        Shelf(job.with_name("cache"), Source(job.with_name("train.npz"))),
        lambda: 999,
        Pace(),
        Engine(),
        Discretion(Ledger(job.parent)),
        threading.Event(),
    )
    result = shop.perform(Survey(changed(plan, grind), zeros(plan.tensors), None))
    assert isinstance(result, Failed)
    assert "ran past 3 s" in result.problem
