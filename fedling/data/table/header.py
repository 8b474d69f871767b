"""Tells a header from a title, a row of units and the rows themselves."""

import re
from dataclasses import dataclass
from functools import cached_property

from fedling.data.names import key_of
from fedling.data.table.cells import is_comment, is_value, is_word, split

MAX_UNIT_ROWS = 2

_FAULTS = {"err", "error", "fail", "failed", "invalid", "ovf", "timeout"}
_UNIT = re.compile(
    r"[\[(°].*|.{0,3}/.{1,3}|%|-|s|ms|sec|m|mm|g|kg|v|mv|hz|h?pa|ppm|rpm|deg.?", re.I
)


@dataclass
class Line:
    number: int
    text: str
    separator: str

    @cached_property
    def cells(self) -> list[str]:
        return split(self.text, self.separator)


def header_of(
    lines: list[Line], typical: list[list[str]], valued: list[int], wanted: set[str]
) -> tuple[Line | None, tuple[str, ...]]:
    """Names leave the device, so a line that could be a row is never chosen. `valued` are the
    columns in which `typical` rows hold values, and `wanted` the names that the job uses."""
    found: list[tuple[tuple[int, bool, int], Line, tuple[str, ...]]] = []
    for line in lines:
        cells = _aligned(line, typical)
        if not cells:
            continue
        names = tuple("" if re.fullmatch(r"Unnamed: \d+", c) else key_of(c) for c in cells)
        hits = len(wanted.intersection(names))
        like_rows = any(
            cell and cell == row[i] and i not in valued
            for row in typical
            if row != line.cells and any(map(is_value, row))
            for i, cell in enumerate(cells)
        )
        words = [cells[i] for i in valued if is_word(cells[i])]
        if values := sum(is_value(cells[i]) and names[i] not in ("no", "on") for i in valued):
            if not found and not like_rows and _numbers_as_names(cells, hits, words, typical):
                return line, names
            if not is_comment(line.text) and not words and 2 * values >= len(valued):
                break
        elif hits or (
            len({word.lower() for word in words} - _FAULTS) > len(valued) // 2
            and not (like_rows or is_comment(line.text))
        ):
            is_new = all(names != other for _, _, other in found)
            if is_new and (valued or hits or len(lines) == 1):
                found.append(((hits, not _is_units(cells), len(set(names))), line, names))
    if not found:
        return None, ()
    return max(reversed(found), key=lambda candidate: candidate[0])[1:]


def _aligned(line: Line, typical: list[list[str]]) -> list[str]:
    """The cells of the line over the columns that they would name, or none."""
    cells, width = list(line.cells), len(typical[0])
    if is_comment(line.text) and (cells[0] != "#" or len(cells) > width):
        cells[0] = cells[0].lstrip("#/ ")
        cells = cells if cells[0] else cells[1:]
    while len(cells) > width and not cells[-1]:
        cells.pop()
    if len(cells) < width and not any(any(row[len(cells) :]) for row in typical):
        return cells + [""] * (width - len(cells))
    if len(cells) == width - 1 and not any(map(is_value, cells)):
        index = [int(row[0]) for row in typical if row[0].isdecimal() and len(row[0]) < 10]
        if len(index) == len(typical) and index == sorted(set(index)) and index[-1] < 1000:
            return ["", *cells]  # R gives its row numbers no cell in the header.
    return cells if len(cells) == width else []


def _numbers_as_names(
    cells: list[str], hits: int, words: list[str], typical: list[list[str]]
) -> bool:
    """Such as the wavelengths of a spectrum, or the 0, 1, 2 that pandas writes."""
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 10]
    rows = [row for row in typical if row != cells]
    unlike = len(numbers) > 1 and bool(rows) and not any(row[1].isdecimal() for row in rows)
    if hits:
        return bool(words) or (numbers == sorted(set(numbers)) and (unlike or len(numbers) > 9))
    return unlike and numbers == list(range(max(len(cells) - (not cells[0]), 3)))


def _is_units(cells: list[str]) -> bool:
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in cells) >= sum(map(bool, cells))


def after_units(lines: list[Line], header: Line, valued: list[int]) -> int:
    last = header
    for line in lines[lines.index(header) + 1 :][:MAX_UNIT_ROWS]:
        cells = line.cells
        worded = any(is_word(cells[i]) for i in valued if i < len(cells))
        if any(map(is_value, cells)) or not (worded or _is_units(cells)):
            break
        last = line
    return last.number + 1
