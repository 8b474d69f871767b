"""Numbers as people write them."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedling.data.table.arrow import distinct, to_numpy
from fedling.plan.format import Array

NO_NAME = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"})
MISSING = NO_NAME | {"none", "nat", "-", "--", ".", "-nan", "inf", "+inf", "-inf", "infinity"}
SWITCHES = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}
MINUS = "\N{MINUS SIGN}"


def _number(mark: str, other: str) -> re.Pattern[str]:
    between = f"[{other}' \N{RIGHT SINGLE QUOTATION MARK}\xa0\u2009\u202f]"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{between}[0-9]{{2,3}})*{between}[0-9]{{3}}"
    digits = rf"(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return re.compile(rf"[-+{MINUS}]?(?:{digits})(?:[eE][-+]?[0-9]+)?")


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
"""By decimal mark."""


def readings(cells: Iterable[str]) -> tuple[str | None, set[str]]:
    """The decimal mark that these cells show, and the marks in those that read either way."""
    lead, doubtful = 0, set()
    for cell in cells:
        if "." in cell or "," in cell:
            point, comma = (bool(NUMBER[mark].fullmatch(cell.strip())) for mark in ".,")
            lead += point - comma
            if point and comma:
                doubtful.add("." if "." in cell else ",")
            if abs(lead) > 10:
                break
    return ("." if lead > 0 else "," if lead else None), doubtful


def numbers_of(cells: pa.Array, mark: str) -> tuple[Array, Array]:
    """Their values, and which are unreadable. Those and the missing ones are not finite."""
    cells = pc.utf8_trim_whitespace(cells)
    plain = pc.match_substring_regex(cells, rf"^-?[0-9]+([{mark}][0-9]*)?([eE][-+]?[0-9]+)?$")
    quick = cells.filter(plain)
    if mark == ",":
        quick = pc.replace_substring(quick, ",", ".")
    values, unreadable = np.empty(len(cells)), np.zeros(len(cells), bool)
    is_plain = to_numpy(plain, bool)
    values[is_plain] = to_numpy(quick.cast(pa.float64()), np.float64)
    if not is_plain.all():
        texts, codes = distinct(cells.filter(pc.invert(plain)))
        found = [_value(text, mark) for text in texts]
        values[~is_plain] = np.array(found, float)[codes]
        unreadable[~is_plain] = np.array([value is None for value in found])[codes]
    return values, unreadable


def _value(text: str, mark: str) -> float | None:
    if negative := re.fullmatch(r"\((\d.*)\)|(\d.*)-", text):
        text = "-" + (negative[1] or negative[2])
    if NUMBER[mark].fullmatch(text):
        bare = re.sub(rf"[^-0-9eE{mark}]", "", text.replace(MINUS, "-"))
        return float(bare.replace(",", "."))
    with suppress(ValueError):
        if not math.isfinite(float(text)):
            return math.nan
    return math.nan if text.lower() in MISSING else SWITCHES.get(text.lower())
