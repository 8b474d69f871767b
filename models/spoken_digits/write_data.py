"""Sorts the clips into speakers/NAME and test beside this file: python write_data.py FOLDER."""

import shutil
import sys
from pathlib import Path

TEST_TAKES = 5

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for clip in Path(sys.argv[1]).rglob("[0-9]_*_*.wav"):
        _, speaker, take = clip.stem.split("_")
        folder = Path(__file__).parent / (
            "test" if int(take) < TEST_TAKES else f"speakers/{speaker}"
        )
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(clip, folder / clip.name)
