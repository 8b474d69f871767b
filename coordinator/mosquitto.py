"""Writes a Mosquitto configuration with TLS, in which each device has only its own topics."""

import os
import pwd
import shutil
from pathlib import Path
from string import Template

from coordinator.certificates import Authority
from coordinator.endpoints import FLEET_AUTHORITY
from coordinator.fleet import Registry
from coordinator.job_file import JobFile
from fedling.errors import FedlingError
from fedling.files import write_file
from fedling.protocol.topics import COORDINATOR
from fedling.shipped import FIRMWARE_CONFIGS
from fedling.transport.access import Address

BROKER_USER = "mosquitto"


def write_mosquitto_config(job_file: JobFile, folder: Path) -> Path:
    """Devices prove their names by certificate, so later enrolments need no change here."""
    broker, folder = job_file.job.broker, folder.absolute()
    if broker.ca != FLEET_AUTHORITY:
        raise FedlingError(
            'first put this in the job file: broker: {url: "mqtts://HOST:8883", ca: fleet}'
        )
    if not str(folder).isprintable():
        raise FedlingError(f"{str(folder)!r} cannot stand in a Mosquitto configuration")
    fleet, address = Registry(job_file.state).read(), Address.parse(broker.urls[0])
    authority, topics = Authority(fleet.secret), fleet.topics
    values = {
        "folder": folder,
        "listener": f"{address.port} {address.host}" if address.is_loopback else address.port,
        "coordinator": COORDINATOR,
        **{"own_up": topics.up("%u"), "own_down": topics.down("%u")},
        **{"all_up": topics.up("+"), "all_down": topics.down("+")},
    }
    files = {
        template.name: Template(template.read_text()).substitute(values)
        for template in (FIRMWARE_CONFIGS / "mosquitto").iterdir()
    }
    files |= {
        "fedling-ca.crt": authority.certificate,
        "fedling.crt": authority.broker().certificate,
    }
    for name, text in files.items():
        write_file(folder / name, text.encode(), mode=0o644)
    write_file(key := folder / "fedling.key", authority.broker().key.encode())
    # Started as root, Mosquitto becomes its own user before it reads the key.
    if os.geteuid() == 0 and BROKER_USER in (user.pw_name for user in pwd.getpwall()):
        shutil.chown(key, BROKER_USER)
    return folder / "fedling.conf"
