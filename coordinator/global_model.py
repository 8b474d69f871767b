"""The exact model: the published one plus a residual that later versions carry.

A round saves only its coded updates and their factors. The large tensors are saved now and then,
and a restart repeats the rounds since.
"""

import math

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from coordinator.aggregate import Mix, combine, keep_variances_positive
from coordinator.changes import Changed, Factored, length_in, read_changes
from coordinator.lineage import Lineage
from coordinator.optimizer import Optimizer
from coordinator.records import numbered
from fedling.codec.decode import decode, size_limit
from fedling.codec.encode import encode
from fedling.codec.tensors import SavedTensors, freeze, length_of, thaw
from fedling.machine import Effects, Saved, rows_under
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights
from fedling.protocol.messages import Update
from fedling.protocol.plausibility import check_plausible

CHECKPOINT_KEY, MIX_PREFIX, UPDATE_PREFIX = "checkpoint", "mix/", "update/"
MAX_JOURNAL_ROUNDS = 100
LEAST_BUFFER = 1e-3
MAX_HELD_BYTES = 64 * 2**20
"""Of decoded updates that wait for their round to close. Any more are decoded again then."""


class _Checkpoint(Struct, frozen=True):
    residual: SavedTensors = {}
    velocity: SavedTensors = {}
    squares: SavedTensors = {}


class GlobalModel:
    def __init__(self, plan: Plan, saved: Saved, effects: Effects) -> None:
        self._specs, self._effects = plan.tensors, effects
        # What each device keeps for itself is only averaged, as a buffer is.
        self._mixed = [
            replace(s, role="buffer") if s.role == "weight" and i in plan.remedies.local else s
            for i, s in enumerate(plan.tensors)
        ]
        self._weights = [spec.name for spec in self._mixed if spec.role == "weight"]
        self.lineage = Lineage(plan.tensors, saved, effects)
        checkpoint = unpack(saved.get(CHECKPOINT_KEY, pack({})), _Checkpoint)
        self._residual = thaw(checkpoint.residual)
        self._optimizer = Optimizer(thaw(checkpoint.velocity), thaw(checkpoint.squares))
        self._journal_bytes = {
            key: len(row)
            for key, row in saved.items()
            if key.startswith((MIX_PREFIX, UPDATE_PREFIX))
        }
        self._held: dict[str, Changed] = {}
        self._held_bytes = 0
        mixes = rows_under(saved, MIX_PREFIX)
        self._journal_rounds = len(mixes)
        for key, row in mixes.items():
            step = self._step(self._saved_updates(saved, int(key)), unpack(row, Mix), int(key))
            self._carry(step, self.lineage.delta(int(key)))
        self.updates = self._saved_updates(saved, self.lineage.version + 1)
        """Accepted for the next version, at most one from each device."""
        self.lengths = {n: self._lengths_of(self._read(u)) for n, u in self.updates.items()}

    @property
    def length(self) -> float:
        return math.hypot(*(length_of(self.lineage.weights[name]) for name in self._weights))

    def checked(self, update: Update) -> Changed:
        """Raises FormatError unless the update is sound."""
        changed = self._read(update)
        whole = {n: change for n, change in changed.items() if not isinstance(change, Factored)}
        check_plausible(whole, update.loss, self._specs)
        return changed

    def accept(self, name: str, update: Update, changed: Changed) -> None:
        self.updates[name], self.lengths[name] = update, self._lengths_of(changed)
        self._journal(self._update_key(name), pack(update))
        self._held_bytes += sum(change.nbytes for change in changed.values())
        if self._held_bytes <= MAX_HELD_BYTES:
            self._held[name] = changed

    def withdraw(self, name: str) -> None:
        self._held.pop(name, None)
        if self.updates.pop(name, None):
            self._effects.save[self._update_key(name)] = None

    def advance(self, mix: Mix, limit_bytes: int | None) -> None:
        step = self._step(self.updates, mix, self.lineage.version + 1)
        self._held, self._held_bytes = {}, 0
        bounded = keep_variances_positive(step, self.lineage.weights, self._specs)
        delta, _ = encode(bounded, self._specs, limit_bytes)
        self.lineage.publish(delta)
        self._carry(step, decode(delta, self._specs))
        self._journal(numbered(MIX_PREFIX, self.lineage.version), pack(mix))
        self.updates, self.lengths, self._journal_rounds = {}, {}, self._journal_rounds + 1
        large = sum(self._journal_bytes.values()) > size_limit(self._specs)
        if large or self._journal_rounds >= MAX_JOURNAL_ROUNDS:
            self._checkpoint()

    def roll_back(self, version: int) -> None:
        """Nothing is left of what the versions since have set in motion."""
        self.lineage.return_to(version)
        self.updates, self._residual, self._optimizer = {}, {}, Optimizer()
        self._checkpoint()

    def _read(self, update: Update) -> Changed:
        return read_changes(update.delta, self._specs, self._weights)

    def _lengths_of(self, delta: Changed) -> tuple[float, float]:
        """Of its weights, and of its buffers. Those have all sizes, and count by their own."""
        buffers = []
        for spec in (
            s for s in self._mixed if s.role in ("buffer", "variance") and s.name in delta
        ):
            now = self.lineage.weights[spec.name].astype(np.float64)
            size = now if spec.role == "variance" else length_of(now) / math.sqrt(now.size or 1)
            buffers.append(length_of(np.asarray(delta[spec.name]) / (size + LEAST_BUFFER)))
        weights = (length_in(delta[name]) for name in self._weights if name in delta)
        return math.hypot(*weights), math.hypot(*buffers)

    def _step(self, updates: dict[str, Update], mix: Mix, number: int) -> Weights:
        """What the published model lacks once this round is added."""
        deltas = ((self._held.get(n) or self._read(updates[n]), f) for n, f in mix.factors.items())
        mean = combine(deltas, self._mixed, mix.noising)
        step = self._optimizer.step(mean, mix)
        for name in self._weights:
            step[name] = step[name] + self._residual.get(name, 0)
        averaged = min(mix.averaged, number - self.lineage.oldest_base)
        for back in range(1, averaged):
            earlier = self.lineage.delta(number - back)
            for name in (name for name in self._weights if name in earlier):
                step[name] = step[name] - np.float32(1 - back / averaged) * earlier[name]
        return step | mean.buffers

    def _carry(self, step: Weights, published: Weights) -> None:
        self._residual = {name: step[name] - published.get(name, 0) for name in self._weights}

    def _checkpoint(self) -> None:
        self.lineage.take_snapshot()
        tensors = self._residual, self._optimizer.velocity, self._optimizer.squares
        self._effects.save[CHECKPOINT_KEY] = pack(_Checkpoint(*map(freeze, tensors)))
        self._effects.save.update(dict.fromkeys(self._journal_bytes))
        self._journal_bytes, self._journal_rounds = {}, 0

    def _journal(self, key: str, row: bytes) -> None:
        self._effects.save[key], self._journal_bytes[key] = row, len(row)

    def _update_key(self, name: str) -> str:
        return f"{numbered(UPDATE_PREFIX, self.lineage.version + 1)}/{name}"

    @staticmethod
    def _saved_updates(saved: Saved, version: int) -> dict[str, Update]:
        rows = rows_under(saved, f"{numbered(UPDATE_PREFIX, version)}/")
        return {name: unpack(row, Update) for name, row in rows.items()}
