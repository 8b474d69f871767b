"""Table files as people save them."""

import csv
import io
import subprocess
import sys
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedling.data.blocks import NO_LABEL, DataError, Reading, hash_of, tail_tickets
from fedling.data.spec import DataSpec
from fedling.data.table import order, series, skips, spool, text
from fedling.data.table.read import read_table


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")

    def read(content, labelled=True, **keys):
        file = folder / "log.csv"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        reading = Reading(DataSpec(format="table", **keys), labelled, folder)
        blocks = list(read_table(file, reading))
        found = SimpleNamespace(blocks=len(blocks), skipped=dict(reading.skipped))
        for name in ("x", "y", "lines", "depth", "groups", "tickets"):
            parts = [getattr(block, name) for block in blocks]
            is_given = parts and parts[0] is not None
            setattr(found, name, np.concatenate(parts).tolist() if is_given else None)
        if blocks:
            found.columns, found.names = blocks[0].columns, blocks[-1].names
            assert all(b.x.dtype == np.float32 and b.columns == found.columns for b in blocks)
            if found.names is not None:
                found.y = [None if code == NO_LABEL else found.names[code] for code in found.y]
        return found

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_BYTES", 50)
    monkeypatch.setattr(spool, "BLOCK_BYTES", 40)
    monkeypatch.setattr(order, "STEP_ROWS", 7)
    monkeypatch.setattr(series, "STEP_ROWS", 7)


def timed(times):
    return "t,a\n" + "".join(f"{time},{i}\n" for i, time in enumerate(times))


def first_column(found):
    return [row[0] for row in found.x]


@pytest.mark.parametrize(
    "content",
    [
        "a,b,kind\n1.5,2,up\n-3,1000,down\n",
        "a,b,kind\n1.5,2,up\n-3,1000,down",
        "a,b,kind\r1.5,2,up\r-3,1000,down\r",
        "\ufeffsep=;\r\n Kind ;B;A\r\nup;2;1,5\r\n;;\r\n\r\ndown;1.000;-3\r\n",
        'Pump log,,\nRate,100,\n\na,b,kind\nm/s,[V],\n1.5,2,up\n# note\n-3,"1,000",down\n',
        "My pump log\na b kind\n  1.5 \t 2 up  \n-3   1e3 down  \n",
        "a b kind\n1,5 2,0 up\n-3,0 1000,0 down\n",
        "# made by a logger\n# a b kind\n1.5 2 up\n-3 1000 down\n",
        "# note\n" * 200 + "# a,b,kind\n1.5,2,up\n-3,1000,down\n",
        ",a,b,kind\n0,1.5,2,up\n1,-3,1000,down\n",
        '"a" "b" "kind"\n"1" 1.5 2 "up"\n"2" -3 1000 "down"\n',
        "kind,a,b\nup,1.5,2\n#up,7,7\ndown,-3,1000\n",
        "a,b,kind\n1.5,2,up,\n-3,1000,down,\n",
        "a,b,kind,\n1.5,2,up\n-3,1000,down\n",
        "a,b,kind\n1.5,2,up\n\ufeffA,b,kind\n(3),1000,down\n",
        'a, b, kind\n1.5 , 2, "up"\n\N{MINUS SIGN}3, +1000, "down"\n',
        'a\tb\tkind\tnote\n1.5\t2\tup\t\n-3\t1000\tdown\t5" disk\n',
        'a,b,note,kind\n1.5,2,"two\nlines, here",up\n-3,1000,,down\n',
    ],
    ids=lambda content: repr(content)[:40],
)
def test_spellings_of_one_table(read, content):
    found = read(content, label="kind", ignore="note")
    assert (found.columns, found.x) == (("a", "b"), [[1.5, 2], [-3, 1000]])
    assert (found.y, found.skipped) == (["up", "down"], {})


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.integers(-(10**6), 10**6),
            st.integers(0, 5000),
            st.sampled_from(["up", "None", "lying down", 'a "b", c;']),
        ),
        min_size=1,
        max_size=12,
    ),
    separator=st.sampled_from(",;\t| "),
    comma=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    above=st.sampled_from(["", "\ufeff", "Exported log\n\n", "# a, b; c\n"]),
    places=st.permutations(range(4)),
    stamp=st.sampled_from(["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%s"]),
    ending=st.booleans(),
)
def test_dialects(read, rows, separator, comma, quoting, newline, above, places, stamp, ending):
    table = [["Time", "s10", "S2", "kind"]]
    for i, (a, b, kind) in enumerate(rows):
        at = datetime(2024, 1, 31, 23, 55) + timedelta(minutes=i)
        table.append([f"{at:{stamp}}", f"{a / 4:.2f}".replace(".", ".,"[comma]), b, kind])
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, quoting=quoting, lineterminator=newline)
    writer.writerows([row[place] for place in places] for row in table)
    content = above + out.getvalue()
    found = read(content if ending else content.rstrip(), label="kind", time="time")
    assert (found.columns, found.x) == (("s2", "s10"), [[b, a / 4] for a, b, _ in rows])
    assert (found.y, found.skipped) == ([kind for *_, kind in rows], {})
    assert found.depth == list(range(len(rows)))


def test_columns_can_be_passed_back(read):
    for content, label in (("Z,y, b  C\n1,2,3\n", "y"), ("3 2 1  \n", 1)):
        found = read(content, label=label)
        assert found.x == read(content, label=label, features=found.columns).x == [[3, 1]]
    assert read("a,b,c\n1,2,3\n", features=("C", 0, -2)).x == [[3, 1, 2]]
    assert read("400,410,kind\n1,.2,up\n3,.4,down\n", label="kind").columns == ("400", "410")


def test_labels(read):
    found = read("on,k\nYes, None\noff,\nTRUE,NA\n,gone\n0,1.0\n", label="k")
    assert (found.x, found.y) == ([[1], [0], [1], [0]], ["None", None, None, "1.0"])
    assert found.names == ("None", "1.0")
    assert found.skipped == {skips.UNLABELLED: 2, skips.MISSING_VALUE: 1}
    found = read("a,y,z\n1,2,3\n4,inf,6\n", label=("z", "y"), task="regression")
    np.testing.assert_equal(found.y, [[3, 2], [6, np.nan]])
    found = read("a,y\n1,2\n3,4\n", label="y", task="regression", horizon=1)
    assert (found.x, found.y) == ([[1, 2], [3, 4]], [[2], [4]])
    assert read("a\n1\n", task="anomaly").y is None


def test_bad_rows_are_counted_and_end_a_run(read, small_blocks):
    bad = ["nan,1", ",1", "1e99,1", "ERR,1", "1", "1,2,3", "1,\0\0\0", '1,"2']
    found = read("a,b\n" + "".join(f"1,2\n\n3,4\n{line}\n" for line in bad), window=2)
    assert (found.x, found.depth) == ([[1, 2], [3, 4]] * 8, [0, 1] * 8)
    assert found.lines[-2:] == [30, 32]
    counts = {skips.MISSING_VALUE: 3, skips.UNREADABLE: 1, skips.RAGGED: 2, skips.DAMAGED: 2}
    assert found.skipped == counts


@pytest.mark.parametrize(
    ("cells", "keys", "is_cut"),
    [
        ("23.0 23.4 2", {}, True),
        ("23.15 23.45 23.", {}, True),
        ("23.1 23.4 23", {}, False),
        ("23.0 23.4 23.5", {}, False),
        ("11 10 9", {}, False),
        ("1 2 -", {}, True),
        ("1 2 3" + "\0" * 200_000, {}, True),
        ("walking sit walk", {"label": "b"}, True),
        ("walking walk walk", {"label": "b"}, False),
        ("walking sit run", {"label": "b"}, False),
        ("12:00:01 12:00:02 12:00", {"time": "b"}, True),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_last_line_without_a_newline(read, cells, keys, is_cut):
    found = read("a,b" + "".join(f"\n1,{cell}" for cell in cells.split()), **keys)
    assert (len(found.x), found.skipped) == ((2, {skips.CUT_OFF: 1}) if is_cut else (3, {}))


def test_only_row_cut_off(read):
    found = read("t,a,kind\n2024-01", label="kind", time="t", ignore="note")
    assert (found.blocks, found.skipped) == (0, {skips.CUT_OFF: 1})


@pytest.mark.parametrize("content", ["", "\n\n", "a,b", "Log\na,b\n", "a,b\nm/s,%\n", "\0" * 99])
def test_no_rows(read, content):
    assert read(content, label="b").blocks == 0


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("a,site\n1,secret\n", {}, "column 'site' is not a number; list it under `ignore`"),
        ("secret,1\nsecret,2\n", {}, "column 0 .* is not a number"),
        ("secret,other\nsecret,more\n", {}, "no column of numbers"),
        ("NA,secret\n1,up\n2,down\n", {"label": "kind"}, "no header"),
        ("ERR,ERR,secret\n1,2,up\n2,3,down\n", {"label": "kind"}, "no header"),
        ("error,secret\n1,up\n2,down\n", {"label": "kind"}, "no header"),
        ("1,2,secret\n3,4,up\n5,6,up\n", {"label": "secret"}, "no header"),
        ("temp,kind\n1,up\n", {"label": "knid"}, "did you mean 'kind'"),
        ("a,A,b\n1,2,3\n", {}, "'a' twice"),
        ("a,b\n1,2\n", {"label": 2}, "asks for column 2"),
        ("a,b\n1,2\n", {"label": "a", "features": ("a", "b")}, "both the label and a feature"),
        ("a,b\n1,\n2,\n3,\n", {}, "column 'b' has no values"),
        ("a,b\n1,2\n3,4\nb,a\n5,6\n", {}, "line 4 has the columns in a new order"),
        ("a;b\n1,234;5\n", {}, "set `decimal`"),
        ("a\n1,5\n2,25\n", {}, "set `decimal`"),
        ("a;b\n1.234;5\n", {}, "set `decimal`"),
        (timed(["01/02/2024", "02/02/2024"]), {"time": "t"}, "set `dates`"),
        (timed(["secret"] * 3), {"time": "t"}, "column 't' is not a time"),
        (timed(range(1001)), {"label": "t"}, "task: regression"),
        ("a,b\n1,2\n".encode("utf-16"), {}, "not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "not UTF-8"),
        ("a\n" + "1" * 100_001, {}, "line 2 is over 100,000 bytes"),
        ("1," * 1001 + "\n", {}, "1,001 feature columns"),
        ("1," * 3000 + "\n", {}, "the limit is 2,000"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_refusals_name_the_cause_and_no_cell(read, content, keys, message):
    with pytest.raises(DataError, match=message) as error:
        read(content, **keys)
    assert "secret" not in str(error.value) or keys.get("label") == "secret"


def test_doubts_are_settled_by_the_rest_of_the_file_or_a_key(read, small_blocks):
    doubtful = "a;b\n" + "1,250;1\n" * 150
    assert read(doubtful + "0,5;1\n").x[0] == read(doubtful, decimal="comma").x[0] == [1.25, 1]
    assert read(doubtful + "0.5;1\n").x[0] == read(doubtful, decimal="point").x[0] == [1250, 1]
    dates = ["02/01/2024"] * 9 + ["01/02/2024"]
    assert read(timed([*dates, "13/02/2024"]), time="t").x[0] == [0]
    assert read(timed([*dates, "02/13/2024"]), time="t").x[0] == [9]
    assert read(timed(dates), time="t", dates="month-first").x[0] == [9]
    assert read(timed(["01/02/2024 10:00", "01/02/2024 10:01"]), time="t").depth == [0, 1]


@pytest.mark.parametrize(
    "stamp",
    [
        "%Y-%m-%d %H:%M:%S.%f000",
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%Y/%m/%d %H:%M:%S UTC",
        "%Y%m%d%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%d-%b-%y %H:%M",
        "%a, %d %b %Y %H:%M:%S -0500",
        "%B %d, %Y %I:%M %p",
        "%a %b %d %H:%M:%S %Y",
        "%d/%m/%Y;%H.%M.%S",
        "%Y;%m;%d;%H;%M",
        "%s000",
    ],
)
def test_time_spellings(read, stamp):
    start, names = datetime(2024, 2, 29, 23, 58), tuple("tuvwz"[: stamp.count(";") + 1])
    rows = [f"{start + timedelta(minutes=m):{stamp}};{m}\n" for m in (0, 1, 2, 3, 8, 14, 15)]
    found = read(";".join(names) + ";a\n" + "".join(rows[::-1]), time=names)
    assert (first_column(found), found.depth) == ([0, 1, 2, 3, 8, 14, 15], [0, 1, 2, 3, 4, 0, 1])


def test_zones_make_one_clock(read):
    times = ["27.10.2024 02:30 +02:00", "2024-10-27T02:00+01:00", "2024-10-27T01:30Z"]
    found = read(timed(times), time="t")
    assert (first_column(found), found.depth) == ([0, 1, 2], [0, 1, 2])


@pytest.mark.parametrize(
    ("times", "rows", "depth"),
    [
        ([3, 2, 2, 1], [3, 1, 2, 0], range(4)),
        ([0, 1, 3, 2, 4, 5], [0, 1, 3, 2, 4, 5], range(6)),
        ([0, 1, 5, 6, 7, 2, 3, 4, 8], [0, 1, 5, 6, 7, 2, 3, 4, 8], range(9)),
        ([4, 5, 6, 7, 0, 1, 2, 3], [4, 5, 6, 7, 0, 1, 2, 3], range(8)),
        ([5, 1, 7, 3, 0, 6, 2, 8, 4], [4, 1, 6, 3, 8, 0, 5, 2, 7], range(9)),
        ([10, 21, 30, 41, 50, 11, 20, 31, 42, 52], range(10), [*range(5), *range(5)]),
        ([100, 150, 200, 250, 200, 250, 300], range(7), [*range(4), *range(3)]),
        ([3, 2, 1, 0, 3, 2, 1, 0], range(7, -1, -1), [*range(4), *range(4)]),
    ],
    ids=["newest", "swap", "late", "joined", "shuffled", "reboot", "autumn", "newest reboot"],
)
def test_time_order(read, times, rows, depth):
    found = read(timed(times), time="t")
    assert (first_column(found), found.depth) == (list(rows), list(depth))


@pytest.mark.parametrize("interleaved", [False, True])
def test_series_across_blocks(read, small_blocks, interleaved):
    rows = [(g, t) for g in ("A", "b") for t in range(30 if g == "A" else 6)]
    rows.sort(key=lambda row: row[interleaved])
    lines = (f"{g},{t + 99 * (t >= 20)},{'' if (g, t) == ('b', 2) else t}\n" for g, t in rows)
    found = read("g,t,a\n" + "".join(lines), group="g", time="t", window=3)
    assert found.blocks > 1
    assert first_column(found) == [*range(30), 0, 1, 3, 4, 5]
    assert found.depth == [*range(20), *range(10), 0, 1, 0, 1, 2]
    assert found.groups == [hash_of(b"a")] * 30 + [hash_of(b"b")] * 5
    assert found.tickets[:30] == tail_tickets(np.arange(30), 30, 3, 0).tolist()
    assert set(found.tickets[30:]) == {hash_of(np.float32(0).tobytes())}


def test_groups_without_order(read):
    found = read("g,h,a\nX,1,1\nx , 1,2\n,1,3\n", group=("g", "h"))
    assert (found.groups, found.depth) == ([hash_of(b"x 1")] * 2, None)


def test_too_little_memory_to_sort(read, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(order, "_sorted", fail)
    assert read(timed([1, 2]), time="t").depth == [0, 1]
    with pytest.raises(DataError, match="too little memory to sort its 2 rows"):
        read(timed([2, 1]), time="t")


@pytest.mark.parametrize(
    ("content", "label", "features"),
    [
        ("b,a\n\n2,1\n", "kind", ("a", "b")),
        ("\n\n1,2\n", -1, (0, 1)),
        ("\n\n1,2,9\n", -1, (0, 1)),
        ("\n\n1,2\n", 0, (1, 2)),
        ("\n\n9,1,2\n", 0, (1, 2)),
        ("\n\nup,1,2,7\n", 0, (1, 2)),
    ],
)
def test_predicting_needs_no_label(read, content, label, features):
    found = read(content, labelled=False, label=label, features=features)
    assert (found.x, found.y, found.lines, found.skipped) == ([[1, 2]], None, [3], {})


def test_predicting_does_not_guess_where_the_label_was(read):
    with pytest.raises(DataError, match="cannot tell whether it has the label"):
        read("1,2,3,4\n", labelled=False, label=0, features=(1, 2))


def test_reading_reserves_no_arena_and_loads_no_pandas(tmp_path):
    (tmp_path / "log.csv").write_text(timed(range(9)))
    script = """
import pathlib, psutil, sys
from fedling.data.blocks import Reading
from fedling.data.spec import DataSpec
before = psutil.Process().memory_info().data
from fedling.data.table.read import read_table
list(read_table(pathlib.Path("log.csv"), Reading(DataSpec(time="t"))))
assert "pandas" not in sys.modules
print((psutil.Process().memory_info().data - before) // 2**20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)) < 100
