"""Reads one table file as blocks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fedling.data.blocks import Block, Reading
from fedling.data.table.columns import roles_of
from fedling.data.table.layout import layout_of
from fedling.data.table.rows import RowReader, Rows
from fedling.data.table.series import in_order
from fedling.data.table.text import chunks_of


def read_table(file: Path, reading: Reading) -> Iterator[Block]:
    """A `DataError` can follow blocks, since some faults show only at the end of the file."""
    spec = reading.spec
    chunks = chunks_of(file)
    first = list(islice(chunks, 1))
    # The first chunk nearly always shows the layout, and then none is read twice.
    layout = layout_of(file, chain(first, islice(chunks_of(file), 1, None)), spec)
    if layout is None:
        return
    roles = roles_of(file.name, layout, reading)
    reader = RowReader(file, layout, roles, reading)

    def parts() -> Iterator[Rows]:
        for chunk in chain(first, chunks):
            rows = reader.read(chunk)
            reader.skips.check(at_end=False)
            if len(rows.x):
                yield rows
        reader.skips.check(at_end=True)

    def block(rows: Rows) -> Block:
        return Block(
            x=rows.x,
            y=rows.y if roles.label else None,
            names=tuple(reader.classes) if roles.label and spec.task != "regression" else None,
            columns=roles.columns,
            lines=rows.lines,
            groups=(rows.series >> np.uint64(32)).astype(np.uint32) if roles.group else None,
        )

    if not spec.ordered:
        yield from map(block, parts())
        return
    for rows, depth, tickets in in_order(file, parts(), reading):
        yield replace(block(rows), depth=depth, tickets=tickets)
