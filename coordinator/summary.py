"""Makes a job's summary and timeline from its saved rows alone."""

from collections.abc import Iterable

from msgspec.structs import asdict, replace

from coordinator import records
from coordinator.figures import DeviceRound, DeviceSummary, RoundSummary, Spent, Summary
from coordinator.hindrances import hindrances
from coordinator.job import MAX_SCORING_GAP, Job
from coordinator.records import Cost, DeviceRecord, Doing, Progress, Pulse, RoundRecord, Span
from fedling.data.spec import Task
from fedling.machine import Saved, rows_under
from fedling.metrics import badness, metrics_of
from fedling.packing import pack, unpack
from fedling.protocol.messages import Choice, Score, energy_source

STATE_PREFIXES = (
    records.PROGRESS_KEY,
    records.PULSE_KEY,
    records.MODELLED_KEY,
    records.DEVICE_PREFIX,
    records.DOING_KEY,
)
HISTORY_PREFIXES = (records.ROUND_PREFIX, records.METRICS_PREFIX, records.HELD_OUT_PREFIX)
TIMELINE_PREFIXES = records.TIMELINE_PREFIX, records.DOING_KEY, records.PROGRESS_KEY


def summarize(rows: Saved, enrolled: Iterable[str], serving: bool, job: Job) -> Summary:
    progress = records.progress_in(rows)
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
    if job.privacy and not progress.version:
        progress = replace(progress, privacy=(job.privacy.level, job.privacy.delta))
    level, delta = progress.privacy or (None, None)
    doing = unpack(rows.get(records.DOING_KEY, pack({})), Doing)
    for name in sorted(names | saved.keys()):
        record = saved.get(name, DeviceRecord())
        if record.profile is None and name not in pulse.devices:
            seen = "never seen"
        elif state == "finished" and record.version == progress.version:
            seen = "done"
        else:
            seen = pulse.devices.get(name, "online") if serving else "unknown"
        activity = doing.open.get(name, ("",))[0] if serving and name in names else ""
        devices[name] = _device(
            record, seen if name in names else "revoked", activity, job.task, progress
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
        held_back_by=hindrances(devices, state, progress.time_s, progress.version),
        worst_device=_worst(job.task, {n: r.score for n, r in saved.items() if n in names}),
        worst_personal=_worst(job.task, {n: r.personal for n, r in saved.items() if n in names}),
        state=state,
        reason=reason,
        time_s=round(progress.time_s, 3),
        time_source="modelled" if records.MODELLED_KEY in rows else "measured",
        messages_refused=pulse.messages_refused,
        devices=devices,
        history=_history(rows, losses=level != "sample"),
        privacy=level,
        delta=delta,
    )


def read_timeline(rows: Saved) -> list[Span]:
    """From the rows under `TIMELINE_PREFIXES`. Between its spans, a device was waiting for work."""
    doing = unpack(rows.get(records.DOING_KEY, pack({})), Doing)
    pages = (unpack(row, list[Span]) for row in rows_under(rows, records.TIMELINE_PREFIX).values())
    now_s = max(doing.now_s, records.progress_in(rows).time_s)
    unended = (Span(name, kind, since_s, now_s) for name, (kind, since_s) in doing.open.items())
    return [
        span
        for page in (*pages, doing.spans, unended)
        for span in page
        if span.activity != "waiting"
    ]


def _worst(task: Task, scores: dict[str, Score | None]) -> str | None:
    rated = {name: badness(task, s) for name, s in scores.items() if s and s.samples}
    return max(rated, key=rated.__getitem__, default=None)


def _spent(cost: Cost) -> Spent:
    joules = {"training": cost.training_mj, "coding": cost.coding_mj, "radio": cost.radio_mj}
    above_mj = sum(joules.values())
    joules["idle"] = max(cost.energy_mj - above_mj, 0)
    sizes = {"model": cost.bytes_model, "update": cost.bytes_update, "resent": cost.bytes_resent}
    sizes["control"] = max(cost.bytes_up + cost.bytes_down - sum(sizes.values()), 0)
    energy = cost.energy_mj / 1e3, energy_source(cost.energy_mj, cost.measured_mj), above_mj / 1e3
    by_kind = {kind: mj / 1e3 for kind, mj in joules.items()}
    return Spent(cost.bytes_up, cost.bytes_down, cost.cpu_ms / 1e3, *energy, by_kind, sizes)


def _device(
    record: DeviceRecord, state: str, activity: str, task: Task, progress: Progress
) -> DeviceSummary:
    profile, threshold, spending = record.profile, progress.threshold, record.spending
    return DeviceSummary(
        **asdict(_spent(record.total)),
        updates_applied=record.updates_applied,
        updates_refused=record.updates_refused,
        epsilon=spending.epsilon if spending else progress.epsilon if progress.privacy else None,
        epsilon_total=spending.total if spending else None,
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
        activity=activity,
        slowed=profile.slowed if profile else "",
        staleness=record.staleness,
        delay_s=round(record.delay_s, 2),
        overhead_s=round(record.overhead_s, 2),
        offline_s=round(record.offline_s, 1),
        last_pause=record.last_pause,
        temperature_c=record.temperature_c,
        skipped=profile.skipped if profile else {},
        held_out=metrics_of(task, record.score, threshold) if record.score else {},
        personal=metrics_of(task, record.personal) if record.personal else {},
        suspect=record.conduct.evidence,
        updates_left_out=record.updates_left_out,
        counted_samples=record.conduct.counted_samples or record.samples,
    )


def _history(rows: Saved, losses: bool) -> list[RoundSummary]:
    kinds, history = [rows_under(rows, prefix) for prefix in HISTORY_PREFIXES[1:]], []
    for key, row in rows_under(rows, records.ROUND_PREFIX).items():
        record = unpack(row, RoundRecord)
        test, held_out = (unpack(kind.get(key, pack({})), dict[str, float]) for kind in kinds)
        devices = {
            name: DeviceRound(
                **asdict(_spent(part.cost)),
                steps=part.steps,
                staleness=part.staleness,
                loss=part.loss if losses else None,
                share=part.share,
            )
            for name, part in record.devices.items()
        }
        history.append(
            RoundSummary(int(key), round(record.time_s, 3), test or held_out, held_out, devices)
        )
    return history
