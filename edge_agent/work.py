"""What the agent's machine asks to have done, and what comes back."""

from dataclasses import dataclass, field

from edge_agent.own_model import OwnModel
from fedling.data.spec import DataSpec
from fedling.machine import Event, Work
from fedling.plan.format import Plan, Precision, Sample, Weights
from fedling.plan.privacy import Dose
from fedling.protocol.messages import Census, Choice, Score, Spending, Task


@dataclass(frozen=True)
class Calibration:
    """It holds for one plan, and for the `equipment` on which it was timed."""

    precision: Precision
    steps_per_s: float
    choice: Choice = field(default_factory=Choice)
    equipment: str = ""

    def describe(self) -> str:
        threads = "1 thread" if self.choice.threads == 1 else f"{self.choice.threads} threads"
        runner = {"cpu": threads, "cuda": "the GPU", "torch": "torch"}[self.choice.engine]
        return f"{self.steps_per_s:.3g} steps a second in {self.precision}, on {runner}"


@dataclass(frozen=True)
class Tally:
    steps: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    train_s: float = 0.0
    score: Score | None = None
    personal: Score | None = None
    personal_steps: int = 0
    dose: Dose | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self.steps or self.personal_steps)


@dataclass(frozen=True)
class Progress:
    """A task as far as it has come. Its weights are those that differ from the replica's."""

    task: Task
    tally: Tally = field(default_factory=Tally)
    weights: Weights = field(default_factory=dict)
    optimizer: Weights = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        return self.tally.steps >= self.task.steps


@dataclass(frozen=True)
class Findings:
    """What the last look at the data left out, and what the coordinator must know of it."""

    skipped: dict[str, int] = field(default_factory=dict)
    census: Census | None = None
    spending: Spending | None = None


@dataclass(frozen=True)
class Survey(Work):
    """Read the data, once a plan or what is `asked` says how. With a plan, check the data against
    it and time its variants if need be.

    `ceiling_mib` is the most memory to count on, where a plan has proved too large.
    """

    plan: Plan | None
    weights: Weights
    calibration: Calibration | None
    ceiling_mib: int | None = None
    asked: DataSpec | None = None
    job: bytes = b""


@dataclass(frozen=True)
class Surveyed(Event):
    sample: Sample | None
    calibration: Calibration | None
    room_mib: int
    findings: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
class Train(Work):
    """Carry the task on, for one slice of time."""

    plan: Plan
    calibration: Calibration
    published: Weights
    own: OwnModel
    progress: Progress
    ceiling_mib: int | None
    job: bytes = b""


@dataclass(frozen=True)
class Trained(Event):
    progress: Progress
    findings: Findings = field(default_factory=Findings)
    own: OwnModel | None = None


@dataclass(frozen=True)
class Assess(Work):
    """Score a finished job's last version."""

    plan: Plan
    weights: Weights
    own: OwnModel
    version: int
    ceiling_mib: int | None


@dataclass(frozen=True)
class Assessed(Event):
    score: Score
    personal: Score | None = None
    own: OwnModel | None = None


@dataclass(frozen=True)
class Failed(Event):
    problem: str
    room_mib: int
    findings: Findings = field(default_factory=Findings)


@dataclass(frozen=True)
class Restraint(Event):
    """Why the agent does not train, and why it trains at half speed."""

    paused: str = ""
    slowed: str = ""


class Postponed(Event):
    """The data is still being read, so the work is due again."""


Chore = Survey | Train | Assess
Result = Surveyed | Trained | Assessed | Failed | Postponed
