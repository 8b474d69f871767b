"""Compares the libraries that could read tables, and times `read_table` against pandas.

    python benchmarks/table_readers.py [readers] [timing] [--megabytes 2] [--turns 5]

readers  Each library that is installed reads the larger log in a fresh process that has loaded
         numpy, on a worker thread, in pieces and with one thread where it offers that. Memory is
         the most that the import and the reading add, sampled every millisecond. Then each is
         given four untidy files, with the options that describe them, and must return the three
         good rows of each. pandas and pyarrow are hidden from each other, since each loads the
         other if it can. DuckDB returns the file whole.
timing   `read_table` and the obvious pandas script take turns on the same files in one process.
         The figure is the least CPU time of any turn, without imports. The script only parses;
         `read_table` also orders the rows and finds gaps when there is a time column.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from fedling.data.blocks import Reading
from fedling.data.spec import DataSpec

SENSORS = [f"s{i}" for i in range(8)]
ROWS_PER_MEGABYTE, PIECE_ROWS, SMALL_FILES, SMALL_ROWS = 11_000, 12_000, 500, 100
UNTIDY = {
    "decimal comma": ("a;b\n1,5;2\n1,5;2\n1,5;2\n", ";"),
    "runs of spaces": ("a b\n1.5  2 \n 1.5 2\n1.5   2  \n", " "),
    "short row": ("a,b\n1.5,2\n1.5\n1.5,2\n1.5,2\n", ","),
    "long row": ("a,b\n1.5,2\n1.5,21.5,2\n1.5,2\n1.5,2\n", ","),
}


def write_log(file: Path, rows: int, stamp: str | None, separator: str = ",") -> Path:
    random = np.random.default_rng(0)
    times = (np.datetime64("2024-01-20T00:00:00") + np.arange(rows)).tolist()
    labels = random.choice(["walking", "sitting", "running"], rows)
    with file.open("w") as out:
        print(*["time"] * bool(stamp), *SENSORS, "label", sep=separator, file=out)
        for at, row, label in zip(times, random.normal(0, 9, (rows, 8)), labels, strict=True):
            cells = [f"{at:{stamp}}"] * bool(stamp) + [f"{value:.4f}" for value in row]
            print(separator.join([*cells, label]), file=out)
    return file


def with_pandas(file: Path, separator: str) -> Iterator[Any]:
    import pandas as pd

    options = {"sep": separator.replace(" ", r"\s+"), "decimal": "," if separator == ";" else "."}
    for frame in pd.read_csv(file, chunksize=PIECE_ROWS, on_bad_lines="skip", **options):
        yield frame.dropna().iloc[:, 0].to_numpy()


def with_pyarrow(file: Path, separator: str) -> Iterator[Any]:
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    from pyarrow import BufferReader, csv

    with file.open("rb") as stream:
        header = stream.readline()
        while text := stream.read(2**20) + stream.readline():
            yield csv.read_csv(
                BufferReader(header + text),
                csv.ReadOptions(use_threads=False),
                csv.ParseOptions(delimiter=separator, invalid_row_handler=lambda _: "skip"),
                csv.ConvertOptions(decimal_point="," if separator == ";" else "."),
            )[0].to_numpy()


def with_polars(file: Path, separator: str) -> Iterator[Any]:
    os.environ["POLARS_MAX_THREADS"] = "1"
    import polars as pl

    scan = pl.scan_csv(file, separator=separator, decimal_comma=separator == ";")
    for frame in scan.drop_nulls().collect_batches(chunk_size=PIECE_ROWS):
        yield frame[:, 0].to_numpy()


def with_duckdb(file: Path, separator: str) -> Iterator[Any]:
    import duckdb

    connection = duckdb.connect(config={"threads": 1})
    mark = "," if separator == ";" else "."
    query = "from read_csv(?, sep = ?, decimal_separator = ?, ignore_errors = true)"
    yield next(iter(connection.execute(query, [str(file), separator, mark]).fetchnumpy().values()))


def with_numpy(file: Path, separator: str) -> Iterator[Any]:
    with file.open() as stream:
        names = stream.readline().strip().split(separator)
        kinds = [(name, "O" if name == "label" else "f4") for name in names]
        while lines := list(islice(stream, PIECE_ROWS)):
            yield np.loadtxt(lines, kinds, delimiter=separator.strip() or None)[names[0]]


def with_fedling(file: Path, separator: str = "", timed: bool = False) -> Iterator[Any]:
    from fedling.data.table.read import read_table

    spec = DataSpec(format="table", label=-1, time="time" if timed else ())
    return (block.x[:, 0] for block in read_table(file, Reading(spec)))


def with_fedling_in_order(file: Path, separator: str) -> Iterator[Any]:
    return with_fedling(file, timed=file.stem == "timed")


READERS: dict[str, Callable[[Path, str], Iterator[Any]]] = {
    "pandas": with_pandas,
    "pyarrow": with_pyarrow,
    "polars": with_polars,
    "duckdb": with_duckdb,
    "numpy": with_numpy,
    "fedling": with_fedling,
    "fedling with times": with_fedling_in_order,
}


class Hide:
    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(self, name: str, *_: object) -> None:
        if name == self._package:
            raise ModuleNotFoundError(name)


def measure(name: str, log: Path) -> str:
    sys.meta_path.insert(0, Hide("pyarrow" if name == "pandas" else "pandas"))
    read, process = READERS[name], psutil.Process()

    def use() -> Any:
        memory = process.memory_info()
        return np.array([memory.rss / 2**20, memory.data / 2**20, process.num_threads()])

    with ThreadPoolExecutor(1) as worker:
        worker.submit(int).result()
        before = most = use()
        reading = worker.submit(lambda: deque(read(log, ","), 0))
        while not reading.done():
            most = np.maximum(most, use())
            time.sleep(0.001)
        reading.result()
    rss, data, threads = most - before
    seconds = min(cpu_s(lambda: deque(read(log, ","), 0)) for _ in range(2))
    failed = []
    for kind, (text, separator) in UNTIDY.items():
        (file := log.with_name("untidy.csv")).write_text(text)
        try:
            right = np.concatenate(list(read(file, separator))).tolist() == [1.5] * 3
        except Exception:
            right = False
        failed += [kind] * (not right)
    figures = f"{seconds:.3f} | {rss:.0f} | {data:.0f} | {threads:.0f}"
    return f"| {name} | {figures} | {', '.join(failed) or 'none'} |"


def cpu_s(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def compare_readers(folder: Path, rows: int) -> None:
    plain = write_log(folder / "plain.csv", rows, None)
    timed = write_log(folder / "timed.csv", rows, "%Y-%m-%d %H:%M:%S")
    print("| Reader | CPU s | RSS MiB | Data MiB | Threads | Untidy files not read |")
    print("|---" * 6 + "|")
    for name in (name for name in READERS if find_spec(name.split()[0])):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(measure, name, timed if "times" in name else plain).result())


def race(title: str, files: list[Path], stamp: str | None, separator: str, turns: int) -> None:
    import pandas as pd

    def script() -> None:
        for file in files:
            frame = pd.read_csv(file, sep=separator.replace(" ", r"\s+"))
            if stamp:
                frame["time"] = pd.to_datetime(frame["time"], dayfirst=stamp.startswith("%d"))
            frame.dropna()[SENSORS].to_numpy(np.float32)

    def ours() -> None:
        for file in files:
            deque(with_fedling(file, timed=bool(stamp)), 0)

    theirs_s, ours_s = np.min([(cpu_s(script), cpu_s(ours)) for _ in range(turns)], axis=0)
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    print(
        f"| {title} | {megabytes:.1f} | {theirs_s:.3f} | {ours_s:.3f} | {ours_s / theirs_s:.2f} |"
    )


def compare_times(folder: Path, rows: int, turns: int) -> None:
    print("| Input | MB | pandas s | read_table s | Ratio |\n" + "|---" * 5 + "|")
    for title, stamp, separator in (
        ("no time", None, ","),
        ("ISO times", "%Y-%m-%d %H:%M:%S", ","),
        ("day-first times", "%d/%m/%Y %H:%M:%S", ","),
        ("spaces, no time", None, " "),
    ):
        for size in (rows, 10 * rows):
            log = write_log(folder / "log.csv", size, stamp, separator)
            race(title, [log], stamp, separator, turns)
        small = write_log(folder / "small.csv", SMALL_ROWS, stamp, separator)
        race(f"{title}, {SMALL_FILES} small files", [small] * SMALL_FILES, stamp, separator, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["readers", "timing"])
    parser.add_argument("--megabytes", type=float, default=2)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    rows = int(options.megabytes * ROWS_PER_MEGABYTE)
    with tempfile.TemporaryDirectory() as folder:
        if "readers" in options.parts:
            compare_readers(Path(folder), 10 * rows)
        if "timing" in options.parts:
            compare_times(Path(folder), rows, options.turns)


if __name__ == "__main__":
    main()
