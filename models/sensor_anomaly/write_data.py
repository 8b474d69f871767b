"""Writes train.csv and test.csv beside this file: python write_data.py FOLDER_OF_FD001_FILES.

An engine counts as normal until 125 cycles before it fails, and as worn for its last 50. The cycles
between are left out. Seventy engines are for training, and thirty for the test.
"""

import csv
import sys
from pathlib import Path

import numpy as np

NORMAL_UNTIL, WORN_FROM, TRAINING_ENGINES = 125, 50, 70
HEADER = "engine", "cycle", *(f"sensor{n}" for n in range(1, 22)), "state"

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    log = np.loadtxt(Path(sys.argv[1]) / "train_FD001.txt")
    engine = log[:, 0].astype(int)
    remaining = np.bincount(engine)[engine] - log[:, 1]
    clear = (remaining > NORMAL_UNTIL) | (remaining < WORN_FROM)
    for part, chosen in (
        ("train", engine <= TRAINING_ENGINES),
        ("test", engine > TRAINING_ENGINES),
    ):
        with Path(__file__).with_name(f"{part}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(HEADER)
            for row, left in zip(log[chosen & clear], remaining[chosen & clear], strict=True):
                writer.writerow(
                    [*row[:2].astype(int), *row[5:], "worn" if left < WORN_FROM else "normal"]
                )
