"""A study file, and the cells that it makes: one for each case, way of training and seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from coordinator.job_file import JobFile
from coordinator.sources import stamps_of
from fedling.config import ConfigError, read_config
from fedling.packing import digest, pack
from fleet_lab.fleet_file import MAX_DEVICES, read_fleet
from fleet_lab.scenario import Scenario, arrange, device_specs
from fleet_lab.spoiling import Mapping

Method = Literal["pooled", "local", "federated", "merged", "ensemble"]
Training = Literal["pooled", "alone", "federated"]

TRAININGS: dict[Method, Training] = {
    "pooled": "pooled",
    "local": "alone",
    "federated": "federated",
    "merged": "alone",
    "ensemble": "alone",
}
Methods = Annotated[tuple[Method, ...], Meta(min_length=1)]


class Case(Struct, frozen=True):
    """`mislabel` names devices, or counts them from the first."""

    name: Annotated[str, Meta(min_length=1, max_length=100)]
    devices: Annotated[int, Meta(ge=1, le=MAX_DEVICES)] | None = None
    data: str | None = None
    split: str = "iid"
    fleet: str | None = None
    mislabel: Annotated[int, Meta(ge=0)] | tuple[str, ...] = ()
    mapping: Mapping = "shared"
    methods: Methods | None = None
    set: tuple[str, ...] = ()


class Study(Struct, frozen=True):
    job: str
    data: str | None = None
    methods: Methods = tuple(TRAININGS)
    seeds: Annotated[int, Meta(ge=1, le=100)] = 1
    set: tuple[str, ...] = ()
    cases: Annotated[tuple[Case, ...], Meta(min_length=1, max_length=1000)] = (Case("iid"),)

    def __post_init__(self) -> None:
        if len({case.name for case in self.cases}) < len(self.cases):
            raise ValueError("two cases have the same name")


class Outcome(Struct, frozen=True):
    """Time is modelled and energy estimated. Bytes and energy are the whole fleet's. `metrics` are
    on the test set, but for a federated run's means over the devices' held-out data."""

    metrics: dict[str, float]
    time_s: float
    bytes: int
    energy_j: float
    suspects: tuple[str, ...] = ()


class Result(Struct, frozen=True):
    """`source` stands for the model's `files` as they were."""

    outcomes: dict[Method, Outcome]
    files: list[str]
    source: bytes


@dataclass(frozen=True)
class Cell:
    case: Case
    training: Training
    methods: tuple[Method, ...]
    seed: int
    job_file: JobFile
    data: Path
    fleet: str | Path | None
    mislabelled: tuple[str, ...]

    def arrange(self, folder: Path) -> Scenario:
        case, job = self.case, self.job_file
        fleet = case.devices, case.split, self.fleet, None, job.settings
        return arrange(job.path, self.data, folder, *fleet, self.mislabelled, case.mapping)

    @property
    def key(self) -> str:
        """It changes with all that the result depends on, but for the model's own files."""
        job, case = self.job_file.job, self.case
        generator = [self.job_file.resolve(job.data.generator)] if job.data.generator else []
        paths = self.data, *self.job_file.gateway_data, *generator
        devices = case.devices, case.split, read_fleet(self.fleet) if self.fleet else None
        spoiling = self.mislabelled, case.mapping
        given = version("fedling"), self.training, job, devices, spoiling
        return digest(pack([given, [stamps_of(path, job.spec) for path in paths]])).hex()


def read_cells(path: Path, data: Path | None, settings: Sequence[str]) -> list[Cell]:
    """Paths in the file are relative to it."""
    study, folder, cells = read_config(path, Study), path.absolute().parent, []
    usual = data.absolute() if data else study.data and folder / study.data
    for case in study.cases:
        if not (dealt := folder / case.data if case.data else usual):
            raise ConfigError(f"{path} names no `data`; add that, or give --data")
        given = (*study.set, *case.set, *settings)
        job_file = JobFile.read(folder / study.job, settings=given)
        if not job_file.test:
            raise ConfigError("a study scores every method on one test set: give the job data.test")
        fleet = (
            folder / case.fleet if case.fleet and (folder / case.fleet).is_file() else case.fleet
        )
        if fleet and any(spec.real for spec in read_fleet(fleet)):
            raise ConfigError(f"{case.name}: a study is simulated, so its fleet has no real device")
        mislabelled = _mislabelled(case, fleet)
        methods = tuple(dict.fromkeys(case.methods or study.methods))
        for seed in range(job_file.job.seed, job_file.job.seed + study.seeds):
            seeded = JobFile.read(job_file.path, settings=(*given, f"seed={seed}"))
            plain = JobFile.read(job_file.path, settings=(*seeded.settings, "privacy="))
            if seeded.job.rounds == "endless":
                raise ConfigError("a study needs a number of `rounds`")
            for training in dict.fromkeys(TRAININGS[method] for method in methods):
                own = tuple(method for method in methods if TRAININGS[method] == training)
                used = seeded if training == "federated" else plain
                cells.append(Cell(case, training, own, seed, used, dealt, fleet, mislabelled))
    return cells


def _mislabelled(case: Case, fleet: str | Path | None) -> tuple[str, ...]:
    if isinstance(case.mislabel, tuple):
        return case.mislabel
    names = [spec.name for spec in device_specs(fleet, case.devices, [])]
    if case.mislabel > len(names):
        raise ConfigError(f"{case.name}: cannot mislabel {case.mislabel} of {len(names)} devices")
    return tuple(names[: case.mislabel])
