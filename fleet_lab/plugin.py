"""The pytest plugin. pytest loads it wherever Fedling is installed, so it imports little."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fleet_lab.fleet import Fleet


@pytest.fixture
def start_fleet(tmp_path: Path) -> Iterator[Callable[..., "Fleet"]]:
    """Starts emulated fleets, and stops them after the test.

    start_fleet(job, data, devices=4, split="iid", fleet=None, simulate=False, seed=None,
    settings=(), mislabel=(), mapping="shared") takes what `fedling-lab run` takes.
    """
    from fleet_lab import run
    from fleet_lab.scenario import arrange

    numbers = itertools.count()

    def start(job: str | Path, data: str | Path, simulate: bool = False, **options: Any) -> "Fleet":
        scenario = arrange(Path(job), Path(data), tmp_path / f"fleet-{next(numbers)}", **options)
        return running.enter_context(closing(run.start_fleet(scenario, simulate)))

    with ExitStack() as running:
        yield start
