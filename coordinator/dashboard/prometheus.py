"""A job's summary in Prometheus's text format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from coordinator.figures import DeviceSummary, Summary

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FAMILIES = {
    "job_info": "The job's state.",
    "rounds_total": "Rounds done.",
    "job_seconds": "The job's time at its last round.",
    "score": "The model's latest metrics.",
    "messages_refused_total": "Messages that no session opened.",
    "device_info": "A device's board, state, activity, last error and source of energy figures.",
    "device_holds_back": "1 if the device holds the job back.",
    "device_suspect": "1 if there is evidence against its updates.",
    "device_energy_joules_total": "Energy. All kinds but idle add up to the part above idle.",
    "device_bytes_total": "MQTT bytes by kind, up plus down.",
    "device_link_bytes_total": "MQTT bytes by direction.",
    "device_cpu_seconds_total": "The agent's CPU time.",
    "device_updates_total": "Updates by outcome.",
    "device_delay_seconds_total": "How long rounds have waited for the device.",
    "device_steps_per_second": "Its latest speed.",
    "device_staleness_rounds": "How late its last update was.",
    "device_temperature_celsius": "Its latest temperature.",
    "device_epsilon": "The privacy that it has spent in this job.",
    "device_skipped": "What it skipped of its data.",
}

_Sample = tuple[str, dict[str, str], float | None]


def exposition(summary: Summary) -> bytes:
    return generate_latest(_Collector(summary))


@dataclass(frozen=True)
class _Collector(Collector):
    summary: Summary

    def collect(self) -> Iterable[Metric]:
        families = {}
        for name, meaning in _FAMILIES.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            families[name] = Metric(f"fedling_{name.removesuffix('_total')}", meaning, kind)
        for name, labels, value in _samples(self.summary):
            if value is not None:
                families[name].add_sample(f"fedling_{name}", labels, value)
        return families.values()


def _samples(summary: Summary) -> Iterator[_Sample]:
    yield "job_info", {"state": summary.state}, 1
    yield "rounds_total", {}, summary.rounds
    yield "job_seconds", {"source": summary.time_source}, summary.time_s
    yield "messages_refused_total", {}, summary.messages_refused
    for metric, score in summary.metrics.items():
        yield "score", {"metric": metric, "source": summary.metrics_source}, score
    for name, device in summary.devices.items():
        yield "device_holds_back", {"device": name}, int(name in summary.held_back_by)
        for family, labels, value in _device_samples(device):
            yield f"device_{family}", {"device": name, **labels}, value


def _device_samples(device: DeviceSummary) -> Iterator[_Sample]:
    texts = "board", "state", "activity", "last_error", "energy_source"
    yield "info", {key: getattr(device, key) or "" for key in texts}, 1
    for kind, joules in device.energy_by_kind_j.items():
        yield "energy_joules_total", {"kind": kind}, joules
    for kind, size in device.bytes_by_kind.items():
        yield "bytes_total", {"kind": kind}, size
    for what, count in device.skipped.items():
        yield "skipped", {"what": what}, count
    yield "link_bytes_total", {"direction": "up"}, device.bytes_up
    yield "link_bytes_total", {"direction": "down"}, device.bytes_down
    yield "cpu_seconds_total", {}, device.cpu_s
    yield "updates_total", {"outcome": "applied"}, device.updates_applied
    yield "updates_total", {"outcome": "refused"}, device.updates_refused
    yield "updates_total", {"outcome": "left_out"}, device.updates_left_out
    yield "suspect", {}, int(bool(device.suspect))
    yield "delay_seconds_total", {}, device.delay_s
    yield "epsilon", {}, device.epsilon
    yield "steps_per_second", {}, device.steps_per_s
    yield "staleness_rounds", {}, device.staleness
    yield "temperature_celsius", {}, device.temperature_c
