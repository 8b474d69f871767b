"""The plan's records. A plan holds graphs and no weights, so it stays the same for a whole job."""

import math
from collections.abc import Container
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fedling.data.spec import Schema, Task
from fedling.plan.privacy import Privacy, Projection, private_part_size
from fedling.plan.remedies import Remedies

PLAN_FORMAT = 1

SCORING_FLOPS, SCORED_SAMPLES = 10**9, (500, 5000)
"""What a device spends on scoring in an average round, and its least and most samples."""

ITEM_BYTES = {
    **dict.fromkeys(("bool", "uint8", "int8"), 1),
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "float") for bits in (16, 32, 64)},
}
"""For each type that a tensor may have."""

MAX_FRONT_SIZE = 8
"""A frozen front takes no more samples at once, which keeps its buffers small."""

# `fedling status` reads these records, and numpy would double its time.
if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = object

Weights = dict[str, Array]
"""A model's tensors under their torch names, in torch's layout and in the plan's order."""

Precision = Literal["int8", "float32"]
Optimizer = Literal["sgd", "adam", "adamw"]
EngineName = Literal["cpu", "cuda", "torch"]
Role = Literal["weight", "buffer", "variance", "counter", "frozen"]


class TensorSpec(Struct, frozen=True, array_like=True):
    """One tensor of the model.

    A weight is trained. A buffer is a float32 statistic that training moves, and a variance is a
    buffer that must stay positive. A counter is an int64 that training moves. A frozen tensor has
    any type and never changes.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


class Sample(Struct, frozen=True, array_like=True):
    """One input as the model takes it, without the batch axis."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "int64"]


class FineTuning(Struct, frozen=True):
    """Patterns for the layers that learn, and for those that get adapters. The rest is frozen."""

    train: tuple[str, ...]
    lora: tuple[str, ...]
    lora_rank: int


class Recipe(Struct, frozen=True, omit_defaults=True):
    """All that shapes a plan's graphs, besides the user's code. A step that is `pulled` or
    `label_aware` takes that part of a learner's guidance."""

    sample: Sample
    task: Task
    batch_size: int
    optimizer: Optimizer
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip_norm: float | None = None
    class_weights: tuple[float, ...] = ()
    fine_tuning: FineTuning | None = None
    pulled: bool = False
    label_aware: bool = False
    privacy: Privacy | None = None

    @property
    def largest_part(self) -> int:
        return private_part_size(self.batch_size) if self.privacy else self.batch_size


class Economy(Struct, frozen=True, omit_defaults=True):
    """What a plan gives up to fit in less memory.

    A batch is taken in parts of `part_size` samples, whose gradients are added up. The tensors
    at the `held` positions stay as they are, and are left to other devices to train.
    """

    part_size: int | None = None
    held: tuple[int, ...] = ()


class Noise(Struct, frozen=True, array_like=True):
    """Random numbers that a step consumes, such as dropout's. The graph itself draws none."""

    shape: tuple[int, ...]
    distribution: Literal["uniform", "normal", "bernoulli"]
    chance: float = 0.0

    @property
    def dtype(self) -> str:
        return "bool" if self.distribution == "bernoulli" else "float32"


class Plan(Struct, frozen=True):
    """Its graphs are ONNX models. `evaluation` becomes one once `bind_weights` fills it in.

    `features` runs the frozen front of a model, if it has one, and `steps` the rest. A step that
    takes part of a batch returns gradients, and leaves the optimizer to `update`. A private step
    returns each sample's norm, and sums of clipped gradients as its `projections` say.
    """

    recipe: Recipe
    tensors: tuple[TensorSpec, ...]
    output_shape: tuple[int, ...]
    step_flops: int
    steps: dict[Precision, bytes]
    evaluation: bytes
    format: int = PLAN_FORMAT
    noise: tuple[Noise, ...] = ()
    economy: Economy = Economy()
    features: dict[Precision, bytes] = {}
    feature_flops: int = 0
    update: bytes = b""
    graph_bytes: dict[Precision, int] = {}
    """The most memory that the graphs take as they run, without their inputs."""

    schema: Schema = Schema()
    remedies: Remedies = Remedies()
    projections: tuple[Projection, ...] = ()

    @property
    def data_sample(self) -> Sample:
        """A generator takes more than a sample of the data."""
        shape = self.schema.generated
        return self.recipe.sample if shape is None else Sample(shape, "float32")

    @property
    def uncached_step_flops(self) -> int:
        return self.step_flops + self.feature_flops

    @property
    def forward_flops(self) -> int:
        """Roughly, for one sample."""
        return (self.step_flops // 3 + self.feature_flops) // self.recipe.batch_size + 1

    @property
    def scored_samples(self) -> int:
        return min(max(SCORING_FLOPS // self.forward_flops, SCORED_SAMPLES[0]), SCORED_SAMPLES[1])

    @property
    def part_size(self) -> int:
        return self.economy.part_size or self.recipe.largest_part

    @property
    def front_size(self) -> int:
        return min(self.part_size, MAX_FRONT_SIZE)

    @property
    def trained(self) -> dict[int, TensorSpec]:
        """The tensors that a step moves, by position."""
        held = set(self.economy.held)
        return {i: s for i, s in enumerate(self.tensors) if s.role != "frozen" and i not in held}

    @property
    def held_layers(self) -> int:
        return len({self.tensors[i].name.rpartition(".")[0] for i in self.economy.held})

    def narrowed(self, precisions: Container[str]) -> "Plan":
        """The plan with the graphs of these precisions alone."""
        return replace(
            self,
            steps={p: graph for p, graph in self.steps.items() if p in precisions},
            features={p: graph for p, graph in self.features.items() if p in precisions},
            graph_bytes={p: size for p, size in self.graph_bytes.items() if p in precisions},
        )
