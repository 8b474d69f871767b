"""Checks all that an agent needs, and says how to fix each failure."""

import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from edge_agent.guest import LOW_BATTERY_PERCENT
from edge_agent.holdings import PLAN_KEY
from edge_agent.home import Home, Membership
from edge_agent.inventory import describe_data
from edge_agent.probe import check_coordinator, reach_broker
from edge_agent.sensors.health import HealthSensors
from edge_agent.sensors.power import OWNERS_METER, find_sensors
from edge_agent.sensors.sysfs import SYSFS
from fedling.board_files import detect_board
from fedling.boards import Board
from fedling.errors import FedlingError
from fedling.protocol.signed_plan import open_plan
from fedling.store import read_rows

MIN_FREE_MIB = 100
GLANCE_S = 0.2


@dataclass(frozen=True)
class Finding:
    subject: str
    ok: bool
    text: str


def examine(home: Home) -> Iterator[Finding]:
    yield (credentials := _finding("credentials", lambda: _credentials(home)))
    membership = home.membership() if credentials.ok else None
    yield _finding("board", lambda: _board(membership))
    board, command = (
        (membership.profile(), membership.power_command) if membership else (detect_board(), None)
    )
    yield _finding("sensors", lambda: check_sensors(SYSFS, board, command))
    yield _finding("disk", lambda: _disk(home))
    if membership:
        yield _finding("data", lambda: _data(home, membership))
        yield _finding("privacy", lambda: home.privacy_spent() or "nothing spent, and no limit")
        yield (broker := _finding("broker", lambda: reach_broker(membership.bundle)))
        if broker.ok:
            yield _finding("coordinator", lambda: check_coordinator(membership.bundle))


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, check())
    except (FedlingError, OSError) as error:
        return Finding(subject, False, str(error))


def _credentials(home: Home) -> str:
    bundle = home.membership().bundle
    if home.identity.exists() and home.identity.stat().st_mode & 0o077:
        raise FedlingError(f"others can read this device's key: chmod 600 {home.identity}*")
    return f"{bundle.name}, of fleet {bundle.fleet}"


def _board(membership: Membership | None) -> str:
    if sys.maxsize < 2**32:
        raise FedlingError("this Python is 32-bit, and onnxruntime is not: install a 64-bit system")
    from fedling.plan.runtime import VERSION

    board = f"{membership.profile().name}, " if membership else ""
    memory_mib = psutil.virtual_memory().total // 2**20
    hardware = f"{platform.machine()}, {os.cpu_count()} cores, {memory_mib} MiB"
    return f"{board}{hardware}, onnxruntime {VERSION}"


def check_sensors(root: Path, board: Board, command: str | None = None) -> str:
    health, sensors = HealthSensors(root).read(), find_sensors(root, command)
    found_at_s = time.monotonic()
    if health.under_volted:
        raise FedlingError(
            "the supply is under-volted, which corrupts SD cards: use a stronger one"
        )
    heat = f"CPU at {health.temperature_c:.0f} C" if health.temperature_c else "no CPU thermometer"
    if (health.temperature_c or 0) >= board.hot_c:
        raise FedlingError(f"{heat}, where the agent pauses: cool the board")
    if health.battery_percent is not None and health.battery_percent < LOW_BATTERY_PERCENT:
        raise FedlingError(f"the battery is at {health.battery_percent}%, where the agent pauses")
    time.sleep(GLANCE_S * bool(sensors))
    for sensor in sensors:
        if watts := sensor.watts(time.monotonic() - found_at_s):
            return f"{heat}; {watts:.2f} W, measured by {sensor.name}"
        if sensor.name == OWNERS_METER:
            raise FedlingError(f"{command} prints no watts: mend it, or join again without it")
    cures = [
        f"; to measure it with {s.name}, let it read {s.forbidden[0]}"
        for s in sensors
        if s.forbidden
    ]
    return f"{heat}; energy is estimated from the board's profile{''.join(cures)}"


def _disk(home: Home) -> str:
    folder = next(path for path in (home.folder, *home.folder.parents) if path.exists())
    free_mib = shutil.disk_usage(folder).free // 2**20
    if free_mib < MIN_FREE_MIB:
        raise FedlingError(f"{folder} has {free_mib} MiB free: make room for {MIN_FREE_MIB} MiB")
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.write(file.fileno(), b"probe")
            os.fsync(file.fileno())
    except OSError as error:
        raise FedlingError(
            f"cannot write in {folder} ({error.strerror}): run as its owner, or check the card"
        ) from None
    return f"{free_mib:,} MiB free in {folder}"


def _data(home: Home, membership: Membership) -> str:
    signed = read_rows(home.state, PLAN_KEY).get(PLAN_KEY)
    try:
        return describe_data(
            home, open_plan(signed, membership.bundle.fleet_key) if signed else None
        )
    except FedlingError as error:
        raise FedlingError(f"{error}. Fix the files, or join again with another --data") from None
