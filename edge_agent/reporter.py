"""Knows when the agent owes the coordinator a status, and what the coordinator has yet to hear."""

import math

from fedling.protocol.messages import Order, Profile

News = tuple[int, Profile | None]
"""A session's number, and the profile to tell in it."""


class Reporter:
    def __init__(self, profile: Profile) -> None:
        self.serial, self.is_due = 1, True
        self._telling: News = 0, profile
        self._told: News = self._telling
        self._ordered_in, self._lost_at_s = 0, math.inf

    @property
    def untold_profile(self) -> Profile | None:
        return None if self._told == self._telling else self._telling[1]

    def away_s(self, now_s: float) -> int:
        return round(max(now_s - self._lost_at_s, 0))

    def tell(self) -> None:
        self.serial, self.is_due = self.serial % 127 + 1, True

    def on_link(self, up: bool, now_s: float) -> None:
        self._lost_at_s = min(self._lost_at_s, math.inf if up else now_s)
        self.tell()

    def on_order(self, order: Order, session: int) -> None:
        self._ordered_in = session
        if order.answers == self.serial:
            self.is_due, self._told, self._lost_at_s = False, self._telling, math.inf

    def review(self, profile: Profile, session: int, has_cause: bool) -> None:
        """Until a session has brought an order, the job may have become a private one. So a
        profile that tells of samples waits for that."""
        waits = profile.tells_of_samples and session != self._ordered_in
        if (news := (session, None if waits else profile)) != self._telling or has_cause:
            self._telling = news
            self.tell()
