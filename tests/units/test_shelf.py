"""The cache of prepared data, and the samples that are drawn from it."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import dataset, everything, job_of, plan_for, write_log
from support.jobs import points

from fedling.data import arrays
from fedling.data.blocks import DataError
from fedling.data.census import scaling_of, take_census
from fedling.data.dataset import Dataset
from fedling.data.scaling import unscaled
from fedling.data.shelf import Shelf, stock_of
from fedling.data.sources import Source

JOB = job_of(holdout=0)


def write(folder, name, *numbers):
    folder.mkdir(exist_ok=True)
    np.savez(folder / f"{name}.npz", x=np.array(numbers, float)[:, None], y=[0] * len(numbers))


def numbers(tmp_path):
    stock = Shelf(tmp_path / "cache", Source(tmp_path / "data")).stock(JOB.spec)
    return sorted(everything(Dataset(stock, plan_for(stock, JOB)).train).x[:, 0])


def test_only_new_and_changed_files_are_read(tmp_path, monkeypatch):
    read, real, data = [], arrays.read_arrays, tmp_path / "data"
    monkeypatch.setattr(arrays, "read_arrays", lambda f, r: read.append(f.stem) or real(f, r))
    write(data, "a", 1, 2, 3, 4)
    write(data, "b", 5)
    assert numbers(tmp_path) == numbers(tmp_path) == [1, 2, 3, 4, 5]
    write(data, "c", 6)
    write(data, "b", 7, 8)
    assert numbers(tmp_path) == [1, 2, 3, 4, 6, 7, 8]
    (data / "c.npz").unlink()
    assert (numbers(tmp_path), read) == ([1, 2, 3, 4, 7, 8], ["a", "b", "b", "c"])


def test_a_file_that_keeps_changing_does_not_grow_the_cache(tmp_path):
    write(tmp_path / "data", "a", *range(100))
    for turn in range(30):
        write(tmp_path / "data", "b", *range(50 + turn))
        assert len(numbers(tmp_path)) == 150 + turn
    assert (tmp_path / "cache/x").stat().st_size < 3 * 180 * 4


@pytest.mark.parametrize("part", ["index", "x", "marks"])
@pytest.mark.parametrize("damage", [lambda old: old[:-3], lambda old: old + b"torn", lambda _: b""])
def test_a_damaged_cache_is_made_again(tmp_path, part, damage):
    write(tmp_path / "data", "a", 1, 2)
    numbers(tmp_path)
    (file := tmp_path / "cache" / part).write_bytes(damage(file.read_bytes()))
    write(tmp_path / "data", "b", 3)
    assert numbers(tmp_path) == [1, 2, 3]


def test_a_bad_file_is_passed_over_with_its_cause_while_most_are_good(tmp_path):
    write(tmp_path / "data", "a", 1)
    np.savez(tmp_path / "data/b.npz", x=np.ones((10**6, 1)), y=[0] * (10**6 - 1) + [0.5])
    write(tmp_path / "data", "c", 3)
    assert numbers(tmp_path) == [1, 3]
    ((what, count),) = (
        Shelf(tmp_path / "cache", Source(tmp_path / "data")).stock(JOB.spec).skipped.items()
    )
    assert ("b.npz: y holds fractions" in what, count) == (True, 1)
    (tmp_path / "data/c.npz").write_bytes(b"PK, and then the power failed")
    with pytest.raises(DataError, match="fractions"):
        numbers(tmp_path)
    write(tmp_path / "data", "b", 2)
    assert numbers(tmp_path) == [1, 2]


FLAT = """
import re, resource, sys, numpy as np
from pathlib import Path
from support.data import dataset
def mib(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
resource.setrlimit(resource.RLIMIT_DATA, ((mib("VmData") + 30) * 2**20,) * 2)
before, data = mib("VmHWM"), dataset(Path(sys.argv[1]))
draws = np.random.default_rng(0).integers(len(data.train), size=(500, 32))
total = sum(data.train[rows].x.sum() for rows in draws)
print(len(data.train) + len(data.held), round(total), mib("VmHWM") - before)
"""


def test_data_ten_times_the_memory_is_read_and_drawn_in_flat_memory(tmp_path, request):
    x = np.broadcast_to(np.uint8(255), (300_000, 1000))
    np.savez_compressed(tmp_path / "large.npz", x=x, y=np.zeros(len(x), int))
    command = sys.executable, "-c", FLAT, tmp_path / "large.npz"
    output = subprocess.check_output(command, cwd=request.config.rootpath / "tests")
    samples, total, grown_mib = map(int, output.split())
    assert (samples, total) == (300_000, 500 * 32 * 1000)
    assert grown_mib < 60


def rows_of(samples):
    """The feature `row` numbers the rows."""
    batch, schema = everything(samples), samples.data.plan.schema
    windows = np.rint(batch.x[..., 0] * schema.inputs.std[0] + schema.inputs.mean[0])
    return windows.astype(int), np.rint(unscaled(batch.y, schema.targets)[:, 0]).astype(int) if len(
        samples
    ) else []


@given(
    st.lists(st.integers(60, 150), min_size=1, max_size=7),
    st.integers(2, 8),
    st.integers(1, 4),
    st.integers(0, 3),
)
def test_windows_keep_to_a_series_and_held_out_rows_are_never_trained_on(
    tmp_path_factory, lengths, window, stride, horizon
):
    group, place = (
        np.repeat(range(len(lengths)), lengths),
        np.concatenate([range(n) for n in lengths]),
    )
    row, late = np.arange(len(group)), place >= 40
    columns = {"unit": group, "t": place + 100 * late, "row": row, "target": row}
    file = write_log(tmp_path_factory.mktemp("log") / "log.csv", columns)
    keys = {"format": "table", "label": "target", "features": "row", "time": "t", "group": "unit"}
    keys |= {"window": window, "stride": stride, "horizon": horizon}
    windows, targets = rows_of(dataset(file, "regression", holdout=0, **keys).train)
    stretches = [row[(group == g) & (late == side)] for g in range(len(lengths)) for side in (0, 1)]
    starts = [
        first for rows in stretches for first in rows[: len(rows) - window - horizon + 1 : stride]
    ]
    assert windows.tolist() == [list(range(first, first + window)) for first in starts]
    assert (targets == windows[:, -1] + horizon).all()

    data = dataset(file, "regression", **keys)
    train, held = (
        np.append(*rows_of(side)) if len(side) else [] for side in (data.train, data.held)
    )
    assert not set(train) & set(held)
    if len(lengths) >= 5:
        assert not set(group[train]) & set(group[list(held)])
    else:
        assert all(max(train[group[train] == group[r]]) < r for r in held)


def test_held_out_samples_stay_out_as_data_arrives(tmp_path):
    x, y = points(600, seed=0).values()
    trained = set()
    for count in (50, 200, 600):
        np.savez(tmp_path / f"renamed-{count}.npz", x=x[:count], y=y[:count])
        data = dataset(tmp_path / f"renamed-{count}.npz")
        trained |= set(everything(data.train).x[:, 0])
        assert len(data.held) == pytest.approx(count / 10, abs=2)
        assert not trained & set(everything(data.held).x[:, 0])


def test_the_fleets_statistics_are_those_of_the_pooled_rows(tmp_path):
    parts = [
        np.random.default_rng(n).normal(1000 * n, n, n * 20).astype(np.float32) for n in (1, 2, 3)
    ]
    spec, censuses = job_of(format="table", label="y", holdout=0).spec, []
    for index, part in enumerate([*parts, parts[0][:3]]):
        file = write_log(
            tmp_path / f"{index}.csv", {"a": part, "b": part * 0 + 0.1, "y": ["on"] * len(part)}
        )
        censuses.append(take_census(stock_of(Source(file), spec), b""))
    scaling, pooled = scaling_of((census.inputs for census in censuses), 2), np.concatenate(parts)
    assert censuses[-1].inputs is None  # Three rows are too few to share.
    assert scaling.mean == pytest.approx((pooled.mean(), 0.1))
    assert scaling.std == pytest.approx((pooled.std(), 1))


def test_a_sensors_error_code_spoils_neither_the_scaling_nor_a_batch(tmp_path):
    heat, level = np.random.default_rng(0).normal(20, 2, (2, 900))
    heat[100], level[200] = 65535, -9999
    file = write_log(tmp_path / "log.csv", {"heat": heat, "level": level})
    data = dataset(file, "regression", format="table", label="level", holdout=0)
    schema, batch = data.plan.schema, everything(data.train)
    assert (*schema.inputs.std, *schema.targets.std) == pytest.approx((2, 2), rel=0.1)
    assert (batch.x.max(), abs(batch.y).max() < 5, list(data.skipped.values())) == (30, True, [1])


def test_measured_values_are_not_sent_as_classes(tmp_path):
    file = write_log(tmp_path / "log.csv", {"a": range(8), "y": np.arange(8) + 0.25})
    with pytest.raises(DataError, match="set task: regression"):
        dataset(file, format="table", label="y")
