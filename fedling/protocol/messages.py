"""The messages. Each states how things stand, so losing or repeating one does no harm.

The agent asks, one request at a time, and repeats it until it is answered:

    Status -> Order        Fetch -> Chunk        Upload -> Receipt

The coordinator also pushes an Order when it has news.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fedling.data.spec import Column, DataSpec
from fedling.plan.format import EngineName, Precision, Sample

MAX_CHUNK_BYTES = 60_000
"""With every header, a chunk stays under the 64 kB that the strictest brokers allow."""

MAX_PROBLEM_CHARS = 400
HEARTBEAT_S = 120.0

COUNTED_CLASSES = 1000
"""A score counts this class and all later ones together."""

MAX_SUM, MAX_SCORE_BYTES = 1e100, 20_000

Count = Annotated[int, Meta(ge=0, le=2**53)]
Positive = Annotated[int, Meta(ge=1, le=2**40)]
Digest = Annotated[bytes, Meta(max_length=8)]
Sum = Annotated[float, Meta(ge=-MAX_SUM, le=MAX_SUM)]
Name = Annotated[str, Meta(min_length=1, max_length=100)]
Degrees = Annotated[int, Meta(ge=-100, le=200)]
ParcelKind = Literal["plan", "deltas", "snapshot"]
Piece = Annotated[bytes, Meta(max_length=MAX_CHUNK_BYTES)]
Problem = Annotated[str, Meta(max_length=MAX_PROBLEM_CHARS)]


def printable(text: str) -> str:
    """As a `Problem` may be sent."""
    return "".join(c if c.isprintable() else " " for c in text[:MAX_PROBLEM_CHARS])


class Record(Struct, frozen=True, array_like=True):
    pass


class Usage(Record, frozen=True):
    """Running totals for one job. `meter` is drawn anew whenever they start from zero.

    The energy that is not training, coding or radio is idle, and what is not measured is estimated.
    The bytes that are not model, update or resent are control.
    """

    meter: Digest = b""
    bytes_up: Count = 0
    bytes_down: Count = 0
    cpu_ms: Count = 0
    energy_mj: Count = 0
    training_mj: Count = 0
    coding_mj: Count = 0
    radio_mj: Count = 0
    measured_mj: Count = 0
    bytes_model: Count = 0
    bytes_update: Count = 0
    bytes_resent: Count = 0


def energy_source(energy_mj: int, measured_mj: int) -> str:
    """The moments before a sensor's first sample do not count against it."""
    if not measured_mj:
        return "estimated"
    return "measured" if measured_mj >= 0.98 * energy_mj else "partly measured"


class Choice(Record, frozen=True):
    """How a device runs its steps."""

    engine: EngineName = "cpu"
    threads: Positive = 1
    part_size: Positive | None = None
    frozen_layers: Count = 0

    @property
    def economy(self) -> str:
        """What it gives up to fit in its memory, if anything."""
        savings = [f"takes each batch in parts of {self.part_size}"] * bool(self.part_size)
        layers = "layer" if self.frozen_layers == 1 else f"{self.frozen_layers} layers"
        savings += [f"leaves its first {layers} frozen"] * bool(self.frozen_layers)
        return f"to fit in its memory, it {' and '.join(savings)}" if savings else ""


class Moments(Record, frozen=True):
    count: Positive
    mean: tuple[Sum, ...]
    variance: tuple[Annotated[float, Meta(ge=0, le=MAX_SUM)], ...]

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.variance):
            raise ValueError("a variance is needed for each mean")


class Census(Record, frozen=True):
    """What a device's data holds, as read by the spec whose digest is `asked`. Once it has a plan,
    it names only the classes that the plan lacks, without counts."""

    asked: Digest = b""
    columns: tuple[Column, ...] = ()
    classes: dict[Name, Count] = {}
    inputs: Moments | None = None
    targets: Moments | None = None


class Score(Record, frozen=True):
    """How a version does on some samples, in figures that add up. `mark` changes with the samples.

    | Task           | sums                               | counts                             |
    | classification | loss                               | by class: true, predicted and both |
    | regression     | squared and absolute error, y, y^2 |                                    |
    | anomaly        | the normal samples' error          | by bin of error: normal and faulty |
    """

    version: Count = 0
    samples: Count = 0
    sums: tuple[Sum, Sum, Sum, Sum] = (0.0, 0.0, 0.0, 0.0)
    counts: dict[
        Annotated[int, Meta(ge=-COUNTED_CLASSES, le=COUNTED_CLASSES)], tuple[Count, Count, Count]
    ] = {}
    mark: Count = 0


class Spending(Record, frozen=True):
    """A device's epsilon in this job, and in all its private jobs together."""

    epsilon: Annotated[float, Meta(ge=0, le=MAX_SUM)]
    total: Annotated[float, Meta(ge=0, le=MAX_SUM)]


class Profile(Record, frozen=True):
    """What a device can do. It can train once it has a speed and no problem.

    `room_mib` is the memory that it has for a plan, beside the agent and its data. `score` and
    `threshold` are what it has found and been told of a finished job's last version.
    """

    board: Annotated[str, Meta(max_length=64)]
    emulated: bool
    sample: Sample | None = None
    precision: Precision | None = None
    steps_per_s: Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None
    problem: Problem = ""
    room_mib: Annotated[int, Meta(ge=0, le=2**32)] | None = None
    choice: Choice = Choice()
    skipped: Annotated[dict[Problem, Count], Meta(max_length=32)] = {}
    census: Census | None = None
    score: Score | None = None
    threshold: float | None = None
    paused: Problem = ""
    slowed: Problem = ""
    personal: Score | None = None
    spending: Spending | None = None

    def __post_init__(self) -> None:
        names = (*self.census.classes, *map(str, self.census.columns)) if self.census else ()
        if not "".join(
            (self.board, self.problem, self.paused, self.slowed, *self.skipped, *names)
        ).isprintable():
            raise ValueError("control characters, which could steer the operator's terminal")

    @property
    def tells_of_samples(self) -> bool:
        return bool(self.problem or self.skipped or self.census or self.score)

    @property
    def restraint(self) -> str:
        return f"paused: {self.paused}" if self.paused else self.slowed and f"slowed: {self.slowed}"


class Parcel(Record, frozen=True):
    """Names a download so that a restarted coordinator can make the same bytes again."""

    kind: ParcelKind
    first: Count
    last: Count
    size: Positive
    digest: Digest


class ModelParcel(Record, frozen=True):
    """Deltas that lead from the model `base`, or from zeros if that is empty, to `model`."""

    base: Digest
    model: Digest
    version: Count
    deltas: list[bytes]


class Task(Record, frozen=True):
    """Round r trains from version r - 1.

    Its delta is exact, or else within `limit_bytes`, and smaller still if the link would need
    more than `upload_s` for it. If it is `scored`, the update also scores that version.
    `rollback` is the last version that came of one: what a device learned before it is disowned.
    A private job says how many `rounds_left` follow this one.
    """

    round: Positive
    model: Digest
    steps: Positive
    learning_rate: float
    limit_bytes: Positive | None
    seed: Count
    upload_s: Positive | None = None
    scored: bool = False
    rollback: Count = 0
    rounds_left: Count = 0


class Update(Record, frozen=True):
    """`personal` scores the device's own model, on the same samples as `score`."""

    round: Positive
    model: Digest
    steps: Positive
    samples: Positive
    loss: float
    train_ms: Count
    usage: Usage
    delta: bytes
    score: Score | None = None
    temperature_c: Degrees | None = None
    personal: Score | None = None


class Status(Record, frozen=True, tag=0):
    """`working_on` is the round in hand, or 0. The profile is left out while it is known.
    `away_s` is how long the link was down, until a status that says so is answered."""

    serial: Positive
    job: Digest
    plan: Digest
    model: Digest
    working_on: Count
    usage: Usage
    profile: Profile | None
    temperature_c: Degrees | None = None
    away_s: Count = 0


class Fetch(Record, frozen=True, tag=1):
    parcel: Parcel
    offset: Count
    length: Annotated[int, Meta(ge=1, le=MAX_CHUNK_BYTES)]


class Upload(Record, frozen=True, tag=2):
    digest: Digest
    size: Positive
    offset: Count
    data: Piece


class Order(Record, frozen=True, tag=3):
    """What the device lacks, and what it should then do. It answers a serial, or 0 if pushed.

    Until the job is compiled, `spec` says how to read the data. `threshold` is that of anomalies.
    """

    answers: Count
    job: Digest
    finished: bool
    parcel: Parcel | None
    task: Task | None
    spec: DataSpec | None = None
    threshold: float | None = None


class Chunk(Record, frozen=True, tag=4):
    """Empty data says that the parcel is no longer to be had."""

    digest: Digest
    offset: Count
    data: Piece


class Receipt(Record, frozen=True, tag=5):
    """How many bytes are on the coordinator's disk. All of them: the update is settled."""

    digest: Digest
    offset: Count


Request = Status | Fetch | Upload
Reply = Order | Chunk | Receipt
