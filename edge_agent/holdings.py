"""What the device holds of the job: the plan, the model, and any download in progress."""

from contextlib import suppress

from msgspec import Struct

from edge_agent.replica import Replica
from fedling.codec.decode import size_limit
from fedling.errors import FormatError
from fedling.machine import Effects, Saved
from fedling.packing import digest, pack, unpack
from fedling.plan.format import Plan
from fedling.protocol.messages import Chunk, Fetch, Order, Parcel, Task
from fedling.protocol.signed_plan import MAX_PLAN_BYTES, open_plan
from fedling.protocol.transfer import Assembly

JOB_KEY, PLAN_KEY, ERRAND_KEY, THRESHOLD_KEY = "job", "plan", "errand", "threshold"
DOWNLOAD_PREFIX = "download/"


class Errand(Struct, frozen=True):
    """A download, and the task that was given with it."""

    parcel: Parcel
    task: Task | None


def saved_threshold(saved: Saved) -> float | None:
    return unpack(saved[THRESHOLD_KEY], float) if THRESHOLD_KEY in saved else None


class Holdings:
    def __init__(self, fleet_key: bytes, saved: Saved, effects: Effects) -> None:
        self._fleet_key, self._effects = fleet_key, effects
        self.job = saved.get(JOB_KEY, b"")
        self.plan: Plan | None = None
        self.plan_digest = b""
        # After an upgrade the saved plan may not open. The coordinator then sends one again.
        with suppress(KeyError, FormatError):
            self._adopt(saved[PLAN_KEY])
        self.replica = Replica(self.plan.tensors if self.plan else (), saved, effects)
        self._pieces = Assembly(DOWNLOAD_PREFIX, saved, effects)
        self.errand = unpack(saved[ERRAND_KEY], Errand) if ERRAND_KEY in saved else None
        self.threshold = saved_threshold(saved)

    def set_threshold(self, threshold: float | None) -> None:
        if threshold != self.threshold:
            self.threshold = threshold
            self._effects.save[THRESHOLD_KEY] = pack(threshold) if threshold else None

    def change_job(self, job: bytes) -> None:
        self.job = self._effects.save[JOB_KEY] = job
        self.plan = self._effects.save[PLAN_KEY] = None
        self.plan_digest = b""
        self.replica.clear()
        self.drop_download()

    def want(self, order: Order) -> None:
        """A download that has begun is finished, and its task done, however many versions pass.
        A slow device that always chased the newest would never train."""
        if self.errand and self._pieces.offset:
            if order.parcel == self.errand.parcel or order.finished:
                self.errand = Errand(self.errand.parcel, order.task)
            return
        self.errand = None
        if parcel := order.parcel:
            limit = MAX_PLAN_BYTES if parcel.kind == "plan" else 4 * size_limit(self.replica.specs)
            if parcel.size > limit:
                raise FormatError(
                    f"refused a download of {parcel.size} bytes; the limit is {limit}"
                )
            self._pieces.expect(parcel.digest)
            self.errand = Errand(parcel, order.task)

    def fetch(self, chunk_bytes: int) -> Fetch | None:
        return Fetch(self.errand.parcel, self._pieces.offset, chunk_bytes) if self.errand else None

    def on_chunk(self, chunk: Chunk) -> Errand | None:
        """Returns the errand once its parcel is installed, or has been withdrawn."""
        errand, pieces = self.errand, self._pieces
        if errand is None or (chunk.digest, chunk.offset) != (errand.parcel.digest, pieces.offset):
            return None
        whole = pieces.add(chunk.offset, chunk.data, errand.parcel.size)
        if whole is None and chunk.data:
            self._effects.save[ERRAND_KEY] = pack(errand)
            return None
        self.drop_download()
        if whole and errand.parcel.kind == "plan":
            self._install_plan(whole)
        elif whole:
            self.replica.install(whole)
        return errand

    def drop_download(self) -> None:
        self._pieces.clear()
        self.errand = self._effects.save[ERRAND_KEY] = None

    def _install_plan(self, signed: bytes) -> None:
        plan = self._adopt(signed)
        self._effects.save[PLAN_KEY] = signed
        if plan.tensors != self.replica.specs:
            self.replica.clear()
            self.replica.specs = plan.tensors

    def _adopt(self, signed: bytes) -> Plan:
        self.plan, self.plan_digest = open_plan(signed, self._fleet_key), digest(signed)
        return self.plan
