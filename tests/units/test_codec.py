import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fedling.codec.decode import added, decode, from_numbers, model_digest, size_limit, zeros
from fedling.codec.encode import Hint, encode, encode_exactly, least_bytes, usual_bytes
from fedling.codec.first_model import encode_first_model
from fedling.codec.format import MAX_RANK, Numbers, code_of, step_of
from fedling.codec.integers import MAX_DIGITS, pack_integers, unpack_integers
from fedling.errors import FormatError
from fedling.plan.format import TensorSpec

SPECS = (
    TensorSpec("w", (64, 8, 5, 5), "float32", "weight"),
    TensorSpec("b", (64,), "float32", "weight"),
    TensorSpec("var", (64,), "float32", "variance"),
    TensorSpec("count", (), "int64", "counter"),
)

shapes = st.lists(st.integers(1, 130), max_size=2).map(tuple)


def draw(specs, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    return {s.name: np.asarray(scale * rng.normal(size=s.shape)).astype(s.dtype) for s in specs}


@given(
    st.lists(shapes, min_size=1, max_size=4),
    st.sampled_from([0, 1e-35, 1e-24, 1e-6, 1, 1e12]),
    st.integers(0, 16).map(lambda power: 2**power),
)
def test_the_payload_fits_and_with_the_residual_makes_the_delta(all_shapes, scale, spare_bytes):
    specs = [TensorSpec(f"t{i}", shape, "float32", "weight") for i, shape in enumerate(all_shapes)]
    delta, limit = draw(specs, scale=scale), least_bytes(specs) + spare_bytes
    payload, residual = encode(delta, specs, limit)
    whole = added(added(zeros(specs), decode(payload, specs)), residual)
    assert len(payload) <= min(limit, size_limit(specs))
    for name, tensor in delta.items():
        assert whole[name].dtype == np.float32
        np.testing.assert_allclose(whole[name], tensor, rtol=0, atol=1e-5 * scale)
        # Error feedback is stable only if coding never adds error.
        assert np.linalg.norm(np.float64(residual[name])) <= np.linalg.norm(np.float64(tensor))


def test_error_feedback_delivers_everything_in_the_end():
    wanted = draw(SPECS[:2])
    received, residual = zeros(SPECS[:2]), wanted
    for _ in range(60):
        payload, residual = encode(residual, SPECS[:2], 600)
        received = added(received, decode(payload, SPECS[:2]))
    for name, tensor in wanted.items():
        np.testing.assert_allclose(received[name], tensor, atol=0.01)


def low_rank(rng):
    return rng.normal(size=(128, 3)) @ rng.normal(size=(3, 3000))


def few_rows(rng):
    return rng.normal(size=(3000, 128)) * (np.arange(3000) % 100 == 0)[:, None]


def few_values(rng):
    return rng.normal(size=(600, 600)) * (rng.random((600, 600)) < 0.003)


def few_entries(rng):
    return np.bincount(rng.integers(100_000, size=5), minlength=100_000)[:, None]


@pytest.mark.parametrize("structure", [low_rank, few_rows, few_values, few_entries])
def test_a_delta_with_structure_is_small_and_close(structure):
    delta = structure(np.random.default_rng(0)).astype(np.float32)
    specs = [TensorSpec("w", delta.shape, "float32", "weight")]
    payload, residual = encode({"w": delta}, specs, usual_bytes(specs))
    assert len(payload) < delta.nbytes / 300
    assert np.linalg.norm(residual["w"]) < 0.2 * np.linalg.norm(delta)


def test_a_small_model_loses_next_to_nothing():
    specs = [TensorSpec(f"t{i}", (30, 100), "float32", "weight") for i in range(3)]
    delta = {name: t * 100.0**-i for i, (name, t) in enumerate(draw(specs).items())}
    _, residual = encode(delta, specs, usual_bytes(specs))
    assert all(np.linalg.norm(residual[n]) < 0.1 * np.linalg.norm(delta[n]) for n in delta)


@given(st.integers(0, 2**32), st.integers(1, 18))
def test_factors_multiply_as_integers_would(seed, digits):
    """Integer sums are the same on every CPU, so equality with them is bit-exactness."""
    rng = np.random.default_rng(seed)
    left, right = (rng.integers(-(2**digits), 2**digits, (MAX_RANK, n)) for n in (9, 33))
    head = rng.integers(1, 256, 1 + MAX_RANK)
    numbers = Numbers(MAX_RANK, head, np.concatenate([left, right], None))
    decoded = from_numbers(numbers, TensorSpec("w", (9, 33), "float32", "weight"))
    exact = ((left.T * head[1:]) @ right).astype(np.float32) * np.float32(step_of(int(head[0])))
    assert np.array_equal(decoded, exact)


@given(st.floats(1e-35, 1e35))
def test_a_step_is_coded_to_within_a_sixteenth(step):
    assert step_of(code_of(step)) == pytest.approx(step, rel=1 / 16, abs=0)


@given(st.integers(0, 2000), st.floats(-2, 8), st.integers(0, 2**32))
def test_integers_come_back_as_they_were(count, power, seed):
    heavy_tailed = np.random.default_rng(seed).standard_cauchy(count) * 10**power
    values = np.clip(heavy_tailed, 1 - 2**MAX_DIGITS, 2**MAX_DIGITS - 1).astype(np.int32)
    assert np.array_equal(unpack_integers(pack_integers(values), count), values)


@pytest.mark.parametrize("spread", [0.15, 0.4, 2, 50])
def test_integers_take_little_more_than_their_entropy(spread):
    values = np.rint(np.random.default_rng(0).laplace(0, spread, 50_000)).astype(np.int32)
    counts = np.unique(values, return_counts=True)[1]
    assert 8 * len(pack_integers(values)) < -1.08 * counts @ np.log2(counts / len(values))


def test_statistics_never_overshoot_and_other_buffers_are_exact():
    specs = (*SPECS, TensorSpec("seen", (3,), "float32", "buffer"))
    delta = draw(specs, scale=100)
    delta["var"] *= np.logspace(-20, 20, 64, dtype=np.float32)
    decoded = decode(encode(delta, specs, usual_bytes(specs))[0], specs)
    shares = decoded["var"] / delta["var"]
    assert 7 / 8 <= shares.min() <= shares.max() <= 1
    assert (decoded["count"].shape, decoded["count"].dtype) == ((), np.int64)
    assert all(np.array_equal(decoded[name], delta[name]) for name in ("count", "seen"))


def test_a_snapshot_gives_the_same_digest():
    model = added(zeros(SPECS), decode(encode_first_model(draw(SPECS), SPECS), SPECS))
    copy = added(zeros(SPECS), decode(encode_exactly(model, SPECS), SPECS))
    assert model_digest(copy) == model_digest(model) != model_digest(zeros(SPECS))


def test_a_bomb_is_refused_unopened():
    with pytest.raises(FormatError, match="oversized"):
        decode(zstandard.compress(bytes(50_000_000)), SPECS)


@given(st.data())
def test_a_damaged_payload_is_refused_or_has_the_right_shapes(data):
    inner = bytearray(zstandard.decompress(encode(draw(SPECS), SPECS, 600)[0]))
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, 24) | st.integers(0, len(inner)))
        inner[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    try:
        decoded = decode(zstandard.compress(bytes(inner)), SPECS)
    except FormatError:
        return
    assert all(decoded[s.name].shape == s.shape for s in SPECS if s.name in decoded)


@pytest.mark.parametrize("limit", [300, 1000, 10_000])
@pytest.mark.parametrize("shape", [(64, 200), (300, 300), (40_000,)])
def test_noise_uses_the_bytes_that_it_is_given(shape, limit):
    specs = [TensorSpec("w", shape, "float32", "weight")]
    assert 0.6 * limit < len(encode(draw(specs), specs, limit)[0]) <= limit


@given(st.floats(-8, 1), st.floats(0.9, 1.1))
def test_no_hint_loses_a_delta_whose_finest_form_nearly_fits(power, share):
    specs = [TensorSpec("w", (20, 30), "float32", "weight")]
    delta = {"w": np.random.default_rng(0).standard_normal((20, 30), np.float32)}
    limit_bytes = round(share * len(encode(delta, specs, 10_000)[0]))
    payload, residual = encode(delta, specs, limit_bytes, Hint(10**power))
    assert len(payload) <= limit_bytes
    assert np.linalg.norm(residual["w"]) < 0.2 * np.linalg.norm(delta["w"])
