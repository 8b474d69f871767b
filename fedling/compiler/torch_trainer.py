"""A plan's step in eager torch. It judges the compiler, and trains on a device that has torch."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fedling.compiler import eager
from fedling.compiler.freezing import holding
from fedling.compiler.objective import Loss, sample_losses
from fedling.compiler.tracing.noise import GivenNoise
from fedling.compiler.tracing.passes import named_tensors
from fedling.errors import FedlingError
from fedling.plan.batches import parts
from fedling.plan.binding import checked_tensors
from fedling.plan.format import Array, Plan, Weights
from fedling.plan.slots import optimizer_slots
from fedling.plan.trainer import Draw, Guidance, Learner


class TorchTrainer(Learner):
    """Trains the module in place, on the device that holds it."""

    def __init__(self, plan: Plan, module: nn.Module, loss: Loss | None) -> None:
        self._plan, self._module, self._loss = plan, module, loss
        tensors = named_tensors(module)
        self._device = next(iter(tensors.values())).device
        specs = plan.trained.values()
        self._trained = {spec.name: tensors[spec.name] for spec in specs if spec.role == "weight"}
        self._optimizer, self._cancelled = self._new_optimizer(), False
        self._guide(Guidance({}))

    def load(
        self,
        weights: Weights,
        optimizer_state: Weights | None = None,
        guidance: Guidance | None = None,
    ) -> None:
        self._guide(guidance or Guidance(weights))
        arrays = checked_tensors(self._plan.tensors, weights)
        for tensor, array in zip(named_tensors(self._module).values(), arrays, strict=True):
            tensor.data.copy_(self._tensor(array))
        self._optimizer, self._cancelled = self._new_optimizer(), False
        given = optimizer_state or {}
        for slot in given.keys() - {"step"}:
            kind, _, name = slot.partition("/")
            state = self._optimizer.state[self._trained[name]]
            state[kind] = self._tensor(given[slot])
            if "step" in given:
                state["step"] = torch.tensor(given["step"])

    def features(self, x: Array) -> list[Array]:
        return []

    def step(
        self,
        x: Array,
        y: Array,
        learning_rate: float,
        rng: np.random.Generator,
        features: Sequence[Array] = (),
    ) -> float:
        torch.manual_seed(rng.integers(2**63))
        return self.step_with_noise(x, y, learning_rate, None)

    def step_with_noise(self, x: Array, y: Array, learning_rate: float, draw: Draw | None) -> float:
        if self._cancelled:
            raise FedlingError("the step was cancelled")
        recipe, total = self._plan.recipe, 0.0
        noise = GivenNoise(lambda spec: self._tensor(draw(spec))) if draw else nullcontext()
        self._optimizer.zero_grad()
        with holding(self._module.train(), self._plan.economy.held):
            for part in parts(self._plan, x, y):
                with noise:
                    output = eager.run(self._module, self._tensor(x[part.rows]))
                output = output.reshape(len(part.rows), *self._plan.output_shape)
                output = output if self._offsets is None else output + self._offsets
                losses = sample_losses(output, self._tensor(part.targets), recipe.task, self._loss)
                loss = (losses * self._tensor(part.shares)).sum()
                torch.autograd.backward(loss)
                total += loss.item()
        for weight in self._trained.values():
            weight.grad = None if weight.grad is None else weight.grad.to_dense()
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(self._trained.values(), recipe.clip_norm)
        for name, centre in self._centres.items():
            if (weight := self._trained[name]).grad is not None:
                weight.grad += self._pull * (weight.detach() - centre)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return total

    def weights(self) -> Weights:
        tensors = named_tensors(self._module)
        return {spec.name: _array(tensors[spec.name]) for spec in self._plan.trained.values()}

    def optimizer_state(self) -> Weights:
        found = {
            kind if kind == "step" else f"{kind}/{name}": _array(tensor)
            for name, weight in self._trained.items()
            for kind, tensor in self._optimizer.state.get(weight, {}).items()
        }
        specs = optimizer_slots(self._plan).values()
        return {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs} | found

    def cancel(self) -> None:
        self._cancelled = True

    def _guide(self, guidance: Guidance) -> None:
        recipe, offsets = self._plan.recipe, guidance.offsets
        self._pull, pulled = guidance.pull, self._trained if recipe.pulled and guidance.pull else ()
        self._centres = {name: self._tensor(guidance.centre[name]) for name in pulled}
        self._offsets = None if offsets is None or not recipe.label_aware else self._tensor(offsets)

    def _new_optimizer(self) -> torch.optim.Optimizer:
        recipe, weights = self._plan.recipe, list(self._trained.values())
        if recipe.optimizer == "sgd":
            return torch.optim.SGD(
                weights, momentum=recipe.momentum, weight_decay=recipe.weight_decay
            )
        kind = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
        return kind(weights, weight_decay=recipe.weight_decay)

    def _tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self._device)


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).copy()
