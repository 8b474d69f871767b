"""What a job file can say."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr, replace

from coordinator.endpoints import Broker, Dashboard
from coordinator.job_rules import check_rules
from fedling.data.names import compile_pattern, key_of
from fedling.data.spec import DataOptions, DataSpec, Task, listed
from fedling.plan.format import SCORING_FLOPS, FineTuning, Plan, Recipe, Sample
from fedling.plan.privacy import Privacy
from fedling.plan.remedies import Augment
from fedling.protocol.messages import Name

Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
Pull = Annotated[float, Meta(ge=0, le=1e6)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]

DEFAULT_LEARNING_RATES = {"sgd": 0.05, "adam": 0.001, "adamw": 0.001}
ServerOptimizer = Literal["average", "momentum", "adam", "spectral"]

ADAMW_DECAY = 0.01
MAX_SCORING_GAP = 5
LEAST_CLIPPED_STEP, MOST_USUAL_CLIP_NORM = 0.2, 4.0


_TABLE_COLUMNS = "label", "features", "ignore", "time", "group"
_FORMAT_KEYS = {
    "table": (*_TABLE_COLUMNS, "window", "stride", "horizon", "decimal", "dates"),
    "images": ("pattern", "size", "colour"),
    "audio": ("pattern", "seconds", "mels", "max_hz"),
}
_HARMLESS_KEYS = "holdout", "stride", "decimal", "dates", "normal", "task"


class Data(DataOptions, frozen=True):
    test: str | None = None
    trusted: str | None = None
    anchor: str | None = None
    generator: str | None = None
    classes: tuple[Name, ...] = ()

    def __post_init__(self) -> None:
        own, usual = _FORMAT_KEYS.get(self.format, ()), DataOptions()
        for kind, key in ((kind, key) for kind, keys in _FORMAT_KEYS.items() for key in keys):
            if key not in own and getattr(self, key) != getattr(usual, key):
                raise ValueError(f"`{key}` goes with format: {kind}, and not {self.format}")
        if self.stride > 1 and not (self.window or self.horizon):
            raise ValueError("`stride` needs a `window`")
        if isinstance(self.size, tuple) and len(self.size) > 2:
            raise ValueError("`size` is one number, or [HEIGHT, WIDTH]")
        if len(set(map(key_of, self.classes))) < len(self.classes):
            raise ValueError("`classes` names a class twice")
        if self.pattern:
            compile_pattern(self.pattern)


class Training(Struct, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=65_536)] = 32
    learning_rate: Positive | None = None
    learning_rate_schedule: Literal["constant", "cosine", "linear"] = "constant"
    learning_rate_decay: Annotated[float, Meta(gt=0, le=1)] = 1.0
    warmup_rounds: Annotated[int, Meta(ge=0, le=1_000_000_000)] = 0
    local_steps: Count = 60
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    weight_decay: Annotated[float, Meta(ge=0, le=1e3)] | None = None
    clip_norm: Positive | None = None
    class_weights: tuple[Annotated[float, Meta(ge=1e-6, le=1e6)], ...] = ()
    loss: str | None = None
    precision: Literal["auto", "int8", "float32"] = "auto"
    proximal: Pull = 0.0
    personal_pull: Pull | None = None
    label_aware: bool = False
    local_norms: bool = False
    augment: Augment = field(default_factory=Augment)

    def __post_init__(self) -> None:
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(f"`momentum` is for sgd; {self.optimizer} has its own")


class Server(Struct, frozen=True):
    optimizer: Literal["auto", ServerOptimizer] = "auto"
    learning_rate: Annotated[float, Meta(gt=0, le=100)] | None = None
    momentum: Annotated[float, Meta(ge=0, lt=1)] | None = None


class FineTune(Struct, frozen=True):
    weights: str | None = None
    train: str | tuple[str, ...] = ()
    lora: str | tuple[str, ...] = ()
    lora_rank: Annotated[int, Meta(ge=1, le=1024)] = 8

    @property
    def layers(self) -> FineTuning | None:
        """None when every layer learns."""
        train, lora = listed(self.train), listed(self.lora)
        return FineTuning(train, lora, self.lora_rank) if train or lora else None


class JobPrivacy(Privacy, frozen=True):
    """`examples` are data that is not private. They stand in for the devices' censuses."""

    clip_norm: Positive = 0.0
    """Where it is not given, the job fills it in."""

    level: Literal["sample", "device"] = "sample"
    examples: str | None = None

    def __post_init__(self) -> None:
        if self.level == "device" and (self.rank or self.sparsity):
            raise ValueError("`rank` and `sparsity` go with level: sample")


class Job(Struct, frozen=True):
    model: str
    rounds: Count | Literal["endless"]
    task: Task = "classification"
    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)
    fine_tune: FineTune = field(default_factory=FineTune)
    privacy: JobPrivacy | None = None
    compression: Literal["auto", "none"] = "auto"
    bytes_per_round: Count | None = None
    schedule: Literal["auto", "sync", "fedbuff"] = "auto"
    server: Server = field(default_factory=Server)
    defences: Literal["auto", "none"] = "auto"
    devices_per_round: Count = 100
    quorum: Count | None = None
    deadline_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    evaluate_every: Count | None = None
    patience: Count | None = None
    false_alarms: Annotated[float, Meta(ge=0, le=0.5)] = 0.01
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    broker: Broker = field(default_factory=Broker)
    dashboard: Dashboard = field(default_factory=Dashboard)

    def __post_init__(self) -> None:
        if self.privacy:
            # Which samples are held out depends on the others, and overlapping windows share rows.
            stride = max(self.data.stride, self.spec.span if self.sample_privacy else 1)
            force_setattr(self, "data", replace(self.data, holdout=0.0, stride=stride))
            clip_norm = self.privacy.clip_norm or self._usual_clip_norm()
            force_setattr(self, "privacy", replace(self.privacy, clip_norm=clip_norm))
        check_rules(self)

    def _usual_clip_norm(self) -> float:
        """A rate that suits plain SGD is too timid for gradients that are cut to a norm of one."""
        training = self.training
        if self.device_privacy or training.optimizer != "sgd":
            return 1.0
        rate = (training.learning_rate or DEFAULT_LEARNING_RATES["sgd"]) / (1 - training.momentum)
        return min(max(LEAST_CLIPPED_STEP / rate, 1.0), MOST_USUAL_CLIP_NORM)

    @property
    def sample_privacy(self) -> Privacy | None:
        """What the devices see to themselves."""
        if self.privacy is None or self.privacy.level != "sample":
            return None
        return Privacy(*(getattr(self.privacy, key) for key in Privacy.__struct_fields__))

    @property
    def device_privacy(self) -> Privacy | None:
        """What the gateway sees to."""
        return None if self.sample_privacy else self.privacy

    @property
    def spec(self) -> DataSpec:
        options = {name: getattr(self.data, name) for name in DataOptions.__struct_fields__}
        # A generator learns from the very samples that a classifier would.
        task: Task = "classification" if self.task == "generation" else self.task
        return DataSpec(**options, task=task, private=self.privacy is not None)

    @property
    def meaning(self) -> object:
        """What a model's inputs and outputs stand for. With another, it is another model.
        So is one with another level of privacy, as no later round undoes what it has learned."""
        spec, usual = self.spec, DataSpec()
        plain: dict[str, object] = {key: getattr(usual, key) for key in _HARMLESS_KEYS}
        for key in _TABLE_COLUMNS:
            plain[key] = tuple(
                key_of(c) if isinstance(c, str) else c for c in listed(getattr(spec, key))
            )
        spec = replace(spec, **plain)
        if self.privacy:
            return [spec, self.data.classes, self.privacy.level]
        return [spec, self.data.classes] if spec != usual or self.data.classes else None

    def recipe(self, sample: Sample) -> Recipe:
        training, decay = self.training, self.training.weight_decay
        return Recipe(
            sample=sample,
            task=self.task,
            batch_size=training.batch_size,
            optimizer=training.optimizer,
            momentum=training.momentum,
            weight_decay=ADAMW_DECAY * (training.optimizer == "adamw") if decay is None else decay,
            clip_norm=training.clip_norm,
            class_weights=training.class_weights,
            fine_tuning=self.fine_tune.layers,
            pulled=bool(training.proximal or training.personal_pull),
            label_aware=training.label_aware,
            privacy=self.sample_privacy,
        )

    def learning_rate(self, round_number: int) -> float:
        """It rises through the warm-up, and then falls toward zero just past the last round."""
        training, warmup = self.training, self.training.warmup_rounds
        peak = training.learning_rate or DEFAULT_LEARNING_RATES[training.optimizer]
        if round_number <= warmup:
            return peak * round_number / (warmup + 1)
        done = round_number - warmup - 1
        part = 0.0 if self.rounds == "endless" else done / (self.rounds - warmup)
        shapes = {"constant": 1.0, "linear": 1 - part, "cosine": (1 + math.cos(math.pi * part)) / 2}
        return peak * shapes[training.learning_rate_schedule] * training.learning_rate_decay**done

    def ends_at(self, version: int, stale_rounds: int = 0) -> bool:
        """`stale_rounds` have passed between the best version and the last that was scored."""
        return (self.rounds != "endless" and version >= self.rounds) or stale_rounds >= (
            self.patience or math.inf
        )

    def rounds_after(self, number: int) -> int:
        return 0 if self.rounds == "endless" else max(self.rounds - number, 0)

    def scores(self, version: int, plan: Plan) -> bool:
        """Whether devices score it as they train from it. A costly model is scored less often."""
        gap = min(
            math.ceil(plan.scored_samples * plan.forward_flops / SCORING_FLOPS), MAX_SCORING_GAP
        )
        return self.data.holdout > 0 and version > 0 and version % (self.evaluate_every or gap) == 0
