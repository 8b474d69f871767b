"""The parts of the remedies, and of the lab's skewed fleets."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import COLOURS, job_of, write_log, write_photos, write_tones

from coordinator.aggregate import Mean, Mix
from coordinator.optimizer import Optimizer
from fedling.data.augment import augmented
from fedling.data.diffusion import generate
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.data.spec import DataSpec
from fedling.errors import FedlingError
from fedling.plan.remedies import Augment
from fleet_lab.dealing import Dealer
from fleet_lab.split import split_rows
from fleet_lab.spoiling import spoilings


def step(optimizer, kind, change, momentum=0.0, rate=1.0):
    mean = Mean({"w": np.float32(change)}, {}, {"w": 2.0})
    return optimizer.step(mean, Mix({}, momentum, optimizer=kind, rate=rate))["w"]


@given(st.integers(2, 30), st.integers(2, 30), st.floats(-12, 3))
def test_spectral_steps_even_out_singular_values(rows, columns, power):
    change = np.random.default_rng(rows).normal(size=(rows, columns)) * 10**power
    left, values, right = np.linalg.svd(change, full_matrices=False)
    evened = left * (values / (values + values[0] / 100)) @ right
    expected = 3 * evened / np.linalg.norm(evened)
    np.testing.assert_allclose(step(Optimizer(), "spectral", change, rate=1.5), expected, atol=5e-3)


def test_a_matrix_of_low_rank_or_none_gains_no_direction():
    assert not step(Optimizer(), "spectral", np.zeros((40, 50))).any()
    change = np.outer(np.arange(40), np.ones(50))
    expected = 2 * change / np.linalg.norm(change)
    np.testing.assert_allclose(step(Optimizer(), "spectral", change), expected, atol=1e-4)


def test_adam_steps_by_each_weights_own_scale():
    optimizer = Optimizer()
    assert step(optimizer, "adam", [1, -0.1], 0.5, 0.01) == pytest.approx(
        [0.01 / 1.001, -0.001 / 0.101]
    )
    square = 0.99 + 0.01 * 9
    assert step(optimizer, "adam", [3, -0.1], 0.5, 0.01)[0] == pytest.approx(
        0.035 / (square**0.5 + 0.001)
    )


@pytest.mark.parametrize(
    ("augment", "window", "places"),
    [
        (Augment(), None, {(2, 1)}),
        (Augment(flip=True), None, {(2, 1), (2, 4)}),
        (Augment(shift=1), None, {(2, 0), (2, 1), (2, 2)}),
        (Augment(shift=1), 5, {(1, 1), (2, 1), (3, 1)}),
        (Augment(crop=1), None, {(row, column) for row in (1, 2, 3) for column in (0, 1, 2)}),
    ],
)
def test_where_augmenting_moves_a_point(augment, window, places):
    (x := np.zeros((200, 5, 6), np.float32))[:, 2, 1] = 1
    varied = augmented(x, augment, DataSpec(window=window), np.random.default_rng(0))
    assert (varied.sum((1, 2)) == 1).all()
    assert set(map(tuple, np.argwhere(varied)[:, 1:])) == places


def test_a_perfect_denoiser_gives_each_class_its_distribution():
    def denoise(rows):
        noisy, angle, mean = rows[:, :1], rows[:, 1:2] * np.pi / 2, 5 * rows[:, 3:]
        return mean + np.cos(angle) * (noisy - np.cos(angle) * mean)

    labels = np.arange(4000) % 2
    made = generate(denoise, labels, 2, 1, np.random.default_rng(0)).reshape(-1, 2)
    assert made.mean(0) == pytest.approx([0, 5], abs=0.1)
    assert made.std(0) == pytest.approx([1, 1], abs=0.15)


@given(st.integers(1, 10), st.sampled_from(["quantity:0.1", "features:0.5", "disjoint"]))
def test_every_row_is_dealt_once(devices, split):
    labels = np.arange(200) % 10
    hands = split_rows(labels, devices, split, devices)
    assert sorted(np.concatenate(hands)) == list(range(200))
    assert len(hands) == devices and all(map(len, hands))
    assert split != "disjoint" or sum(len(set(labels[rows])) for rows in hands) == 10


def write_arrays(folder):
    np.savez(folder / "a.npz", x=np.arange(1, 91, dtype=np.float32)[:, None], y=np.arange(90) % 3)


def write_table(folder):
    write_log(folder / "a.csv", {"v": np.arange(90) + 0.5, "k": ["on", "off", "idle"] * 30})


FORMATS = {
    "arrays": (write_arrays, {}),
    "table": (write_table, {"label": "k"}),
    "images": (lambda folder: write_photos(folder, COLOURS), {"size": 4}),
    "audio": (lambda folder: write_tones(folder / "clips", 8000), {"pattern": "{label}_*"}),
}


def dealt(folder, kind, split="iid", mislabel=(), mapping="shared"):
    """For each device, the label of each sample by its values."""
    (write, keys), hands = FORMATS[kind], []
    if not (source := folder / "source").exists():
        source.mkdir()
        write(source)
    spec = job_of(format=kind, **keys).spec
    for hand in Dealer(spoilings("abc", split, mislabel, mapping, 0), split, 0).hands(
        Source(source), spec
    ):
        stock = stock_of(Source(hand(Path(tempfile.mkdtemp(dir=folder)))), spec)
        rows = np.concatenate(list(stock.chunks()))
        labels = [(stock.names or range(3))[int(code)] for code in stock.y[rows].ravel()]
        hands.append(
            dict(zip((tuple(x.ravel().tolist()) for x in stock.x[rows]), labels, strict=True))
        )
    return hands


@pytest.mark.parametrize("kind", FORMATS)
def test_chosen_devices_get_one_wrong_label_for_each_class(tmp_path, kind):
    clean, spoiled = dealt(tmp_path, kind), dealt(tmp_path, kind, mislabel="bc")
    assert spoiled[0] == clean[0]
    swaps = {(clean[i][x], label) for i in (1, 2) for x, label in spoiled[i].items()}
    assert len(swaps) == len(dict(swaps)) == len({wrong for _, wrong in swaps}) == 3
    assert all(right != wrong for right, wrong in swaps)


def test_each_may_have_its_own_mapping():
    classes = np.arange(10)
    for mapping, count in (("shared", 1), ("own", 3)):
        each = spoilings("abc", "iid", "abc", mapping, 0)
        assert len({tuple(spoiling.labels(classes, classes)) for spoiling in each}) == count
    with pytest.raises(FedlingError, match="no emulated device 'x'"):
        spoilings("abc", "iid", "x", "own", 0)


@pytest.mark.parametrize("kind", ["arrays", "table", "images"])
def test_later_devices_get_weaker_inputs(tmp_path, kind):
    plain, weak = dealt(tmp_path, kind), dealt(tmp_path, kind, "features:0.8")
    gains = [np.mean(list(b)) / np.mean(list(a)) for a, b in zip(plain, weak, strict=True)]
    assert gains == pytest.approx([1, 0.6, 0.2], abs=0.01)
