"""The device's copy of the published model, saved as the deltas that made it."""

from collections.abc import Iterable

from fedling.codec.decode import added, decode, model_digest, size_limit, zeros
from fedling.codec.encode import encode_exactly
from fedling.errors import FormatError
from fedling.machine import Effects, Saved, rows_under
from fedling.packing import pack, unpack
from fedling.plan.format import TensorSpec, Weights
from fedling.protocol.messages import ModelParcel

MODEL_PREFIX = "model/"
MAX_SAVED_PARCELS = 200


class Replica:
    def __init__(self, specs: tuple[TensorSpec, ...], saved: Saved, effects: Effects) -> None:
        self.specs, self._effects = specs, effects
        rows = rows_under(saved, MODEL_PREFIX)
        self._row_bytes = {MODEL_PREFIX + key: len(row) for key, row in rows.items()}
        self.weights: Weights = {}
        self.version = 0
        self.replay(rows.values() if specs else ())
        self.digest = model_digest(self.weights) if self.weights else b""

    def replay(self, rows: Iterable[bytes]) -> None:
        for row in rows:
            self._advance(unpack(row, ModelParcel))

    def install(self, data: bytes) -> None:
        """Ignores a parcel made for another model. A failed one leaves no model at all, so the
        next download is a whole one."""
        try:
            parcel = unpack(data, ModelParcel)
            if parcel.base not in (b"", self.digest):
                return
            if not parcel.base:
                self.clear()  # Two whole models may not fit.
            self._advance(parcel)
            if model_digest(self.weights) != parcel.model:
                raise FormatError(f"version {parcel.version} does not match its published digest")
        except FormatError:
            self.clear()
            raise
        self.digest = parcel.model
        self._save(parcel, data)

    def clear(self) -> None:
        self._forget_rows()
        self.weights, self.version, self.digest = {}, 0, b""

    def _advance(self, parcel: ModelParcel) -> None:
        weights = self.weights if parcel.base else zeros(self.specs)
        for delta in parcel.deltas:
            weights = added(weights, decode(delta, self.specs))
        self.weights, self.version = weights, parcel.version

    def _save(self, parcel: ModelParcel, data: bytes) -> None:
        too_large = sum(self._row_bytes.values()) + len(data) > 2 * size_limit(self.specs)
        if parcel.base and (too_large or len(self._row_bytes) >= MAX_SAVED_PARCELS):
            snapshot = encode_exactly(self.weights, self.specs)
            parcel = ModelParcel(b"", self.digest, self.version, [snapshot])
            data = pack(parcel)
        if not parcel.base:
            self._forget_rows()
        key = f"{MODEL_PREFIX}{len(self._row_bytes):04d}"
        self._effects.save[key], self._row_bytes[key] = data, len(data)

    def _forget_rows(self) -> None:
        self._effects.save.update(dict.fromkeys(self._row_bytes))
        self._row_bytes = {}
