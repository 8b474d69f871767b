"""A compiled job in progress: answers each device's requests and keeps the rounds going."""

from coordinator.curator import Curator
from coordinator.defence import Defence
from coordinator.device import Device
from coordinator.editions import Editions, Setup
from coordinator.global_model import GlobalModel
from coordinator.history import History
from coordinator.intake import Intake
from coordinator.job import Job
from coordinator.judge import Judge
from coordinator.records import SETUP_KEY
from coordinator.rounds import Rounds
from fedling.machine import Effects, Entropy, Saved
from fedling.packing import unpack
from fedling.plan.format import Plan
from fedling.protocol.messages import Chunk, Fetch, Order, Receipt, Status, Upload


class Campaign:
    def __init__(
        self, job: Job, devices: dict[str, Device], saved: Saved, entropy: Entropy, effects: Effects
    ) -> None:
        setup = unpack(saved[SETUP_KEY], Setup)
        self._id, self._devices = setup.job, devices
        self.editions = Editions(setup, saved, effects)
        self.model = GlobalModel(setup.plan, saved, effects)
        self.history = History(job, saved, effects)
        self._judge = Judge(job, devices, self.model.lineage, self.history, saved, effects)
        self.defence = Defence(job, devices, self.model, self.editions, saved, effects)
        curator = Curator(job.device_privacy, self.history, entropy) if job.device_privacy else None
        parts = self.model, self.history, self._judge, self.defence, curator
        self.rounds = Rounds(job, devices, *parts, self.plan, effects)
        self._intake = Intake(self.model, saved, effects)

    @property
    def plan(self) -> Plan:
        return self.editions.setup.plan

    @property
    def finished(self) -> bool:
        return self.rounds.ended and not self.history.evaluating

    @property
    def is_spent(self) -> bool:
        """Whether privacy lets no device go on."""
        return self.rounds.roster.is_spent and not self.rounds.ended

    def is_served(self, device: Device) -> bool:
        """Whether it has scored the last version, and holds the threshold that came of that."""
        told = device.record.profile and device.record.profile.threshold == self.history.threshold
        return self._has_finished(device) and bool(told) and not self._judge.has_news

    def advance(self, now_s: float) -> list[Device]:
        """Returns the devices for which there is news."""
        news = self.rounds.advance(now_s)
        self.history.evaluate_if_due(self.plan, self.model.lineage)
        if self.rounds.ended and self._judge.review_last_version(now_s) and self.history.threshold:
            present = [device for device in self._devices.values() if device.present]
            if all(device.paused or self._has_finished(device) for device in present):
                news += [device for device in present if not self.is_served(device)]
        return news

    def on_status(self, device: Device, status: Status, now_s: float) -> None:
        self._note_holdings(device, status)
        profile = device.record.profile
        if not self._has_finished(device):  # Its bill closes when it has scored the final model.
            self._bill(device, status)
        if profile and self._holds_last_version(device):
            self._judge.hear(device, profile)
        if device.has_plan and profile and profile.census:
            self.editions.admit_classes(profile.census.classes)
        self.rounds.review(device, now_s)

    def on_fetch(self, device: Device, fetch: Fetch) -> Chunk:
        parcel = fetch.parcel
        device.transfer = "receiving" if fetch.offset + fetch.length < parcel.size else ""
        content = (self.editions if parcel.kind == "plan" else self.model.lineage).content(parcel)
        return Chunk(
            parcel.digest, fetch.offset, content[fetch.offset : fetch.offset + fetch.length]
        )

    def on_upload(self, device: Device, upload: Upload, now_s: float) -> Receipt | None:
        receipt = self._intake.receive(device, upload, now_s)
        device.transfer = "sending" if receipt and receipt.offset < upload.size else ""
        if device.offer is None:
            self.rounds.release(device.name)
        return receipt

    def forget(self, name: str) -> None:
        self._intake.forget(name)
        self.defence.forget(name)
        self.rounds.roster.forget(name)
        self.rounds.release(name)

    def order_for(self, device: Device, answers: int) -> Order:
        """A device gets its plan first. It gets a model, if it has the memory for one, when it
        has none, when it has a task, and at the end."""
        ended, lineage = self.rounds.ended, self.model.lineage
        edition, parcel = self.editions.for_device(device), None
        task = self.rounds.task_for(device) if device.has_plan else None
        if edition and device.plan != edition.parcel.digest:
            parcel = edition.parcel
        elif edition and edition.need_mib <= (device.room_mib or 0):
            due = task or ended or lineage.number_of(device.model) is None
            parcel = lineage.route_from(device.model) if due else None
        return Order(answers, self._id, ended, parcel, task, None, self.history.threshold)

    def _note_holdings(self, device: Device, status: Status) -> None:
        """What it holds of another job is as good as nothing."""
        held = status.plan, status.model, status.working_on
        ours = status.job in (b"", self._id)
        device.plan, device.model, device.working_on = held if ours else (b"", b"", 0)
        edition, device.transfer = self.editions.for_device(device), ""
        device.has_plan = edition is not None and device.plan == edition.parcel.digest
        device.record.version = self.model.lineage.number_of(device.model)

    def _bill(self, device: Device, status: Status) -> None:
        """A heartbeat alone is not worth a write."""
        if status.job == self._id:
            device.book(status.usage)
            if status.profile or self._holds_last_version(device):
                device.save()

    def _holds_last_version(self, device: Device) -> bool:
        return self.rounds.ended and device.record.version == self.model.lineage.version

    def _has_finished(self, device: Device) -> bool:
        return self.rounds.ended and self._judge.has_scored(device)
