"""One task from start to receipt: its checkpoints, its coded update and the durable outbox."""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_agent.meter import Meter
from edge_agent.own_model import OWN_KEY, OwnModel
from edge_agent.replica import Replica
from edge_agent.work import Progress, Tally
from fedling.codec.encode import Hint, encode, least_bytes
from fedling.codec.tensors import SavedTensors, freeze, thaw
from fedling.machine import Effects, Saved
from fedling.packing import digest, pack, unpack
from fedling.plan.format import Weights
from fedling.protocol.messages import Receipt, Task, Update, Upload
from fedling.protocol.plausibility import check_plausible

TASK_KEY, OUTBOX_KEY, RESIDUAL_KEY, ROLLBACK_KEY = "task", "outbox", "residual", "rollback"

# Checkpoints, residuals and personal models are as large as the model, and are soon made again
# after a crash. To spare an SD card they are written within an allowance.
BULK_BURST_BYTES = 256 * 2**20
BULK_BYTES_PER_S = 10_000

RESIDUAL_FRESH_ROUNDS = 10
RESIDUAL_HALF_LIFE_ROUNDS = 20

LEAST_SHARE = 1 / 4
"""Of the task's bytes for weights. A smaller update says too little to be worth its round."""


class _SavedTask(Struct, frozen=True):
    task: Task
    tally: Tally = Tally()
    weights: SavedTensors = {}
    optimizer: SavedTensors = {}


class _SavedResidual(Struct, frozen=True):
    round: int = 0
    tensors: SavedTensors = {}


class Assignment:
    def __init__(self, saved: Saved, effects: Effects) -> None:
        self._effects = effects
        self.progress: Progress | None = None
        if TASK_KEY in saved:
            row = unpack(saved[TASK_KEY], _SavedTask)
            self.progress = Progress(row.task, row.tally, thaw(row.weights), thaw(row.optimizer))
        self._set_outbox(saved.get(OUTBOX_KEY, b""))
        residual = unpack(saved.get(RESIDUAL_KEY, pack({})), _SavedResidual)
        self._residual, self._residual_round = thaw(residual.tensors), residual.round
        self._rollback = unpack(saved.get(ROLLBACK_KEY, pack(0)), int)
        self.own, self._hint = OwnModel.saved_in(saved), Hint()
        self._allowance_bytes, self._allowed_at_s = float(BULK_BURST_BYTES), math.inf

    @property
    def round(self) -> int:
        """The round in hand, or 0."""
        return self.progress.task.round if self.progress else self._outbox_round

    def begin(self, task: Task) -> None:
        if task.rollback != self._rollback:
            self.clear()
            self._rollback, self._effects.save[ROLLBACK_KEY] = task.rollback, pack(task.rollback)
        self.progress = Progress(task)
        self._effects.save[TASK_KEY] = pack(_SavedTask(task))

    def checkpoint(self, progress: Progress, now_s: float) -> None:
        self.progress = progress
        if self._may_write(progress.weights | progress.optimizer, now_s):
            self._save_progress(progress)

    def keep_own(self, own: OwnModel, now_s: float, last: bool = False) -> None:
        """Until it is saved, predictions and a restart go by the one before."""
        self.own = own
        if last or self._may_write(own.tensors, now_s):
            self._effects.save[OWN_KEY] = own.row()

    def complete(
        self, progress: Progress, replica: Replica, meter: Meter, bytes_per_s: float, now_s: float
    ) -> None:
        """Codes the update. It and its residual are saved together, and the same bytes are sent
        until they are settled."""
        self.abandon()
        task, tally = progress.task, progress.tally
        self._residual = {}
        with np.errstate(all="ignore"):
            change = {n: np.asarray(w - replica.weights[n]) for n, w in progress.weights.items()}
        check_plausible(change, tally.loss_sum, replica.specs)
        limit_bytes = _limit_bytes(task, least_bytes(replica.specs), bytes_per_s)
        if limit_bytes:
            scores = (each for each in (tally.score, tally.personal) if each and each.samples)
            limit_bytes = max(limit_bytes - sum(len(pack(s)) for s in scores), limit_bytes // 2)
        delta, self._residual = encode(change, replica.specs, limit_bytes, self._hint)
        del change
        self._residual_round = task.round
        # A residual that is not saved is erased: an older one would be sent twice.
        self._save_residual(self._residual if self._may_write(self._residual, now_s) else {})
        usage, size = meter.usage(), len(delta)
        usage = replace(
            usage, bytes_up=usage.bytes_up + size, bytes_update=usage.bytes_update + size
        )
        loss, train_ms = tally.loss_sum / tally.steps, round(1000 * tally.train_s)
        update = Update(
            task.round,
            task.model,
            tally.steps,
            tally.samples,
            loss,
            train_ms,
            usage,
            delta,
            tally.score,
            meter.temperature_c,
            tally.personal,
        )
        self._effects.save[OUTBOX_KEY] = self._set_outbox(pack(update))

    def upload(self, chunk_bytes: int) -> Upload | None:
        if not self._outbox:
            return None
        piece = self._outbox[self._sent : self._sent + chunk_bytes]
        return Upload(self._outbox_digest, len(self._outbox), self._sent, piece)

    def on_receipt(self, receipt: Receipt) -> None:
        if self._outbox and receipt.digest == self._outbox_digest:
            self._sent = receipt.offset
            if self._sent >= len(self._outbox):
                self._set_outbox(b"")
                self._effects.save[OUTBOX_KEY] = None

    def abandon(self) -> None:
        if self.progress:
            self.progress = self._effects.save[TASK_KEY] = None

    def clear(self) -> None:
        self.progress, self._residual, self.own = None, {}, OwnModel()
        self._set_outbox(b"")
        self._effects.save.update(dict.fromkeys((TASK_KEY, OUTBOX_KEY, RESIDUAL_KEY, OWN_KEY)))

    def save_all(self) -> None:
        """An orderly stop loses nothing, whatever the allowance."""
        self._save_residual(self._residual)
        self._effects.save[OWN_KEY] = self.own.row()
        if self.progress:
            self._save_progress(self.progress)

    def resumed(self, published: Weights) -> Progress:
        """A task begins from the published model plus what this device has yet to send. Without
        that, it would learn the unsent part again in every round, and overshoot once it is sent."""
        assert self.progress
        if self.progress.tally.steps:
            return self.progress
        absence = self.progress.task.round - self._residual_round - RESIDUAL_FRESH_ROUNDS
        keep = np.float32(0.5 ** (max(absence, 0) / RESIDUAL_HALF_LIFE_ROUNDS))
        ahead = {n: np.asarray(published[n] + keep * owed) for n, owed in self._residual.items()}
        return Progress(self.progress.task, self.progress.tally, ahead, self.progress.optimizer)

    def _set_outbox(self, update: bytes) -> bytes:
        self._outbox, self._outbox_digest, self._sent = update, digest(update), 0
        self._outbox_round = unpack(update, Update).round if update else 0
        return update

    def _save_progress(self, progress: Progress) -> None:
        tensors = freeze(progress.weights), freeze(progress.optimizer)
        self._effects.save[TASK_KEY] = pack(_SavedTask(progress.task, progress.tally, *tensors))

    def _save_residual(self, residual: Weights) -> None:
        row = _SavedResidual(self._residual_round, freeze(residual))
        self._effects.save[RESIDUAL_KEY] = pack(row) if residual else None

    def _may_write(self, tensors: Weights, now_s: float) -> bool:
        earned = max(now_s - self._allowed_at_s, 0) * BULK_BYTES_PER_S
        self._allowance_bytes = min(self._allowance_bytes + earned, BULK_BURST_BYTES)
        self._allowed_at_s = now_s
        if self._allowance_bytes <= 0:
            return False
        self._allowance_bytes -= sum(tensor.nbytes for tensor in tensors.values())
        return True


def _limit_bytes(task: Task, buffers_bytes: int, bytes_per_s: float) -> int | None:
    if task.limit_bytes is None or task.upload_s is None:
        return task.limit_bytes
    least = buffers_bytes + LEAST_SHARE * (task.limit_bytes - buffers_bytes)
    return math.ceil(min(max(task.upload_s * bytes_per_s, least), task.limit_bytes))
