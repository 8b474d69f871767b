"""Writes train.csv and test.csv beside this file: python write_data.py FOLDER_OF_FD001_FILES.

They gain a header and the `remaining` cycles. As is usual for this data, that is capped at 125, and
a test engine is scored on its last window alone.
"""

import sys
from pathlib import Path

import numpy as np

CAP, WINDOW = 125, 30
HEADER = "engine", "cycle", *(f"sensor{n}" for n in range(1, 22)), "remaining"

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    source = Path(sys.argv[1])
    for part in ("train", "test"):
        log = np.loadtxt(source / f"{part}_FD001.txt")
        engine = log[:, 0].astype(int) - 1
        to_end = np.bincount(engine)[engine] - log[:, 1]
        after_end = np.loadtxt(source / "RUL_FD001.txt")[engine] * (part == "test")
        table = np.column_stack([log[:, :2], log[:, 5:], np.minimum(to_end + after_end, CAP)])
        kept = table[to_end < WINDOW] if part == "test" else table
        file = Path(__file__).with_name(f"{part}.csv")
        np.savetxt(file, kept, "%.8g", ",", header=",".join(HEADER), comments="")
