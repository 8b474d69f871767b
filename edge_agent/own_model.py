"""The tensors that a device keeps for itself, and whether they beat the fleet's on its data."""

from dataclasses import dataclass, field

from msgspec import Struct

from fedling.codec.tensors import SavedTensors, freeze, thaw
from fedling.machine import Saved
from fedling.packing import pack, unpack
from fedling.plan.format import Plan, Weights

OWN_KEY = "own"


class _Row(Struct, frozen=True):
    norms: SavedTensors = {}
    personal: SavedTensors = {}
    is_better: bool = False


@dataclass(frozen=True)
class OwnModel:
    """`norms` stand in for the fleet's in its training too (FedBN; Li et al., 2021). `personal`
    is trained apart (Ditto; Li et al., 2021)."""

    norms: Weights = field(default_factory=dict)
    personal: Weights = field(default_factory=dict)
    is_better: bool = False

    @classmethod
    def saved_in(cls, saved: Saved) -> "OwnModel":
        row = unpack(saved.get(OWN_KEY, pack({})), _Row)
        return cls(thaw(row.norms), thaw(row.personal), row.is_better)

    def row(self) -> bytes | None:
        tensors = freeze(self.norms), freeze(self.personal)
        return pack(_Row(*tensors, self.is_better)) if any(tensors) else None

    def under(self, plan: Plan) -> "OwnModel":
        """Less what the job no longer asks for."""
        norms = self.norms if plan.remedies.local else {}
        personal = {} if plan.remedies.personal_pull is None else self.personal
        return OwnModel(norms, personal, self.is_better and bool(norms or personal))

    @property
    def tensors(self) -> Weights:
        return self.norms | self.personal
