"""Saves a gateway's whole state in one file, and restores it. The file holds the fleet's keys."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from coordinator.fleet import Registry
from coordinator.job_file import JobFile
from fedling.errors import FedlingError
from fedling.files import locked, write_file
from fedling.packing import checked_body, pack, unpack, with_digest
from fedling.store import STATE_FORMAT, Store, exists, read_rows

MAGIC = b"fedling backup\n"
BACKUP_FORMAT = 1

Rows = dict[str, bytes]
FolderName = Annotated[str, Meta(pattern=r"\A(?!\.\.?\Z)[^/\x00]+\Z")]


class _Formats(Struct, frozen=True):
    format: int
    state_format: int


class _Backup(_Formats, frozen=True):
    fleet: Rows
    jobs: dict[FolderName, Rows]


def write_backup(job_file: JobFile, out: Path) -> None:
    """It is safe while the coordinator runs."""
    registry = Registry(job_file.state)
    if not exists(registry.path):
        raise FedlingError(f"there is no fleet in {job_file.state} to back up")
    if out.is_file() and out.stat().st_size and not _is_backup(out):
        raise FedlingError(f"{out} exists and is not a backup; choose another --out")
    jobs = {path.parent.name: read_rows(path, "") for path in job_file.state.glob("jobs/*/job.db")}
    body = pack(_Backup(BACKUP_FORMAT, STATE_FORMAT, read_rows(registry.path, ""), jobs))
    write_file(out, MAGIC + with_digest(body))


def restore_backup(job_file: JobFile, path: Path) -> list[str]:
    """Returns the devices that are now enrolled. It overwrites nothing."""
    backup, state = _read_backup(path), job_file.state
    registry = Registry(state)
    with locked(job_file.lock, f"a coordinator is serving {state}; stop it first"):
        if exists(registry.path) or (state / "jobs").exists():
            raise FedlingError(f"{state} already holds a fleet; move that folder away first")
        stores = {state / "jobs" / name / "job.db": rows for name, rows in backup.jobs.items()}
        for place, rows in (stores | {registry.path: backup.fleet}).items():
            with closing(Store(place)) as store:
                store.commit(dict(rows))
    return list(registry.read().keys)


def _is_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _read_backup(path: Path) -> _Backup:
    if not _is_backup(path):
        raise FedlingError(f"{path} is not a file that `fedling backup` wrote")
    body = checked_body(path.read_bytes()[len(MAGIC) :], path)
    formats = unpack(body, _Formats)
    if formats.format > BACKUP_FORMAT or formats.state_format > STATE_FORMAT:
        raise FedlingError(f"{path} comes from a newer Fedling; upgrade to restore it")
    return unpack(body, _Backup)
