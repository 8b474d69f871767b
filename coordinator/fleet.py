"""The fleet's identity and its enrolled devices. They outlive every job."""

import os
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from coordinator.records import FLEET_FILE, MEMBER_PREFIX
from fedling.config import suggestion
from fedling.errors import FedlingError
from fedling.files import locked
from fedling.machine import Changes, Entropy, rows_under
from fedling.packing import pack, unpack
from fedling.protocol.bundle import Bundle
from fedling.protocol.session import KEY_BYTES, derive
from fedling.protocol.signed_plan import verifying_key
from fedling.protocol.topics import COORDINATOR, Topics, check_device_name
from fedling.store import Store, read_rows
from fedling.transport.access import Access

SECRET_KEY = "secret"


class _Member(Struct, frozen=True):
    key: bytes


class Fleet:
    """The fleet as it was when it was read."""

    def __init__(self, secret: bytes, keys: dict[str, bytes]) -> None:
        self.secret, self.keys = secret, keys
        self.topics = Topics(derive(secret, b"fleet id", 4).hex())
        self.signing_key = derive(secret, b"plan signing")

    def secret_of(self, user: str) -> bytes:
        return self.secret if user == COORDINATOR else self.keys[user]

    def password_of(self, user: str) -> str | None:
        """Its password at the embedded broker. It reveals nothing of the key."""
        known = user == COORDINATOR or user in self.keys
        return derive(self.secret_of(user), b"broker password", 16).hex() if known else None

    def bundle(self, name: str, broker: Access) -> Bundle:
        fleet_key = verifying_key(self.signing_key)
        return Bundle(
            fleet=self.topics.fleet,
            name=name,
            key=self.keys[name],
            fleet_key=fleet_key,
            broker=broker,
        )


class Registry:
    """A change is done only once the spare copy has it too, so no fallback undoes a revocation."""

    def __init__(self, state: Path, entropy: Entropy = os.urandom) -> None:
        self.path, self._entropy = state / FLEET_FILE, entropy
        self._stamp: object = None

    def read(self) -> Fleet:
        self._stamp = self._current_stamp()
        rows = read_rows(self.path, "")
        if SECRET_KEY not in rows:
            self._change({})
            return self.read()
        members = rows_under(rows, MEMBER_PREFIX)
        return Fleet(rows[SECRET_KEY], {n: unpack(row, _Member).key for n, row in members.items()})

    def changed(self) -> bool:
        """Whether `read` may now give something else. It is cheap enough for every message."""
        return self._current_stamp() != self._stamp

    def enroll(self, *names: str) -> Fleet:
        """A name that is enrolled already keeps its key."""
        with self._writing() as store:
            held = store.load()
            keys = [MEMBER_PREFIX + check_device_name(name) for name in names]
            store.commit(
                {k: pack(_Member(self._entropy(KEY_BYTES))) for k in keys if k not in held}
            )
        return self.read()

    def revoke(self, name: str) -> None:
        """The key is erased. Enrolling the name again makes a new one."""
        enrolled = self.read().keys
        if name not in enrolled:
            raise FedlingError(f"no device '{name}' is enrolled; {suggestion(name, enrolled)}")
        self._change({MEMBER_PREFIX + name: None})

    def adopt(self, other: "Registry", names: Collection[str]) -> None:
        """Becomes the other fleet, with only the named devices, so that their bundles work here."""
        rows = read_rows(other.path, "")
        if missing := [name for name in names if MEMBER_PREFIX + name not in rows]:
            raise FedlingError(f"{missing[0]} is not enrolled in this job: run `fedling enroll`")
        self._change({key: rows[key] for key in (SECRET_KEY, *(MEMBER_PREFIX + n for n in names))})

    def _change(self, changes: Changes) -> None:
        with self._writing() as store:
            store.commit(changes)

    @contextmanager
    def _writing(self) -> Iterator[Store]:
        busy = f"another command is changing {self.path}; try again"
        with locked(self.path.with_suffix(".lock"), busy, 30), closing(Store(self.path)) as store:
            if SECRET_KEY not in store.load():
                store.commit({SECRET_KEY: self._entropy(KEY_BYTES)})
            yield store
            store.renew_spare()

    def _current_stamp(self) -> object:
        """A commit changes the write-ahead log, and moving it from there changes the file."""
        stamps = []
        for path in (self.path, Path(f"{self.path}-wal")):
            with suppress(FileNotFoundError):
                stat = path.stat()
                stamps += [(stat.st_ino, stat.st_size, stat.st_mtime_ns)] * bool(stat.st_size)
        return stamps
