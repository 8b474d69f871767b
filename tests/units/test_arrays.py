import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import dataset, everything
from support.jobs import points

from edge_agent.training import MAX_SHUFFLED, batches
from fedling.data.blocks import DataError
from fedling.errors import FedlingError
from fleet_lab.split import split_rows

X, Y = points(10, seed=0).values()


def read(path, **options):
    return everything(dataset(path, holdout=0, **options).train)


@pytest.mark.parametrize(("dtype", "expected"), [("u1", 0.2), ("i2", 51), ("f8", 51), ("f2", 51)])
def test_only_uint8_is_scaled(tmp_path, dtype, expected):
    np.savez(tmp_path / "a.npz", x=np.full((2, 24), 51, dtype), y=Y[:2])
    assert read(tmp_path).x == pytest.approx(expected)


def test_a_folder_is_read_as_people_fill_it(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", X=X[:3], Y=Y[:3, None].astype(float))
    np.savez(tmp_path / "b.npz", x=X[3:6].astype(">f8"), y=Y[3:6, None].astype(np.uint8))
    np.save(tmp_path / "c_X.npy", np.asfortranarray(X[6:]))
    np.save(tmp_path / "c_y.npy", Y[6:])
    np.savez(tmp_path / "empty.npz", x=[], y=[])
    (tmp_path / "._a.npz").write_bytes(b"a resource fork")
    batch = read(tmp_path)
    assert np.array_equal(batch.x, X)
    assert batch.y.tolist() == Y.tolist()


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_images_find_their_labels_and_gain_a_channel(tmp_path, suffix):
    pixels, pack = np.arange(60, dtype=np.uint8), gzip.compress if suffix else bytes
    for stem, labels in (("train", [2, 0, 1]), ("t10k", [1, 1, 1])):
        images = struct.pack(">4I", 0x803, 3, 4, 5) + pixels.tobytes()
        (tmp_path / f"{stem}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        content = struct.pack(">2I3B", 0x801, 3, *labels)
        (tmp_path / f"{stem}-labels-idx1-ubyte{suffix}").write_bytes(pack(content))
    batch = read(tmp_path / f"train-images-idx3-ubyte{suffix}")
    assert np.array_equal(batch.x, pixels.reshape(3, 1, 4, 5) / np.float32(255))
    assert batch.y.tolist() == [2, 0, 1]


def test_text_labels_name_classes_and_gaps_are_counted(tmp_path):
    x, y = X[:5].copy(), ["Walk", "run ", "walk", "", "run"]
    x[4, 3] = np.nan
    np.savez(tmp_path / "a.npz", x=x, y=y)
    data = dataset(tmp_path, holdout=0)
    assert (data.plan.schema.classes, everything(data.train).y.tolist()) == (
        ("run", "Walk"),
        [1, 0, 1],
    )
    assert data.skipped == {"samples with NaN or infinite values": 1, "samples without a label": 1}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "labels": Y}, "must hold arrays 'x' and 'y'"),
        ({"x": X, "y": Y[:5]}, "lengths must match"),
        ({"x": X * np.nan, "y": Y}, "no samples.*NaN"),
        ({"x": X, "y": Y + 0.5}, "fractions"),
        ({"x": X, "y": Y + 1}, "outside 0 to 2"),
        ({"x": X, "y": np.eye(3)[Y]}, "one-hot"),
        ({"x": X.astype(str), "y": Y}, "must hold numbers"),
        ({"x": X.astype(object), "y": Y}, "not a readable .npz"),
        ({"x": X[:0], "y": Y[:0]}, "no samples"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "data.npz")


def test_an_npy_file_needs_its_labels(tmp_path):
    np.save(tmp_path / "samples.npy", X)
    with pytest.raises(DataError, match="no labels beside it"):
        read(tmp_path)


def test_scaled_and_unscaled_files_are_never_joined(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "b.npz", x=np.ones_like(X, np.uint8), y=Y)
    with pytest.raises(DataError, match="uint8"):
        read(tmp_path)


@given(st.data())
def test_a_damaged_file_is_refused_or_intact(tmp_path_factory, data):
    np.savez_compressed(path := tmp_path_factory.getbasetemp() / "damaged.npz", x=X, y=Y)
    content = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    content[at] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[:at] if data.draw(st.booleans()) else content)
    try:
        assert np.array_equal(read(path).x, X)
    except DataError as error:
        assert str(path) in str(error)


@given(st.integers(1, 50) | st.just(MAX_SHUFFLED + 1), st.integers(1, 20), st.integers(0, 30))
def test_a_resumed_task_takes_the_same_batches(samples, batch_size, step):
    unbroken = batches(samples, batch_size, 7, 0)
    expected = [next(unbroken).tolist() for _ in range(step + 3)][step:]
    resumed = batches(samples, batch_size, 7, step)
    assert [next(resumed).tolist() for _ in range(3)] == expected


@given(st.integers(2, 40), st.sampled_from(["iid", "dirichlet:0.01", "dirichlet:5", "classes:2"]))
def test_a_split_deals_every_row_once(devices, split):
    parts = split_rows(points(200, seed=0)["y"], devices, split, seed=devices)
    assert sorted(np.concatenate(parts)) == list(range(200))
    assert len(parts) == devices
    assert all(len(part) for part in parts)


def test_a_class_split_gives_each_device_that_many_classes():
    y = points(200, seed=0)["y"]
    assert [len(set(y[rows])) for rows in split_rows(y, 6, "classes:2", 0)] == [2] * 6
    for wrong in ("classes:1", "classes:4", "dirichlet:0,5", "dirichlet", "random"):
        with pytest.raises(FedlingError):
            split_rows(y, 2, wrong, 0)
