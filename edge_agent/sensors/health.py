"""The board's own warnings: its CPU's temperature, its supply and its battery."""

from dataclasses import dataclass
from pathlib import Path

from edge_agent.sensors.sysfs import hwmons, is_draining, number_of, supplies, text_of


@dataclass(frozen=True)
class Health:
    """`battery_percent` is None unless the board is running on it."""

    temperature_c: float | None = None
    under_volted: bool = False
    battery_percent: int | None = None


class HealthSensors:
    def __init__(self, root: Path) -> None:
        # Zones are picked by name: some Jetsons have one that always reads 100 degrees.
        zones = sorted(root.glob("class/thermal/thermal_zone*"))
        self._zones = [
            z for z in zones if text_of(z / "type").lower().startswith(("cpu", "x86_pkg"))
        ]
        self._alarms, self._mains = hwmons(root, "rpi_volt"), supplies(root, "Mains")
        self._batteries = supplies(root, "Battery", "UPS")

    def read(self) -> Health:
        readings = ((number_of(zone / "temp") or 0) / 1000 for zone in self._zones)
        heats = [heat for heat in readings if heat and -100 < heat < 200]
        plugged_in = any(number_of(mains / "online") for mains in self._mains)
        draining = () if plugged_in else filter(is_draining, self._batteries)
        charges = [n for battery in draining if (n := number_of(battery / "capacity")) is not None]
        alarm = any(number_of(supply / "in0_lcrit_alarm") for supply in self._alarms)
        return Health(max(heats, default=None), alarm, max(charges, default=None))
