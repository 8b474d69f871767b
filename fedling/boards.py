"""Board profiles: what a board draws, how fast it is, and how to recognise it."""

from typing import Annotated

from msgspec import Meta, Struct

Positive = Annotated[float, Meta(gt=0, le=1e6)]

MIN_LIMIT_MIB = 200
"""The least memory in which an agent runs."""

STEP_OVERHEAD_FLOPS = 5e6
"""What a step costs besides its arithmetic, so that tiny models also scale with the board."""


def modelled_step_s(flops: float, train_gflops: float) -> float:
    return (flops + STEP_OVERHEAD_FLOPS) / (train_gflops * 1e9)


class Board(Struct, frozen=True):
    name: Annotated[str, Meta(max_length=64)]
    cores: Annotated[int, Meta(ge=1)]
    memory_mib: Annotated[int, Meta(ge=1)]
    idle_w: Positive
    load_w: Positive
    train_gflops: Positive
    radio_uj_per_byte_up: Annotated[float, Meta(ge=0, le=1e6)] = 2.4
    radio_uj_per_byte_down: Annotated[float, Meta(ge=0, le=1e6)] = 1.2
    device_tree: tuple[str, ...] = ()
    hot_c: Annotated[float, Meta(ge=30, le=150)] = 80

    def __post_init__(self) -> None:
        if not self.name.isprintable():
            raise ValueError("the name holds an invisible character")
        if self.load_w < self.idle_w:
            raise ValueError("load_w is below idle_w")

    @property
    def core_w(self) -> float:
        """One busy core's share of the load."""
        return (self.load_w - self.idle_w) / self.cores

    def radio_j(self, bytes_up: int, bytes_down: int) -> float:
        return (
            self.radio_uj_per_byte_up * bytes_up + self.radio_uj_per_byte_down * bytes_down
        ) / 1e6
