"""The rows of the agent's state that make up its model, as other programs get them.

A service's state is private, so it also keeps a copy of them, without any key, in its folder
under /run.
"""

import logging
from contextlib import suppress
from pathlib import Path

from edge_agent.holdings import JOB_KEY, PLAN_KEY, THRESHOLD_KEY
from edge_agent.home import Home
from edge_agent.own_model import OWN_KEY
from edge_agent.replica import MODEL_PREFIX
from fedling.files import write_file
from fedling.machine import Changes, Saved
from fedling.packing import pack, unpack
from fedling.store import Store, read_rows

SERVICE_COPY = Path("/run/fedling-agent/model")
FLEET_KEY = "fleet"
_PREFIXES = JOB_KEY, PLAN_KEY, MODEL_PREFIX, THRESHOLD_KEY, OWN_KEY

log = logging.getLogger(__name__)


def model_rows(place: Path) -> Saved:
    """From a state folder, or from a copy."""
    if place.is_file():
        return unpack(place.read_bytes(), dict[str, bytes])
    home = Home(place)
    return {FLEET_KEY: home.membership().bundle.fleet_key} | read_rows(home.state, *_PREFIXES)


def stamp(place: Path) -> object:
    """It changes whenever the rows do. Reading makes and removes an empty log, which must not."""
    found = []
    for file in (place, Home(place).state, Path(f"{Home(place).state}-wal")):
        with suppress(FileNotFoundError, NotADirectoryError):
            status = file.stat()
            found += [(status.st_size, status.st_mtime_ns)] * (
                file.is_file() and status.st_size > 0
            )
    return found


class PublishingDisk:
    def __init__(self, store: Store, home: Home, copy: Path) -> None:
        self._store, self._home, self._copy = store, home, copy
        self._publish()

    def load(self) -> Saved:
        return self._store.load()

    def commit(self, changes: Changes) -> None:
        self._store.commit(changes)
        if any(key.startswith(_PREFIXES) for key in changes):
            self._publish()

    def _publish(self) -> None:
        try:
            write_file(self._copy, pack(model_rows(self._home.folder)), mode=0o644)
        except (OSError, MemoryError) as error:
            log.warning("%s is out of date: %r", self._copy, error)
