"""A plan's step in eager torch. It judges the compiler, and trains on a device that has torch."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedling.compiler import eager
from fedling.compiler.freezing import holding
from fedling.compiler.objective import Loss, sample_losses
from fedling.compiler.privacy.clipping import clipped_sums
from fedling.compiler.privacy.forms import Stored
from fedling.compiler.tracing.layers import first_output
from fedling.compiler.tracing.noise import GivenNoise
from fedling.compiler.tracing.passes import named_tensors
from fedling.errors import FedlingError
from fedling.packing import digest
from fedling.plan import ports
from fedling.plan.batches import Part, parts
from fedling.plan.binding import checked_tensors
from fedling.plan.format import Array, Noise, Plan, Weights
from fedling.plan.slots import optimizer_slots
from fedling.plan.trainer import Draw, Guidance, PartLearner


class TorchTrainer(PartLearner):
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
        self._check_alive()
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
        self._optimize(learning_rate)
        return total

    def run_part(
        self,
        x: Array,
        part: Part,
        given: Mapping[str, Array],
        draw: Draw,
        features: Sequence[Array] = (),
    ) -> dict[str, Array]:
        """Of a private plan. Each sample passes through the model by itself. On a GPU they all do
        so at once, with noise from torch's generator, which `draw` seeds."""
        self._check_alive()
        plan, at_once = self._plan, self._device.type != "cpu"
        assert plan.recipe.privacy
        names = {each.position: plan.tensors[each.position].name for each in plan.projections}
        weights = {name: self._trained[name] for name in names.values()}
        rows = [self._tensor(each) for each in (x[part.rows], part.targets, part.shares)]
        with holding(self._module.train(), plan.economy.held):
            found = (self._at_once if at_once else self._in_turn)(weights, rows, draw)
        forms = {position: Stored(found[name]) for position, name in names.items()}
        inputs = self._tensors(given) | {ports.SHARES: rows[2]}
        sums = clipped_sums(forms, plan.projections, inputs, plan.recipe.privacy.clip_norm)
        joined = torch.cat([total.flatten() for total in sums.values()]).cpu()
        return {port: total.numpy(force=True) for port, total in _cut_like(sums, joined).items()}

    def descend(self, gradients: Mapping[str, Array], learning_rate: float) -> None:
        tensors = self._tensors(gradients)
        for position, spec in self._plan.trained.items():
            self._trained[spec.name].grad = tensors.get(ports.gradient(position))
        self._optimize(learning_rate)

    def _in_turn(
        self, weights: dict[str, Tensor], rows: list[Tensor], draw: Draw
    ) -> dict[str, Tensor]:
        found = []
        for x, y, share in zip(*rows, strict=True):
            # As a pair, since a stray squeeze() breaks torch on a lone sample.
            with GivenNoise(lambda spec: self._tensor(draw(spec))):
                loss = self._first_loss(eager.run(self._module, torch.stack([x, x])), y)
            gradients = torch.autograd.grad(share * loss, list(weights.values()))
            found.append([gradient.to_dense() for gradient in gradients])
        return dict(zip(weights, map(torch.stack, zip(*found, strict=True)), strict=True))

    def _at_once(
        self, weights: dict[str, Tensor], rows: list[Tensor], draw: Draw
    ) -> dict[str, Tensor]:
        def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor, share: Tensor) -> Tensor:
            output = torch.func.functional_call(self._module, weights, (x[None],))
            return share * self._first_loss(first_output(output), y)

        torch.manual_seed(int.from_bytes(digest(draw(Noise((8,), "uniform")).data), "little"))
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0), randomness="different")
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            found: dict[str, Tensor] = each({n: w.detach() for n, w in weights.items()}, *rows)
        return found

    def _first_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        first = outputs.reshape(-1, *self._plan.output_shape)[:1]
        return sample_losses(first, y[None], self._plan.recipe.task, self._loss)[0]

    def _check_alive(self) -> None:
        if self._cancelled:
            raise FedlingError("the step was cancelled")

    def _optimize(self, learning_rate: float) -> None:
        recipe = self._plan.recipe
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

    def _tensors(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """In one copy, since each waits for the GPU."""
        joined = np.concatenate([np.zeros(0, np.float32), *arrays.values()], axis=None)
        return _cut_like(arrays, torch.as_tensor(joined, device=self._device))


def _cut_like(models: Mapping[str, Array | Tensor], joined: Tensor) -> dict[str, Tensor]:
    pieces = torch.split(joined, [math.prod(model.shape) for model in models.values()])
    return {
        name: piece.view(m.shape) for (name, m), piece in zip(models.items(), pieces, strict=True)
    }


def _array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).copy()
