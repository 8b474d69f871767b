"""Optimizers, clipping, class weights and a user's own loss, against torch's own."""

import numpy as np
import pytest
import torch
from compiler.oracle import assert_trains_like_torch, batch_for, compiled, started
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fedling.compiler.errors import CompileError
from fedling.compiler.torch_trainer import TorchTrainer
from fedling.plan.trainer import Guidance


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


optimizers = st.one_of(
    st.fixed_dictionaries({"optimizer": st.just("sgd"), "momentum": st.sampled_from([0, 0.9])}),
    st.fixed_dictionaries({"optimizer": st.sampled_from(["adam", "adamw"])}),
)
extras = st.fixed_dictionaries(
    {
        "weight_decay": st.sampled_from([0, 0.1]),
        "clip_norm": st.sampled_from([None, 0.05, 100.0]),
        "class_weights": st.sampled_from([(), (0.2, 1.0, 5.0)]),
    }
)


@settings(max_examples=30)
@given(optimizers, extras, st.integers(1, 6), st.lists(st.integers(1, 6), min_size=3, max_size=5))
def test_any_recipe_follows_torch_on_batches_of_any_length(optimizer, extra, size, counts):
    module = small_net()
    plan, weights = compiled(module, (2, 6), size, **optimizer, **extra)
    batches = [batch_for(plan, min(count, size), seed) for seed, count in enumerate(counts)]
    assert_trains_like_torch(module, plan, weights, batches, rate=0.01)


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam"}], ids=str)
def test_either_engine_resumes_the_others_task(options):
    module = small_net()
    plan, weights = compiled(module, (2, 6), **options)

    def train(trainer, seeds):
        for seed in seeds:
            trainer.step(*batch_for(plan, 4, seed), 0.01, np.random.default_rng(0))
        return trainer.weights()

    onnx, eager = started(plan, weights), TorchTrainer(plan, module, None)
    eager.load(train(onnx, [0, 1]), onnx.optimizer_state())
    onnx.load(train(eager, [2, 3]), eager.optimizer_state())
    expected = train(started(plan, weights), range(6))
    for name, tensor in train(onnx, [4, 5]).items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-6)


def focal(output, y):
    losses = functional.cross_entropy(output, y, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


LOSSES = {
    "focal": ("classification", focal),
    "cross entropy": ("classification", functional.cross_entropy),
    "smoothed": ("classification", nn.CrossEntropyLoss(label_smoothing=0.1)),
    "nll": ("classification", lambda output, y: functional.nll_loss(output.log_softmax(1), y)),
    "l1": ("regression", nn.L1Loss()),
    "mse": ("regression", nn.MSELoss()),
    "huber": ("regression", nn.HuberLoss(delta=0.5)),
    "smooth l1": ("regression", nn.SmoothL1Loss(reduction="none")),
    "several labels": ("regression", nn.BCEWithLogitsLoss()),
    "quantile": ("regression", lambda out, y: torch.max(0.9 * (y - out), 0.1 * (out - y)).mean()),
    "cosine": ("regression", lambda out, y: 1 - functional.cosine_similarity(out, y).mean()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_own_loss(name):
    (task, loss), module = LOSSES[name], small_net()
    plan, weights = compiled(module, (2, 6), task=task, loss=loss)
    assert_trains_like_torch(module, plan, weights, criterion=loss)


def test_a_loss_on_probabilities():
    module, loss = small_net().append(nn.Sigmoid()), nn.BCELoss()
    plan, weights = compiled(module, (2, 6), task="regression", loss=loss)
    x, y = batch_for(plan, 3)
    assert_trains_like_torch(module, plan, weights, [(x, np.float32(y > 0))], criterion=loss)


def masked_mean(output, y):
    return ((output - y) ** 2 * (y >= 0)).sum() / (y >= 0).sum()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "not a mean over all samples"),
        ({"loss": nn.CrossEntropyLoss(ignore_index=2)}, "not a mean"),
        ({"loss": masked_mean, "task": "regression"}, "not a mean"),
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]))}, "class_weights"),
        ({"loss": lambda output, y: 1.0}, "must return a tensor"),
        ({"loss": lambda output: output}, "training.loss fails on outputs of shape"),
        ({"loss": lambda output, y: output.sort().values[:, 0]}, "training.loss.*sort"),
        ({"class_weights": (1, 2)}, "2 weights, and the model 3 outputs"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(CompileError, match=cause):
        compiled(small_net(), (2, 6), **options)


@settings(max_examples=12)
@given(optimizers, st.sampled_from([0, 0.1]))
def test_guidance_is_a_proximal_term_and_a_shift_of_the_logits(optimizer, decay):
    module, offsets = small_net(), np.float32([1, -2, 0])
    options = optimizer | {"weight_decay": decay, "pulled": True, "label_aware": True}
    plan, weights = compiled(module, (2, 6), **options)
    centre, batches = (
        {n: w + 0.3 for n, w in weights.items()},
        [batch_for(plan, 4, s) for s in (0, 1)],
    )
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    more = {"momentum": optimizer["momentum"]} if "momentum" in optimizer else {}
    judge = kind[plan.recipe.optimizer](module.parameters(), 0.01, weight_decay=decay, **more)
    for x, y in batches:
        judge.zero_grad()
        loss = functional.cross_entropy(
            module(torch.tensor(x)) + torch.tensor(offsets), torch.tensor(y)
        )
        away = sum(
            (w - torch.tensor(centre[n])).square().sum() for n, w in module.named_parameters()
        )
        (loss + 0.7 / 2 * away).backward()
        judge.step()
    for trainer in (started(plan, weights), TorchTrainer(plan, small_net(), None)):
        trainer.load(weights, None, Guidance(centre, 0.7, offsets))
        for batch in batches:
            trainer.step(*batch, 0.01, np.random.default_rng(0))
        for name, expected in module.named_parameters():
            np.testing.assert_allclose(trainer.weights()[name], expected.detach(), atol=2e-5)
