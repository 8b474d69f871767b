"""When the agent slows down or pauses, for the sake of the board and its owner."""

import math
import re

from msgspec import Struct

from edge_agent.sensors.health import Health
from edge_agent.work import Restraint
from fedling.boards import Board

WARM_BELOW_C, COOLED_C = 5, 3
LOW_BATTERY_PERCENT = 20
BUSY_SHARE, EASED_SHARE = 0.75, 0.5
"""Of all cores, taken by other programs."""

HOLD_S = 10.0
"""A reason stands this long after it has passed, so that a flicker costs few messages."""

HOT, WARM, BUSY = "it is hot", "it is warm", "it is busy with other work"


class Manners(Struct, frozen=True):
    """The owner's wishes. `hours` are minutes after midnight: when to begin, and when to end."""

    hours: tuple[int, int] | None = None
    daily_wh: float | None = None


class Guest:
    def __init__(self, board: Board, manners: Manners) -> None:
        self._board, self._manners = board, manners
        self._paused_until_s = self._slowed_until_s = -math.inf
        self.restraint = Restraint()

    def review(
        self, health: Health, others_share: float, minute: int, spent_j: float, now_s: float
    ) -> Restraint:
        hours, daily_wh, old = self._manners.hours, self._manners.daily_wh, self.restraint
        heat_c, battery = health.temperature_c or -math.inf, health.battery_percent
        warm = heat_c >= self._board.hot_c - WARM_BELOW_C
        pauses = {
            "it is outside its allowed hours": hours
            and (minute - hours[0]) % 1440 >= (hours[1] - hours[0]) % 1440,
            "its daily energy budget is spent": daily_wh and spent_j >= 3600 * daily_wh,
            "its battery is low": battery is not None and battery < LOW_BATTERY_PERCENT,
            "its supply is under-volted": health.under_volted,
            HOT: heat_c >= self._board.hot_c or (warm and old.paused == HOT),
        }
        slowings = {
            WARM: heat_c >= self._board.hot_c - WARM_BELOW_C - COOLED_C * (old.slowed == WARM),
            BUSY: others_share > (EASED_SHARE if old.slowed == BUSY else BUSY_SHARE),
        }
        paused, slowed = (next(filter(each.get, each), "") for each in (pauses, slowings))
        self._paused_until_s = now_s + HOLD_S if paused else self._paused_until_s
        self._slowed_until_s = now_s + HOLD_S if slowed else self._slowed_until_s
        self.restraint = Restraint(
            paused or old.paused * (now_s < self._paused_until_s),
            slowed or old.slowed * (now_s < self._slowed_until_s),
        )
        return self.restraint


def parse_hours(text: str) -> tuple[int, int]:
    clock = r"\s*([01]?\d|2[0-4])(?:[:.]([0-5]\d))?\s*"
    found = re.fullmatch(f"{clock}[-\N{EN DASH}]{clock}", text)
    first, end = (60 * int(found[i]) + int(found[i + 1] or 0) if found else 0 for i in (1, 3))
    if first % 1440 == end % 1440:
        raise ValueError("give two different times of a 24-hour clock, as in 22:00-06:30")
    return first, end
