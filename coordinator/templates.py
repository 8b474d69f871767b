"""The example jobs, as the start of a user's own."""

import shutil
from pathlib import Path

from fedling.config import suggestion
from fedling.errors import FedlingError
from fedling.shipped import MODELS, template_names


def copy_template(name: str, folder: Path) -> None:
    if name not in (known := template_names()):
        raise FedlingError(f"unknown template '{name}'; {suggestion(name, known)}")
    files = [file for file in (MODELS / name).iterdir() if file.suffix in (".py", ".yaml", ".md")]
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise FedlingError(
            f"{folder} already holds {', '.join(sorted(taken))}; choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
