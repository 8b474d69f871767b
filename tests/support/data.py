"""Small files of each format, and plans to read them for."""

import numpy as np
import soundfile
from msgspec.structs import replace
from PIL import Image

from coordinator.agreement import agreed
from coordinator.job import Data, Job
from fedling.data.census import take_census
from fedling.data.dataset import Dataset
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.plan.format import Plan, Recipe

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
TONES_HZ = {"low": 300, "mid": 900, "high": 2500}


def job_of(task="classification", **data):
    return Job("model.py", 1, task, Data(**data))


def plan_for(stock, job, outputs=None):
    census = take_census(stock, b"")
    schema = agreed(job, stock.sample, census.columns, [census])
    shape = stock.sample.shape if job.task == "anomaly" else (outputs or schema.outputs or 3,)
    recipe = Recipe(stock.sample, job.task, 4, "sgd")
    return Plan(recipe, (), shape, 1, {}, b"", schema=replace(schema, spec=stock.spec))


def dataset(path, task="classification", outputs=None, **data):
    stock = stock_of(Source(path), (job := job_of(task, **data)).spec)
    return Dataset(stock, plan_for(stock, job, outputs))


def everything(samples):
    return samples[np.arange(len(samples))]


def write_photos(folder, classes, count=20, seed=0):
    rng = np.random.default_rng(seed)
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            size = *rng.integers(20, 90, 2), 3
            pixels = (COLOURS[name.lower()] + rng.normal(0, 20, size)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(
                folder / name / f"{seed}-{index}.{'png' if index % 2 else 'JPG'}"
            )
    return folder


def tone(hz, rate, seconds=0.4):
    time_s = np.arange(round(rate * seconds)) / rate
    return 0.3 * np.sin(2 * np.pi * hz * time_s) * np.hanning(len(time_s))


def write_tones(folder, rate, count=12):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(rate)
    for name, hz in TONES_HZ.items():
        for index in range(count):
            wave = tone(hz * rng.uniform(0.9, 1.1), rate, rng.uniform(0.3, 0.7))
            soundfile.write(folder / f"{name}_take{index}.wav", wave, rate)
    return folder


def write_log(file, columns, separator=","):
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [columns, *zip(*columns.values(), strict=True)]
    file.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return file
