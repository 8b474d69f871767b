"""Test accuracy after training in int8 and in float32, from the same weights and batches.

    python benchmarks/int8_accuracy.py fashion DATA    # the reference CNN
    python benchmarks/int8_accuracy.py cifar DATA      # ResNet-8

DATA is a folder with train.npz and test.npz. One trainer sees all the data, so that no codec or
schedule blurs the difference, and the rate falls to zero, so that the last batch does not.
"""

import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import click
import numpy as np

from edge_agent.training import batches
from fedling.compiler.compile import compile_module
from fedling.compiler.loading import load_module
from fedling.plan.format import Precision, Recipe, Sample
from fedling.plan.predictor import Predictor
from fedling.plan.trainer import Trainer
from fedling.shipped import MODELS

BATCH_SIZE, SEEDS = 32, 3
JOBS = {
    "fashion": (MODELS / "fashion_mnist/model.py", "build", 0.1),
    "cifar": (Path(__file__).with_name("zoo.py"), "resnet8", 0.2),
}


def accuracy(job: str, data: Path, epochs: int, seed: int, precision: Precision) -> float:
    train, test = (dict(np.load(data / f"{part}.npz")) for part in ("train", "test"))
    (file, function, peak_rate), steps = JOBS[job], epochs * (len(train["y"]) // BATCH_SIZE)
    recipe = Recipe(Sample(train["x"].shape[1:], "float32"), "classification", BATCH_SIZE, "sgd")
    plan, weights = compile_module(load_module(file, function, seed), recipe)
    trainer, rng = Trainer(plan, precision), np.random.default_rng(seed)
    trainer.load(weights)
    for step, rows in enumerate(islice(batches(len(train["y"]), BATCH_SIZE, seed, 0), steps)):
        rate = peak_rate * (1 + math.cos(math.pi * step / steps)) / 2
        trainer.step(train["x"][rows] / np.float32(255), train["y"][rows], rate, rng)
    outputs = Predictor(plan).outputs(weights | trainer.weights(), test["x"] / np.float32(255))
    score = float((outputs.argmax(1) == test["y"]).mean())
    print(f"seed {seed}, {precision}: {score:.2%}", flush=True)
    return score


@click.command()
@click.argument("job", type=click.Choice(list(JOBS)))
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--epochs", default=2)
def main(job: str, data: Path, epochs: int) -> None:
    with ProcessPoolExecutor() as pool:
        run = partial(pool.submit, accuracy, job, data, epochs)
        runs = [[run(seed, kind) for seed in range(SEEDS)] for kind in ("float32", "int8")]
    float32, int8 = (statistics.mean(future.result() for future in seeds) for seeds in runs)
    print(f"mean: int8 {int8:.2%}, float32 {float32:.2%}, {100 * (int8 - float32):+.2f} points")


if __name__ == "__main__":
    main()
