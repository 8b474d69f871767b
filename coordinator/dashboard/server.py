"""Serves the page and /metrics from threads of the coordinator, which only read its store."""

import gzip
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from flask import Flask, Response, abort, request, send_file
from waitress.server import create_server

from coordinator.dashboard import guard, page
from coordinator.dashboard.link import link_file
from coordinator.dashboard.prometheus import CONTENT_TYPE, exposition
from coordinator.dashboard.view import Viewer
from coordinator.endpoints import Dashboard
from coordinator.job_file import JobFile
from coordinator.status import read_summary
from fedling.errors import FedlingError
from fedling.files import write_file
from fedling.transport.access import Address

FRESH_S = 1.0
REST_RATIO = 10
"""An answer is kept for this many times the CPU time that it took, which bounds the share of the
interpreter that any number of readers take from the coordinator."""

HEADERS = {
    "Content-Security-Policy": page.policy("'self'", "'self'")
    + "; connect-src 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

log = logging.getLogger(__name__)


class _Cached:
    def __init__(self, make: Callable[[], bytes], content_type: str) -> None:
        self._make, self._content_type, self._lock = make, content_type, threading.Lock()
        self._plain, self._zipped, self._stale_at_s = b"", b"", 0.0

    def answer(self) -> Response:
        with self._lock:
            if time.monotonic() >= self._stale_at_s:
                began_s = time.thread_time()
                self._plain = self._make()
                self._zipped = gzip.compress(self._plain, 1)
                rest_s = max(FRESH_S, REST_RATIO * (time.thread_time() - began_s))
                self._stale_at_s = time.monotonic() + rest_s
            body, headers = self._plain, {"Cache-Control": "no-store"}
            if request.accept_encodings["gzip"]:
                body, headers["Content-Encoding"] = self._zipped, "gzip"
        return Response(body, headers=headers, content_type=self._content_type)


def make_app(job_file: JobFile, token: str | None, port: int) -> Flask:
    app, viewer = Flask(__name__, static_folder=None), Viewer(job_file)
    view = _Cached(lambda: msgspec.json.encode(viewer.view()), "application/json")
    metrics = _Cached(lambda: exposition(read_summary(job_file, history=False)), CONTENT_TYPE)
    # A browser shares a host's cookies among its ports.
    cookie = f"fedling-{port}"
    app.before_request(
        (lambda: guard.demand_token(token, cookie)) if token else guard.demand_local_host
    )
    app.add_url_rule("/", "page", page.live_page)
    app.add_url_rule("/view.json", "view", view.answer)
    app.add_url_rule("/metrics", "metrics", metrics.answer)
    app.register_error_handler(FedlingError, lambda e: Response(str(e), 503, mimetype="text/plain"))

    @app.get("/static/<name>")
    def asset(name: str) -> Response:
        return send_file(page.ASSETS.get(name) or abort(404))

    @app.after_request
    def restrict(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    return app


def start_dashboard(job_file: JobFile) -> None:
    """Its threads end with the process."""
    listener = _listen(job_file.job.dashboard)
    bound, token_file = Address(*listener.getsockname()[:2]), job_file.state / "dashboard.token"
    token = None if bound.is_loopback else guard.kept_token(token_file)
    logging.getLogger("waitress").setLevel(logging.ERROR)
    # select() fails once a large fleet holds 1,024 sockets, and no answer should spill to disk.
    server = create_server(
        make_app(job_file, token, bound.port),
        sockets=[listener],
        asyncore_use_poll=True,
        outbuf_overflow=2**26,
        max_request_body_size=1024,
    )
    threading.Thread(target=server.run, name="dashboard", daemon=True).start()
    host = socket.gethostname() if bound.host in ("0.0.0.0", "::") else bound.host
    url = f"http://{Address(host, bound.port).host_and_port}/"
    log.info("dashboard at %s%s", url, f" with the token in {token_file}" if token else "")
    with suppress(OSError):  # On a full disk, the store has the better message.
        write_file(link_file(job_file), (f"{url}?token={token}" if token else url).encode())


def _listen(dashboard: Dashboard) -> socket.socket:
    address = dashboard.address
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        if not dashboard.listen:
            return socket.create_server((address.host, 0))
        why = str(error.strerror).partition(" (while")[0]
        raise FedlingError(
            f"the dashboard cannot listen on {address.host_and_port}: {why}; "
            "set dashboard.listen to another address, or to off"
        ) from None
