"""Reads the kernel's one-line files. A sensor may be missing, forbidden or powered down."""

from contextlib import suppress
from pathlib import Path

SYSFS = Path("/sys")


def text_of(file: Path) -> str:
    with suppress(OSError), file.open("rb", buffering=0) as stream:
        return (stream.read(64) or b"").decode(errors="replace").strip()
    return ""


def number_of(file: Path) -> int | None:
    text = text_of(file)
    return int(text) if text.removeprefix("-").isdecimal() else None


def hwmons(root: Path, *names: str) -> list[Path]:
    return [h for h in sorted(root.glob("class/hwmon/*")) if text_of(h / "name") in names]


def supplies(root: Path, *kinds: str) -> list[Path]:
    """The board's own, and not a mouse's."""
    found = (s for s in sorted(root.glob("class/power_supply/*")) if text_of(s / "type") in kinds)
    return [supply for supply in found if text_of(supply / "scope") != "Device"]


def is_draining(battery: Path) -> bool:
    return text_of(battery / "status") == "Discharging" and text_of(battery / "present") != "0"
