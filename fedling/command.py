"""What the three command lines share."""

import logging
import os
import textwrap
from pathlib import Path
from typing import Any

import click

from fedling.errors import FedlingError

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the job file, as in training.batch_size=16.",
)

root_option = click.option(
    "--root",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    help="Install into the system image in this folder, and start nothing.",
)

_EXTRA_PACKAGES = {
    "amqtt",
    "flask",
    "joblib",
    "onnx",
    "plotly",
    "prometheus_client",
    "rich",
    "safetensors",
    "sklearn",
    "torch",
    "waitress",
}


class _LogFormat(logging.Formatter):
    """No times, which the journal adds. For the journal, each line begins with its priority."""

    def __init__(self) -> None:
        super().__init__()
        stream = os.fstat(2)
        self._journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        priority = {logging.INFO: 6, logging.WARNING: 4}.get(record.levelno, 3)
        return textwrap.indent(super().format(record), f"<{priority}>" * self._journal)


class Program(click.Group):
    """Shows a fault that the user can fix as one message."""

    def __init__(self, extra: str = "", **options: Any) -> None:
        """`extra` is the part of the distribution that the program needs."""
        super().__init__(**options)
        self._extra = extra

    def invoke(self, ctx: click.Context) -> Any:
        # Set before numpy loads. Its products here are small, and idle BLAS threads spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        (handler := logging.StreamHandler()).setFormatter(_LogFormat())
        logging.basicConfig(handlers=[handler], level=logging.WARNING)
        for package in ("fedling", "edge_agent", "coordinator"):
            logging.getLogger(package).setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except FedlingError as error:
            raise click.ClickException(str(error)) from None
        except ModuleNotFoundError as error:
            if not self._extra or (error.name or "").partition(".")[0] not in _EXTRA_PACKAGES:
                raise
            cure = f"install Fedling with its `{self._extra}` extra"
            raise click.ClickException(f"{error.name} is missing: {cure}") from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{place}{error.strerror or error}") from None
