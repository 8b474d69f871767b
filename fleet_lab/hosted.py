"""Runs `fedling` or `fedling-agent` as the lab's child: python -m fleet_lab.hosted PROGRAM ARGS.

Its standard input is a line to the lab. Each line on it shifts the wall clock by that many
seconds, and its end means that the lab is gone, so no child outlives even a killed lab.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import msgspec

BOARD_VARIABLE = "FEDLING_LAB_BOARD"
ORPHAN_GRACE_S = 5.0


def _obey_the_lab() -> None:
    real_time, shift_s = time.time, 0.0
    time.time = lambda: real_time() + shift_s
    time.time_ns = lambda: int(time.time() * 1e9)
    for line in os.fdopen(os.dup(sys.stdin.fileno()), "rb", buffering=0):
        shift_s += float(line)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_GRACE_S)
    os.kill(os.getpid(), signal.SIGKILL)


def main(program: str, *arguments: str) -> None:
    # In a group of its own, Ctrl-C reaches the lab alone, which then stops its children in order.
    os.setpgid(0, 0)
    threading.Thread(target=_obey_the_lab, daemon=True).start()
    if program == "fedling":
        from coordinator.cli import main as coordinator

        coordinator(arguments, program)
    else:
        from edge_agent.cli import main as agent
        from edge_agent.pace import Pace
        from fedling.boards import Board
        from fleet_lab.pace import EmulatedBoard

        sysfs, board, steps_per_s = msgspec.json.decode(
            os.environ[BOARD_VARIABLE], type=tuple[str, Board | None, float | None]
        )
        pace = EmulatedBoard(board, steps_per_s) if board else Pace()
        pace.sysfs = Path(sysfs)
        agent(arguments, program, obj=pace)


if __name__ == "__main__":
    main(*sys.argv[1:])
