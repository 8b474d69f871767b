"""The published versions of the model, and the cheapest way from any of them to the newest."""

from msgspec import Struct
from msgspec.structs import replace

from coordinator.records import numbered
from fedling.codec.decode import added, decode, model_digest, zeros
from fedling.codec.encode import encode_exactly
from fedling.errors import FedlingError
from fedling.machine import Effects, Saved, rows_under
from fedling.packing import digest, pack, unpack
from fedling.plan.format import TensorSpec, Weights
from fedling.protocol.messages import ModelParcel, Parcel, ParcelKind

VERSION_PREFIX, SNAPSHOT_KEY, KEPT_KEY, ORIGIN_KEY = "version/", "snapshot", "kept", "origin"

KEPT_VERSIONS = 1000
"""An update trained from an older version is refused as stale."""

KEPT_BYTES = 24 * 2**20
"""Of deltas, even where a snapshot is cheaper, for the final average and for rolling back."""

MIN_CACHE_BYTES = 64 * 2**20


class _Version(Struct, frozen=True, array_like=True):
    """The delta leads here from the version before, or for the first and a rollback from zeros.
    Old ones are dropped."""

    digest: bytes
    delta: bytes
    is_rollback: bool = False


class _Snapshot(Struct, frozen=True, array_like=True):
    version: int
    payload: bytes


def first_rows(first_model: bytes, specs: tuple[TensorSpec, ...]) -> dict[str, bytes]:
    weights = added(zeros(specs), decode(first_model, specs))
    return {
        numbered(VERSION_PREFIX, 0): pack(_Version(model_digest(weights), first_model)),
        SNAPSHOT_KEY: pack(_Snapshot(0, first_model)),
    }


class Lineage:
    def __init__(self, specs: tuple[TensorSpec, ...], saved: Saved, effects: Effects) -> None:
        self.specs, self._effects = specs, effects
        rows = rows_under(saved, VERSION_PREFIX)
        self._versions = {int(key): unpack(row, _Version) for key, row in rows.items()}
        self._numbers = {version.digest: number for number, version in self._versions.items()}
        self._snapshot = unpack(saved[SNAPSHOT_KEY], _Snapshot)
        self._origin = unpack(saved[ORIGIN_KEY], _Snapshot) if ORIGIN_KEY in saved else None
        """The last version whose delta was dropped, from which the later ones can be made."""
        self._parcels: dict[tuple[str, int, int], tuple[Parcel, bytes]] = {}
        self.version = max(self._versions)
        self.weights = self._weights_of(self.version)
        self.oldest_base = max((n for n, v in self._versions.items() if v.is_rollback), default=0)
        """Versions before it were disowned by a rollback."""
        kept = unpack(saved[KEPT_KEY], _Snapshot) if KEPT_KEY in saved else None
        self._to_keep = kept.version if kept and not kept.payload else None

    @property
    def digest(self) -> bytes:
        return self._versions[self.version].digest

    def number_of(self, model: bytes) -> int | None:
        return self._numbers.get(model)

    def is_version(self, number: int, model: bytes) -> bool:
        known = number >= self.oldest_base and number in self._versions
        return known and self._versions[number].digest == model

    def is_newest(self, number: int) -> bool:
        """A round that changes nothing leaves an older version as good as the newest."""
        return number in self._versions and self._versions[number].digest == self.digest

    def delta(self, number: int) -> Weights:
        """Empty once it has been dropped."""
        version = self._versions.get(number)
        return decode(version.delta, self.specs) if version and version.delta else {}

    def publish(self, delta: bytes, is_rollback: bool = False) -> None:
        base = zeros(self.specs) if is_rollback else self.weights
        self.weights = added(base, decode(delta, self.specs))
        self.version += 1
        self._put(self.version, _Version(model_digest(self.weights), delta, is_rollback))
        self._numbers[self.digest] = self.version

    def return_to(self, version: int) -> None:
        """Publishes that version's weights again. A snapshot must follow."""
        oldest = min(self._starts(), default=self.version)
        if not oldest <= version < self.version:
            kept = f"{oldest} to {self.version - 1}" if oldest < self.version else "none"
            raise FedlingError(f"cannot go back to round {version}; the rounds kept are {kept}")
        self.publish(encode_exactly(self._weights_of(version), self.specs), is_rollback=True)
        self.oldest_base = self.version

    def keep(self) -> None:
        """Keeps the newest version in place of the one kept before. Its weights are written only
        when a snapshot would put them out of reach."""
        self._to_keep = self.version
        self._effects.save[KEPT_KEY] = pack(_Snapshot(self.version, b""))

    def kept_weights(self, saved: Saved) -> Weights:
        kept = unpack(saved[KEPT_KEY], _Snapshot)
        return self._whole(kept) if kept.payload else self._weights_of(kept.version)

    def take_snapshot(self) -> None:
        if self._to_keep is not None:
            payload = encode_exactly(self._weights_of(self._to_keep), self.specs)
            self._effects.save[KEPT_KEY], self._to_keep = (
                pack(_Snapshot(self._to_keep, payload)),
                None,
            )
        self._snapshot = _Snapshot(self.version, encode_exactly(self.weights, self.specs))
        self._effects.save[SNAPSHOT_KEY] = pack(self._snapshot)
        self._drop_old_versions()

    def _drop_old_versions(self) -> None:
        room_bytes, last_dropped = max(len(self._snapshot.payload), KEPT_BYTES), -1
        for number, version in sorted(self._versions.items(), reverse=True):
            room_bytes -= len(version.delta)
            if version.delta and (room_bytes < 0 or number <= self.version - KEPT_VERSIONS):
                last_dropped = max(last_dropped, number)
        if last_dropped >= min(self._starts()):
            payload = encode_exactly(self._weights_of(last_dropped), self.specs)
            self._origin = _Snapshot(last_dropped, payload)
            self._effects.save[ORIGIN_KEY] = pack(self._origin)
        for number, version in list(self._versions.items()):
            if number <= self.version - KEPT_VERSIONS:
                del self._versions[number]
                self._effects.save[numbered(VERSION_PREFIX, number)] = None
            elif version.delta and number <= last_dropped:
                self._put(number, replace(version, delta=b""))
        self._numbers = {version.digest: number for number, version in self._versions.items()}

    def route_from(self, model: bytes) -> Parcel | None:
        """The missed deltas or a snapshot, whichever is smaller."""
        if model == self.digest:
            return None
        first = self._numbers.get(model, -1) + 1
        missed = self._deltas("deltas", first, self.version)
        whole = self._deltas("snapshot", self._snapshot.version, self.version) or []
        if missed and sum(map(len, missed)) <= sum(map(len, whole)):
            made = self._make("deltas", first, self.version)
        else:
            made = self._make("snapshot", self._snapshot.version, self.version)
        return made[0] if made else None

    def content(self, parcel: Parcel) -> bytes:
        """Empty if it can no longer be made."""
        made = self._make(parcel.kind, parcel.first, parcel.last)
        return made[1] if made and made[0] == parcel else b""

    def _starts(self) -> dict[int, bytes]:
        """The versions that are held whole, and that every later delta follows."""
        gap = max((number for number, each in self._versions.items() if not each.delta), default=0)
        starts = {
            n: v.delta for n, v in self._versions.items() if v.delta and (v.is_rollback or not n)
        }
        starts |= {each.version: each.payload for each in (self._origin, self._snapshot) if each}
        return {number: payload for number, payload in starts.items() if number >= gap}

    def _weights_of(self, version: int) -> Weights:
        start, payload = max(each for each in self._starts().items() if each[0] <= version)
        weights = self._whole(_Snapshot(start, payload))
        for number in range(start + 1, version + 1):
            weights = added(weights, self.delta(number))
        return weights

    def _whole(self, snapshot: _Snapshot) -> Weights:
        return added(zeros(self.specs), decode(snapshot.payload, self.specs))

    def _make(self, kind: ParcelKind, first: int, last: int) -> tuple[Parcel, bytes] | None:
        """Parcels in use stay cached, so that a slow download outlives a new snapshot."""
        made = self._parcels.pop((kind, first, last), None)
        if made is None:
            if not (deltas := self._deltas(kind, first, last)):
                return None
            base = self._versions[first - 1].digest if kind == "deltas" and first else b""
            content = pack(ModelParcel(base, self._versions[last].digest, last, deltas))
            made = Parcel(kind, first, last, len(content), digest(content)), content
            self._make_room()
        self._parcels[kind, first, last] = made
        return made

    def _make_room(self) -> None:
        limit_bytes = max(MIN_CACHE_BYTES, 4 * len(self._snapshot.payload))
        sizes = [parcel.size for parcel, _ in self._parcels.values()]
        while sum(sizes) > limit_bytes or len(sizes) > 256:
            del self._parcels[next(iter(self._parcels))], sizes[0]

    def _deltas(self, kind: str, first: int, last: int) -> list[bytes] | None:
        if kind == "deltas":
            start, known = [], first == 0 or first - 1 in self._versions
            known &= first > self.oldest_base or not self.oldest_base
        else:
            start, known = [self._snapshot.payload], first == self._snapshot.version
        if kind == "plan" or not (
            known and first in self._versions and first <= last <= self.version
        ):
            return None
        deltas = start + [self._versions[n].delta for n in range(first + len(start), last + 1)]
        return deltas if all(deltas) else None

    def _put(self, number: int, version: _Version) -> None:
        self._versions[number] = version
        self._effects.save[numbered(VERSION_PREFIX, number)] = pack(version)
