"""Keeps Arrow within the agent's memory.

Its own conversions to and from Python import pandas where that is installed, which doubles the
memory that reading takes. So arrays cross over as buffers.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from fedling.plan.format import Array

THREAD_STACK_BYTES = 9 * 2**20

# For a process that loaded Arrow before this package could choose the allocator.
pa.set_memory_pool(pa.system_memory_pool())

_SPACE = pa.Array.from_buffers(
    pa.string(), 1, [None, pa.py_buffer(np.array([0, 1], np.int32)), pa.py_buffer(b" ")]
)[0]


def require_room(text_bytes: int) -> None:
    """Arrow's CSV parser aborts the process if an allocation fails. This raises MemoryError
    first, and touches no page."""
    np.empty(THREAD_STACK_BYTES + 6 * text_bytes, np.uint8)


def to_numpy(array: pa.Array, dtype: DTypeLike) -> Array:
    """`dtype` is that of the array's own values. Nulls become NaN."""
    if not len(array):
        return np.empty(0, dtype)
    valid, content = array.buffers()[:2]
    span = slice(array.offset, array.offset + len(array))
    if dtype is bool:
        return _bits(content)[span]
    values = np.frombuffer(content, dtype, span.stop)[span]
    return np.where(_bits(valid)[span], values, np.nan) if array.null_count else values


def distinct(cells: pa.Array) -> tuple[list[str], Array]:
    """Their different texts, stripped, and the place of each cell among those."""
    coded = cells.dictionary_encode()
    texts = [text.strip() for text in coded.dictionary.to_pylist()]
    return texts, to_numpy(coded.indices, np.int32)


def joined(texts: dict[int, pa.Array], positions: list[int]) -> pa.Array:
    if len(positions) == 1:
        return texts[positions[0]]
    trimmed = (pc.utf8_trim_whitespace(texts[i]) for i in positions)
    return pc.binary_join_element_wise(*trimmed, _SPACE)


def _bits(buffer: pa.Buffer) -> Array:
    return np.unpackbits(np.frombuffer(buffer, np.uint8), bitorder="little").view(bool)
