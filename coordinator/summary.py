"""The job's summary, as `fedling status --json` prints it. It is read from the saved rows alone."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict

from coordinator import records
from coordinator.job import MAX_SCORING_GAP, Job
from coordinator.records import Cost, DeviceRecord, Progress, Pulse, RoundRecord
from fedling.data.spec import Task
from fedling.machine import Saved, rows_under
from fedling.metrics import metrics_of
from fedling.packing import pack, unpack
from fedling.protocol.messages import Choice

STATE_PREFIXES = (
    records.PROGRESS_KEY,
    records.PULSE_KEY,
    records.MODELLED_KEY,
    records.DEVICE_PREFIX,
)
HISTORY_PREFIXES = (records.ROUND_PREFIX, records.METRICS_PREFIX, records.HELD_OUT_PREFIX)


class Spent(Struct, frozen=True):
    bytes_up: int
    bytes_down: int
    cpu_s: float
    energy_j: float
    energy_source: str


class DeviceRound(Spent, frozen=True):
    steps: int
    staleness: int
    loss: float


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
    state: str
    reason: str
    time_s: float
    time_source: str
    messages_refused: int
    devices: dict[str, DeviceSummary]
    history: list[RoundSummary]


def summarize(rows: Saved, enrolled: Iterable[str], serving: bool, job: Job) -> Summary:
    progress = unpack(rows.get(records.PROGRESS_KEY, pack({})), Progress)
    pulse = unpack(rows.get(records.PULSE_KEY, pack({})), Pulse)
    state, reason = str(pulse.state), pulse.reason
    ended = job.ends_at(progress.version, progress.stale_rounds)
    if not serving:
        state, reason = ("finished", "") if ended else ("stopped", "run `fedling serve`")
    if ended and not job.ends_at(progress.version):
        reason = f"stopped early, after {progress.stale_rounds} rounds without a better version"
    needs_scores = job.patience or job.task == "anomaly" or (job.data.holdout and not job.data.test)
    overdue = state == "finished" or progress.version > 2 * (job.evaluate_every or MAX_SCORING_GAP)
    if needs_scores and overdue and not progress.scored and not reason:
        reason = "no device has enough held-out data to score the model"
    tested = progress.evaluated > 0 and (
        bool(job.data.test) or progress.evaluated >= progress.scored
    )
    saved = {n: unpack(r, DeviceRecord) for n, r in rows_under(rows, records.DEVICE_PREFIX).items()}
    names, devices = set(enrolled), {}
    for name in sorted(names | saved.keys()):
        record = saved.get(name, DeviceRecord())
        if record.profile is None and name not in pulse.devices:
            seen = "never seen"
        elif state == "finished" and record.version == progress.version:
            seen = "done"
        else:
            seen = pulse.devices.get(name, "online") if serving else "unknown"
        devices[name] = _device(
            record, seen if name in names else "revoked", job.task, progress.threshold
        )
    if layers := min((d.frozen_layers for d in devices.values() if d.updates_applied), default=0):
        untrained = f"no device has the memory to train the first {layers} of the layers"
        reason = "; ".join(filter(None, (reason, untrained)))
    return Summary(
        rounds=progress.version,
        metrics=progress.metrics if tested else progress.held_out,
        metrics_source="test" if tested else "held_out",
        held_out=progress.held_out,
        held_out_samples=progress.held_out_samples,
        best_round=progress.best or None,
        test_skipped=progress.test_skipped,
        state=state,
        reason=reason,
        time_s=round(progress.time_s, 3),
        time_source="modelled" if records.MODELLED_KEY in rows else "measured",
        messages_refused=pulse.messages_refused,
        devices=devices,
        history=_history(rows),
    )


def _spent(cost: Cost) -> Spent:
    return Spent(
        cost.bytes_up, cost.bytes_down, cost.cpu_ms / 1e3, cost.energy_mj / 1e3, "estimated"
    )


def _device(record: DeviceRecord, state: str, task: Task, threshold: float | None) -> DeviceSummary:
    profile = record.profile
    return DeviceSummary(
        **asdict(_spent(record.total)),
        updates_applied=record.updates_applied,
        updates_refused=record.updates_refused,
        epsilon=None,
        state=state,
        last_error=record.last_error,
        version=record.version,
        samples=record.samples,
        board=profile.board if profile else None,
        emulated=profile.emulated if profile else False,
        precision=profile.precision if profile else None,
        steps_per_s=round(record.speeds[-1], 2) if record.speeds else None,
        **asdict(profile.choice if profile else Choice()),
        room_mib=profile.room_mib if profile else None,
        skipped=profile.skipped if profile else {},
        held_out=metrics_of(task, record.score, threshold) if record.score else {},
    )


def _history(rows: Saved) -> list[RoundSummary]:
    kinds, history = [rows_under(rows, prefix) for prefix in HISTORY_PREFIXES[1:]], []
    for key, row in rows_under(rows, records.ROUND_PREFIX).items():
        record = unpack(row, RoundRecord)
        test, held_out = (unpack(kind.get(key, pack({})), dict[str, float]) for kind in kinds)
        devices = {
            name: DeviceRound(
                **asdict(_spent(part.cost)),
                steps=part.steps,
                staleness=part.staleness,
                loss=part.loss,
            )
            for name, part in record.devices.items()
        }
        history.append(
            RoundSummary(int(key), round(record.time_s, 3), test or held_out, held_out, devices)
        )
    return history
