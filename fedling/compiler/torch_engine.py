"""Trains a plan in torch, on a GPU if there is one, from a local copy of the job's model."""

import logging
from pathlib import Path

import torch

from fedling.compiler.eager import materialize, refusing
from fedling.compiler.errors import CompileError
from fedling.compiler.fine_tuning import prepare_fine_tuning
from fedling.compiler.loading import load_loss, load_module
from fedling.compiler.privacy.layers import replace_batch_norms
from fedling.compiler.torch_trainer import TorchTrainer
from fedling.compiler.tracing.passes import named_tensors
from fedling.compiler.verify import verify_step
from fedling.plan.format import Plan

Code = tuple[Path, str]
"""A file, and a name in it."""

log = logging.getLogger(__name__)


class TorchEngine:
    def __init__(self, threads: int, model: Code, loss: Code | None = None) -> None:
        torch.set_num_threads(threads)
        # In frozen blocks it would zero the padded positions, which the plan does not.
        torch.backends.mha.set_fastpath_enabled(False)
        self._model, self._loss = model, loss
        self._adopted: tuple[Plan, TorchTrainer] | None = None

    def __repr__(self) -> str:
        """It changes with the owner's files, so that a corrected model is tried again."""
        code = filter(None, (self._model, self._loss))
        return repr([(name, file.is_file() and file.stat().st_mtime_ns) for file, name in code])

    def __call__(self, plan: Plan) -> TorchTrainer:
        """Raises `CompileError` unless the local files give the plan's very step."""
        if self._adopted is None or self._adopted[0] != plan:
            self._adopted = None
            self._adopted = plan, self._adopt(plan)
        return self._adopted[1]

    def _adopt(self, plan: Plan) -> TorchTrainer:
        module = load_module(*self._model, 0, plan.data_sample.shape, plan.schema.outputs)
        loss = load_loss(*self._loss) if self._loss else None
        if plan.recipe.fine_tuning:
            prepare_fine_tuning(module, plan.recipe.fine_tuning)
        if plan.schema.spec.private:
            replace_batch_norms(module, any(s.name.endswith("running_var") for s in plan.tensors))
        with refusing(module):
            materialize(module, plan.recipe.sample)
            own = [(name, tuple(t.shape)) for name, t in named_tensors(module).items()]
            if own != [(spec.name, spec.shape) for spec in plan.tensors]:
                raise CompileError(f"{self._model[0]} has other layers than the job's model")
            verify_step(module, plan, loss)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        log.info("torch is training on %s", device)
        placed = loss.to(device) if isinstance(loss, torch.nn.Module) else loss
        return TorchTrainer(plan, module.to(device), placed)
