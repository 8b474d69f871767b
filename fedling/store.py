"""Durable rows in SQLite, each with a checksum, and a spare copy to fall back to."""

import logging
import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from fedling.errors import StorageError
from fedling.files import give_to_folder_owner, make_private_folder, replacing
from fedling.machine import LOG_PREFIX, Changes

STATE_FORMAT = 1

PAGE_BYTES = 4096
SPARE_AFTER_SIZES = 4
"""The spare is renewed once this many times the file's size was written: a quarter more wear."""

log = logging.getLogger(__name__)


class DamagedError(StorageError):
    """The file is not as it was written."""


class Store:
    """The writing end. Its caller holds a lock that keeps other writers out."""

    def __init__(self, path: Path, replaceable: bool = False) -> None:
        """A replaceable store starts empty when neither it nor its spare can be read."""
        self._path = path
        self._unspared_bytes = 0
        self.always_spared = ""
        """A commit that changes this row is done only once the spare has it too."""
        make_private_folder(path.parent)
        for draft in path.parent.glob(f".{path.name}.*"):
            draft.unlink()
        if not exists(path):
            _create(path)
        try:
            _read(path, "", whole=True)
        except DamagedError as error:
            self._restore(error, replaceable)
        try:
            self._db = sqlite3.connect(path)
            self._db.execute("PRAGMA journal_mode = WAL")
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute("PRAGMA secure_delete = FAST")
            self._db.execute("PRAGMA journal_size_limit = 4194304")
        except sqlite3.Error as error:
            raise self._unwritable(error) from error

    def load(self) -> dict[str, bytes]:
        return _read(self._path, "", without=LOG_PREFIX)

    def commit(self, changes: Changes) -> None:
        rows = [(k, v, _checksum(k, v)) for k, v in changes.items() if v is not None]
        try:
            with self._db:
                gone = [(key,) for key, value in changes.items() if value is None]
                self._db.executemany("DELETE FROM rows WHERE key = ?", gone)
                self._db.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise self._unwritable(error) from error
        self._unspared_bytes += PAGE_BYTES + sum(len(value) for _, value, _ in rows)
        size_bytes = PAGE_BYTES * self._db.execute("PRAGMA page_count").fetchone()[0]
        if self.always_spared in changes:
            self.renew_spare()
        elif self._unspared_bytes > SPARE_AFTER_SIZES * size_bytes:
            self._try_to_renew_spare()

    def erase(self, *prefixes: str) -> None:
        """Deletes rows without reading them."""
        query = "SELECT key FROM rows WHERE instr(key, ?) = 1"
        self.commit({key: None for p in prefixes for (key,) in self._db.execute(query, (p,))})

    def close(self) -> None:
        if self._unspared_bytes:
            self._try_to_renew_spare()
        self._db.close()

    def renew_spare(self) -> None:
        self._unspared_bytes = 0
        try:
            with _drafting(spare_of(self._path)) as draft:
                self._db.execute("VACUUM INTO ?", (str(draft),))
                _read(draft, "", whole=True)
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"cannot renew the spare copy of {self._path}: {error}") from error

    def _try_to_renew_spare(self) -> None:
        try:
            self.renew_spare()
        except StorageError as error:
            log.warning("%s", error)

    def _restore(self, damage: DamagedError, replaceable: bool) -> None:
        spare = spare_of(self._path)
        try:
            _read(spare, "", whole=True)
        except DamagedError:
            if not replaceable:
                raise DamagedError(
                    f"{damage}, and has no good spare; restore a backup, or move its folder away"
                ) from None
            self._set_aside()
            _create(self._path)
            log.error("%s, and has no good spare; starting afresh", damage)
            return
        self._set_aside()
        with _drafting(self._path) as draft:
            shutil.copyfile(spare, draft)
        log.error("%s; fell back to the last good state, from %s", damage, spare.name)

    def _set_aside(self) -> None:
        for suffix in ("-wal", "-shm", ""):
            if (part := Path(f"{self._path}{suffix}")).exists():
                part.replace(f"{self._path}.damaged{suffix}")

    def _unwritable(self, error: sqlite3.Error) -> StorageError:
        free_mib = shutil.disk_usage(self._path.parent).free // 2**20
        return StorageError(f"cannot write {self._path}: {error} ({free_mib} MiB free on its disk)")


def spare_of(path: Path) -> Path:
    return Path(f"{path}.spare")


def exists(path: Path) -> bool:
    return path.exists() or spare_of(path).exists()


def read_rows(path: Path, *prefixes: str) -> dict[str, bytes]:
    """One consistent view, also while another process writes. A store not yet made is empty."""
    if not exists(path):
        return {}
    try:
        return _read(path, *prefixes)
    except DamagedError as damage:
        if not spare_of(path).exists():
            raise
        log.warning("%s; showing the last good state", damage)
        return _read(spare_of(path), *prefixes)


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    with replacing(path) as draft:
        give_to_folder_owner(draft)
        yield draft


def _create(path: Path) -> None:
    try:
        with _drafting(path) as draft, closing(sqlite3.connect(draft)) as db:
            db.execute("CREATE TABLE rows (key TEXT PRIMARY KEY, value BLOB, checksum INTEGER)")
            db.execute(f"PRAGMA user_version = {STATE_FORMAT}")
    except sqlite3.Error as error:
        raise StorageError(f"cannot write {path}: {error}") from error


def _read(path: Path, *prefixes: str, without: str = "\0", whole: bool = False) -> dict[str, bytes]:
    """With `whole`, it checks every page and row, and keeps none."""
    if not path.exists():
        raise DamagedError(f"{path} is missing")
    if not os.access(path, os.R_OK):
        raise StorageError(f"cannot read {path}: permission denied; run as the user who owns it")
    query = "SELECT * FROM rows WHERE key >= ?1 AND key < ?1 || '~' AND instr(key, ?2) != 1"
    found = {}
    try:
        with closing(sqlite3.connect(path)) as db:
            db.execute("BEGIN")
            _check_header(db, path, whole)
            for key, value, checksum in (
                r for p in prefixes for r in db.execute(query, (p, without))
            ):
                if not isinstance(value, bytes) or _checksum(str(key), value) != checksum:
                    raise DamagedError(f"{path} is damaged: a row fails its checksum")
                if not whole:
                    found[key] = value
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if any(
            word in str(error) for word in ("disk I/O", "is full", "locked", "readonly", "open")
        ):
            raise StorageError(f"cannot open {path}: {error}; is its disk full?") from error
        raise DamagedError(f"{path} is damaged: {error}") from error
    return found


def _check_header(db: sqlite3.Connection, path: Path, whole: bool) -> None:
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if STATE_FORMAT < version < 256:
        raise StorageError(f"{path} has state format {version}; upgrade Fedling to open it")
    if version != STATE_FORMAT:
        raise DamagedError(f"{path} is damaged: it is empty or not a Fedling state file")
    if whole and db.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok":
        raise DamagedError(f"{path} is damaged: its pages are inconsistent")


def _checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
