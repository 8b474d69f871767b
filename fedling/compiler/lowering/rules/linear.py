"""Matrix products and convolutions."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedling.compiler.errors import Unsupported
from fedling.compiler.lowering.arrays import along, reduce
from fedling.compiler.lowering.convolve import Convolution
from fedling.compiler.lowering.input_gradients import input_gradient
from fedling.compiler.lowering.products import product
from fedling.compiler.lowering.rules.registry import Site, lowers
from fedling.compiler.lowering.sample_gradients import sample_gradients
from fedling.compiler.lowering.tiles import Tiling, Unpooled
from fedling.compiler.lowering.value import Rectified, Value, value
from fedling.compiler.lowering.weight_gradients import weight_gradient
from fedling.compiler.trace import Shape


@dataclass(frozen=True)
class Convolved:
    """The origin of a convolution's output, from which pooling can ask for planes instead."""

    convolution: Convolution
    x: Value
    weight: Value
    bias: Value | None

    def planes(self, tiling: Tiling) -> Value:
        return self.convolution.planes(self.x, self.weight, tiling)

    def biased(self, output: Value) -> Value:
        return output + along(self.bias, 1, output.rank) if self.bias else output


@lowers("mm", "bmm")
def matrix_product(site: Site, left: Value, right: Value) -> Value:
    return product(left, right)


@lowers("mv", "dot")
def vector_product(site: Site, left: Value, right: Value) -> Value:
    return product(left.reshape(-1, right.size), right.reshape(-1, 1)).reshape(*site.shape)


@lowers("addmm")
def affine(
    site: Site, bias: Value, left: Value, right: Value, beta: float = 1, alpha: float = 1
) -> Value:
    result = product(left, right)
    return (result if alpha == 1 else result * alpha) + (bias if beta == 1 else bias * beta)


@lowers("convolution")
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    shapes = (site.shape, x.shape) if transposed else (x.shape, site.shape)
    geometry = _geometry(shapes, weight, stride, padding, dilation, groups)
    convolved = Convolved(geometry, as_images(x), as_images(weight), bias)
    if site.graph.target == "evaluation":
        extra = {"output_padding": [0, *_filled_out(output_padding, x)][-2:]} if transposed else {}
        output = _native(site, "ConvTranspose" if transposed else "Conv", convolved, extra)
    elif transposed:
        output = convolved.biased(input_gradient(geometry, convolved.weight, convolved.x))
    else:
        tiling = Tiling(_image_shape(site.shape), 1, 1)
        output = convolved.biased(tiling.from_planes(convolved.planes(tiling))).made_by(convolved)
    return output.reshape(*site.shape)


@lowers("convolution_backward")
def convolution_backward(
    site: Site,
    gradient: Value,
    x: Value,
    weight: Value,
    _bias_shape: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _output_padding: list[int],
    groups: int,
    _wanted: list[bool],
) -> tuple[Value, Value, Value]:
    shapes = (gradient.shape, x.shape) if transposed else (x.shape, gradient.shape)
    geometry = _geometry(shapes, weight, stride, padding, dilation, groups)
    images, kernel, errors = as_images(x), as_images(weight), as_images(gradient)
    if transposed:
        tiling = Tiling(images.shape, 1, 1)
        to_input = tiling.from_planes(geometry.planes(errors, kernel, tiling))
        to_weight = weight_gradient(geometry, errors, images)
    else:
        # In this order the input's patches are freed before the gradient's larger ones are made.
        to_weight = weight_gradient(geometry, images, errors)
        to_input = input_gradient(geometry, kernel, errors)
    to_bias = reduce("ReduceSum", _entries(errors), [0, 2, 3]).reshape(-1)
    return to_input.reshape(*x.shape), to_weight.reshape(*weight.shape), to_bias


@lowers("convolution_by_sample")
def convolution_by_sample(
    site: Site, gradient: Value, x: Value, weight: Value, *settings: list[int]
) -> tuple[Value, Value]:
    """Each sample's gradients of the weight and the bias. Only private steps have it."""
    stride, padding, dilation = settings
    geometry = _geometry((x.shape, gradient.shape), weight, stride, padding, dilation, 1)
    to_weight = sample_gradients(geometry, as_images(x), errors := as_images(gradient))
    to_bias = reduce("ReduceSum", _entries(errors), [2, 3]).reshape(*gradient.shape[:2])
    return to_weight.reshape(*site.shape), to_bias


def _entries(errors: Value) -> Value:
    """Less the zeros that unpooling would add."""
    return errors.origin.gradient if isinstance(errors.origin, Unpooled) else errors


def as_images(x: Value) -> Value:
    """A one-dimensional signal becomes an image of one row."""
    images = x.reshape(*_image_shape(x.shape))
    if isinstance(x.origin, Rectified) and x.rank == 3:
        return images.made_by(Rectified(as_images(x.origin.source)))
    return images


def _image_shape(shape: Shape) -> Shape:
    if len(shape) > 4:
        raise Unsupported("convolves in three dimensions")
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _filled_out(setting: Sequence[int], x: Value) -> list[int]:
    return list(setting) * ((x.rank - 2) // len(setting))


def _geometry(
    shapes: tuple[Shape, Shape],
    weight: Value,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Convolution:
    stride_2d, padding_2d, dilation_2d = (
        (neutral, *_filled_out(setting, weight))[-2:]
        for neutral, setting in ((1, stride), (0, padding), (1, dilation))
    )
    source, result, kernel = map(_image_shape, (*shapes, weight.shape))
    return Convolution(source, result, kernel, stride_2d, padding_2d, dilation_2d, groups)


def _native(site: Site, operator: str, convolved: Convolved, extra: dict[str, list[int]]) -> Value:
    """With constant weights, onnxruntime's own convolution is the faster one."""
    geometry, operands = convolved.convolution, (convolved.x, convolved.weight, convolved.bias)
    name = site.graph.add(
        operator,
        *(operand.plain() for operand in operands if operand),
        strides=geometry.stride,
        pads=geometry.padding * 2,
        dilations=geometry.dilation,
        group=geometry.groups,
        **extra,
    )
    return value(site.graph, name, _image_shape(site.shape))
