"""What a run is made of: a job, devices, their data, and a fresh folder."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from coordinator.job_file import JobFile
from fedling.data.sources import LAB_MARKER, Source
from fedling.data.spec import DataSpec
from fedling.errors import FedlingError
from fedling.files import is_locked
from fedling.protocol.topics import check_device_name
from fleet_lab.dealing import Dealer
from fleet_lab.fleet_file import DeviceSpec, read_fleet
from fleet_lab.spoiling import Mapping, spoilings

DEFAULT_DEVICES = 4


@dataclass(frozen=True)
class Scenario:
    """`data` has an entry for each emulated device. All that a run writes lies under `folder`."""

    job_path: Path
    settings: tuple[str, ...]
    devices: tuple[DeviceSpec, ...]
    data: dict[str, Path]
    folder: Path

    def job_file(self, *more_settings: str) -> JobFile:
        return JobFile.read(self.job_path, self.folder / "state", (*self.settings, *more_settings))

    @property
    def emulated(self) -> list[DeviceSpec]:
        return [device for device in self.devices if not device.real]


def arrange(
    job: Path,
    data: Path,
    out: Path,
    devices: int | None = None,
    split: str = "iid",
    fleet: str | Path | None = None,
    seed: int | None = None,
    settings: Sequence[str] = (),
    mislabel: Sequence[str] = (),
    mapping: Mapping = "shared",
) -> Scenario:
    """Checks all its input before it clears an earlier run away."""
    settings = (*settings, *([] if seed is None else [f"seed={seed}"]))
    job_file, folder = JobFile.read(job, settings=settings), out.absolute() / "lab"
    spec = job_file.job.spec
    test_files = {file for path in job_file.gateway_data for file in _files(path, spec)}
    folders = _device_folders(data, spec, test_files) if split == "folders" else {}
    specs = device_specs(fleet, devices, list(folders))
    if (job_file.job.quorum or 0) > len(specs):
        raise FedlingError(
            f"the job's quorum is {job_file.job.quorum}, but there are {len(specs)} devices"
        )
    names = [spec.name for spec in specs if not spec.real]
    if folders and mislabel:
        raise FedlingError("--split folders leaves the files as they are, so it mislabels none")
    spoiled = spoilings(names, split, mislabel, mapping, job_file.job.seed)
    if folders or not names:
        _make_fresh(folder, data, job)
        return Scenario(job_file.path, settings, tuple(specs), folders, folder)
    # A folder may hold the test set beside the training data. No device may get it.
    source = Source(data, test_files if data.is_dir() else ())
    hands = Dealer(spoiled, split, job_file.job.seed).hands(source, spec)
    _make_fresh(folder, data, job)
    paths = {}
    for name, write in zip(names, hands, strict=True):
        (own := folder / "devices" / name).mkdir(parents=True)
        paths[name] = write(own)
    return Scenario(job_file.path, settings, tuple(specs), paths, folder)


def _files(path: Path, spec: DataSpec) -> set[Path]:
    source = Source(path)
    return {(source.root / name).resolve() for name in source.names(spec.format)}


def _device_folders(data: Path, spec: DataSpec, test_files: set[Path]) -> dict[str, Path]:
    inside = sorted(data.absolute().iterdir()) if data.is_dir() else []
    folders = [path for path in inside if path.is_dir() and not path.name.startswith((".", "__"))]
    for folder in [f for f in folders if any(t.is_relative_to(f.resolve()) for t in test_files)]:
        if _files(folder, spec) - test_files:
            raise FedlingError(f"{folder} holds the job's test set beside a device's data; move it")
        folders.remove(folder)
    if not folders:
        raise FedlingError(f"--split folders needs a subfolder for each device in {data}")
    return {check_device_name(folder.name): folder for folder in folders}


def device_specs(
    fleet: str | Path | None, devices: int | None, folders: list[str]
) -> list[DeviceSpec]:
    """Folders go to the fleet's devices by name if the names agree, and else in order."""
    names = folders or [f"d{index}" for index in range(devices or DEFAULT_DEVICES)]
    specs = read_fleet(fleet) if fleet else [DeviceSpec(name) for name in names]
    emulated = [spec for spec in specs if not spec.real]
    if devices is not None and devices != len(emulated):
        raise FedlingError(
            f"--devices is {devices}, but the fleet has {len(emulated)}; leave it out"
        )
    if not folders or {spec.name for spec in emulated} == set(folders):
        return specs
    if len(folders) != len(emulated):
        raise FedlingError(
            f"the fleet has {len(emulated)} devices, but the data {len(folders)} folders"
        )
    renamed = [replace(spec, name=name) for spec, name in zip(emulated, folders, strict=True)]
    return renamed + [spec for spec in specs if spec.real]


def _make_fresh(folder: Path, *inputs: Path) -> None:
    if folder.exists():
        holds_input = any(path.resolve().is_relative_to(folder.resolve()) for path in inputs)
        if holds_input or not (folder / LAB_MARKER).exists():
            raise FedlingError(f"{folder} holds files that a run would erase; choose another --out")
        if is_locked(folder / "state" / "serve.lock"):
            raise FedlingError(f"another run is using {folder}; choose another --out")
        shutil.rmtree(folder)
    folder.mkdir(parents=True, mode=0o700)
    (folder / LAB_MARKER).touch()
