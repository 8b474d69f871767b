"""One MQTT 3.1.1 connection. It sends at QoS 0: only the other program's answer counts."""

import secrets
import socket
import ssl
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedling.errors import FedlingError
from fedling.transport.access import Access, Address
from fedling.transport.cap import Cap, CapReached
from fedling.transport.client import CountingClient, Traffic

CONNECT_TIMEOUT_S = 15.0
X509_V_FLAG_NO_CHECK_TIME = 0x200000


class LinkError(FedlingError):
    pass


class Connection:
    """Its client id is random: two connections never evict each other, and nobody can guess it."""

    def __init__(
        self,
        address: Address,
        access: Access,
        topic: str,
        on_message: Callable[[str, bytes], None],
        traffic: Traffic,
        cap: Cap | None = None,
    ) -> None:
        """Returns once it is subscribed, or raises LinkError with the cause and its cure."""
        self.address, self._topic = address, topic
        self._settled, self.lost = threading.Event(), threading.Event()
        self._refusal = ""
        client = self._client = CountingClient(
            CallbackAPIVersion.VERSION2, f"fl{secrets.token_hex(8)}", reconnect_on_failure=False
        )
        client.traffic, client.cap, client.suppress_exceptions = traffic, cap, True
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.on_socket_open, client.on_connect = _send_at_once, self._on_connect
        client.on_subscribe, client.on_end = self._on_subscribe, self._on_end
        client.on_message = lambda _c, _u, message: on_message(
            message.topic, bytes(message.payload)
        )
        if access.username:
            client.username_pw_set(access.username, access.password)
        self._dial(access)
        client.loop_start()
        if not self._settled.wait(CONNECT_TIMEOUT_S) or self.lost.is_set() or self._refusal:
            self.close()
            raise LinkError(
                self._refusal
                or f"{address} gave no MQTT answer: check the port, whether it expects mqtt:// or "
                "mqtts://, and whether it wants a client certificate"
            )

    def publish(self, topic: str, payload: bytes) -> None:
        self._client.publish(topic, payload)

    def close(self) -> None:
        self._client.disconnect()
        if self.lost.wait(1):
            self._client.dispose()
        self.lost.set()

    def _dial(self, access: Access) -> None:
        address = self.address
        try:
            if address.tls:
                self._client.tls_set_context(tls_context(access))
            self._client.connect(address.host, address.port, access.keepalive_s)
        except (OSError, UnicodeError) as error:
            raise LinkError(_explain(error, address)) from None

    def _on_connect(self, client: Client, _user: Any, _flags: Any, code: Any, _more: Any) -> None:
        if not code.is_failure:
            client.subscribe(self._topic)
            return
        self._refusal = (
            f"the broker at {self.address} refused the credentials ({code}): if the device was "
            "revoked or the password has changed, enroll it again and join with the new bundle"
        )
        self._settled.set()

    def _on_subscribe(self, _client: Client, _user: Any, _mid: int, codes: Any, _more: Any) -> None:
        if codes[0].is_failure:
            self._refusal = f"the broker at {self.address} forbids {self._topic}: check its rules"
        self._settled.set()

    def _on_end(self) -> None:
        self.lost.set()
        self._settled.set()


def _send_at_once(_client: Client, _user: Any, sock: Any) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def tls_context(access: Access) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=access.ca)
    # From Python 3.13 on, the default refuses authorities as `openssl req -x509` makes them.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if access.pinned:
        context.check_hostname = False
        context.verify_flags |= X509_V_FLAG_NO_CHECK_TIME
    if access.certificate:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(f"{access.certificate}\n{access.key or ''}")
            file.flush()
            context.load_cert_chain(file.name, password="")
    return context


def _explain(error: Exception, address: Address) -> str:
    if isinstance(error, CapReached):
        return str(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the certificate of {address} is not trusted ({error.verify_message}): it is not the "
            "broker that the bundle was made for, or `broker.ca` names the wrong authority"
        )
    if isinstance(error, ssl.SSLError) or (address.tls and isinstance(error, ConnectionResetError)):
        return f"TLS with {address} failed ({error}): does that port speak TLS?"
    if isinstance(error, ConnectionRefusedError):
        return f"nothing listens at {address}: start `fedling serve` or the broker; check the port"
    if isinstance(error, socket.gaierror | UnicodeError):
        return f"the name '{address.host}' does not resolve: check it, and this machine's DNS"
    return f"cannot reach {address} ({error}): check the network and any firewall"
