"""The share of the fleet that has lately taken part in a round, and what a low one changes."""

import statistics
from collections import deque

from coordinator.job import Job

REMEMBERED_ROUNDS, LEAST_ROUNDS = 10, 3
GOOD_TURNOUT = 0.8
MAX_WIDENING = 3
AVERAGED_SHARE, MAX_AVERAGED = 0.35, 50


class Turnout:
    def __init__(self, job: Job) -> None:
        self._job, self._able = job, 1
        self._shares: deque[float] = deque(maxlen=REMEMBERED_ROUNDS)

    def note(self, updates: int, able_devices: int) -> None:
        self._able = max(able_devices, 1)
        self._shares.append(updates / self._able)

    @property
    def widening(self) -> float:
        """When devices come and go, each round pulls another way, and a model that lags behind
        them swings. So the default limit on bytes grows with the share of empty seats."""
        filled = statistics.mean(self._shares) * max(self._able / self._job.devices_per_round, 1)
        thin = self._job.schedule == "auto" and filled < GOOD_TURNOUT
        return min(filled**-2, MAX_WIDENING) if thin else 1

    def averaged(self, last_round: int) -> int:
        """How many versions the final model is the mean of, or 0. Even a small step takes on the
        class balance of whoever is online, and a mean does not."""
        # Just after a start, one thin round is no reason to average.
        thin = len(self._shares) >= LEAST_ROUNDS and statistics.mean(self._shares) < GOOD_TURNOUT
        swayed = thin and self._job.schedule == "auto"
        return min(int(AVERAGED_SHARE * last_round), MAX_AVERAGED) * swayed
