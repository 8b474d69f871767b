"""The job file's addresses: its broker and its dashboard."""

from msgspec import Struct

from fedling.data.spec import listed
from fedling.transport.access import DEFAULT_KEEPALIVE_S, Address, Keepalive

DEFAULT_LISTEN, DEFAULT_PORT = "127.0.0.1", 8883
DASHBOARD_PORT = 8080
FLEET_AUTHORITY = "fleet"


class Broker(Struct, frozen=True):
    listen: str | None = None
    advertise: str | tuple[str, ...] = ()
    url: str | tuple[str, ...] = ()
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    username: str | None = None
    password: str | None = None
    password_file: str | None = None
    keepalive_s: Keepalive = DEFAULT_KEEPALIVE_S

    def __post_init__(self) -> None:
        outside = [Address.parse(url) for url in self.urls]
        password = self.password or self.password_file
        credentials = self.certificate or self.key or self.username or password
        if outside and (self.listen or self.advertised):
            raise ValueError("give `listen` for the embedded broker or `url` for another, not both")
        if not outside and (self.ca or credentials):
            raise ValueError(
                "certificates and passwords go with `url`; the embedded broker makes its own"
            )
        if (self.ca or self.certificate) and not all(address.tls for address in outside):
            raise ValueError("`ca` and `certificate` need an mqtts:// url")
        if self.ca == FLEET_AUTHORITY and credentials:
            raise ValueError("with `ca: fleet`, each device gets its certificate in its bundle")
        if (password and not self.username) or (self.key and not self.certificate):
            raise ValueError("a password needs a `username`, and a key a `certificate`")
        if any(address.host in ("0.0.0.0", "::") for address in self.advertised):
            raise ValueError("`advertise` must be an address that devices can dial")

    @property
    def urls(self) -> tuple[str, ...]:
        return listed(self.url)

    @property
    def listen_address(self) -> Address:
        return Address.parse(self.listen or DEFAULT_LISTEN, DEFAULT_PORT)

    @property
    def advertised(self) -> list[Address]:
        port = self.listen_address.port
        return [Address.parse(text, port) for text in listed(self.advertise)]

    @property
    def serves_tls(self) -> bool:
        """The embedded broker speaks plainly only when no byte leaves the gateway."""
        return any(a.tls or not a.is_loopback for a in (self.listen_address, *self.advertised))


class Dashboard(Struct, frozen=True):
    listen: str | None = None

    def __post_init__(self) -> None:
        if "://" in (self.listen or ""):
            raise ValueError("`listen` is HOST:PORT, or off")
        _ = self.address

    @property
    def is_on(self) -> bool:
        return (self.listen or "").lower() not in ("off", "no", "false")

    @property
    def address(self) -> Address:
        return Address.parse(self.listen or DEFAULT_LISTEN, DASHBOARD_PORT)
