"""The records of a job's summary, as `fedling status --json` prints them."""

from msgspec import Struct


class Spent(Struct, frozen=True):
    bytes_up: int
    bytes_down: int
    cpu_s: float
    energy_j: float
    energy_source: str
    energy_above_idle_j: float
    energy_by_kind_j: dict[str, float]
    bytes_by_kind: dict[str, int]


class DeviceRound(Spent, frozen=True):
    steps: int
    staleness: int
    loss: float | None
    share: float | None


class DeviceSummary(Spent, frozen=True):
    """An emulated device's CPU time is that of the board which it models."""

    updates_applied: int
    updates_refused: int
    epsilon: float | None
    state: str
    last_error: str
    version: int | None
    samples: int
    board: str | None
    emulated: bool
    precision: str | None
    steps_per_s: float | None
    engine: str
    threads: int
    part_size: int | None
    frozen_layers: int
    room_mib: int | None
    skipped: dict[str, int]
    held_out: dict[str, float]
    activity: str
    slowed: str
    staleness: int
    delay_s: float
    overhead_s: float
    offline_s: float
    last_pause: str
    temperature_c: int | None
    personal: dict[str, float]
    suspect: str
    updates_left_out: int
    counted_samples: int
    epsilon_total: float | None


class RoundSummary(Struct, frozen=True):
    round: int
    time_s: float
    metrics: dict[str, float]
    held_out: dict[str, float]
    devices: dict[str, DeviceRound]


class Summary(Struct, frozen=True):
    """`metrics` are on the gateway's test set, or without one those `held_out`."""

    rounds: int
    metrics: dict[str, float]
    metrics_source: str
    held_out: dict[str, float]
    held_out_samples: int
    best_round: int | None
    test_skipped: dict[str, int]
    held_back_by: dict[str, str]
    worst_device: str | None
    worst_personal: str | None
    state: str
    reason: str
    time_s: float
    time_source: str
    messages_refused: int
    devices: dict[str, DeviceSummary]
    history: list[RoundSummary]
    privacy: str | None
    delta: float | None
