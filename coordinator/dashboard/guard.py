"""Who may look: anyone on the gateway itself, or beyond loopback whoever has the token."""

import secrets
from pathlib import Path

from flask import abort, redirect, request
from werkzeug import Response

from fedling.files import give_to_folder_owner, write_file
from fedling.transport.access import Address

COOKIE_AGE_S = 365 * 86_400


def kept_token(path: Path) -> str:
    if not (path.exists() and path.read_text().strip()):
        write_file(path, secrets.token_urlsafe(32).encode())
        give_to_folder_owner(path)
    return path.read_text().strip()


def demand_local_host() -> None:
    """A web site could otherwise point its own name at loopback, and read the answers."""
    try:
        local = Address.parse(request.headers.get("Host", ""), 80).is_loopback
    except ValueError:
        local = False
    if not local:
        abort(403, "On loopback, the dashboard answers only to localhost and loopback addresses.")


def demand_token(token: str, cookie: str) -> Response | None:
    """A token in the page's address moves to a cookie, out of sight."""

    def fits(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    if request.path == "/" and fits(request.args.get("token", "")):
        response = redirect("./", 303)
        response.set_cookie(cookie, token, COOKIE_AGE_S, httponly=True, samesite="Lax")
        return response
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    if fits(request.cookies.get(cookie, "")) or (scheme.lower() == "bearer" and fits(bearer)):
        return None
    advice = "This dashboard needs its token. Open the link that `fedling status` prints.\n"
    return Response(advice, 401, {"WWW-Authenticate": "Bearer"})
