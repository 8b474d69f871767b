"""The loss of a step. The compiler traces this function, and the torch engine runs it."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from fedling.compiler.errors import CompileError, one_line
from fedling.data.spec import Task

Loss = Callable[[Tensor, Tensor], Tensor]
"""A user's own: of outputs and targets, it gives each sample's loss or their mean."""


def sample_losses(output: Tensor, y: Tensor, task: Task, loss: Loss | None) -> Tensor:
    """A loss for each sample, so that a short or split batch can weigh them."""
    if loss is None and task == "classification":
        return -output.log_softmax(1).gather(1, y[:, None])[:, 0]
    if loss is None:
        error = output - y
        losses = error * error
    elif (losses := loss(output, y)).dim() == 0:
        losses = torch.vmap(lambda row, target: loss(row[None], target[None]))(output, y)
    return losses.reshape(len(y), -1).mean(1)


def check_loss(output: Tensor, task: Task, loss: Loss) -> None:
    """Refuses a loss whose gradient is not the mean of those that it gives each sample alone."""
    output = output.detach().requires_grad_()
    if task == "classification":
        usual, marked = torch.arange(len(output)) % output.shape[1], list[Tensor]()
    else:
        # A loss may skip the targets that bear a mark, and then divide by the number left.
        usual, first = torch.rand(output.shape), torch.tensor([0])
        marked = [usual.index_fill(0, first, mark) for mark in (0, -1, -100, torch.nan)]
    try:
        means = [_is_mean(output, usual, task, loss)]
    except CompileError:
        raise
    except Exception as error:
        shapes = f"outputs of shape {tuple(output.shape)} and targets of {tuple(usual.shape)}"
        hint = "; return each sample's loss, not their mean" * ("vmap" in str(error))
        raise CompileError(f"training.loss fails on {shapes}: {one_line(error)}{hint}") from error
    for y in marked:
        with suppress(RuntimeError, ValueError, AssertionError):  # It need not take such targets.
            means.append(_is_mean(output, y, task, loss))
    if not all(means):
        raise CompileError(
            "training.loss is not a mean over all samples, so a batch could not be split; "
            "return each sample's loss, and use training.class_weights to weigh classes"
        )


def _is_mean(output: Tensor, y: Tensor, task: Task, loss: Loss) -> bool:
    whole = loss(output, y)
    if not isinstance(whole, Tensor) or whole.shape[:1] not in ((), (len(y),)):
        raise CompileError("training.loss must return a tensor: each sample's loss, or their mean")
    alone = torch.stack([loss(output[[i]], y[[i]]).mean() for i in range(len(y))])
    forms = whole, alone, sample_losses(output, y, task, loss)
    expected, *others = (torch.autograd.grad(form.mean(), output)[0] for form in forms)
    limit = 1e-3 * expected.norm()
    return not limit.isfinite() or all((other - expected).norm() <= limit for other in others)
