"""Which first weights travel as a seed, and that those start as the user meant them to."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from coordinator.job_file import JobFile
from coordinator.user_model import load_user_model
from fedling.codec.decode import decode
from fedling.codec.first_model import encode_first_model
from fedling.compiler.draws import Draws
from fedling.data.spec import Schema
from fedling.plan.format import Sample, TensorSpec

SHAPE = 200, 300


def sent(build):
    """The payload's size, and the tensors before and after."""
    with Draws() as draws:
        tensors = build()
    module = nn.ParameterList(nn.Parameter(t) if type(t) is torch.Tensor else t for t in tensors)
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    specs = [TensorSpec(name, t.shape, "float32", "weight") for name, t in weights.items()]
    payload = encode_first_model(weights, specs, draws.independent(module))
    return len(payload), list(weights.values()), list(decode(payload, specs).values())


def layer():
    return nn.Linear(*SHAPE).weight


def seeded():
    torch.manual_seed(7)
    return layer()


RANDOM = {
    "default": layer,
    "seeded": seeded,
    "own generator": lambda: torch.rand(SHAPE, generator=torch.Generator().manual_seed(1)),
    "scaled": lambda: 1 + 0.02 * torch.randn(SHAPE),
    "truncated": lambda: nn.init.trunc_normal_(layer(), std=0.02),
    "he": lambda: nn.init.kaiming_normal_(layer()),
}
STRUCTURED = {
    "orthogonal": lambda: nn.init.orthogonal_(layer()),
    "padding row": lambda: nn.Embedding(*SHAPE, padding_idx=0).weight,
    "scaled by row": lambda: torch.randn(SHAPE) * torch.rand(SHAPE[0], 1),
    "scaled by column": lambda: torch.randn(SHAPE) * torch.rand(SHAPE[1]),
    "one row repeated": lambda: torch.randn(SHAPE[1]).expand(SHAPE) * 2,
    "loaded": lambda: layer().data.copy_(torch.from_numpy(np.random.rand(*SHAPE[::-1]))),
    "resized": lambda: torch.randn(300).resize_(SHAPE).fill_(1),
    "perturbed": lambda: torch.eye(300) + 0.01 * torch.randn(300, 300),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_a_random_tensor_is_drawn_again_from_its_distribution(kind):
    size, [before], [after] = sent(lambda: [RANDOM[kind]()])
    assert size < 200
    assert after.mean() == pytest.approx(before.mean(), abs=0.02 * float(before.std()))
    assert after.std() == pytest.approx(before.std(), rel=0.02)
    assert np.linalg.matrix_rank(after) == min(SHAPE)


@pytest.mark.parametrize("kind", STRUCTURED)
def test_any_other_keeps_its_values(kind):
    _, [before], [after] = sent(lambda: [STRUCTURED[kind]()])
    np.testing.assert_allclose(after, before, rtol=0, atol=np.abs(before).max() / 250)


def test_copies_stay_alike_and_separate_draws_differ():
    _, _, after = sent(lambda: [first := layer(), copy.deepcopy(first), layer()])
    assert (np.array_equal(*after[:2]), np.array_equal(*after[1:])) == (True, False)


def pretrained_from_the_same_seed():
    file = io.BytesIO()
    torch.save(seeded().detach(), file)
    file.seek(0)
    return [nn.Parameter(torch.load(file))]


RELATED = {
    "frozen copy": lambda: [a := layer(), copy.deepcopy(a).requires_grad_(False)],
    "mirrored": lambda: [a := layer(), -a.data],
    "siblings": lambda: [(a := torch.randn(SHAPE)) * 2, -a],
    "transposed": lambda: [a := layer(), a.data.T.contiguous()],
    "masked": lambda: [
        mask := nn.Parameter((torch.rand(SHAPE) * 2).floor(), requires_grad=False),
        torch.randn(SHAPE) * mask,
    ],
    "checkpoint": pretrained_from_the_same_seed,
}


@pytest.mark.parametrize("kind", RELATED)
def test_a_draw_that_something_else_depends_on_keeps_its_values(kind):
    for before, after in zip(*sent(RELATED[kind])[1:], strict=True):
        np.testing.assert_allclose(after, before, rtol=0, atol=np.abs(before).max() / 250)


def test_fine_tuning_keeps_a_layer_that_pretraining_left_as_drawn(job):
    data = Sample((24,), "float32"), Schema()
    fresh = load_user_model(JobFile.read(job), *data)
    torch.save(fresh.module.state_dict(), job.with_name("w.pt"))
    tuned = load_user_model(JobFile.read(job, settings=["fine_tune.weights=w.pt"]), *data)
    assert (len(fresh.random), len(tuned.random)) == (3, 0)
