"""Loads a plan's step on this device's processor, its GPU, or its owner's torch."""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from edge_agent.memory import keep_heap_compact, return_free_memory
from fedling.errors import Shortage
from fedling.plan.format import Plan, Precision
from fedling.plan.memory import need_mib
from fedling.plan.runtime import VERSION, Resources, has_cuda
from fedling.plan.trainer import Learner, PartLearner, Trainer
from fedling.privacy.trainer import suited_to
from fedling.protocol.messages import Choice

TorchEngine = Callable[[Plan], PartLearner]


def spare_mib(plan: Plan, precision: Precision, room_mib: int) -> int:
    """What is left beside a plan as the engine runs it."""
    return room_mib - need_mib(plan, precision, _pools(plan, precision, room_mib))


def _pools(plan: Plan, precision: Precision, room_mib: int) -> bool:
    """Cached features save more time than a pool does, so they keep half of the room."""
    return need_mib(plan, precision, pooled=True) <= room_mib // (2 if plan.features else 1)


class Engine:
    """Holds the one trainer in use, so that two never fill memory together."""

    def __init__(self, threads: int = 1, torch: TorchEngine | None = None) -> None:
        self.threads, self.torch, self.cuda = threads, torch, has_cuda()
        self.equipment = repr((platform.machine(), VERSION, threads, self.cuda, torch))
        self._held: tuple[object, Learner] | None = None

    def trainer(self, plan: Plan, precision: Precision, choice: Choice, room_mib: int) -> Learner:
        frugal = not _pools(plan, precision, room_mib)
        resources = Resources(choice.threads, choice.engine == "cuda", frugal)
        key = plan, precision, resources, choice.engine
        if self._held is None or self._held[0] != key:
            self._held = None
            return_free_memory()
            if frugal:
                keep_heap_compact()
            torch = self.torch if choice.engine == "torch" else None
            learner = torch(plan) if torch else Trainer(plan, precision, resources)
            self._held = key, suited_to(plan, learner)
        return self._held[1]

    def release(self) -> None:
        """Between tasks a step's buffers go back to the board, and make room for coding."""
        self._held = None
        return_free_memory()

    @contextmanager
    def time_limit(self, limit_s: float) -> Iterator[None]:
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            if held := self._held:
                held[1].cancel()

        timer = threading.Timer(limit_s, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if expired.is_set():
                self._held = None
                raise Shortage(
                    f"the plan's steps ran past {limit_s:g} s: use a smaller model or batch"
                )
