"""With AVX2 and no VNNI, integer kernels add pairs of products in 16 bits, which can saturate.

When all of a tensor's values are equal, each gets the largest code. Equal weights, inputs and
targets therefore give the largest sums in the forward pass and in both backward products.
"""

import itertools

import numpy as np
import onnx
import pytest
from support.emulation import call_as_haswell
from support.kernels import assert_uses_integers, int8_errors, run_graph
from torch import nn

from fedling.compiler.compile import compile_module
from fedling.compiler.export import export_model
from fedling.compiler.int8_export import quantize_model
from fedling.plan.format import Recipe, Sample

pytestmark = pytest.mark.slow

BATCH = 32
ANY_SIGNS = list(itertools.product((1, -1), repeat=3))


def convolutions(*more):
    return nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3), *more, nn.Flatten()


# The layers, the shapes of a sample and a target, and the signs of weights, inputs and targets.
MODELS = {
    "dense": lambda: ([nn.Linear(128, 128) for _ in range(3)], (128,), 128, ANY_SIGNS),
    "convolutions": lambda: (convolutions(), (32, 6, 6), 128, ANY_SIGNS),
    "pooled": lambda: (convolutions(nn.ReLU(), nn.MaxPool2d(2)), (32, 6, 6), 32, ANY_SIGNS[:2]),
}


def compiled(layers, shape):
    recipe = Recipe(Sample(shape, "float32"), "regression", BATCH, "sgd")
    return compile_module(nn.Sequential(*layers), recipe)


def equal_weights(weights, sign):
    """Each layer takes the mean of its inputs, and has no bias."""
    return {
        name: np.full_like(array, sign / array[0].size if array.ndim > 1 else 0)
        for name, array in weights.items()
    }


def test_operands_that_use_all_eight_bits_do_saturate(programs):
    """The control: were this untrue, the other tests could not fail."""
    product = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]>
        product (uint8[32, 64] a, int8[64, 32] b) => (float[32, 32] c) <float one = {1}> {
            c = com.microsoft.MatMulIntegerToFloat(a, b, one, one)
        }
    """).SerializeToString()
    b = np.full((64, 32), 127, np.int8)
    cases = [(product, {"a": np.full((32, 64), a, np.uint8), "b": b}) for a in (127, 255)]
    seven_bits, eight_bits = call_as_haswell(programs, run_graph, cases)
    assert (seven_bits == 64 * 127 * 127).all()
    assert (eight_bits == 32 * 32767).all()


@pytest.mark.parametrize("name", MODELS)
def test_the_int8_step_does_not_saturate(name, programs):
    layers, shape, outputs, signs = MODELS[name]()
    plan, weights = compiled(layers, shape)
    x, y = np.ones((BATCH, *shape), np.float32), np.full((BATCH, outputs), 3, np.float32)
    assert_uses_integers(plan, weights, np.random.default_rng(0).normal(x), y)
    cases = [(plan, equal_weights(weights, w), i * x, t * y) for w, i, t in signs]
    for case, errors in zip(signs, call_as_haswell(programs, int8_errors, cases), strict=True):
        assert all(error < 0.02 for error in errors.values()), (case, errors)


def test_an_int8_export_does_not_saturate(programs):
    plan, weights = compiled([*convolutions(), nn.Linear(128, 16)], (32, 6, 6))
    x = np.ones((BATCH, 32, 6, 6), np.float32)
    exports = [export_model(plan, equal_weights(weights, sign), {}) for sign in (1, -1)]
    cases = [(quantize_model(exported, [x]), {"x": x}) for exported in exports]
    positive, negative = call_as_haswell(programs, run_graph, cases)
    np.testing.assert_allclose([positive, -negative], 1, atol=0.02)
