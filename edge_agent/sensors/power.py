"""The power sensors that a board may have, best first."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from edge_agent.sensors.sysfs import SYSFS, hwmons, is_draining, number_of, supplies, text_of
from fedling.errors import FedlingError

COMMAND_LIMIT_S = 5.0
OWNERS_METER = "the owner's meter"
MAX_WATTS = 2000.0

INPUT_RAILS = "POM_5V_IN", "VDD_IN"
AGX_RAILS = "VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"
"""The AGX Orin has no input rail. Its fourth, the memory's, is already part of the last."""

PMIC_GAIN, PMIC_OFFSET_W = 1.1451, 0.5879
"""From the Pi 5's rails to its input: a fit against a USB-C meter (jfikar/RPi5-power)."""


@dataclass(frozen=True)
class Sensor:
    """`read` is told the seconds since it was last called. `files` must be readable for it."""

    name: str
    read: Callable[[float], float | None]
    files: Sequence[Path] = field(default_factory=list)

    def watts(self, since_s: float) -> float | None:
        """None for no reading, or one that cannot be true."""
        found = self.read(since_s)
        return found if found is not None and 0 < found < MAX_WATTS else None

    @property
    def forbidden(self) -> list[Path]:
        return [file for file in self.files if not os.access(file, os.R_OK)]


def find_sensors(root: Path, command: str | None = None) -> list[Sensor]:
    own = [Sensor(OWNERS_METER, partial(_meter_w, shlex.split(command)))] if command else []
    return [*own, *_jetson(root), *_pi5(root), *_shunts(root), *_batteries(root), *_rapl(root)]


def checked_meter(command: str) -> str:
    """With its program's whole path, so that a service finds it too."""
    with suppress(ValueError):
        program, *arguments = shlex.split(command)
        words = [str(Path(shutil.which(program) or program).absolute()), *arguments]
        if _meter_w(words, 0):
            return shlex.join(words)
    raise FedlingError(
        f"--power-command must print watts, such as 3.2, within {COMMAND_LIMIT_S:g} s"
    )


def _jetson(root: Path) -> Iterator[Sensor]:
    rails: dict[str, tuple[list[Path], float]] = {}
    for label in root.glob("bus/i2c/drivers/ina3221x/*/iio:device*/rail_name_[0-2]"):
        rails[text_of(label)] = [label.with_name(f"in_power{label.name[-1]}_input")], 1e-3
    for label in root.glob("bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label"):
        files = [label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr")]
        rails[text_of(label)] = files, 1e-6
    choices = [*([name] for name in INPUT_RAILS), AGX_RAILS]
    if names := next((names for names in choices if rails.keys() >= set(names)), None):
        yield _summed("INA3221", [rails[name] for name in names])
    elif locked := [
        f for f in root.glob("bus/i2c/drivers/ina3221x/*/iio:device*/rail_name_0") if "" in rails
    ]:
        yield Sensor("INA3221", lambda _: None, locked)


def _shunts(root: Path) -> Iterator[Sensor]:
    for hwmon in hwmons(root, "ina219", "ina226"):
        yield _summed(text_of(hwmon / "name").upper(), [([hwmon / "power1_input"], 1e-6)])


def _summed(name: str, rails: list[tuple[list[Path], float]]) -> Sensor:
    """A rail's watts are the product of its files and its unit."""

    def read(_since_s: float) -> float | None:
        products = [_product(*rail) for rail in rails]
        return None if None in products else sum(filter(None, products))

    return Sensor(name, read, [file for files, _ in rails for file in files])


def _product(files: list[Path], unit: float) -> float | None:
    numbers = [number for file in files if (number := number_of(file)) is not None]
    return unit * math.prod(numbers) if len(numbers) == len(files) else None


def _batteries(root: Path) -> Iterator[Sensor]:
    def drain_w(battery: Path) -> float:
        # Drivers differ on the sign of a current that leaves the battery.
        pair = [battery / "voltage_now", battery / "current_now"]
        return abs(_product([battery / "power_now"], 1e-6) or _product(pair, 1e-12) or 0)

    if found := supplies(root, "Battery", "UPS"):
        yield Sensor("battery", lambda _: sum(map(drain_w, filter(is_draining, found))))


def _rapl(root: Path) -> Iterator[Sensor]:
    """A package holds its cores but not its memory, and `psys` holds them all."""
    zones = [
        (text_of(zone / "name"), zone) for zone in sorted(root.glob("class/powercap/intel-rapl:*"))
    ]
    parts = [zone for name, zone in zones if name.startswith("package") or name == "dram"]
    counters = [zone / "energy_uj" for zone in [z for name, z in zones if name == "psys"] or parts]
    last = list(map(number_of, counters))

    def read(since_s: float) -> float | None:
        before, last[:], total_uj = list(last), list(map(number_of, counters)), 0
        for counter, old, new in zip(counters, before, last, strict=True):
            span = (
                number_of(counter.with_name("max_energy_range_uj"))
                if (new or 0) < (old or 0)
                else 0
            )
            if old is None or new is None or span is None:
                return None
            total_uj += new - old + span
        return total_uj / 1e6 / since_s

    if counters:
        yield Sensor("RAPL", read, counters)


def _pi5(root: Path) -> Iterator[Sensor]:
    def read(_since_s: float) -> float | None:
        lines = re.findall(
            r"(\w+)_([AV]) \w+\(\d+\)=(\d+\.\d+)", _output([program or "", "pmic_read_adc"])
        )
        values = {(rail, kind): float(value) for rail, kind, value in lines}
        rails = [
            amps * values.get((rail, "V"), 0)
            for (rail, kind), amps in values.items()
            if kind == "A"
        ]
        return PMIC_GAIN * sum(rails) + PMIC_OFFSET_W if rails else None

    if program := _pmic_program(root):
        yield Sensor(
            "Pi 5 PMIC", read, [each for each in Path("/dev").glob("vcio") if root == SYSFS]
        )


def _pmic_program(root: Path) -> str | None:
    model = text_of(root / "firmware/devicetree/base/model")
    return (
        shutil.which("vcgencmd") if re.match(r"Raspberry Pi (Compute Module )?5", model) else None
    )


def _meter_w(command: list[str], _since_s: float) -> float | None:
    found = re.fullmatch(r"(\d+\.?\d*)\s*W?", _output(command).strip())
    return float(found[1]) if found else None


def _output(command: list[str]) -> str:
    """A script that hangs is ended with all that it started."""
    quiet = subprocess.DEVNULL
    with (
        suppress(OSError),
        subprocess.Popen(
            command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, start_new_session=True
        ) as process,
    ):
        try:
            output = process.communicate(timeout=COMMAND_LIMIT_S)[0]
            return output.decode(errors="replace") * (process.returncode == 0)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    return ""
