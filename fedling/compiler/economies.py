"""Finds the plan that gives up least to fit in a device's memory.

Splitting the batch costs only speed, so it comes first. Holding the early layers saves their
gradients and all that the backward pass would keep for them (CoCoFL; Pfeiffer et al., 2023).
"""

from functools import cached_property
from itertools import chain

from msgspec.structs import replace
from torch import nn

from fedling.compiler.eager import materialize, refusing
from fedling.compiler.objective import Loss
from fedling.compiler.steps import trace_step, with_steps
from fedling.compiler.verify import verify_step
from fedling.plan import ports
from fedling.plan.format import Economy, Plan
from fedling.plan.memory import need_mib

MAX_CUTS = 8
MIN_STATISTICS_PART = 4
"""BatchNorm takes its statistics from one part, and fewer samples than this say too little."""


class Economies:
    def __init__(self, module: nn.Module, plan: Plan, loss: Loss | None) -> None:
        """`plan` is the module's full plan. Only its precisions are offered."""
        self._module, self._plan, self._loss = module, plan, loss
        self._built: dict[Economy, Plan] = {}

    def within(self, room_mib: int) -> Plan:
        """The plan that needs least, if none fits."""
        with refusing(self._module):
            materialize(self._module, self._plan.recipe.sample)
            plan = self._search(room_mib)
            verify_step(self._module, plan, self._loss)
        return self._narrowed(plan)

    def _search(self, room_mib: int) -> Plan:
        def need(economy: Economy, pooled: bool = False) -> int:
            return need_mib(self._narrowed(self._build(economy)), pooled=pooled)

        def fits(economy: Economy) -> bool:
            # What a plan needs without its graphs is known without compiling it.
            bare = replace(self._plan, economy=economy, graph_bytes={}, noise=())
            return need_mib(bare) <= room_mib and need(economy) <= room_mib

        for held in self._cuts:
            choices = [Economy(size, held) for size in self._part_sizes]
            # Parts cost a sum of gradients, so a whole batch may fit where no part does.
            if fits(choices[-1]) or fits(choices[0]):
                # Small parts with a pool of buffers are faster than large ones without, but
                # statistics come first.
                hurried = [] if self._has_statistics else choices
                quick = (choice for choice in hurried if need(choice, pooled=True) <= room_mib)
                return self._build(next(chain(quick, filter(fits, choices))))
        return self._build(min([*self._built, choices[0], choices[-1]], key=need))

    @property
    def _has_statistics(self) -> bool:
        return any(spec.role == "variance" for spec in self._plan.tensors)

    @cached_property
    def _part_sizes(self) -> list[int | None]:
        size = self._plan.recipe.largest_part
        least = MIN_STATISTICS_PART if self._has_statistics else 2
        sizes: list[int | None] = [None]
        while (size := -(-size // 2)) >= least:
            sizes.append(size)
        return sizes

    @cached_property
    def _cuts(self) -> list[tuple[int, ...]]:
        """Ever more of the layers, in the order in which the forward pass meets them."""
        trace, trained = trace_step(self._module, self._plan, self._loss), self._plan.trained
        positions = {trace.inputs[ports.tensor(i)]: i for i in trained}
        owners = {i: spec.name.rpartition(".")[0] for i, spec in trained.items()}
        met = [positions[ref] for call in trace.calls for ref in call.operands if ref in positions]
        layers = list(dict.fromkeys(owners[i] for i in met if i in trace.gradients))
        counts = {round((len(layers) - 1) * cut / MAX_CUTS) for cut in range(MAX_CUTS + 1)}
        return [tuple(i for i in trained if owners[i] in layers[:n]) for n in sorted(counts)]

    def _build(self, economy: Economy) -> Plan:
        if economy not in self._built:
            plan = replace(self._plan, economy=economy, evaluation=b"")
            trace = trace_step(self._module, plan, self._loss)
            self._built[economy] = with_steps(self._module, plan, self._loss, trace)
        return self._built[economy]

    def _narrowed(self, plan: Plan) -> Plan:
        return plan.narrowed(self._plan.steps)
