"""A private step clips each sample by itself, whatever the model does with its weights."""

import copy

import numpy as np
import pytest
import torch
from compiler.oracle import Forward, batch_for, compiled, torch_output, with_head
from compiler.test_layers import IMAGE_MODELS, SEQUENCE_MODELS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fedling.codec.tensors import length_of
from fedling.compiler.economies import Economies
from fedling.compiler.errors import CompileError
from fedling.compiler.fine_tuning import prepare_fine_tuning
from fedling.compiler.privacy.layers import replace_batch_norms
from fedling.compiler.torch_trainer import TorchTrainer
from fedling.plan import ports
from fedling.plan.format import FineTuning
from fedling.plan.memory import need_mib
from fedling.plan.privacy import Privacy
from fedling.plan.trainer import Guidance, Trainer
from fedling.privacy.projection import carriers_of, masks_of
from fedling.privacy.trainer import PrivateTrainer

CLIP = 0.7


def private(module, shape, batch=4, dtype="float32", method=None, **more):
    privacy = Privacy(3, clip_norm=CLIP, **(method or {}))
    return compiled(module, shape, batch, dtype, privacy=privacy, **more)


def started(plan, weights, noise=0.0, inner=None):
    trainer = PrivateTrainer(plan, inner or Trainer(plan, "float32"))
    trainer.load(weights, None, Guidance(weights, noise=noise))
    return trainer


def sums_by_name(plan, weights, x, y):
    sums = started(plan, weights).clipped_sums(x, y, {})
    positions = [projection.position for projection in plan.projections]
    return {plan.tensors[i].name: sums[ports.gradient(i)] for i in positions}


def gradients_of_each(module, x, y):
    weights = {n: w for n, w in module.named_parameters() if w.requires_grad}
    for row in range(len(x)):
        output = torch_output(module.train(), x[[row]])
        loss = nn.functional.cross_entropy(output, torch.tensor(y[[row]]))
        found = torch.autograd.grad(loss, list(weights.values()))
        yield {name: gradient.numpy() for name, gradient in zip(weights, found, strict=True)}


def clipped(tensors):
    norm = np.hypot.reduce([length_of(tensor) for tensor in tensors.values()])
    return {name: tensor * min(1, CLIP / norm) for name, tensor in tensors.items()}


def assert_sums(found, samples):
    for name, total in found.items():
        np.testing.assert_allclose(total, sum(s[name] for s in samples), 1e-3, 2e-5, err_msg=name)


def check(module, shape, dtype="float32"):
    """On a batch of two parts, the second short."""
    replace_batch_norms(module, keep_statistics=False)
    plan, weights = private(module, shape, dtype=dtype)
    x, y = batch_for(plan, plan.part_size + 3)
    samples = [clipped(each) for each in gradients_of_each(module, x, y)]
    assert_sums(sums_by_name(plan, weights, x, y), samples)


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_model(name):
    check(IMAGE_MODELS[name](), (2, 8, 9))


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_sequence_model(name):
    check(SEQUENCE_MODELS[name](), (5, 8))


def with_parameters(function, layers=None, **shapes):
    parameters = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    return with_head(Forward(function, **(layers or {}), **parameters))


def with_token(m, x):
    return torch.cat([m.token.expand(len(x), -1, -1), x + m.places], 1).tanh()


def by_time(m, x):
    steps = x.transpose(0, 1).reshape(-1, 8)
    return m.wide(steps).tanh().view(5, len(x), -1).transpose(0, 1)


def by_frame(m, x):
    return m.conv(x.reshape(-1, 2, 4)).reshape(len(x), -1)


def twice(m, x):
    return m.wide(m.wide(x.repeat(1, 1, 5)).tanh())


UNUSUAL_USES = {
    "token and places": lambda: with_parameters(with_token, token=(1, 1, 8), places=(5, 8)),
    "time first": lambda: with_parameters(by_time, {"wide": nn.Linear(8, 30)}),
    "frames as a batch": lambda: with_parameters(by_frame, {"conv": nn.Conv1d(2, 3, 2)}),
    "used twice": lambda: with_parameters(twice, {"wide": nn.Linear(40, 40)}),
    "few places": lambda: with_head(nn.Conv1d(5, 30, 4, 3, 1), nn.Tanh(), nn.Conv1d(30, 9, 2)),
    "vector": lambda: with_parameters(lambda m, x: x @ m.v * m.scale, v=(8,), scale=()),
    "by head": lambda: with_parameters(
        lambda m, x: torch.einsum("bhi,hij->bhj", x, m.w), w=(5, 8, 3)
    ),
    "weight norm": lambda: with_parameters(lambda m, x: x @ (m.w / m.w.norm(dim=0)), w=(8, 6)),
    "prelu": lambda: with_head(nn.Linear(8, 6), nn.PReLU(5)),
    "attention by time": lambda: with_parameters(
        lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1),
        {"layer": nn.TransformerEncoderLayer(8, 2, 16, 0.0)},
    ),
}


@pytest.mark.parametrize("name", UNUSUAL_USES)
def test_unusual_use_of_a_weight(name):
    check(UNUSUAL_USES[name](), (5, 8))


def embedded(m, x):
    return m.words(x) + m.places(torch.arange(7))


def test_embeddings():
    layers = {"words": nn.Embedding(6, 4, padding_idx=2), "places": nn.Embedding(7, 4)}
    check(with_head(Forward(embedded, **layers)), (7,), "int64")


def test_an_embedding_tied_to_the_head():
    module = Forward(
        lambda m, x: m.head(m.words(x).mean(1)), words=nn.Embedding(6, 4), head=nn.Linear(4, 6)
    )
    module.head.weight = module.words.weight
    check(module, (7,), "int64")


def small_cnn():
    convolutions = nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 12, 3)
    dense = nn.Flatten(), nn.Linear(48, 20), nn.ReLU(), nn.Linear(20, 3)
    return nn.Sequential(*convolutions, nn.GroupNorm(2, 12), *dense)


@pytest.mark.filterwarnings("ignore")
def test_clipped_gradients_match_opacus():
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    plan, weights = private(module := small_cnn(), (1, 8, 8), batch=12)
    x, y = batch_for(plan, 12)
    wrapped = GradSampleModule(theirs := copy.deepcopy(module))
    optimizer = DPOptimizer(
        torch.optim.SGD(wrapped.parameters(), 0.5),
        noise_multiplier=0,
        max_grad_norm=CLIP,
        expected_batch_size=12,
    )
    nn.functional.cross_entropy(wrapped(torch.tensor(x)), torch.tensor(y)).backward()
    optimizer.step()
    (trainer := started(plan, weights)).step(x, y, 0.5, None)
    for name, weight in theirs.named_parameters():
        moves = (after - weights[name] for after in (trainer.weights()[name], weight.data.numpy()))
        np.testing.assert_allclose(*moves, 1e-3, 1e-6, err_msg=name)


def adapted():
    module = small_cnn()
    prepare_fine_tuning(module, FineTuning(("8",), ("3", "6"), 2))
    for name, weight in module.named_parameters():
        if name.endswith("lora.1.weight"):
            nn.init.normal_(weight)
    return module


METHODS = {
    "DP-SGD": (small_cnn, {}),
    "sparse": (small_cnn, {"sparsity": 0.4}),
    "RGP": (small_cnn, {"rank": 2}),
    "LSG on RGP": (small_cnn, {"rank": 2, "sparsity": 0.4}),
    "LoRA": (adapted, {}),
    "LSG on LoRA": (adapted, {"sparsity": 0.4}),
}


@pytest.fixture(scope="module", params=METHODS)
def method(request):
    build, options = METHODS[request.param]
    return (module := build()), *private(module, (1, 8, 8), method=options)


@settings(max_examples=15)
@given(
    count=st.integers(0, 20),
    size=st.sampled_from([1e-3, 1, 1e3, 1e20, np.inf]),
    seed=st.integers(0, 99),
)
def test_one_more_sample_moves_the_sum_by_at_most_the_norm(method, count, size, seed):
    _, plan, weights = method
    trainer, rng = started(plan, weights), np.random.default_rng(seed)
    carriers, masks = carriers_of(plan, weights, rng), masks_of(plan, weights)
    x, y = batch_for(plan, count + 1, seed)
    x[extra := rng.integers(count + 1)] *= size
    others = np.arange(count + 1) != extra
    more, fewer = (trainer.clipped_sums(x[rows], y[rows], carriers) for rows in (..., others))
    moves = [length_of((more[p] - fewer[p]) * masks.get(ports.mask(p), 1)) for p in more]
    assert np.hypot.reduce(moves) <= CLIP * (1 + 1e-5)
    assert size != 1 or np.hypot.reduce(moves) > CLIP / 20


@pytest.mark.parametrize("mean", [1e2, 1e3, 1e5])
def test_terms_that_cancel_do_not_hide_a_norm(mean):
    plan, weights = private(
        with_head(nn.Conv1d(16, 64, 3), nn.InstanceNorm1d(64), nn.ReLU()), (16, 8)
    )
    trainer, (x, y) = started(plan, weights), batch_for(plan, 40)
    for row in range(len(x)):
        sums = trainer.clipped_sums(mean + 0.1 * x[[row]], y[[row]], {})
        assert np.hypot.reduce(list(map(length_of, sums.values()))) <= CLIP


@pytest.mark.parametrize("way", ["_in_turn", "_at_once"], ids=["as on a CPU", "as on a GPU"])
def test_the_torch_engine_takes_the_same_step(method, way, monkeypatch):
    monkeypatch.setattr(TorchTrainer, "_in_turn", getattr(TorchTrainer, way))
    module, plan, weights = method
    x, y = batch_for(plan, 11)
    carriers = carriers_of(plan, weights, np.random.default_rng(0))
    engine = TorchTrainer(plan, copy.deepcopy(module), None)
    ours, theirs = (
        started(plan, weights, 0, e).clipped_sums(x, y, carriers) for e in (None, engine)
    )
    assert_sums(ours, [theirs])


def kept_units(weight, axis):
    importance = np.abs(weight).sum(tuple(a for a in range(weight.ndim) if a != axis))
    return importance >= np.sort(importance)[int(0.4 * len(importance))]


def test_lsg_follows_its_paper(monkeypatch):
    plan, weights = private(module := small_cnn(), (1, 8, 8), method=METHODS["LSG on RGP"][1])
    carriers = carriers_of(plan, weights, np.random.default_rng(0))
    monkeypatch.setattr("fedling.privacy.trainer.carriers_of", lambda *_: carriers)
    names = [spec.name for spec in plan.tensors]
    pairs = {
        n: [carriers[p] for p in ports.carriers(names.index(n))]
        for n in ("0.weight", "3.weight", "6.weight")
    }

    def projected(gradients):
        for name, (left, right) in pairs.items():
            matrix, weight = gradients.pop(name).reshape(len(left), -1), weights[name]
            columns = np.repeat(kept_units(weight, 1), weight[0, 0].size)
            gradients[name, "left"] = matrix @ right.T * kept_units(weight, 0)[:, None]
            gradients[name, "right"] = left.T @ matrix * columns
        return clipped(gradients)

    x, y = batch_for(plan, 4)
    samples = [projected(each) for each in gradients_of_each(module, x, y)]
    means = {key: sum(sample[key] for sample in samples) / 4 for key in samples[0]}
    for name, (left, right) in pairs.items():
        to_left, to_right = means[name, "left"], means[name, "right"]
        means[name] = to_left @ right + left @ to_right - left @ left.T @ to_left @ right
    (trainer := started(plan, weights)).step(x, y, 1.0, None)
    for name, after in trainer.weights().items():
        expected = means[name].reshape(after.shape)
        np.testing.assert_allclose(weights[name] - after, expected, 1e-3, 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("name", "still"), [("sparse", {"3.weight": 0.4}), ("LSG on LoRA", {"6.lora.1.weight": 0.4})]
)
def test_what_a_mask_leaves_out_gets_no_noise(name, still):
    build, options = METHODS[name]
    plan, weights = private(build(), (1, 8, 8), method=options)
    (trainer := started(plan, weights, noise=1)).step(*batch_for(plan, 4), 1.0, None)
    for tensor, share in (still | {"8.weight": 0}).items():
        assert np.mean(trainer.weights()[tensor] == weights[tensor]) == pytest.approx(
            share, abs=0.01
        )


def test_an_empty_batch_gets_the_whole_noise_and_no_seed_repeats_it():
    plan, weights = private(with_head(nn.Linear(100, 200)), (100,), batch=10)
    moves = []
    for _ in range(2):
        trainer = started(plan, weights, noise=3)
        assert trainer.step(*batch_for(plan, 0), 1.0, np.random.default_rng(0)) == 0
        moves.append((trainer.weights()["0.weight"] - weights["0.weight"]).ravel())
    assert np.std(moves) == pytest.approx(3 * CLIP / 10, rel=0.03)
    assert abs(np.corrcoef(moves)[0, 1]) < 0.05


def test_class_weights_scale_each_clipped_gradient():
    plan, weights = private(module := small_cnn(), (1, 8, 8), class_weights=(4.0, 1.0, 2.0))
    x, y = batch_for(plan, 9)
    each = zip(
        map(clipped, gradients_of_each(module, x, y)), np.array([1, 0.25, 0.5])[y], strict=True
    )
    samples = [{name: share * g for name, g in sample.items()} for sample, share in each]
    assert_sums(sums_by_name(plan, weights, x, y), samples)


def test_an_index_outside_the_table_does_not_fail_the_step():
    plan, weights = private(with_head(nn.Embedding(6, 4)), (3,), dtype="int64")
    outside, nearest = (
        sums_by_name(plan, weights, np.array([row]), np.array([1]))
        for row in ([9, -4, 2], [5, 0, 2])
    )
    assert_sums(outside, [nearest])


def test_a_plan_for_less_memory_gives_the_same_sums():
    module = with_head(nn.Conv2d(1, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.AvgPool2d(9))
    plan, weights = private(module, (1, 40, 40), batch=32)
    small = Economies(module, plan, None).within(need_mib(plan) // 2)
    assert small.part_size < plan.part_size
    x, y = batch_for(plan, 37)
    assert_sums(sums_by_name(small, weights, x, y), [sums_by_name(plan, weights, x, y)])


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(0),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0),
        lambda x: x @ x.T @ x,
        lambda x: x * (x.detach().amax() < 1e6),
    ],
)
def test_a_model_that_mixes_samples_is_refused(mix):
    with pytest.raises(CompileError, match="mixes the samples"):
        private(with_head(nn.Linear(5, 4), Forward(lambda _, x: mix(x))), (5,))


def test_other_statistics_of_the_samples_are_refused():
    def count(m, x):
        if m.training:
            m.seen += x.detach().sum()
        return x

    (layer := Forward(count)).register_buffer("seen", torch.tensor(0.0))
    with pytest.raises(CompileError, match=r"gathers '0\.seen' from its samples"):
        private(with_head(layer), (5,))
