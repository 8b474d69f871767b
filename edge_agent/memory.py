"""Keeps the agent's memory small, and within its limit."""

import ctypes
import resource
from collections.abc import Callable

import numpy as np
import psutil

from fedling.boards import Board
from fedling.plan.memory import MIB, RESERVE_MIB, STARTED_MIB, board_limit_mib

M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8

STACK_MIB = 8

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")


def limit_mib(owners_mib: int | None, board: Board | None) -> int:
    """The owner's limit, or else most of the memory of the board: the named one, or this one."""
    total_mib = psutil.virtual_memory().total // MIB
    return owners_mib or board_limit_mib(min(board.memory_mib if board else total_mib, total_mib))


def room_gauge(limit_mib: int) -> Callable[[], int]:
    """Tells what is left for the data and the plan, of the limit and of what other programs leave.
    Make it before either is loaded."""
    process = psutil.Process()
    started = process.memory_info()
    within_limit_mib = limit_mib - max(started.data // MIB, STARTED_MIB)

    def room_mib() -> int:
        now = process.memory_info()
        ours = (now.rss - now.shared) - (started.rss - started.shared)
        free_mib = (psutil.virtual_memory().available + ours) // MIB
        return int(min(within_limit_mib, free_mib)) - RESERVE_MIB

    return room_mib


def limit_memory(limit_mib: int, threads: int) -> None:
    """Past the limit an allocation fails, which the agent survives and reports. Unlike systemd's
    MemoryMax, this works on stock Raspberry Pi kernels."""
    # OpenBLAS exits if it cannot get its buffer, so it takes that now.
    np.linalg.matrix_power(np.eye(256, dtype=np.float32), 2)
    # The limit counts the stacks of further training threads, of which little is ever touched.
    limit = (limit_mib + STACK_MIB * (threads - 1)) * MIB
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    if _IS_GLIBC:
        # Training and coding take turns on two threads, so one heap serves both.
        _LIBC.mallopt(M_ARENA_MAX, 1)


def keep_heap_compact() -> None:
    """Large buffers get pages of their own from now on. That costs page faults, but in glibc's
    heap the holes between them can double a step's memory."""
    if _IS_GLIBC:
        _LIBC.mallopt(M_MMAP_THRESHOLD, MIB)


def return_free_memory() -> None:
    """glibc would keep a dropped trainer's pages."""
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)
