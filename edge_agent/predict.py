"""What `fedling-agent predict` prints."""

import csv
import json
import logging
import sys
from collections import Counter
from pathlib import Path

import msgspec

from edge_agent.model import Model
from fedling.cells import cell
from fedling.data.spec import counted
from fedling.errors import FedlingError

log = logging.getLogger(__name__)


def print_predictions(path: Path, state: Path | None, as_json: bool) -> None:
    skipped, count, writer = Counter[str](), 0, csv.writer(sys.stdout, lineterminator="\n")
    for count, prediction in enumerate(Model(state).predict_files(path, skipped), 1):
        fields = msgspec.to_builtins(prediction)
        if as_json:
            print(json.dumps(fields))
            continue
        del fields["version"]
        if isinstance(fields.get("value"), list):
            fields |= {f"value{i}": value for i, value in enumerate(fields.pop("value"))}
        writer.writerows([list(fields)] * (count == 1) + [list(map(cell, fields.values()))])
    if not count:
        why = f"skipped {counted(skipped)}" if skipped else "it holds no sample, or no whole window"
        raise FedlingError(f"nothing to predict in {path}: {why}")
    if skipped:
        log.warning("skipped %s", counted(skipped))
