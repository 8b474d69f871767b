"""Renyi accounts of Gaussian noise on Poisson samples (Mironov, Talwar and Zhang, 2019).

A cost holds the divergence at each of the `ORDERS`, and costs add up.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from fedling.errors import PrivacyError
from fedling.plan.format import Array
from fedling.plan.privacy import Budget

ORDERS = 1 + 2 ** (np.arange(-24, 81) / 8)
"""Ledgers store costs at these orders, so others would need a new format."""

NO_COST = np.zeros(len(ORDERS))

LEAST_NOISE, MOST_NOISE = 0.1, 1e6

LEAST_REST = 0.1
"""Of what a task has cost on average. A smaller rest of a budget would buy only noise."""

_HOPELESS, _TAIL, _CLOSE, _SLACK = 60, 12, 1.0005, 1 + 1e-9


def cost_of(noise: float, rate: float = 1.0) -> Array:
    """Of one sum, with noise of that many times its sensitivity, of samples taken at that rate."""
    cost: Array = ORDERS / (2 * noise**2)
    # Where even one step is beyond any budget, the bound without sampling will do.
    if rate < 1 and len(orders := ORDERS[cost < _HOPELESS]):
        cost[: len(orders)] = _log_moments(orders, noise, rate).clip(0) / (orders - 1)
    return cost


def _log_moments(orders: Array, noise: float, rate: float) -> Array:
    """Of the likelihood ratio. On so smooth a function, a plain sum is exact to rounding."""
    z = np.arange(-_TAIL, orders[-1] / noise + _TAIL, min(noise, 1) / 3)
    log_ratios = np.logaddexp(math.log1p(-rate), math.log(rate) + z / noise - 0.5 / noise**2)
    terms = np.outer(orders, log_ratios) - z * z / 2
    peaks = terms.max(1)
    moments: Array = np.exp(terms - peaks[:, None]).sum(1) / np.exp(-z * z / 2).sum()
    return np.asarray(peaks + np.log(moments))


def epsilon_of(cost: Array, delta: float) -> float:
    """By the conversion of Balle et al. (2020)."""
    epsilons = cost + np.log1p(-1 / ORDERS) - np.log(delta * ORDERS) / (ORDERS - 1)
    return max(float(epsilons.min()), 0.0) if cost.any() else 0.0


@dataclass(frozen=True)
class Bound:
    """A budget, what so many `tasks` have `spent` of it, and what is said once it is reached."""

    budget: Budget
    spent: Array = field(default_factory=NO_COST.copy)
    tasks: int = 0
    reason: str = "the privacy budget is too small for so many steps"

    def allows(self, cost: Array) -> bool:
        return epsilon_of(self.spent + cost, self.budget.delta) <= self.budget.epsilon

    def check(self, cost: Array) -> None:
        if not self.allows(cost):
            raise PrivacyError(self.reason)

    def check_not_spent(self) -> None:
        self.check(LEAST_REST * self.spent / max(self.tasks, 1))


def noise_within(bounds: Collection[Bound], steps: float, rate: float = 1.0) -> float:
    """The least with which that many more steps stay within each of the budgets."""

    def is_enough(noise: float) -> bool:
        cost = _SLACK * steps * cost_of(noise, rate)
        return all(bound.allows(cost) for bound in bounds)

    low, high = LEAST_NOISE, MOST_NOISE
    for bound in bounds:
        bound.check(steps * cost_of(high, rate))
    while high > _CLOSE * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
