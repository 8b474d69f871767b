"""Takes updates in: assembles them, checks them, and accepts each exactly once."""

from coordinator.device import Device
from coordinator.global_model import GlobalModel
from fedling.codec.decode import size_limit
from fedling.errors import FormatError
from fedling.machine import Effects, Saved, rows_under
from fedling.packing import unpack
from fedling.protocol.messages import MAX_SCORE_BYTES, Receipt, Update, Upload
from fedling.protocol.transfer import Assembly

UPLOAD_PREFIX = "upload/"


class Intake:
    def __init__(self, model: GlobalModel, saved: Saved, effects: Effects) -> None:
        self._model, self._effects = model, effects
        partial = {
            UPLOAD_PREFIX + key: row for key, row in rows_under(saved, UPLOAD_PREFIX).items()
        }
        names = {key.split("/")[1] for key in partial}
        self._assemblies = {name: self._assembly(name, partial) for name in names}

    def receive(self, device: Device, upload: Upload, now_s: float) -> Receipt | None:
        """The receipt goes out only after what it confirms is on disk."""
        record, settled = device.record, Receipt(upload.digest, upload.size)
        if upload.digest == record.last_upload:
            device.working_on = 0
            return settled
        if device.name in self._model.updates:
            return None  # It has had its say in this round, and will try again in the next.
        pieces = self._assemblies.setdefault(device.name, self._assembly(device.name, {}))
        pieces.expect(upload.digest)
        try:
            if upload.size > (limit := size_limit(self._model.lineage.specs) + 2 * MAX_SCORE_BYTES):
                raise FormatError(f"oversized: {upload.size} bytes, where {limit} is the most")
            if (whole := pieces.add(upload.offset, upload.data, upload.size)) is None:
                return Receipt(upload.digest, pieces.offset)
            self._accept(device, unpack(whole, Update), now_s)
        except FormatError as error:
            record.updates_refused += 1
            record.last_error = f"update refused, {error}"
            self._effects.notes.append(f"{device.name}: {record.last_error}")
        record.last_upload, device.working_on, device.offer = upload.digest, 0, None
        device.save()
        return settled

    def forget(self, name: str) -> None:
        self._model.withdraw(name)
        if pieces := self._assemblies.pop(name, None):
            pieces.clear()

    def _assembly(self, name: str, saved: Saved) -> Assembly:
        return Assembly(f"{UPLOAD_PREFIX}{name}/", saved, self._effects)

    def _accept(self, device: Device, update: Update, now_s: float) -> None:
        record = device.record
        if not self._model.lineage.is_version(update.round - 1, update.model):
            raise FormatError("stale: trained from a model that is unknown, or was rolled back")
        if update.round <= record.last_round:
            raise FormatError(f"repeated: round {update.round} already has this device's update")
        record.version, device.model = update.round - 1, update.model
        device.book(update.usage)
        self._model.accept(device.name, update, self._model.checked(update))
        device.learn_pace(update, now_s)
        record.last_round, record.samples, record.last_error = update.round, update.samples, ""
        record.score, record.temperature_c = update.score or record.score, update.temperature_c
        record.personal = update.personal if update.score else record.personal
