"""What privacy makes of a model's layers: other norms, and a projection for each weight."""

import logging
import math
from collections.abc import Iterable
from typing import Literal

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedling.compiler.freezing import keep_in_evaluation
from fedling.compiler.tracing.passes import named_tensors
from fedling.plan.privacy import Privacy, Projection

MOST_GROUPS, LEAST_GROUP = 8, 4

_MATRIX_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention
# An adapter's name ends thus, and its host's weight has one of these endings in its place.
_ADAPTERS: dict[str, tuple[Literal["inputs", "outputs"], tuple[str, ...]]] = {
    "lora.0.weight": ("inputs", ("weight", "weight_codes", "weight_scales")),
    "lora.1.weight": ("outputs", ("weight", "weight_codes", "weight_scales")),
    "in_proj_weight.0.down": ("inputs", ("in_proj_weight.original",)),
    "in_proj_weight.0.up": ("outputs", ("in_proj_weight.original",)),
}

log = logging.getLogger(__name__)


def has_statistics(module: nn.Module) -> bool:
    """Whether its BatchNorm layers have seen data."""
    variances = (t for name, t in module.named_buffers() if name.endswith("running_var"))
    return any(not nn.parameter.is_lazy(each) and bool((each != 1).any()) for each in variances)


def replace_batch_norms(module: nn.Module, keep_statistics: bool) -> None:
    """BatchNorm mixes samples, and its statistics describe them. So it either keeps those that
    it came with, or gives way to GroupNorm."""
    layers = module.named_modules(remove_duplicate=False)
    norms = {name: m for name, m in layers if isinstance(m, _BatchNorm) and m.num_features}
    successors = {norm: _group_norm(norm) for norm in norms.values() if not keep_statistics}
    for name, norm in norms.items():
        if keep_statistics:
            keep_in_evaluation(norm)
        else:
            module.set_submodule(name, successors[norm])
    if norms:
        outcome = "keeps its statistics as they are" if keep_statistics else "becomes GroupNorm"
        log.warning("BatchNorm mixes samples, so under privacy it %s", outcome)


def _group_norm(norm: _BatchNorm) -> nn.GroupNorm:
    channels = norm.num_features
    counts = range(1, min(MOST_GROUPS, channels // LEAST_GROUP) + 1)
    groups = max((count for count in counts if channels % count == 0), default=1)
    successor = nn.GroupNorm(groups, channels, norm.eps, affine=False)
    successor.weight, successor.bias = norm.weight, norm.bias
    return successor


def projections_of(
    module: nn.Module, privacy: Privacy, positions: Iterable[int]
) -> tuple[Projection, ...]:
    """For the weights at these positions. The last matrix, which is the head, stays whole."""
    tensors = named_tensors(module)
    names = list(tensors)
    places = {name: position for position, name in enumerate(names)}
    tables = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    matrices = [
        name
        for name, weight in module.named_parameters()
        if weight.dim() > 1
        and id(weight) not in tables
        and isinstance(module.get_submodule(name.rpartition(".")[0]), _MATRIX_LAYERS)
    ]

    def projection(position: int) -> Projection:
        name, shape, sparse = names[position], tensors[names[position]].shape, privacy.sparsity > 0
        for ending, (drops, hosts) in _ADAPTERS.items():
            if f".{name}".endswith(f".{ending}"):
                hosts_names = (name.removesuffix(ending) + host for host in hosts)
                guides = tuple(places[host] for host in hosts_names if host in places)
                return Projection(position, 0, drops if sparse and guides else "nothing", guides)
        if name not in matrices[:-1]:
            return Projection(position)
        outputs, inputs = shape[0], math.prod(shape[1:])
        rank = privacy.rank * (privacy.rank * (outputs + inputs) < outputs * inputs)
        if not sparse:
            return Projection(position, rank)
        return Projection(position, rank, "units" if rank else "entries", (position,))

    return tuple(map(projection, positions))
