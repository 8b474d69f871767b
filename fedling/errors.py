"""The errors that a user sees as one message, without a traceback."""

OUT_OF_MEMORY = "out of memory, so it asks for a plan that needs less"


class FedlingError(Exception):
    """A fault that the user can fix. The message names the cause."""


class FormatError(FedlingError):
    """Bytes from the link or the disk that are not what they claim to be."""


class PrivacyError(FedlingError):
    """Privacy forbids going on. The message tells nothing of any sample."""


class Shortage(FedlingError):
    """A device lacks the memory or the speed. The message tells nothing of any sample."""


class StorageError(FedlingError):
    """The disk took no write, or a state file cannot be used."""
