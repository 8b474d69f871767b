"""Dates and times as people write them, in microseconds.

A column has few shapes, such as 00/00/0000 0:00. Each is matched once, and tells where the digits
of each field lie in all the cells of that shape.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa

from fedling.data.table.arrow import to_numpy
from fedling.data.table.numbers import MISSING
from fedling.plan.format import Array

ZEROED = bytes.maketrans(b"123456789", b"000000000")
COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY, _YEAR = r"(?P<day>00?)(?:st|nd|rd|th)?", r"(?P<year>0000|00)"
_SECOND = r"(?P<second>00?)(?:[.,](?P<fraction>0{1,6})0*)?"
_HALF = r"(?: ?(?P<half>[ap])\.?m\.?)?"
_CLOCK = rf"(?P<hour>00?)(?:(?P<by>[-:. ])(?P<minute>00?)(?:(?P=by){_SECOND})?)?{_HALF}"
_ZONE = r"(?: ?(?:z|utc|[a-z]{2,3}t))?(?: ?(?P<sign>[-+])(?P<hours>00?):?(?P<minutes>00)?)?"
_DATES = (
    r"(?P<year>0000)[-/. ](?P<month>00?)[-/. ](?P<day>00?)",
    r"(?P<year>0000)(?P<month>00)(?P<day>00)",
    rf"(?P<first>00?)[-/.] ?(?P<other>00?)[-/.] ?{_YEAR}",
    rf"{_DAY}[-/. ]*{_NAME}[-/, ]*{_YEAR}",
    rf"{_NAME}[-/ ]+{_DAY}[-/, ]+{_YEAR}",
    rf"(?P<year>0000)[-/ ]{_NAME}[-/ ]{_DAY}",
)
_FORMS = (
    *(rf"{date}(?:(?:[t_:-]|,? +(?:at )?){_CLOCK}{_ZONE})?" for date in _DATES),
    rf"{_DATES[1]}[t_ -]?(?P<hour>00)(?P<minute>00)(?:{_SECOND})?{_ZONE}",
    rf"{_NAME} +{_DAY} {_CLOCK}{_ZONE} (?P<year>0000)",
    r"(?P<year>0000)[-/](?P<month>00)",
    rf"(?P<hour>0+):(?P<minute>00?)(?::{_SECOND})?{_HALF}{_ZONE}",
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_PATTERNS = [re.compile(rf"\s*{_WEEKDAY}{form}\s*".encode(), re.IGNORECASE) for form in _FORMS]


@lru_cache(1024)
def form_of(shape: bytes) -> re.Match[bytes] | None:
    return next(filter(None, (pattern.fullmatch(shape) for pattern in _PATTERNS)), None)


def times_of(cells: pa.Array, day_first: Callable[[], bool]) -> tuple[Array, Array]:
    """Their times, and which are unreadable. Those and the missing ones are NaN."""
    unreadable = np.zeros(len(cells), bool)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            # Arrow fails slowly, so one cell goes ahead.
            cells[:1].cast(kind := pa.timestamp("us", zone))
            return to_numpy(cells.cast(kind), np.int64).astype(float), unreadable
    times = np.full(len(cells), np.nan)
    for shape, rows, fields in _by_shape(cells):
        if form := form_of(shape):
            times[rows] = _microseconds(form, fields, day_first)
        if shape.decode().strip().lower() not in MISSING:
            unreadable[rows] = np.isnan(times[rows])
    return times, unreadable


def doubtful_dates(cells: pa.Array) -> set[tuple[int, int]]:
    """The first two numbers of the dates that may have either the day or the month first."""
    pairs: set[tuple[int, int]] = set()
    for _, _, fields in _by_shape(cells):
        if "first" in fields:
            both = np.unique(fields["first"] * 100 + fields["other"]).tolist()
            pairs.update(divmod(pair, 100) for pair in both)
    return pairs


def _by_shape(cells: pa.Array) -> Iterator[tuple[bytes, Array, dict[str, Array]]]:
    _, offsets, content = cells.buffers()
    text = content.to_pybytes()
    zeroed = [None, offsets, pa.py_buffer(text.translate(ZEROED))]
    coded = pa.Array.from_buffers(pa.binary(), len(cells), zeroed, 0, cells.offset)
    coded = coded.dictionary_encode()
    codes = to_numpy(coded.indices, np.int32)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    digits = np.frombuffer(text, np.uint8) - np.uint8(ord("0"))
    starts = np.frombuffer(offsets, np.int32)[cells.offset :]
    for shape, rows in zip(coded.dictionary.to_pylist(), groups, strict=False):
        fields, at = {}, starts[rows].astype(np.intp)
        if form := form_of(shape):
            for name in (name for name, part in form.groupdict(b"").items() if part.isdigit()):
                start, end = form.span(name)
                fields[name] = digits[start:].take(at).astype(np.int64)
                for place in range(start + 1, end):
                    fields[name] = fields[name] * 10 + digits[place:].take(at)
        yield shape, rows, fields


def _microseconds(
    form: re.Match[bytes], fields: dict[str, Array], day_first: Callable[[], bool]
) -> Array:
    parts = {name: part.decode().lower() for name, part in form.groupdict(b"").items()}
    hour, minute, second, fraction, hours, minutes = (
        fields.get(name, np.int64(0))
        for name in ("hour", "minute", "second", "fraction", "hours", "minutes")
    )
    valid = (minute < 60) & (second <= 60)
    if parts.get("half"):
        hour = hour % 12 + 12 * (parts["half"] == "p")
    if "year" in fields:
        day, month = fields.get("day", np.int64(1)), fields.get("month")
        if "first" in fields:
            day, month = (fields["first"], fields["other"])[:: 1 if day_first() else -1]
        elif month is None:
            month = np.array(_MONTHS.index(parts["name"]) + 1)
        year = fields["year"]
        if len(parts["year"]) == 2:
            year = (year + 30) % 100 + 1970
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        first, following = (
            m.astype("datetime64[D]").astype(int) for m in (months, months + np.timedelta64(1, "M"))
        )
        valid = valid & (month >= 1) & (month <= 12) & (hour <= 24)
        valid = valid & (day >= 1) & (day <= following - first)
        hour = hour + 24 * (first + day - 1)
    minute = minute + (hours * 60 + minutes) * (1 if parts.get("sign") == "-" else -1)
    scale = 10 ** (6 - len(parts.get("fraction", "")))
    return np.where(valid, ((hour * 60 + minute) * 60 + second) * 1e6 + fraction * scale, np.nan)
