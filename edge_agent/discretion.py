"""What a device keeps to itself under privacy, and what its owner lets it take part in."""

import logging
from dataclasses import dataclass

from fedling.data.spec import DataSpec
from fedling.errors import OUT_OF_MEMORY, PrivacyError, Shortage
from fedling.plan.format import Plan
from fedling.plan.privacy import Budget
from fedling.privacy.allowance import Allowance, owners_bound
from fedling.privacy.ledger import Ledger

NOT_PRIVATE = "its owner allows only jobs whose `privacy` protects each sample"
WITHHELD = (
    "it cannot use its data; under privacy only the device is told why: run "
    "`fedling-agent doctor` there, or read its log"
)

log = logging.getLogger(__name__)


@dataclass
class Discretion:
    ledger: Ledger
    limit: Budget | None = None
    _logged: str = ""

    def admit(self, spec: DataSpec, plan: Plan | None) -> None:
        """Ask before the data is read, since even whether it suits a job is an answer."""
        if self.limit is None:
            return
        if not (spec.private and (plan is None or plan.recipe.privacy)):
            raise PrivacyError(NOT_PRIVATE)
        owners_bound(self.ledger.accounts(), self.limit).check_not_spent()

    def allowance(self, job: bytes, plan: Plan) -> Allowance | None:
        budget = plan.recipe.privacy
        return Allowance(self.ledger, job, budget, self.limit) if budget else None

    def problem(self, error: Exception, text: str, spec: DataSpec | None) -> str:
        """A name, a count or a line number in it could tell of a sample."""
        harmless = isinstance(error, PrivacyError | Shortage) or text == OUT_OF_MEMORY
        if harmless or not (spec and spec.private):
            return text
        self.note(text)
        return WITHHELD

    def note(self, text: str) -> None:
        """For the owner's eyes, once."""
        if text and text != self._logged:
            log.warning("kept from the coordinator: %s", text)
        self._logged = text
