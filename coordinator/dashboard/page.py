"""The one page, with its parts linked for the server or set inside it for a report."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template

STATIC = Path(__file__).with_name("static")
SCRIPTS = {
    "plotly.js": Path(str(files("plotly") / "package_data/plotly.min.js")),
    **{name: STATIC / name for name in ("words.js", "charts.js", "devices.js", "page.js")},
}
ASSETS = {"page.css": STATIC / "page.css", **SCRIPTS}


def policy(scripts: str, styles: str) -> str:
    """Plotly adds its rules to an empty style element, which the hash of nothing admits."""
    return (
        f"default-src 'none'; script-src {scripts}; style-src {styles} {_hash('')}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )


@cache
def live_page() -> str:
    scripts = "".join(f'<script src="static/{name}"></script>' for name in SCRIPTS)
    return _page('<link rel="stylesheet" href="static/page.css">', scripts)


def report_page(view_json: bytes) -> str:
    style, *scripts = (path.read_text("utf-8") for path in ASSETS.values())
    rules = policy(" ".join(map(_hash, scripts)), _hash(style))
    head = f'<meta http-equiv="Content-Security-Policy" content="{rules}"><style>{style}</style>'
    # Without a "<", no text can end its element or open a comment.
    data = view_json.decode().replace("<", "\\u003c")
    body = "".join(f"<script>{script}</script>" for script in scripts)
    return _page(head, f'<script id="view" type="application/json">{data}</script>{body}')


def _page(head: str, scripts: str) -> str:
    # Plotly adds a style sheet for maps, which the policy forbids, unless it finds that sheet's id.
    ids = re.findall(rb'getElementById\("([0-9a-f]{64})"\)', SCRIPTS["plotly.js"].read_bytes())
    head += "".join(f'<template id="{found.decode()}"></template>' for found in ids)
    return Template((STATIC / "page.html").read_text("utf-8")).substitute(
        head=head, scripts=scripts
    )


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
