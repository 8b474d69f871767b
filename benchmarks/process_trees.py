"""Starts, measures and ends whole trees of processes, from outside them."""

import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """Resident memory counts a shared library in each process. Anonymous memory has no files."""

    cpu_s: float = 0.0
    resident_mib: float = 0.0
    anonymous_mib: float = 0.0


class Meter:
    """Keeps each tree's highest readings. A dead child's CPU time lives on in its parent's."""

    def __init__(self, roots: Sequence[int]) -> None:
        self.peaks = dict.fromkeys(roots, Usage())

    def sample(self) -> None:
        children = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process.pid)
        for root, peak in self.peaks.items():
            # Parents come first, so a child that is reaped meanwhile is never counted twice.
            tree = [root]
            for pid in tree:
                tree.extend(children[pid])
            total = map(sum, zip(*map(_usage, tree), strict=True))
            self.peaks[root] = Usage(*map(max, peak, total))


def own_cpu_s(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def _usage(pid: int) -> Usage:
    try:
        times, status = psutil.Process(pid).cpu_times(), Path(f"/proc/{pid}/status").read_text()
    except (psutil.NoSuchProcess, OSError):
        return Usage()
    kib = re.findall(r"(?:VmHWM|RssAnon):\s+(\d+)", status)  # A zombie has neither.
    cpu_s = times.user + times.system + times.children_user + times.children_system
    return Usage(cpu_s, *(int(size) / 1024 for size in kib))


@contextmanager
def running(
    command: Sequence[object], log: Path, environment: dict[str, str]
) -> Iterator[psutil.Popen]:
    """On leaving, it also ends descendants that have moved to a process group of their own."""
    with log.open("wb") as output:
        root = psutil.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment,
        )
    try:
        yield root
    finally:
        tree = [root, *root.children(recursive=True)] if root.poll() is None else []
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()
