"""Compares the methods of private fine-tuning on SST-2, with all the data on one device.

    python benchmarks/private_text.py TEXT [--jobs N] [--epochs N] [--methods NAME ...]

TEXT is a folder in which models/sst2/write_data.py has run. The top three layers and the head
learn, by Adam on Poisson batches. For each method and budget, every one of the same four learning
rates is tried once, and the best on the dev set is then run with three new seeds and scored on the
test set. The tuning is not charged to the budget. With a GPU, the torch engine takes the steps.
Each finished run is kept in TEXT, so the grid carries on where it was stopped.
"""

import argparse
import json
import multiprocessing
import statistics
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from step import print_row

from edge_agent.features import FeatureCache
from fedling.compiler.compile import compile_module
from fedling.compiler.fine_tuning import prepare_fine_tuning
from fedling.compiler.loading import load_module
from fedling.compiler.pretrained import load_pretrained
from fedling.compiler.torch_trainer import TorchTrainer
from fedling.compiler.verify import current_weights
from fedling.plan.format import FineTuning, Plan, Recipe, Sample
from fedling.plan.privacy import Budget, Privacy
from fedling.plan.trainer import Guidance, Trainer
from fedling.privacy.accountant import Bound, noise_within
from fedling.privacy.randomness import poisson_sample
from fedling.privacy.trainer import PrivateTrainer
from fedling.shipped import MODELS

BATCH_SIZE, RANK, SPARSITY, TOKENS = 512, 8, 0.5, 48
EPSILONS, RATES, SEEDS = (3, 8), (3e-4, 1e-3, 3e-3, 1e-2), (1, 2, 3)

TOP = ("encoder.layer.[345]",)
WHOLE, ADAPTED = FineTuning(("head", *TOP), (), RANK), FineTuning(("head",), TOP, RANK)
METHODS = {
    "DP-SGD": (WHOLE, 0, 0),
    "Sparse only": (WHOLE, 0, SPARSITY),
    "RGP": (WHOLE, RANK, 0),
    "LSG on RGP": (WHOLE, RANK, SPARSITY),
    "LoRA": (ADAPTED, 0, 0),
    "LSG on LoRA": (ADAPTED, 0, SPARSITY),
}


class Run(NamedTuple):
    method: str
    epsilon: float
    rate: float
    seed: int


def module_of(folder: Path, method: str, seed: int) -> torch.nn.Module:
    module = load_module(MODELS / "sst2/model.py", "build", seed)
    load_pretrained(module, folder / "encoder.safetensors", ["head"])
    prepare_fine_tuning(module, METHODS[method][0])
    return module


@cache
def plan_of(folder: Path, method: str) -> Plan:
    tuning, rank, sparsity = METHODS[method]
    options = {"fine_tuning": tuning, "privacy": Privacy(1, rank=rank, sparsity=sparsity)}
    recipe = Recipe(Sample((TOKENS,), "int64"), "classification", BATCH_SIZE, "adam", **options)
    return compile_module(module_of(folder, method, 0), recipe)[0]


def accuracies(folder: Path, epochs: int, run: Run) -> tuple[Run, float, float]:
    """On the dev set and on the test set."""
    torch.set_num_threads(1)
    plan, module = plan_of(folder, run.method), module_of(folder, run.method, run.seed)
    weights, device = current_weights(module), "cuda" if torch.cuda.is_available() else "cpu"
    engine = TorchTrainer(plan, module.to(device), None)
    trainer = PrivateTrainer(plan, engine if device == "cuda" else Trainer(plan, "float32"))
    x, y = np.load(folder / "train.npz").values()
    x, rate, steps = x.astype(np.int64), BATCH_SIZE / len(x), epochs * len(x) // BATCH_SIZE
    noise = noise_within([Bound(Budget(run.epsilon))], steps, rate)
    trainer.load(weights, None, Guidance(weights, noise=noise))
    features, rng = FeatureCache(len(x), 2000), np.random.default_rng()
    for step in range(steps):
        rows = poisson_sample(len(x), rate)
        known, _ = features.get(rows, x[rows], trainer)
        trainer.step(x[rows], y[rows], run.rate * min(2 - 2 * step / steps, 1), rng, known)
    engine.load(weights | trainer.weights())
    dev, test = (accuracy(module, folder / f"{split}.npz", device) for split in ("dev", "test"))
    return run, dev, test


@torch.no_grad()
def accuracy(module: torch.nn.Module, file: Path, device: str) -> float:
    x, y = (torch.tensor(array, device=device).long() for array in np.load(file).values())
    said = torch.cat([module.eval()(rows).argmax(1) for rows in x.split(128)])
    return float((said == y).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares private fine-tuning methods on SST-2.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    options = parser.parse_args()
    cells = list(product(options.methods, EPSILONS))
    log = options.folder / f"runs-{options.epochs}.jsonl"
    lines = log.read_text().splitlines() if log.exists() else []
    done = {Run(*row[:4]): row[4:] for row in map(json.loads, lines)}
    train = partial(accuracies, options.folder, options.epochs)
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool, log.open("a") as file:

        def finish(runs: list[Run]) -> None:
            for run, *scores in pool.imap_unordered(train, [r for r in runs if r not in done]):
                done[run] = scores
                print(json.dumps([*run, *scores]), file=file, flush=True)

        finish(trials := [Run(*cell, rate, 0) for cell in cells for rate in RATES])
        best = [max((r for r in trials if r[:2] == c), key=lambda r: done[r][0]) for c in cells]
        finish([run._replace(seed=seed) for run in best for seed in SEEDS])
    print_row("Method", "Epsilon", "Learning rate", "Test accuracy, %", "By seed")
    print_row(*["---"] * 5)
    for run in best:
        each = [100 * done[run._replace(seed=seed)][1] for seed in SEEDS]
        print_row(*run[:3], f"{statistics.mean(each):.1f}", ", ".join(f"{a:.1f}" for a in each))


if __name__ == "__main__":
    main()
