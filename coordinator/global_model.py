"""The exact model: the published one plus a residual that later versions carry.

A round saves only its coded updates and their factors. The large tensors are saved now and then,
and a restart repeats the rounds since.
"""

import numpy as np
from msgspec import Struct

from coordinator.aggregate import Mix, braked_momentum, combine, keep_variances_positive
from coordinator.lineage import Lineage
from coordinator.records import numbered
from fedling.codec.decode import decode, size_limit
from fedling.codec.encode import encode
from fedling.codec.tensors import SavedTensors, freeze, thaw
from fedling.machine import Effects, Saved, rows_under
from fedling.packing import pack, unpack
from fedling.plan.format import TensorSpec, Weights
from fedling.protocol.messages import Update

CHECKPOINT_KEY, MIX_PREFIX, UPDATE_PREFIX = "checkpoint", "mix/", "update/"
MAX_JOURNAL_ROUNDS = 100


class _Checkpoint(Struct, frozen=True):
    residual: SavedTensors = {}
    velocity: SavedTensors = {}


class GlobalModel:
    def __init__(self, specs: tuple[TensorSpec, ...], saved: Saved, effects: Effects) -> None:
        self._specs, self._effects = specs, effects
        self.lineage = Lineage(specs, saved, effects)
        checkpoint = unpack(saved.get(CHECKPOINT_KEY, pack({})), _Checkpoint)
        self._residual, self._velocity = thaw(checkpoint.residual), thaw(checkpoint.velocity)
        self._journal_bytes = {
            key: len(row)
            for key, row in saved.items()
            if key.startswith((MIX_PREFIX, UPDATE_PREFIX))
        }
        mixes = rows_under(saved, MIX_PREFIX)
        self._journal_rounds = len(mixes)
        for key, row in mixes.items():
            step = self._step(self._saved_updates(saved, int(key)), unpack(row, Mix), int(key))
            self._carry(step, self.lineage.delta(int(key)))
        self.updates = self._saved_updates(saved, self.lineage.version + 1)
        """Accepted for the next version, at most one from each device."""

    def accept(self, name: str, update: Update) -> None:
        self.updates[name] = update
        self._journal(self._update_key(name), pack(update))

    def withdraw(self, name: str) -> None:
        if self.updates.pop(name, None):
            self._effects.save[self._update_key(name)] = None

    def advance(self, mix: Mix, limit_bytes: int | None) -> None:
        step = self._step(self.updates, mix, self.lineage.version + 1)
        bounded = keep_variances_positive(step, self.lineage.weights, self._specs)
        delta, _ = encode(bounded, self._specs, limit_bytes)
        self.lineage.publish(delta)
        self._carry(step, decode(delta, self._specs))
        self._journal(numbered(MIX_PREFIX, self.lineage.version), pack(mix))
        self.updates, self._journal_rounds = {}, self._journal_rounds + 1
        large = sum(self._journal_bytes.values()) > size_limit(self._specs)
        if large or self._journal_rounds >= MAX_JOURNAL_ROUNDS:
            self._checkpoint()

    def _step(self, updates: dict[str, Update], mix: Mix, number: int) -> Weights:
        """What the published model lacks once this round is added. Buffers get no momentum."""
        deltas = ((decode(updates[n].delta, self._specs), f) for n, f in mix.factors.items())
        step, velocity = combine(deltas, self._specs), {}
        momentum = braked_momentum(mix, step, self._velocity)
        for name in (spec.name for spec in self._specs if spec.role == "weight"):
            if mix.momentum:
                velocity[name] = step[name] + momentum * self._velocity.get(name, 0)
                step[name] = velocity[name]
            step[name] = step[name] + self._residual.get(name, 0)
        self._velocity = velocity
        for back in range(1, mix.averaged):
            earlier = self.lineage.delta(number - back)
            for name in (s.name for s in self._specs if s.role == "weight" and s.name in earlier):
                step[name] = step[name] - np.float32(1 - back / mix.averaged) * earlier[name]
        return step

    def _carry(self, step: Weights, published: Weights) -> None:
        names = (spec.name for spec in self._specs if spec.role == "weight")
        self._residual = {name: step[name] - published.get(name, 0) for name in names}

    def _checkpoint(self) -> None:
        self.lineage.take_snapshot()
        checkpoint = _Checkpoint(freeze(self._residual), freeze(self._velocity))
        self._effects.save[CHECKPOINT_KEY] = pack(checkpoint)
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
