"""Each sample's own gradient of a convolution's weight, for private steps.

A product for each sample wants the batch outermost, where the rest of a step has it innermost. So
both operands move while they are smallest: the input before it is unfolded, and the gradient
before it is unpooled.
"""

from fedling.compiler.lowering.arrays import grid, pad, take
from fedling.compiler.lowering.convolve import Convolution
from fedling.compiler.lowering.products import multiply
from fedling.compiler.lowering.tiles import Tiling, Unpooled, single_plane
from fedling.compiler.lowering.value import Value


def sample_gradients(conv: Convolution, x: Value, gradient: Value) -> Value:
    """With the batch before the weight's own axes. The convolution has one group."""
    outputs, channels, height, width = conv.weight_shape
    tiling, planes = Tiling(gradient.shape, 1, 1), single_plane(gradient)
    if isinstance(unpooled := gradient.origin, Unpooled):
        parts = unpooled.winners.mask, single_plane(unpooled.gradient)
        mask, pooled = (part.arranged(range(5)) for part in parts)
        tiling, planes = unpooled.winners.tiling, mask.cast("float32") * pooled
    errors = planes.arranged(range(5)).reshape(x.shape[0], outputs, -1)
    products = multiply(errors, _patches(conv, x, tiling))
    return products.reshape(-1, outputs, height, width, channels).permute(0, 1, 4, 2, 3)


def _patches(conv: Convolution, x: Value, tiling: Tiling) -> Value:
    """With the axes (sample, position in the order of the planes, tap and channel)."""
    batch, channels, _, _ = x.shape
    margins = {1 + axis: (margin, margin) for axis, margin in enumerate(conv.padding)}
    padded = pad(x.as_stored_in((0, 2, 3, 1)), margins)
    row, (down, across) = padded.shape[2], conv.stride
    axes = [
        (tiling.height, down * row),
        (tiling.width, across),
        (tiling.pooled_shape[2], tiling.height * down * row),
        (tiling.pooled_shape[3], tiling.width * across),
        (conv.weight_shape[2], conv.dilation[0] * row),
        (conv.weight_shape[3], conv.dilation[1]),
    ]
    sizes, steps = zip(*axes, strict=True)
    table = grid(x.graph, sizes, steps)
    patches = take(padded.reshape(batch, -1, channels), 1, table.reshape(table.size))
    return patches.reshape(batch, -1, channels * conv.weight_shape[2] * conv.weight_shape[3])
