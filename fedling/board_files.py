"""Finds a board's profile: by name, by path, or by what the board says of itself."""

from collections.abc import Iterator
from pathlib import Path

from fedling.boards import Board
from fedling.config import ConfigError, read_config, suggestion
from fedling.shipped import FIRMWARE_CONFIGS

PROFILES = FIRMWARE_CONFIGS / "boards"
GENERIC = "generic"


def load_board(name: str, folder: Path = Path()) -> Board:
    """A shipped profile by its name, or the user's own by its path from `folder`."""
    if name.endswith((".yaml", ".yml")):
        return read_config(folder / name, Board)
    known = sorted(path.stem for path in PROFILES.glob("*.yaml"))
    if name not in known:
        raise ConfigError(f"unknown board '{name}'; {suggestion(name, known)}")
    return read_config(PROFILES / f"{name}.yaml", Board)


def shipped_boards() -> Iterator[Board]:
    return (read_config(path, Board) for path in sorted(PROFILES.glob("*.yaml")))


def detect_board(device_tree: Path = Path("/proc/device-tree")) -> Board:
    files = [device_tree / "model", device_tree / "compatible"]
    identity = b"".join(file.read_bytes() for file in files if file.exists())
    for board in shipped_boards():
        if any(mark.encode() in identity for mark in board.device_tree):
            return board
    return load_board(GENERIC)
