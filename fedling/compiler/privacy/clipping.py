"""Clips each sample's gradient over all weights at once, and sums the batch.

The compiler traces this function, and the torch engine runs it.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from fedling.compiler.privacy.forms import Form, Rows
from fedling.plan import ports
from fedling.plan.privacy import Projection

MARGIN = 1 - 1e-6
"""Keeps rounding from carrying a clipped gradient past the norm."""


def clipped_sums(
    forms: Mapping[int, Form],
    projections: Sequence[Projection],
    given: Mapping[str, Tensor],
    clip_norm: float,
) -> dict[str, Tensor]:
    """`given` holds the shares, carriers and masks. Each form has its sample's share in it.
    What a mask leaves out is not clipped, and the caller must drop it."""
    released: dict[str, Form] = {}
    for projection in projections:
        form, position = forms[projection.position], projection.position
        if projection.rank:
            carriers = (given[port] for port in ports.carriers(position))
            matrix = form.stored() if isinstance(form, Rows) else form
            released.update(zip(ports.factors(position), matrix.projected(*carriers), strict=True))
        else:
            released[ports.gradient(position)] = form
    first, *rest = (form.squares(given.get(ports.mask(port))) for port, form in released.items())
    norms = sum(rest, first).sqrt()
    limits = given[ports.SHARES] * (MARGIN * clip_norm)
    factors = (limits / (norms + 1e-12)).clamp(max=1)
    return {port: form.total(factors) for port, form in released.items()} | {ports.NORMS: norms}
