"""Finds `models/` and `firmware_configs/`: inside the package in a wheel, beside it in a clone."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

MODELS = _ROOT / "models"
FIRMWARE_CONFIGS = _ROOT / "firmware_configs"


def template_names() -> list[str]:
    return sorted(job.parent.name for job in MODELS.glob("*/job.yaml"))
