"""What a plan asks of a device against skewed data, besides running its graphs."""

from typing import Annotated

from msgspec import Meta, Struct

from fedling.data.spec import Scaling

Reach = Annotated[int, Meta(ge=0, le=100_000)]


class Augment(Struct, frozen=True, omit_defaults=True):
    """An image moves by up to `crop` pixels, and a series by up to `shift` steps of time."""

    crop: Reach = 0
    flip: bool = False
    shift: Reach = 0
    noise: Annotated[float, Meta(ge=0, le=1e6)] = 0.0


class Anchor(Struct, frozen=True):
    """Samples and targets as a step takes them, unless `x` is `scaled` up to fill uint8."""

    x: bytes
    y: bytes
    scaled: bool


class Generator(Struct, frozen=True):
    """A denoiser's graph, with the classes and the scaling of the job that trained it."""

    graph: bytes
    classes: tuple[str, ...]
    inputs: Scaling | None


class Remedies(Struct, frozen=True, omit_defaults=True):
    """Each device keeps its own tensors at the `local` positions. With a `personal_pull`, it also
    trains a whole model of its own."""

    proximal: float = 0.0
    personal_pull: float | None = None
    local: tuple[int, ...] = ()
    augment: Augment = Augment()
    anchor: Anchor | None = None
    generator: Generator | None = None

    @property
    def shared_bytes(self) -> int:
        anchor_bytes = len(self.anchor.x) + len(self.anchor.y) if self.anchor else 0
        return anchor_bytes + (len(self.generator.graph) if self.generator else 0)
