"""What cannot be compiled faithfully is refused, by the layer's name."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from compiler.oracle import Forward, compiled, with_head
from torch import nn
from torch.nn import functional as F

from fedling.compiler.errors import CompileError, SampleError
from fedling.compiler.lowering.rules import RULES


def counts_calls(m, x):
    m.calls = getattr(m, "calls", 0) + 1
    return x if m.calls < 1000 else -x


def remembers(m, x):
    result = x + getattr(m, "last", 0)
    m.last = x.detach().mean(0)
    return result


def clips_weight(m, x):
    m.scale.data.clamp_(max=5)
    return x * m.scale


def replaces_weight(m, x):
    m.scale.data = m.scale.data.clamp(max=5)
    return x * m.scale


def counts_in_buffer(m, x):
    m.total += 1
    return x


REFUSED = {
    "branch": (lambda _, x: x if x.sum() > -1e9 else -x, "values into Python"),
    "item": (lambda _, x: x / x.abs().max().item(), "values into Python"),
    "numpy": (lambda _, x: x + torch.tensor(x.detach().numpy()), "values into Python"),
    "tolist": (lambda _, x: x + x.tolist()[0][0][0][0], "values into Python"),
    "mask": (lambda _, x: x + x[x > -9].sum(), "selects by a mask"),
    "python random": (lambda _, x: x if random.random() < 0.9999 else -x, "random numbers"),
    "numpy random": (lambda _, x: x + 1e-9 * np.random.rand(), "random numbers"),
    "dropout always": (lambda _, x: F.dropout(x), "training=self.training"),
    "other randomness": (lambda m, x: x[:, torch.randperm(2)] if m.training else x, "randperm"),
    "operator": (lambda _, x: x.sort().values, "sort"),
    "backward operator": (lambda _, x: F.interpolate(x, 5, mode="bicubic"), "upsample"),
    "argument": (lambda _, x: F.avg_pool2d(x, 2, divisor_override=3), "divisor_override"),
    "3d": (lambda _, x: F.conv3d(x[:, None], torch.ones(1, 1, 1, 1, 1)), "three dimensions"),
    "bfloat16": (lambda _, x: x.bfloat16().float(), "computes in bfloat16"),
    "batch statistics": (lambda _, x: F.batch_norm(x, None, None, training=True), "statistics"),
    "mixing": (lambda _, x: x - x.mean(0), "mixes the samples"),
    "counter": (counts_calls, "attribute 'calls'"),
    "memory": (remembers, "keeps state"),
    "clipped weight": (clips_weight, "changes a parameter"),
    "replaced weight": (replaces_weight, r"\.data"),
    "buffer in evaluation": (counts_in_buffer, "evaluation mode"),
}


def around(layer):
    return with_head(nn.Conv2d(2, 2, 1), nn.Sequential(layer))


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_layer_and_the_cause(name):
    function, cause = REFUSED[name]
    layer = Forward(function, scale=nn.Parameter(torch.ones(1)))
    layer.register_buffer("total", torch.zeros(()))
    with pytest.raises(CompileError, match=rf"layer '1\.0' \(Forward\): it .*{cause}"):
        compiled(around(layer), (2, 4, 4))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_layer():
    with pytest.raises(CompileError, match=r"layer '1\.0'.*TorchScript"):
        compiled(around(torch.jit.script(nn.ReLU())), (2, 4, 4))


def test_state_outside_the_module_is_noticed():
    calls = itertools.count()
    with pytest.raises(CompileError, match=r"layer '1\.0'"):
        compiled(around(Forward(lambda _, x: x * next(calls))), (2, 4, 4))


def test_wrong_gradient_rule_is_caught_by_comparison_with_torch(monkeypatch):
    monkeypatch.setitem(RULES, "threshold_backward", lambda _site, gradient, *_: gradient)
    module = around(nn.ReLU())
    nn.init.zeros_(module[0].bias)
    with pytest.raises(CompileError, match=r"layer '0' \(Conv2d\).*different gradient"):
        compiled(module, (2, 4, 4))


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (nn.Flatten(), "no trainable parameter"),
        (nn.Linear(4, 1), "a logit for each class"),
        (Forward(lambda m, x: {"logits": m.out(x)}, out=nn.Linear(4, 2)), "returns dict"),
        (Forward(lambda m, x: m.out(x).sum(0)[:1], out=nn.Linear(4, 2)), "must be the batch"),
        (Forward(lambda m, x: (m.out(x) - 9).log(), out=nn.Linear(4, 2)), "non-finite"),
        (Forward(lambda m, x: torch.stack([*map(m.out, x)]), out=nn.Linear(4, 2)), "batch size"),
    ],
)
def test_unusable_model(module, cause):
    with pytest.raises(CompileError, match=f"the model .*{cause}"):
        compiled(module, (4,))


def test_wrong_sample_names_the_layer_and_the_shape():
    module = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    with pytest.raises(SampleError, match=r"layer '1' \(Linear\).*float32.*\(5, 5\)"):
        compiled(module, (5, 5))
    with pytest.raises(SampleError, match="int64"):
        compiled(module, (4, 4), dtype="int64")


def test_rounding_in_a_deep_network_is_no_mismatch_and_a_wrong_gradient_is(monkeypatch):
    def deep():
        block = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU())
        return with_head(*(copy.deepcopy(block) for _ in range(30)))

    def leaky(site, gradient, *rest, real=RULES["threshold_backward"]):
        return real(site, gradient, *rest) + gradient * 0.01

    assert compiled(deep(), (16, 64), 32)[0].steps
    monkeypatch.setitem(RULES, "threshold_backward", leaky)
    with pytest.raises(CompileError, match="different gradient"):
        compiled(deep(), (16, 64), 32)
