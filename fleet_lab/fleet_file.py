"""The fleet file: each device's board, link and scripted faults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from fedling.board_files import GENERIC, load_board
from fedling.boards import MIN_LIMIT_MIB, Board
from fedling.config import ConfigError, read_config, suggestion
from fedling.protocol.topics import check_device_name

SHIPPED_FLEETS = Path(__file__).parent / "fleets"
MAX_DEVICES = 10_000

Positive = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
LinkKind = Literal["wifi", "lte", "radio"]


class Outages(Struct, frozen=True):
    """The mean lengths of the link's good and bad spells. Each spell is drawn at random."""

    up_s: Positive
    down_s: Positive


class Link(Struct, frozen=True):
    """A rate that is not given is the kind's, or unlimited. The delay is one way."""

    kind: LinkKind | None = None
    up_kbit_s: Positive | None = None
    down_kbit_s: Positive | None = None
    delay_ms: Seconds | None = None
    outages: Outages | None = None


LINK_KINDS = {
    "wifi": Link("wifi", 20_000, 20_000, 3),
    "lte": Link("lte", 2_000, 8_000, 40),
    "radio": Link("radio", 50, 50, 250),
}


class Fault(Struct, frozen=True):
    """It begins at a time, or once a round is done. Without `for_s` it never ends."""

    kind: Literal[
        "power_cut",
        "link_down",
        "stall",
        "full_disk",
        "clock_jump",
        "overheat",
        "under_voltage",
        "low_battery",
    ]
    at_s: Seconds | None = None
    at_round: Annotated[int, Meta(ge=0)] | None = None
    for_s: Seconds | None = None
    by_s: Annotated[float, Meta(ge=-1e9, le=1e9)] | None = None

    def __post_init__(self) -> None:
        if (self.at_s is None) == (self.at_round is None):
            raise ValueError("a fault needs one of at_s and at_round")
        if (self.kind == "clock_jump") != (self.by_s is not None):
            raise ValueError("a clock_jump needs by_s, and no other fault takes it")


class _Entry(Struct, frozen=True):
    name: str | None = None
    board: str | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] = 1
    steps_per_s: Positive | None = None
    link: LinkKind | Link | None = None
    faults: tuple[Fault, ...] = ()
    real: bool = False
    memory_mib: Annotated[int, Meta(ge=MIN_LIMIT_MIB, le=2**24)] | None = None

    def __post_init__(self) -> None:
        emulation = self.board, self.steps_per_s, self.link, self.faults, self.memory_mib
        if self.real and (not self.name or any(emulation)):
            raise ValueError("a real device has the name it was enrolled under, and no other key")


class _FleetFile(Struct, frozen=True):
    devices: Annotated[tuple[_Entry, ...], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if sum(entry.count for entry in self.devices) > MAX_DEVICES:
            raise ValueError(f"more than {MAX_DEVICES:,} devices")


@dataclass(frozen=True)
class DeviceSpec:
    """With neither a board nor a speed, a real process runs as fast as it can."""

    name: str
    board: Board | None = None
    steps_per_s: float | None = None
    link: Link = Link()  # noqa: RUF009
    faults: tuple[Fault, ...] = ()
    real: bool = False
    memory_mib: int | None = None

    @property
    def profile(self) -> Board:
        return self.board or load_board(GENERIC)


def read_fleet(given: str | Path) -> list[DeviceSpec]:
    """A fleet file by its path, or a shipped one by its name."""
    path, shipped = Path(given), sorted(file.stem for file in SHIPPED_FLEETS.glob("*.yaml"))
    if not path.is_file():
        if str(given) not in shipped:
            raise ConfigError(
                f"no fleet file or shipped fleet '{given}'; {suggestion(path.stem, shipped)}"
            )
        path = SHIPPED_FLEETS / f"{given}.yaml"
    specs: dict[str, DeviceSpec] = {}
    for entry in read_config(path, _FleetFile).devices:
        board = load_board(entry.board, path.parent) if entry.board else None
        for copy in range(entry.count):
            suffix = f"-{copy}" if entry.count > 1 else ""
            name = check_device_name(entry.name + suffix if entry.name else f"d{len(specs)}")
            if name in specs:
                raise ConfigError(f"{path}: two devices are named '{name}'")
            link = _filled(entry.link)
            specs[name] = DeviceSpec(
                name, board, entry.steps_per_s, link, entry.faults, entry.real, entry.memory_mib
            )
    return list(specs.values())


def _filled(given: LinkKind | Link | None) -> Link:
    link = given if isinstance(given, Link) else Link(given)
    own = {key: value for key, value in asdict(link).items() if value is not None}
    return replace(LINK_KINDS[link.kind], **own) if link.kind else link
