"""Spreads a device's budget over the tasks that a job is likely to give it.

Even the number of its samples is private. So it is counted with noise, and that count alone sets
the rate of sampling and the noise of the steps.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedling.plan.privacy import JOB_IS_SPENT, LIMIT_IS_REACHED, Budget, Dose
from fedling.privacy.accountant import Bound, cost_of, epsilon_of, noise_within
from fedling.privacy.ledger import Account, Ledger, total_cost
from fedling.privacy.randomness import secret_gaussian
from fedling.protocol.messages import Spending, Task

COUNT_SHARE = 0.005
"""Of the budget's cost, for the first count. All later ones together take as much again."""

CHANGED = 4
"""A later count replaces the one in use if it is so many of its deviations away."""


@dataclass(frozen=True)
class Allowance:
    """`budget` is this job's, and `limit` the owner's for all jobs together."""

    ledger: Ledger
    job: bytes
    budget: Budget
    limit: Budget | None = None

    def spending(self) -> Spending:
        accounts = self.ledger.accounts()
        costs = np.array(accounts.get(self.job, Account()).cost), total_cost(accounts)
        return Spending(*(epsilon_of(cost, self.budget.delta) for cost in costs))

    def check(self) -> None:
        for bound in self._bounds():
            bound.check_not_spent()

    def dose(self, task: Task, samples: int, batch_size: int) -> Dose:
        """If each task to come were like this one, they would just use up what is left."""
        self.check()
        account, bounds = self.ledger.accounts().get(self.job, Account()), self._bounds()
        rounds = max(task.round - (account.first_round or task.round), account.tasks) + 1
        later_tasks = task.rounds_left * (account.tasks + 1) / rounds
        count_noise = noise_within(bounds, (1 + later_tasks * bool(account.tasks)) / COUNT_SHARE)
        counted = samples + float(secret_gaussian().draw((), count_noise))
        if account.tasks and abs(counted - account.samples) < CHANGED * count_noise:
            counted = account.samples
        counted = max(round(counted), 1)
        rate, steps = min(batch_size / counted, 1), task.steps * (1 + later_tasks)
        rest = [replace(bound, spent=bound.spent + cost_of(count_noise)) for bound in bounds]
        return Dose(counted, count_noise, rate, noise_within(rest, steps, rate))

    def charge(self, task: Task, dose: Dose) -> None:
        """For a task that is done. One that is dropped halfway shows nothing, and costs nothing."""
        cost = cost_of(dose.count_noise) + task.steps * cost_of(dose.noise, dose.rate)
        account = self.ledger.accounts().get(self.job, Account())
        for bound in self._bounds():
            bound.check(cost)
        history = dose.samples, account.first_round or task.round, account.tasks + 1
        self.ledger.book(self.job, Account(tuple((cost + account.cost).tolist()), *history))

    def _bounds(self) -> list[Bound]:
        accounts = self.ledger.accounts()
        account = accounts.get(self.job, Account())
        own = Bound(self.budget, np.array(account.cost), account.tasks, JOB_IS_SPENT)
        return [owners_bound(accounts, self.limit), own] if self.limit else [own]


def owners_bound(accounts: dict[bytes, Account], limit: Budget) -> Bound:
    tasks = sum(account.tasks for account in accounts.values())
    return Bound(limit, total_cost(accounts), tasks, LIMIT_IS_REACHED)
