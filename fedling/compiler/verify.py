"""Compares a compiled plan with eager torch, on samples that the tracer never saw."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import nn

from fedling.codec.tensors import length_of
from fedling.compiler import eager
from fedling.compiler.errors import SampleError, refusal
from fedling.compiler.objective import Loss
from fedling.compiler.torch_trainer import TorchTrainer
from fedling.compiler.tracing.layers import describe, owner
from fedling.compiler.tracing.passes import named_tensors
from fedling.plan import ports
from fedling.plan.batches import Part
from fedling.plan.format import Array, Noise, Plan, Weights
from fedling.plan.predictor import Predictor
from fedling.plan.trainer import Trainer, draw
from fedling.privacy.projection import carriers_of, masks_of, released_shapes

_TOLERANCE = 5e-3
# Rounding can push a value across a ReLU's kink. In a small model that seldom happens twice.
_ATTEMPTS = 2
# In a deep one it always does, and shaking the weights by more than rounding shows how much.
_SHAKE, _LOOSEST_TOLERANCE = 1e-5, 0.2
# A long step keeps the gradient's digits when it is read back from the change in the weights.
_LEARNING_RATE = 2.0**20

_PRIVATE_SAMPLES = 6

_Trainers = tuple[Trainer, TorchTrainer]


@dataclass(frozen=True)
class _Comparison:
    layer: str
    what: str
    compiled: Array
    expected: Array
    floor: float = 1e-6

    @property
    def agrees(self) -> bool:
        if self.compiled.shape != self.expected.shape:
            return False
        error = length_of(self.compiled - self.expected.astype(np.float64))
        return error <= _TOLERANCE * length_of(self.expected) + self.floor


def current_weights(module: nn.Module) -> Weights:
    return {name: t.detach().numpy().copy() for name, t in named_tensors(module).items()}


def verify(module: nn.Module, plan: Plan, loss: Loss | None) -> None:
    """Raises `CompileError` unless the float32 step and the evaluation graph match torch."""
    if "int8" in plan.steps:
        Trainer(plan, "int8")  # its results differ by design, but it must load
    verify_step(module, plan, loss)
    with eager.restoring(module):
        _disturb_uniform_weights(module)
        _require(module, plan, lambda: _evaluation(module, plan))


def verify_step(module: nn.Module, plan: Plan, loss: Loss | None) -> None:
    size = plan.recipe.batch_size
    with eager.restoring(module):
        _disturb_uniform_weights(module)
        trainers = Trainer(plan, "float32"), TorchTrainer(plan, module, loss)
        if plan.recipe.privacy:
            _require(module, plan, lambda: _private_step(module, plan, trainers))
            return
        _require(module, plan, lambda: _step(module, plan, trainers, size))
        if size > 1:
            _require(module, plan, lambda: _short_step(module, plan, trainers))


def _disturb_uniform_weights(module: nn.Module) -> None:
    """A layer that starts at zero would hide every gradient before it."""
    for weight in module.parameters():
        if weight.requires_grad and weight.numel() and weight.min() == weight.max():
            weight.data += 0.05 * torch.randn_like(weight)


def _require(module: nn.Module, plan: Plan, check: Callable[[], Iterator[_Comparison]]) -> None:
    for _ in range(_ATTEMPTS):
        with eager.restoring(module):
            failures = [comparison for comparison in check() if not comparison.agrees]
        if not failures:
            return
    failure = failures[0]
    if not np.isfinite(failure.expected).all():
        reason = f"gives a non-finite {failure.what} in torch itself, on samples between 0 and 1"
        raise refusal(failure.layer, reason)
    if mixing := eager.find_mixing_layer(module, plan.recipe.sample):
        raise refusal(mixing, "mixes the samples of a batch")
    suspect = "mixes the samples" if plan.recipe.privacy else "depends on the batch size"
    raise refusal(
        failure.layer,
        f"gives a different {failure.what} in torch than when compiled; "
        f"look for state kept outside buffers, or code that {suspect}",
    )


def _short_step(module: nn.Module, plan: Plan, trainers: _Trainers) -> Iterator[_Comparison]:
    count = (2 * plan.recipe.batch_size + 1) // 3
    try:
        yield from _step(module, plan, trainers, count)
    except SampleError:
        if count > 1:  # torch's BatchNorm rejects a lone sample, which leaves nothing to compare
            raise


def _step(module: nn.Module, plan: Plan, trainers: _Trainers, count: int) -> Iterator[_Comparison]:
    x = eager.random_samples(plan.recipe.sample, count).numpy()
    y = eager.random_targets(plan.recipe, plan.output_shape, count).numpy()
    before = current_weights(module)
    (loss, moves), (expected_loss, expected) = (_moves(plan, t, before, x, y) for t in trainers)
    yield _Comparison(describe("", module), "loss", np.array(loss), np.array(expected_loss))
    weights = {spec.name for spec in plan.trained.values() if spec.role == "weight"}
    # Some true gradients are zero, as for a bias before BatchNorm, and only rounding remains.
    floor = 1e-4 * max(length_of(expected[name]) for name in weights) + 1e-9
    scatter = cache(lambda: _scatter(plan, trainers[1], before, x, y, expected))
    for name in reversed(expected):
        layer, pair = owner(module, name), (moves[name], expected[name])
        if name in weights:
            strict = _Comparison(layer, f"gradient of {name!r}", *pair, floor)
            yield strict if strict.agrees else replace(strict, floor=floor + scatter()[name])
        else:
            yield _Comparison(layer, f"value of {name!r}", *pair)


def _private_step(module: nn.Module, plan: Plan, trainers: _Trainers) -> Iterator[_Comparison]:
    """Torch sees each sample alone, so this also shows that none of them sways another."""
    count, weights = min(plan.part_size, _PRIVATE_SAMPLES), current_weights(module)
    x = eager.random_samples(plan.recipe.sample, count).numpy()
    y = eager.random_targets(plan.recipe, plan.output_shape, count).numpy()
    # Unequal shares make unequal norms, even where random samples are much alike.
    part = Part(np.arange(count), y, np.linspace(1, 0.3, count, dtype=np.float32))
    given = masks_of(plan, weights) | carriers_of(plan, weights, np.random.default_rng(0))
    results = []
    for trainer in trainers:
        trainer.load(weights)
        results.append(trainer.run_part(x, part, given, _even_luck))
    found, expected = results
    norms = found.pop(ports.NORMS)[:count], expected.pop(ports.NORMS)
    yield _Comparison(describe("", module), "norm of a sample's gradient", *norms)
    floor = _TOLERANCE * math.hypot(*map(length_of, expected.values()))
    for projection in plan.projections:
        name = plan.tensors[projection.position].name
        for port in released_shapes(plan, projection):
            what = f"clipped gradient of {name!r}"
            yield _Comparison(owner(module, name), what, found[port], expected[port], floor)


def _even_luck(noise: Noise) -> Array:
    return np.full(noise.shape, 0.01).astype(noise.dtype)


def _scatter(
    plan: Plan, trainer: TorchTrainer, before: Weights, x: Array, y: Array, expected: Weights
) -> dict[str, float]:
    """How far rounding may move torch's own gradients. Hidden state, which moves them from one
    call to the next, earns no such allowance."""
    rng, shaken = np.random.default_rng(0), dict(before)
    for spec in (spec for spec in plan.trained.values() if spec.role == "weight"):
        factors = rng.normal(1, _SHAKE, spec.shape)
        shaken[spec.name] = np.asarray(before[spec.name] * factors, np.float32)
    (_, again), (_, moved) = (_moves(plan, trainer, start, x, y) for start in (before, shaken))
    steady = all(np.array_equal(again[name], expected[name]) for name in expected)
    return {
        name: steady * min(2 * length_of(moved[name] - each), _LOOSEST_TOLERANCE * length_of(each))
        for name, each in expected.items()
    }


def _moves(
    plan: Plan, trainer: Trainer | TorchTrainer, before: Weights, x: Array, y: Array
) -> tuple[float, Weights]:
    """A step's loss, each buffer's next value, and a multiple of each weight's gradient."""
    rng, padded = np.random.default_rng(0), len(x) % plan.part_size

    def same_luck(noise: Noise) -> Array:
        # Which part of the plan's noise falls on a short batch is unknown, so there it is alike.
        return _even_luck(noise) if padded else draw(noise, rng)

    trainer.load(before)
    loss = trainer.step_with_noise(x, y, _LEARNING_RATE, same_luck)
    moves, slots = trainer.weights(), trainer.optimizer_state()
    for name in (spec.name for spec in plan.trained.values() if spec.role == "weight"):
        moves[name] = slots.get(f"exp_avg/{name}", (before[name] - moves[name]) / _LEARNING_RATE)
    return loss, moves


def _evaluation(module: nn.Module, plan: Plan) -> Iterator[_Comparison]:
    """Sizes that the tracer did not see. Torch sees them whole; the predictor may split them."""
    weights = current_weights(module)
    for count in (1, 7):
        x = eager.random_samples(plan.recipe.sample, count)
        try:
            with torch.no_grad():
                expected = eager.run(module.eval(), x).numpy()
        except SampleError:
            if count > 1:
                raise
            continue  # a stray squeeze() breaks torch on a lone sample, but not the plan
        compiled = Predictor(plan).outputs(weights, x.numpy())
        yield _Comparison(describe("", module), "output", compiled.ravel(), expected.ravel())
