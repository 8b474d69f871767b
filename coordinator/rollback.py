"""`fedling rollback`: publishes an earlier version's weights again, as the job's next round."""

from contextlib import closing

from coordinator.defence import USUAL_KEY
from coordinator.editions import Setup
from coordinator.global_model import GlobalModel
from coordinator.history import History
from coordinator.job_file import JobFile
from coordinator.judge import BEST_KEY
from coordinator.records import DEVICE_PREFIX, SETUP_KEY, DeviceRecord
from fedling.errors import FedlingError
from fedling.files import locked
from fedling.machine import Changes, Effects, Saved, rows_under
from fedling.packing import unpack
from fedling.store import Store, read_rows


def roll_back(job_file: JobFile, version: int) -> int:
    """Returns the new version's number."""
    if not read_rows(job_file.store, SETUP_KEY):
        raise FedlingError(f"{job_file.state} has no version of this job; is --state right?")
    busy = "stop the coordinator first; its devices will wait"
    with locked(job_file.lock, busy), closing(Store(job_file.store)) as store:
        number, changes = rolled_back(job_file, store.load(), version)
        store.commit(changes)
        store.renew_spare()
    return number


def rolled_back(job_file: JobFile, saved: Saved, version: int) -> tuple[int, Changes]:
    effects = Effects()
    model = GlobalModel(unpack(saved[SETUP_KEY], Setup).plan, saved, effects)
    model.roll_back(version)
    totals = [unpack(row, DeviceRecord).total for row in rows_under(saved, DEVICE_PREFIX).values()]
    History(job_file.job, saved, effects).log_rollback(model.lineage.version, totals)
    return model.lineage.version, effects.save | {BEST_KEY: None, USUAL_KEY: None}
