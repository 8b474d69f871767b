"""A job with its places on disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coordinator.job import Job
from fedling.config import read_config, split_function


@dataclass(frozen=True)
class JobFile:
    """Jobs that share a state folder share its enrolled devices."""

    job: Job
    path: Path
    state: Path
    settings: Sequence[str] = ()

    @classmethod
    def read(cls, path: Path, state: Path | None = None, settings: Sequence[str] = ()) -> "JobFile":
        path = path.absolute()
        job = read_config(path, Job, settings, never_blank="privacy")
        return cls(job, path, state or path.parent / "state", settings)

    def resolve(self, written: str) -> Path:
        return self.path.parent / os.path.expanduser(written)  # noqa: PTH111

    def function(self, written: str, default: str) -> tuple[Path, str]:
        file, name = split_function(written, default)
        return self.resolve(file), name

    @property
    def model(self) -> tuple[Path, str]:
        """The file, and the name of its function that builds the module."""
        return self.function(self.job.model, "build")

    @property
    def test(self) -> Path | None:
        return self.resolve(self.job.data.test) if self.job.data.test else None

    @property
    def gateway_data(self) -> list[Path]:
        """What is no device's own."""
        data, examples = self.job.data, self.job.privacy and self.job.privacy.examples
        return [self.resolve(f) for f in (data.test, data.trusted, data.anchor, examples) if f]

    @property
    def store(self) -> Path:
        return self.state / "jobs" / self.path.stem / "job.db"

    @property
    def lock(self) -> Path:
        """Held by the one coordinator that serves this fleet."""
        return self.state / "serve.lock"

    @property
    def serving(self) -> Path:
        """Held while that coordinator serves this very job."""
        return self.store.with_name("serve.lock")
