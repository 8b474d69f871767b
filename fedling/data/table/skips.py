"""Says why a line is no row, counts it, and refuses a file that has too many."""

import re
from collections import Counter
from collections.abc import Collection

from fedling.data.blocks import DataError
from fedling.data.names import key_of
from fedling.data.table.cells import is_blank, is_comment, split
from fedling.data.table.columns import Roles, title_of
from fedling.data.table.layout import Layout

MISSING_VALUE = "rows with a missing value"
UNREADABLE = "rows with an unreadable value"
RAGGED = "rows with the wrong number of fields"
DAMAGED = "damaged lines"
CUT_OFF = "last lines that were cut off"
UNLABELLED = "rows without a label"

MAX_UNREADABLE_SHARE = 0.25
FEW_ROWS, MANY_ROWS = 2, 1000


class Skips:
    def __init__(self, file: str, layout: Layout, roles: Roles) -> None:
        self._file, self._layout, self._roles = file, layout, roles
        self._header = sorted(filter(None, layout.names))
        self.rows = 0
        self.missing: Counter[int] = Counter()
        self._faults: Counter[int | None] = Counter()
        self._first_lines: dict[int | None, int] = {}

    def is_filler(self, text: str, line: int, has_numbers: bool) -> bool:
        """Whether the line never was a row."""
        text = text.lstrip("\ufeff")
        if is_blank(text) or is_comment(text) or text.strip() in self._layout.preamble:
            return True
        if has_numbers or not self._header or "\0" in text:
            return False
        names = [key_of(cell) for cell in split(text, self._layout.separator) if cell]
        if sorted(names) != self._header:
            return False
        if names != list(filter(None, self._layout.names)):
            raise DataError(
                f"{self._file}: the header on line {line} has the columns in a new order; "
                "split the file there"
            )
        return True

    def note(self, column: int | None, rows: int, first_line: int) -> None:
        """Rows with an unreadable cell in that column, or with no cells to speak of."""
        self._faults[column] += rows
        self._first_lines.setdefault(column, first_line)

    def check(self, at_end: bool) -> None:
        """Before the end, only a fault in every one of many rows is certain."""
        allowed = max(FEW_ROWS, MAX_UNREADABLE_SHARE * self.rows)
        for column, count in self._faults.most_common(1):
            if count > min(allowed, self.rows - 1) if at_end else count == self.rows > MANY_ROWS:
                raise DataError(
                    f"{self._file}: in {count:,} of {self.rows:,} rows, from line "
                    f"{self._first_lines[column]}, {self._fault(column)}"
                )
        for column, count in self.missing.most_common(1):
            if at_end and count == self.rows > FEW_ROWS:
                raise DataError(
                    f"{self._file}: {title_of(column, self._layout)} has no values; "
                    "remove the file, or leave the column out of the job with `ignore`"
                )

    def _fault(self, column: int | None) -> str:
        if column is None:
            return f"the line is damaged or does not have {self._layout.width} fields"
        title = title_of(column, self._layout)
        if column in self._roles.time:
            return f"{title} is not a time; check `time` and `dates`, or write ISO 8601"
        if column in self._roles.label:
            return f"{title} is not a number; for text labels set `task: classification`"
        return f"{title} is not a number; list it under `ignore`, `time` or `group`"


def number_looks_cut(cell: str, earlier: list[str]) -> bool:
    """Whether it has fewer decimals than this file's writer would give it."""
    found = [match[1] for text in earlier if (match := re.search(r"[.,](\d+)$|\d$", text))]
    if not found or not all(found) or not re.fullmatch(r"[-+]?[\d.,]+", cell):
        return False
    fewest = min(map(len, found))
    pads = any(len(decimals) == fewest and decimals.endswith("0") for decimals in found)
    decimals = re.search(r"[.,](\d*)$", cell)
    lacks = fewest - (len(decimals[1]) if decimals else 0)
    return lacks > 1 or (lacks == 1 and pads)


def name_looks_cut(cell: str, known: Collection[str]) -> bool:
    """Whether it is new, and the start of a known one."""
    is_new = bool(cell) and not cell[-1].isdigit() and cell not in known
    return is_new and any(name.startswith(cell) for name in known)


def time_looks_cut(cell: str, earlier: list[str]) -> bool:
    lengths = {len(text) for text in earlier if text}
    return len(lengths) == 1 and len(cell) < min(lengths)
