"""Finds the separator, and tells a value from a word."""

import csv
import re
from functools import lru_cache

from fedling.data.table.numbers import MISSING, NUMBER, SWITCHES
from fedling.data.table.times import ZEROED, form_of

SPACES = " "
"""As a separator, any run of spaces and tabs."""

_ONES = bytes.maketrans(b"0123456789", b"1111111111")


def split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        line = " ".join(filter(None, line.replace("\t", " ").split(" ")))
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def is_blank(line: str) -> bool:
    return not line.strip(' \t,;|"\xa0\x1a\ufeff')


def is_comment(line: str) -> bool:
    return line.lstrip(' "').startswith(("#", "//", "```")) and not line.startswith(
        ("#N/A", "#VALUE")
    )


def is_value(cell: str) -> bool:
    return _is_value(cell.encode().translate(_ONES))


def is_word(cell: str) -> bool:
    return not is_value(cell) and cell.lower() not in MISSING


@lru_cache(1024)
def _is_value(shape: bytes) -> bool:
    text = shape.decode()
    if text.lower() in SWITCHES or any(number.fullmatch(text) for number in NUMBER.values()):
        return True
    return form_of(shape.translate(ZEROED)) is not None


def late_lines(lines: list[str], count: int) -> list[str]:
    """About that many, from far enough down to be rows rather than a title."""
    rows = [line for line in lines if not is_comment(line)] or lines
    rows = rows[max((len(rows) + 1) // 3, min(2 * len(rows) // 3, len(rows) - 6)) :]
    return rows[:: max(len(rows) // count, 1)]


def separator_of(lines: list[str], decimal_comma: bool) -> str:
    """The one that makes values of the largest share of the cells in a few late lines."""
    if stated := re.match(r'"?sep=([,;\t| ])', lines[0], re.IGNORECASE):
        return stated[1]
    probes = late_lines(lines, 6)
    bare = [re.sub(r'"[^"]*"', "", line) for line in probes]
    present = [s for s in "\t;|," if 2 * sum(s in line for line in bare) > len(bare)]
    if present in ([], ["\t"]):  # Spaces would hide the empty cells between tabs.
        return present[0] if present else SPACES

    def share(separator: str) -> float:
        cells = [cell for line in probes for cell in split(line, separator) if cell]
        return sum(map(is_value, cells)) / max(len(cells), 1)

    marked = (word for line in bare for word in line.split() if "," in word)
    if present == [","] and all(NUMBER[","].fullmatch(word) for word in marked):
        present.insert(0 if decimal_comma else 1, SPACES)
    return max(present, key=share) if present[1:] else present[0]
