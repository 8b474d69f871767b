"""Who can take part, kept up as each device speaks, so that no message costs a count of all."""

from coordinator.device import Device
from fedling.plan.privacy import JOB_IS_SPENT, LIMIT_IS_REACHED


class Roster:
    def __init__(self, devices: dict[str, Device]) -> None:
        self._devices = devices
        self._able, self._ready, self._spent = set[str](), set[str](), set[str]()
        for device in devices.values():
            self.note(device)

    @property
    def able(self) -> int:
        """A device that has said why it cannot train is not, and does not hold up the quorum."""
        return len(self._able)

    @property
    def ready(self) -> int:
        return len(self._ready)

    @property
    def is_spent(self) -> bool:
        """Whether privacy lets no device go on."""
        return 0 < len(self._spent) == len(self._devices)

    def note(self, device: Device) -> None:
        """It was enrolled, or has told its status."""
        spent = device.has_plan and device.problem in (JOB_IS_SPENT, LIMIT_IS_REACHED)
        for names, belongs in (
            (self._able, not device.problem),
            (self._ready, device.ready),
            (self._spent, spent),
        ):
            (names.add if belongs else names.discard)(device.name)

    def forget(self, name: str) -> None:
        for names in (self._able, self._ready, self._spent):
            names.discard(name)
