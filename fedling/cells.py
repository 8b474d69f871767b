"""Values as the cells of a CSV file."""

import json


def cell(value: object) -> str:
    """A spreadsheet must not take a name for a formula."""
    if not isinstance(value, str):
        return f"{value:.7g}" if isinstance(value, float) else json.dumps(value)
    formula = value.startswith(("=", "+", "-", "@")) and not value[1:].isdecimal()
    return "'" * formula + "".join(c if c.isprintable() else "?" for c in value)
