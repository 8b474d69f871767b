"""The load benchmark's devices, few enough to be quick, on a real coordinator and Mosquitto."""

import sys
from pathlib import Path

import pytest
from support.jobs import use_broker
from support.programs import need

pytestmark = pytest.mark.slow

LOAD = Path(__file__).parents[2] / "benchmarks/load.py"


def test_a_fleet_that_reconnects_at_once_loses_nothing(job, programs):
    need("mosquitto")
    use_broker(job, "{}")
    output = programs.run(
        sys.executable, LOAD, job.parent, "--job", job, "--devices=36", "--seconds=0"
    )
    assert output.count("all back") == 2
    assert ": 0 lost, 0 repeated, 0 refused" in output
