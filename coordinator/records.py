"""The rows that the coordinator saves and `fedling status` reads. Nothing heavy is imported."""

import statistics
from typing import Literal

from msgspec import Struct, field

from fedling.machine import LOG_PREFIX
from fedling.protocol.messages import Profile, Score, Usage

SETUP_KEY = "setup"
PROGRESS_KEY = "progress"
PULSE_KEY = "pulse"
DOING_KEY = "doing"
MODELLED_KEY = "modelled"
DEVICE_PREFIX = "device/"
ROUND_PREFIX = f"{LOG_PREFIX}round/"
METRICS_PREFIX = f"{LOG_PREFIX}metrics/"
HELD_OUT_PREFIX = f"{LOG_PREFIX}held-out/"
TIMELINE_PREFIX = f"{LOG_PREFIX}timeline/"

Activity = Literal["waiting", "receiving", "training", "sending", "paused", "offline", "failing"]

NO_BROKER = "no broker"

KEPT_ROUNDS = 10_000
KEPT_DEVICE_ROUNDS = 200_000
"""Bounds the history of a large fleet: rounds kept, times devices in a round."""


def numbered(prefix: str, number: int) -> str:
    return f"{prefix}{number:012d}"


class Cost(Struct, frozen=True, array_like=True):
    bytes_up: int = 0
    bytes_down: int = 0
    cpu_ms: int = 0
    energy_mj: int = 0
    training_mj: int = 0
    coding_mj: int = 0
    radio_mj: int = 0
    measured_mj: int = 0
    bytes_model: int = 0
    bytes_update: int = 0
    bytes_resent: int = 0


class DeviceRecord(Struct):
    """`reading` is the device's own meter, and `total` what it has added up to in this job.
    `delay_s` is how long rounds have waited for it, once most others had answered."""

    profile: Profile | None = None
    reading: Usage = field(default_factory=Usage)
    total: Cost = field(default_factory=Cost)
    total_logged: Cost = field(default_factory=Cost)
    samples: int = 0
    version: int | None = None
    last_round: int = 0
    last_upload: bytes = b""
    updates_applied: int = 0
    updates_refused: int = 0
    last_error: str = ""
    speeds: list[float] = []
    overheads_s: list[float] = []
    score: Score | None = None
    temperature_c: int | None = None
    staleness: int = 0
    delay_s: float = 0.0
    offline_s: float = 0.0
    last_pause: str = ""

    @property
    def overhead_s(self) -> float:
        """All of a task but training: link, coding and saving. A median ignores an outage."""
        return statistics.median_low(self.overheads_s or [0.0])


class Contribution(Struct, frozen=True, array_like=True):
    """One device's part in one round, and its cost since its last."""

    steps: int
    staleness: int
    loss: float
    cost: Cost


class RoundRecord(Struct, frozen=True):
    """With what the whole fleet had spent by then."""

    time_s: float
    devices: dict[str, Contribution]
    fleet_bytes: int = 0
    fleet_mj: int = 0


class Progress(Struct, frozen=True):
    """The version `evaluated` was the last on the gateway's test set, and `scored` on the devices'
    held-out data."""

    version: int = 0
    evaluated: int = 0
    time_s: float = 0.0
    first_logged: int = 1
    metrics: dict[str, float] = {}
    test: Score = field(default_factory=Score)
    test_skipped: dict[str, int] = {}
    scored: int = 0
    held_out: dict[str, float] = {}
    held_out_samples: int = 0
    threshold: float | None = None
    best: int = 0
    stale_rounds: int = 0


class Span(Struct, frozen=True, array_like=True):
    device: str
    activity: Activity
    start_s: float
    end_s: float


class Doing(Struct, frozen=True):
    """The end of the timeline: its last page, and what each device has been doing since when."""

    page: int = 0
    spans: list[Span] = []
    open: dict[str, tuple[Activity, float]] = {}
    now_s: float = 0.0


class Pulse(Struct, frozen=True):
    """The running coordinator's view. Devices that are online and well are left out."""

    state: Literal["waiting", "training", "stalled", "finished"] = "waiting"
    reason: str = ""
    devices: dict[str, str] = {}
    messages_refused: int = 0
