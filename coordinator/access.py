"""How the coordinator and each device reach the job's broker."""

import socket
import ssl
from dataclasses import replace

from coordinator.certificates import Authority
from coordinator.endpoints import FLEET_AUTHORITY, Broker
from coordinator.fleet import Fleet
from coordinator.job_file import JobFile
from fedling.errors import FedlingError
from fedling.protocol.topics import COORDINATOR
from fedling.transport.access import Access, Address
from fedling.transport.connection import tls_context

LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def access_for(user: str, job_file: JobFile, fleet: Fleet) -> Access:
    broker, authority = job_file.job.broker, Authority(fleet.secret)
    keepalive_s = broker.keepalive_s
    if broker.ca == FLEET_AUTHORITY:
        own = authority.client(user, fleet.secret_of(user))
        proof = authority.certificate, True, own.certificate, own.key
        return Access(broker.urls, None, None, *proof, keepalive_s)
    if broker.urls:
        return _outside(user, job_file)
    addresses = [local_address(broker)] if user == COORDINATOR else _advertised(broker)
    urls, ca = tuple(map(str, addresses)), authority.certificate if broker.serves_tls else None
    return Access(urls, user, fleet.password_of(user), ca, bool(ca), keepalive_s=keepalive_s)


def local_address(broker: Broker) -> Address:
    """The embedded broker, as seen from the gateway itself."""
    listen = broker.listen_address
    return Address(LOOPBACK_OF.get(listen.host, listen.host), listen.port, broker.serves_tls)


def _advertised(broker: Broker) -> list[Address]:
    """A broker on all interfaces goes by the gateway's host name, unless the job gives another."""
    listen = broker.listen_address
    addresses = broker.advertised or [listen]
    if not broker.advertised and listen.host in LOOPBACK_OF:
        name = socket.gethostname()
        hosts = [name] if "." in name else [name, f"{name}.local"]
        addresses = [replace(listen, host=host) for host in hosts]
    return [replace(address, tls=broker.serves_tls) for address in addresses]


def _outside(user: str, job_file: JobFile) -> Access:
    """`{name}` in a setting stands for the device's name, or for `coordinator`."""
    broker, name = job_file.job.broker, user.lstrip("_")

    def own(setting: str | None) -> str | None:
        return setting and setting.replace("{name}", name)

    def content(setting: str | None) -> str | None:
        if not (written := own(setting)):
            return None
        return job_file.resolve(written).read_text("utf-8-sig", "replace").strip("\r\n")

    password = content(broker.password_file) or broker.password
    files = content(broker.ca), False, content(broker.certificate), content(broker.key)
    access = Access(broker.urls, own(broker.username), password, *files, broker.keepalive_s)
    try:
        if access.ca or access.certificate:
            tls_context(access)
    except (ssl.SSLError, TypeError) as error:
        raise FedlingError(
            "broker.ca, broker.certificate and broker.key must be PEM files, and the key must be "
            f"the certificate's and have no passphrase ({error})"
        ) from None
    return access
