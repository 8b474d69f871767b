"""What a device's samples have paid, in each private job. Nothing leaves before it is booked."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct

from fedling.errors import FormatError, PrivacyError
from fedling.files import give_to_folder_owner, write_file
from fedling.packing import checked_body, pack, unpack, with_digest
from fedling.plan.format import Array
from fedling.privacy.accountant import NO_COST

LEDGER_FORMAT = 1
LEDGER_FILES = "privacy.ledger", "privacy.ledger.spare"

DAMAGED = (
    "its privacy ledger is damaged or gone, so it sends nothing; restore the ledger, or remove "
    "what is left of it and join again, which forgets what was spent"
)


class Account(Struct, frozen=True):
    """Of one job. `samples` is the noisy count that stands for the true one."""

    cost: tuple[float, ...] = tuple(NO_COST.tolist())
    samples: int = 0
    first_round: int = 0
    tasks: int = 0


class _Header(Struct):
    format: int


class _Book(Struct, frozen=True):
    format: int = LEDGER_FORMAT
    accounts: dict[bytes, Account] = {}


class Ledger:
    """Both copies are written before anything is sent, so either accounts for all that was."""

    def __init__(self, folder: Path) -> None:
        self._files = [folder / name for name in LEDGER_FILES]

    def begin(self) -> None:
        """Only joining does this, so that a vanished ledger is not taken for a new one."""
        if not any(file.exists() for file in self._files):
            self._write({})

    def accounts(self) -> dict[bytes, Account]:
        for file in self._files:
            with suppress(OSError, FormatError):
                body = checked_body(file.read_bytes(), file)
                if unpack(body, _Header).format > LEDGER_FORMAT:
                    raise PrivacyError("its privacy ledger is from a newer Fedling; upgrade it")
                return unpack(body, _Book).accounts
        raise PrivacyError(DAMAGED)

    def book(self, job: bytes, account: Account) -> None:
        self._write(self.accounts() | {job: account})

    def adopt(self, others: dict[bytes, Account]) -> None:
        """Of a job that both have, one holds an earlier state of the other, and the later stays."""
        own = self.accounts()
        later = {j: each for j, each in others.items() if each.tasks > own.get(j, Account()).tasks}
        self._write(own | later)

    def _write(self, accounts: dict[bytes, Account]) -> None:
        data = with_digest(pack(_Book(LEDGER_FORMAT, accounts)))
        try:
            for file in self._files:
                write_file(file, data)
                give_to_folder_owner(file)
        except OSError as error:
            raise PrivacyError(f"it cannot write its privacy ledger: {error.strerror}") from None


def total_cost(accounts: dict[bytes, Account]) -> Array:
    return sum((np.array(account.cost) for account in accounts.values()), NO_COST)
