"""Names of classes, groups, columns and files, as people type them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

MAX_WILDCARDS = 8


def key_of(name: str) -> str:
    """Names of classes, groups and columns that people mean as one have one key."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    whole = re.fullmatch(r"\+?(-?)0*([0-9]+)(?:[.,]0*)?", text)
    return "".join(whole.groups()) if whole else text


def natural_order(name: str) -> list[tuple[str, int]]:
    """Puts s2 before s10."""
    return [(text, int(n or -1)) for text, n in re.findall(r"(\D*)(\d{0,18})", key_of(name))]


def joined_classes(known: Sequence[str], found: Iterable[str]) -> tuple[str, ...]:
    """The known ones keep their places."""
    classes = {key_of(name): name for name in known}
    for name in sorted(found, key=lambda name: (natural_order(name), name)):
        classes.setdefault(key_of(name), name)
    return tuple(classes.values())


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """It matches the end of a path, with or without the extension."""
    parts = re.split(r"(\{\w*\}|\*)", pattern)
    if len(parts) // 2 > MAX_WILDCARDS or max(map(parts.count, ("{label}", "{group}"))) > 1:
        raise ValueError(
            f"a pattern has at most one {{label}}, one {{group}} and {MAX_WILDCARDS} gaps in all"
        )
    gaps = {"{label}": "(?P<label>[^/]+?)", "{group}": "(?P<group>[^/]+?)", "*": "[^/]*"}
    pieces = (gaps.get(p, "[^/]+") if i % 2 else re.escape(p) for i, p in enumerate(parts))
    return re.compile(rf"(?:^|/){''.join(pieces)}(?:\.\w+)?$", re.IGNORECASE)
