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

    def __post_init__(self) -> None:
        if not self.name.isprintable():
            raise ValueError("the name holds an invisible character")
        if self.load_w < self.idle_w:
            raise ValueError("load_w is below idle_w")

    def estimate_j(self, elapsed_s: float, cpu_s: float, bytes_up: int, bytes_down: int) -> float:
        """Idle draw throughout, one core's share of the load while busy, and the radio."""
        busy_j = (self.load_w - self.idle_w) / self.cores * cpu_s
        radio_uj = self.radio_uj_per_byte_up * bytes_up + self.radio_uj_per_byte_down * bytes_down
        return self.idle_w * elapsed_s + busy_j + radio_uj / 1e6
