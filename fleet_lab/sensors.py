"""An emulated board's sensors: a tree like /sys, which the agent reads as it would the real one."""

from contextlib import suppress
from pathlib import Path

COUNTER_RANGE_UJ = 2**36

_ZONE, _COUNTER = "class/thermal/thermal_zone0", "class/powercap/intel-rapl:0"
_FILES = {
    f"{_ZONE}/type": "cpu-thermal",
    "class/hwmon/hwmon0/name": "rpi_volt",
    "class/power_supply/pack/type": "Battery",
    "class/power_supply/pack/capacity": "5",
    f"{_COUNTER}/name": "psys",
    f"{_COUNTER}/max_energy_range_uj": str(COUNTER_RANGE_UJ),
}
AILMENTS = {
    "overheat": (f"{_ZONE}/temp", "100000"),
    "under_voltage": ("class/hwmon/hwmon0/in0_lcrit_alarm", "1"),
    "low_battery": ("class/power_supply/pack/status", "Discharging"),
}


def build_tree(root: Path) -> Path:
    for name, text in _FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def set_ailment(root: Path, kind: str, active: bool) -> None:
    name, text = AILMENTS[kind]
    (root / name).write_text(text * active)


def set_energy(root: Path, joules: float) -> None:
    with suppress(OSError):  # Its disk may be full.
        (root / _COUNTER / "energy_uj").write_text(str(round(1e6 * joules) % COUNTER_RANGE_UJ))
