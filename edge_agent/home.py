"""The agent's state folder: who the device is, where its data lies, and how far it has come."""

import os
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edge_agent.guest import Manners
from fedling.board_files import detect_board
from fedling.boards import Board
from fedling.errors import FedlingError
from fedling.files import locked, write_file
from fedling.packing import pack, unpack
from fedling.plan.privacy import USUAL_DELTA, Budget
from fedling.privacy import ledger
from fedling.privacy.accountant import epsilon_of
from fedling.protocol.bundle import Bundle
from fedling.store import Store, read_rows
from fedling.transport.cap import LEDGER_FILES, Cap

MEMBERSHIP_KEY = "membership"
SERVICE_FOLDER = Path("/var/lib/fedling-agent")


class Membership(Struct, frozen=True):
    """Without a board, it is detected at each start: a card may move to another one."""

    bundle: Bundle
    data: str
    board: Board | None = None
    memory_mib: int | None = None
    threads: int | None = None
    torch_model: str | None = None
    torch_loss: str | None = None
    cap_bytes: dict[str, int] = {}
    loader: str | None = None
    power_command: str | None = None
    manners: Manners = Manners()
    privacy_limit: Budget | None = None

    def profile(self) -> Board:
        return self.board or detect_board()


@dataclass(frozen=True)
class Home:
    folder: Path

    @classmethod
    def default(cls) -> "Home":
        """The service's folder once there is one, and else the user's own, even under sudo."""
        if os.path.lexists(SERVICE_FOLDER):
            return cls(SERVICE_FOLDER)
        user = os.environ.get("SUDO_USER", "") if os.geteuid() == 0 else ""
        return cls(Path(f"~{user}/.local/state/fedling-agent").expanduser())

    @property
    def lock(self) -> Path:
        return self.folder / "agent.lock"

    @property
    def state(self) -> Path:
        return self.folder / "agent.db"

    @property
    def identity(self) -> Path:
        return self.folder / "identity.db"

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    def cap(self) -> Cap | None:
        limits = self.membership().cap_bytes
        return Cap(limits, self.folder, time.monotonic) if limits else None

    def join(self, membership: Membership) -> None:
        busy = f"an agent is running in {self.folder}; stop it, then join"
        with locked(self.lock, busy), closing(Store(self.identity, replaceable=True)) as store:
            row = store.load().get(MEMBERSHIP_KEY)
            old = unpack(row, Membership) if row else None
            # Work done under another name, for another fleet or without a limit must not be sent.
            stricter = membership.privacy_limit and not (old and old.privacy_limit)
            if old is None or _who(old.bundle) != _who(membership.bundle) or stricter:
                self._erase(self.state)
            ledger.Ledger(self.folder).begin()
            store.commit({MEMBERSHIP_KEY: pack(membership)})

    def move_to(self, other: "Home") -> None:
        """Nothing here is erased until all of it is there."""
        membership, accounts = self.membership(), ledger.Ledger(self.folder).accounts()
        limit = membership.privacy_limit or other.privacy_limit()
        other.join(replace(membership, privacy_limit=limit))
        ledger.Ledger(other.folder).adopt(accounts)
        rows = read_rows(self.state, "") if limit == membership.privacy_limit else {}
        with closing(Store(other.state, replaceable=True)) as store:
            store.commit(dict.fromkeys(store.load()) | rows)
        for name in (name for name in LEDGER_FILES if (self.folder / name).exists()):
            write_file(other.folder / name, (self.folder / name).read_bytes())
        shutil.rmtree(self.cache, ignore_errors=True)
        self._erase(self.identity)
        self._erase(self.state)

    def privacy_limit(self) -> Budget | None:
        """It outlasts a new join."""
        row = read_rows(self.identity, MEMBERSHIP_KEY).get(MEMBERSHIP_KEY)
        return unpack(row, Membership).privacy_limit if row else None

    def privacy_spent(self) -> str:
        """Empty if nothing is spent or limited. Raises if the ledger is of no use."""
        accounts, limit = ledger.Ledger(self.folder).accounts(), self.privacy_limit()
        delta = limit.delta if limit else USUAL_DELTA
        jobs = f"{len(accounts)} private job{'s' * (len(accounts) != 1)}"
        spent = f"epsilon {epsilon_of(ledger.total_cost(accounts), delta):.3f} spent in {jobs}"
        return f"{spent}, of {limit}" if limit else f"{spent}, at delta {delta:g}" * bool(accounts)

    def membership(self) -> Membership:
        row = read_rows(self.identity, MEMBERSHIP_KEY).get(MEMBERSHIP_KEY)
        if row is None:
            raise FedlingError(
                f"this device has not joined a fleet in {self.folder}: run "
                "`fedling-agent join BUNDLE --data PATH` with the same --state"
            )
        return unpack(row, Membership)

    def _erase(self, store: Path) -> None:
        for file in self.folder.glob(f"{store.name}*"):
            file.unlink()


def _who(bundle: Bundle) -> tuple[bytes, str]:
    return bundle.fleet_key, bundle.name
