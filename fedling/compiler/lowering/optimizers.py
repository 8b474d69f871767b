"""The update that follows the gradients, as torch's optimizers do it."""

from collections.abc import Mapping

from fedling.compiler.lowering.products import add_scaled
from fedling.compiler.lowering.value import Value, combine, value
from fedling.plan import ports
from fedling.plan.format import Recipe

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
CLIP_EPSILON = 1e-6

Gradients = Mapping[int, Value]
"""By the weight's position in the plan."""


def optimize(gradients: Gradients, rate: Value, recipe: Recipe) -> dict[str, Value]:
    """The next value of each weight and optimizer slot, by port name."""
    weights = {i: _like(gradient, ports.tensor(i)) for i, gradient in gradients.items()}
    if recipe.clip_norm:
        gradients = _clipped(gradients, recipe.clip_norm)
    # Without momentum, moving the weights is the same step and keeps the fused product.
    fused, before = recipe.optimizer == "sgd" and not recipe.momentum, weights
    if decay := recipe.weight_decay:
        if fused or recipe.optimizer == "adamw":
            weights = {i: weight * (-rate * decay + 1) for i, weight in weights.items()}
        else:
            gradients = {i: _plain(g) + weights[i] * decay for i, g in gradients.items()}
    if recipe.pulled:
        pull = _like(rate, ports.PULL)
        aways = {i: weight - _like(weight, ports.centre(i)) for i, weight in before.items()}
        if fused:
            weights = {i: weight - aways[i] * (rate * pull) for i, weight in weights.items()}
        else:
            gradients = {i: _plain(g) + aways[i] * pull for i, g in gradients.items()}
    if recipe.optimizer != "sgd":
        return _adam(weights, gradients, rate)
    return _sgd(weights, gradients, rate, recipe.momentum)


def _clipped(gradients: Gradients, limit: float) -> Gradients:
    squares = []
    for gradient in gradients.values():
        flat = gradient.as_stored().reshape(-1)
        total = gradient.graph.add("ReduceSum", (flat * flat).name, keepdims=0)
        squares.append(value(gradient.graph, total, ()))
    norm = sum(squares[1:], squares[0]).apply("Sqrt")
    factor = combine("Min", combine("Div", limit, norm + CLIP_EPSILON), 1)
    return {i: gradient * factor for i, gradient in gradients.items()}


def _sgd(
    weights: Gradients, gradients: Gradients, rate: Value, momentum: float
) -> dict[str, Value]:
    updated = {}
    for i, change in gradients.items():
        if momentum:
            change = _like(change, ports.velocity(i)) * momentum + _plain(change)
            updated[ports.velocity(i)] = change
        updated[ports.tensor(i)] = add_scaled(weights[i], change, -rate)
    return updated


def _adam(weights: Gradients, gradients: Gradients, rate: Value) -> dict[str, Value]:
    """Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015), with torch's defaults."""
    steps = _like(rate, ports.ADAM_STEPS) + 1
    first, second = (-combine("Pow", beta, steps) + 1 for beta in ADAM_BETAS)
    # Both bias corrections move into scalars, which saves two passes over every weight.
    root = second.apply("Sqrt")
    stride, epsilon = rate * root / first, root * ADAM_EPSILON
    updated = {ports.ADAM_STEPS: steps}
    for i, gradient in gradients.items():
        gradient = _plain(gradient)
        mean_port, square_port = ports.moments(i)
        mean = _blend(_like(gradient, mean_port), gradient, ADAM_BETAS[0])
        square = _blend(_like(gradient, square_port), gradient * gradient, ADAM_BETAS[1])
        updated[ports.tensor(i)] = weights[i] - mean * stride / (square.apply("Sqrt") + epsilon)
        updated[mean_port], updated[square_port] = mean, square
    return updated


def _blend(old: Value, new: Value, beta: float) -> Value:
    return old * beta + new * (1 - beta)


def _plain(x: Value) -> Value:
    return x.arranged(range(x.rank))


def _like(x: Value, port: str) -> Value:
    return value(x.graph, port, x.shape)
