"""The rows that the coordinator saves and `fedling status` reads. Nothing heavy is imported."""

import statistics
from typing import Literal, NamedTuple

from msgspec import Struct, field

from fedling.machine import LOG_PREFIX, Saved
from fedling.packing import pack, unpack
from fedling.protocol.messages import Profile, Score, Spending, Usage

FLEET_FILE, MEMBER_PREFIX = "fleet.db", "device/"
"""The enrolled devices have a store of their own, in the state folder."""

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


class Measure(NamedTuple):
    """An update's lengths, and its training loss."""

    weights: float = 0.0
    buffers: float = 0.0
    loss: float = 0.0


class Conduct(Struct, frozen=True, omit_defaults=True):
    """How a device's updates compare with the others'.

    Its last had this `measure`, and `stretch` times the usual length. `overlong` and `harmful` are
    running shares of its recent updates, and `fit` is what the last harmful one did on the trusted
    samples. Its scores of all versions in the span `contradicted` were far below its peers', and
    the last gave these `accuracies`.
    """

    measure: Measure = Measure()
    stretch: float = 0.0
    overlong: float = 0.0
    harmful: float = 0.0
    was_harmful: bool = False
    is_shut_out: bool = False
    fit: tuple[float, float] = (0.0, 0.0)
    contradicted: tuple[int, int] | None = None
    accuracies: tuple[float, float] | None = None
    counted_samples: int | None = None

    @property
    def is_left_out(self) -> bool:
        return self.was_harmful or self.is_shut_out

    @property
    def is_doubted(self) -> bool:
        """A device whose data is merely unusual has had a few rounds to teach it."""
        return self.contradicted is not None and self.contradicted[1] - self.contradicted[0] >= 4

    @property
    def is_heeded(self) -> bool:
        return not (self.is_shut_out or self.is_doubted)

    @property
    def evidence(self) -> str:
        """Empty unless it is a suspect."""
        if self.is_shut_out:
            change = f"takes the fit to data.trusted from {self.fit[0]:.2f} to {self.fit[1]:.2f}"
            return f"its updates are left out, as one alone {change}, where chance is 0.50"
        if self.is_doubted and self.accuracies:
            own, peers = (f"{accuracy:.0%}" for accuracy in self.accuracies)
            found = f"agrees with {own} of its labels, and {peers} of others' in the same classes"
            return f"its updates count for little, as the model {found}"
        if self.overlong > 0.75:
            return f"its updates are shortened, being {self.stretch:.1f} times the usual length"
        return ""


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
    personal: Score | None = None
    conduct: Conduct = field(default_factory=Conduct)
    updates_left_out: int = 0
    spending: Spending | None = None

    @property
    def overhead_s(self) -> float:
        """All of a task but training: link, coding and saving. A median ignores an outage."""
        return statistics.median_low(self.overheads_s or [0.0])


class Contribution(Struct, frozen=True, array_like=True):
    """One device's part in one round, and its cost since its last. `share` is its part in the
    step, as the defences leave it."""

    steps: int
    staleness: int
    loss: float
    cost: Cost
    share: float | None = None


class RoundRecord(Struct, frozen=True):
    """With what the whole fleet had spent by then."""

    time_s: float
    devices: dict[str, Contribution]
    fleet_bytes: int = 0
    fleet_mj: int = 0


class Progress(Struct, frozen=True):
    """The version `evaluated` was the last on the gateway's test set, and `scored` on the devices'
    held-out data.

    `privacy` is the level and delta with which the model was trained. Where the gateway adds the
    noise, `privacy_spent` is the sum over rounds of one over its square.
    """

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
    privacy: tuple[str, float] | None = None
    privacy_spent: float = 0.0
    epsilon: float = 0.0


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


def progress_in(rows: Saved) -> Progress:
    """A job that has saved none is at its start."""
    return unpack(rows.get(PROGRESS_KEY, pack({})), Progress)
