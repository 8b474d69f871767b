"""Compiles a torch module into a plan: probe it, trace it, lower the traces, check the result."""

from collections.abc import Iterable

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fedling.compiler import eager
from fedling.compiler.errors import CompileError, refusal
from fedling.compiler.lowering.evaluation import TRACED_BATCH_SIZES, lower_evaluation
from fedling.compiler.lowering.rules import RULES
from fedling.compiler.objective import Loss, check_loss
from fedling.compiler.steps import trace_step, with_steps
from fedling.compiler.trace import Trace
from fedling.compiler.tracing.layers import owner
from fedling.compiler.tracing.memory import dtype_name
from fedling.compiler.tracing.passes import named_tensors, trace_evaluation
from fedling.compiler.verify import current_weights, verify
from fedling.plan import ports
from fedling.plan.binding import ONNX_TYPES
from fedling.plan.format import Plan, Recipe, Role, TensorSpec, Weights

_LOSS_SAMPLES, _LOSS_CLASSES = 16, 256


def compile_module(
    module: nn.Module, recipe: Recipe, loss: Loss | None = None
) -> tuple[Plan, Weights]:
    """The plan and the module's initial tensors. The module is left as it was."""
    with eager.refusing(module):
        plan = _build(module, recipe, loss)
        verify(module, plan, loss)
    return plan, current_weights(module)


def _build(module: nn.Module, recipe: Recipe, loss: Loss | None) -> Plan:
    output_shape = eager.find_output_shape(module, recipe)
    if recipe.class_weights and output_shape != (len(recipe.class_weights),):
        counts = f"{len(recipe.class_weights)} weights, and the model {output_shape[0]} outputs"
        raise CompileError(f"training.class_weights has {counts}")
    if loss:
        with eager.restoring(module), torch.no_grad():
            outputs = eager.run(module.eval(), eager.random_samples(recipe.sample, _LOSS_SAMPLES))
        rows = max(_LOSS_SAMPLES, min(output_shape[0] if output_shape else 0, _LOSS_CLASSES))
        check_loss(outputs[torch.arange(rows) % _LOSS_SAMPLES], recipe.task, loss)
    eager.refuse_python_state(
        module, eager.random_samples(recipe.sample, min(recipe.batch_size, 8))
    )
    plan = Plan(recipe, (), output_shape, 0, {}, b"")
    trace = trace_step(module, plan, loss)
    tensors = tuple(
        _spec(module, name, tensor, ports.tensor(i) + ports.NEXT in trace.outputs)
        for i, (name, tensor) in enumerate(named_tensors(module).items())
    )
    refuse_statistics(module, tensors if recipe.privacy else ())
    plan = with_steps(module, replace(plan, tensors=tensors), loss, trace)
    evaluations = (_evaluate(module, recipe, count) for count in TRACED_BATCH_SIZES)
    return replace(plan, evaluation=lower_evaluation(*evaluations))


def refuse_statistics(module: nn.Module, tensors: Iterable[TensorSpec]) -> None:
    for spec in (spec for spec in tensors if spec.role not in ("weight", "frozen")):
        reason = f"gathers {spec.name!r} from its samples, which privacy cannot protect"
        raise refusal(owner(module, spec.name), f"{reason}; use GroupNorm or LayerNorm")


def _evaluate(module: nn.Module, recipe: Recipe, count: int) -> Trace:
    with eager.restoring(module):
        return trace_evaluation(module, eager.random_samples(recipe.sample, count), RULES)


def _spec(module: nn.Module, name: str, tensor: Tensor, changes: bool) -> TensorSpec:
    dtype = dtype_name(tensor)
    role: Role
    if tensor.requires_grad:
        role, allowed = "weight", ["float32"]
    elif not changes:
        role, allowed = "frozen", list(ONNX_TYPES)
    elif dtype == "int64":
        role, allowed = "counter", [dtype]
    else:
        role, allowed = "variance" if name.endswith("running_var") else "buffer", ["float32"]
    if dtype not in allowed:
        raise refusal(owner(module, name), f"keeps {name!r} as {dtype}; make it float32")
    return TensorSpec(name, tuple(tensor.shape), dtype, role)
