"""Times one private step of models in zoo.py: the compiled plan against each mode of Opacus.

    python benchmarks/private_step.py [MODEL ...] [--batch-size 32]

All get the same Poisson batches, and clip, add noise and update. The rest of the method is that of
step.py, on one thread: Opacus's allocator keeps freed memory, and its time is the better of two
memory layouts. Times are means, since batches vary in size.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
import warnings
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from step import KEEP_FREED_MEMORY, LEARNING_RATE, Step, peak_mib, print_row

from fedling.plan.format import Array, Plan, Recipe, Sample, Weights
from fedling.plan.privacy import Privacy

FEDLING, MODES = "Fedling", ("hooks", "ghost", "ew")
LAYOUTS = "contiguous_format", "channels_last"
STEPS_PER_TURN = 10


def private_module(model: str) -> Any:
    from zoo import MODELS

    from fedling.compiler.privacy.layers import replace_batch_norms

    replace_batch_norms(module := MODELS[model].build(), keep_statistics=False)
    for layer in module.modules():
        if hasattr(layer, "inplace"):
            layer.inplace = False  # Opacus's hooks cannot take it.
    return module


def opacus_step(model: str, plan: Plan, mode: str, layout_name: str) -> Step:
    import torch
    from opacus import PrivacyEngine
    from torch.utils.data import DataLoader, TensorDataset

    torch.set_num_threads(1)
    size, layout = plan.recipe.batch_size, getattr(torch, layout_name)
    module, criterion = private_module(model).to(memory_format=layout), torch.nn.CrossEntropyLoss()
    module, optimizer, *rest = PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), LEARNING_RATE),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(torch.zeros(100 * size)), size),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def step(x: Array, y: Array) -> None:
        optimizer.zero_grad(set_to_none=True)
        logits = module(torch.from_numpy(x).contiguous(memory_format=layout))
        criterion(logits, torch.from_numpy(y)).backward()
        optimizer.step()

    return step


def fedling_step(plan: Plan, weights: Weights) -> Step:
    from fedling.plan.trainer import Trainer
    from fedling.privacy.trainer import PrivateTrainer

    (trainer := PrivateTrainer(plan, Trainer(plan, "float32"))).load(weights)
    return lambda x, y: trainer.step(x, y, LEARNING_RATE, np.random.default_rng())


def contend(model: str, plan: Plan, weights: Weights, entry: Any, pipe: Connection) -> None:
    """Answers each turn with its milliseconds a step and its peak memory, or None if it fails."""
    warnings.simplefilter("ignore")
    rng, recipe = np.random.default_rng(0), plan.recipe
    try:
        step = fedling_step(plan, weights) if entry == FEDLING else opacus_step(model, plan, *entry)
        while pipe.recv():
            seconds = 0.0
            for size in rng.poisson(recipe.batch_size, STEPS_PER_TURN):
                x = rng.random((size, *recipe.sample.shape), np.float32)
                y = rng.integers(plan.output_shape[0], size=size)
                started_s = time.process_time()
                step(x, y)
                seconds += time.process_time() - started_s
            pipe.send((1e3 * seconds / STEPS_PER_TURN, peak_mib()))
    except Exception as error:
        print(f"{model}, {entry}: {error!r:.200}", file=sys.stderr)
        pipe.send(None)


def race(model: str, batch_size: int, turns: int) -> dict[str, tuple[float, float]]:
    from zoo import MODELS

    from fedling.compiler.compile import compile_module

    sample = Sample(MODELS[model].shape, "float32")
    recipe = Recipe(sample, "classification", batch_size, "sgd", privacy=Privacy(3))
    compiled = compile_module(private_module(model), recipe)
    layouts, pipes = LAYOUTS[: 1 + (len(sample.shape) == 3)], {}
    context = multiprocessing.get_context("spawn")
    for entry in (FEDLING, *((mode, layout) for mode in MODES for layout in layouts)):
        for variable, size in KEEP_FREED_MEMORY.items():
            os.environ.pop(variable, None)
            os.environ.update({} if entry == FEDLING else {variable: size})
        ours, theirs = context.Pipe()
        context.Process(target=contend, args=(model, *compiled, entry, theirs)).start()
        ours.send(True)
        if ours.recv():  # This turn warms up.
            pipes[entry] = ours
    rounds = [[pipe.send(True) or pipe.recv() for pipe in pipes.values()] for _ in range(turns)]
    best: dict[str, tuple[float, float]] = {}
    for (entry, pipe), own in zip(pipes.items(), zip(*rounds, strict=True), strict=True):
        pipe.send(False)
        name = entry if entry == FEDLING else entry[0]
        result = statistics.mean(ms for ms, _ in own), own[-1][1]
        best[name] = min(result, best.get(name, result))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description="Times one private step against Opacus.")
    parser.add_argument("models", nargs="*", default=["reference"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    titles = [f"Opacus {mode}" for mode in MODES]
    print_row("Model", *titles, FEDLING, "Against the fastest", "Peak MiB, Fedling / that one")
    print_row(*["---"] * (4 + len(MODES)))
    for model in options.models:
        results = race(model, options.batch_size, options.turns)
        times = [f"{results[n][0]:.1f}" if n in results else "fails" for n in (*MODES, FEDLING)]
        (our_ms, our_mib), (their_ms, their_mib) = results.pop(FEDLING), min(results.values())
        print_row(model, *times, f"{their_ms / our_ms:.2f}x", f"{our_mib:.0f} / {their_mib:.0f}")


if __name__ == "__main__":
    main()
