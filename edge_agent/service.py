"""Installs the agent as a systemd service with a user of its own."""

import re
import shlex
import stat
from pathlib import Path
from string import Template

from edge_agent.home import SERVICE_FOLDER, Home
from edge_agent.owners_model import owners_files
from fedling import systemd
from fedling.config import split_function
from fedling.data.sources import FILE_NAMES, walk
from fedling.errors import FedlingError
from fedling.files import locked
from fedling.plan.runtime import has_cuda
from fedling.shipped import FIRMWARE_CONFIGS

UNIT = "fedling-agent.service"


def home_under(root: Path) -> Home:
    return Home(root / SERVICE_FOLDER.relative_to("/"))


def install_service(home: Home, root: Path) -> Path:
    """The state moves to the service's folder. A copy left behind would be a clone."""
    systemd.check_installable(root)
    target = home_under(root)
    membership = home.membership()
    data, code = Path(membership.data), [file for file, _ in owners_files(membership)]
    loader = [Path(split_function(membership.loader, "load")[0])] if membership.loader else []
    for path in (data, *code, *loader):
        _check_readable(path)
    moving = home.folder.resolve() != target.folder.resolve()
    if moving:
        target.folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(home.lock, f"an agent is running in {home.folder}; stop it first"):
            home.move_to(target)
    arguments = ["edge_agent", "run", "--state", str(SERVICE_FOLDER)]
    meter = [Path(shlex.split(membership.power_command)[0])] if membership.power_command else []
    needs_devices = code or meter or has_cuda() or membership.profile().name == "pi5"
    gpu = _device_settings(root) if needs_devices else ""
    return systemd.install_unit(
        UNIT, root, arguments, [data, *(f.parent for f in code + loader + meter)], gpu=gpu
    )


def _device_settings(root: Path) -> str:
    """systemd starts no service that names a group which the system lacks."""
    groups = " ".join(
        re.findall(r"^(dialout|i2c|render|video):", (root / "etc/group").read_text(), re.MULTILINE)
    )
    return Template((FIRMWARE_CONFIGS / "systemd/gpu.conf").read_text()).substitute(groups=groups)


def _check_readable(data: Path) -> None:
    """Folders above data in a home do not matter: the unit mounts it past them."""
    names = walk(data) if data.is_dir() else ()
    files = [data / n for n in names if any(kind.search(n) for kind in FILE_NAMES.values())]
    inside = sorted({*files, *(file.parent for file in files)})
    for path in (data, *inside):
        needed = stat.S_IROTH | (stat.S_IXOTH if path.is_dir() else 0)
        if path.stat().st_mode & needed != needed:
            raise FedlingError(f"the service's user could not read {path}: chmod -R o+rX {data}")
    for folder in () if systemd.is_hidden(data.resolve()) else data.resolve().parents:
        if not folder.stat().st_mode & stat.S_IXOTH:
            raise FedlingError(f"the service's user could not enter {folder}: chmod o+x {folder}")
