"""Which devices hold a job back, and why."""

from coordinator.figures import DeviceSummary

NOTABLE_DELAY = 0.05
"""Of the job's time."""


def hindrances(
    devices: dict[str, DeviceSummary], state: str, time_s: float, rounds: int
) -> dict[str, str]:
    """Worst first: those whom a stalled job lacks, or those who have cost it much of its time."""
    if state in ("stalled", "waiting"):
        lacking = (n for n, d in devices.items() if d.state not in ("online", "revoked"))
        return {name: _trouble_of(devices[name]) for name in lacking}
    fastest = max((device.steps_per_s or 0 for device in devices.values()), default=0)
    round_s = time_s / max(rounds, 1)
    late = (item for item in devices.items() if item[1].delay_s > max(NOTABLE_DELAY * time_s, 1))
    return {
        name: f"rounds waited {d.delay_s:.0f} s for it; {_cause(d, fastest, round_s)}"
        for name, d in sorted(late, key=lambda item: -item[1].delay_s)
    }


def _cause(device: DeviceSummary, fastest: float, round_s: float) -> str:
    if trouble := _trouble_of(device):
        return trouble
    if device.offline_s > device.delay_s / 2:
        return f"it was offline for {device.offline_s:.0f} s"
    if device.overhead_s > round_s / 2:
        return f"its link and coding take {device.overhead_s:.1f} s a round"
    if device.last_pause:
        return f"it has been paused: {device.last_pause}"
    if (device.steps_per_s or fastest) < 0.8 * fastest:
        return f"it does {device.steps_per_s:.1f} steps a second, and the fastest {fastest:.1f}"
    return "its speed varies"


def _trouble_of(device: DeviceSummary) -> str:
    state = "" if device.state in ("online", "done", "unknown") else device.state
    slowed = device.slowed and f"slowed: {device.slowed}"
    return ": ".join(filter(None, (state, device.last_error))) or slowed
