"""Where a running coordinator leaves its dashboard's address, token and all."""

from contextlib import suppress
from pathlib import Path

from coordinator.job_file import JobFile
from fedling.files import is_locked


def link_file(job_file: JobFile) -> Path:
    return job_file.state / "dashboard.url"


def read_link(job_file: JobFile) -> str:
    """Empty unless this job's dashboard is up. The file outlives the coordinator."""
    with suppress(OSError):
        return link_file(job_file).read_text() if is_locked(job_file.serving) else ""
    return ""
