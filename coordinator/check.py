"""`fedling check`: the whole path from a data file to an update, on the gateway alone."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.filesize import decimal
from rich.table import Table

from coordinator.budget import MESSAGE_BYTES, delta_limit_bytes
from coordinator.editions import Economize, Economized, Setup
from coordinator.job import Job
from coordinator.job_file import JobFile
from coordinator.lineage import Lineage
from coordinator.preparation import Prepare
from coordinator.records import SETUP_KEY
from coordinator.workshop import Workshop
from fedling.board_files import GENERIC, shipped_boards
from fedling.boards import modelled_step_s
from fedling.codec.encode import encode
from fedling.data.census import public_sample, take_census
from fedling.data.dataset import Dataset
from fedling.data.lessons import Lessons
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.data.spec import counted, listed
from fedling.errors import FedlingError
from fedling.machine import Effects
from fedling.packing import unpack
from fedling.plan.format import Plan, Weights
from fedling.plan.memory import (
    READER_MIB,
    board_limit_mib,
    modelled_room_mib,
    need_mib,
    rounded_room_mib,
)
from fedling.plan.predictor import Predictor
from fedling.plan.trainer import Guidance, Trainer
from fedling.privacy.accountant import Bound, noise_within
from fedling.privacy.trainer import suited_to
from fedling.protocol.messages import Census, Choice
from fedling.protocol.plausibility import check_plausible
from fedling.protocol.signed_plan import open_plan, verifying_key
from fedling.scoring import score_of

TRIAL_S = 5.0
_KEY = bytes(32)


def check_job(job_file: JobFile, path: Path | None) -> Iterator[str | Table]:
    """It leaves the job's state alone."""
    job, workshop = job_file.job, Workshop(job_file, _KEY, os.urandom)
    if (path := path or job_file.test) is None:
        workshop.check_model_file()
        raise FedlingError("the model is compiled for a sample's shape, so give --data PATH")
    stock = stock_of(Source(path), job.spec)
    census = Census() if job.privacy else take_census(stock, b"")
    sample = public_sample(job.spec, stock) if job.privacy else stock.sample
    rows = workshop.prepare_for(Prepare(sample, census.columns, [census]))
    setup = unpack(rows[SETUP_KEY], Setup)
    plan, lineage = setup.plan, Lineage(setup.plan.tensors, rows, Effects())
    if plan.data_sample.shape != stock.sample.shape or job.privacy:
        stock = stock_of(Source(path), plan.schema.spec)
    data = Dataset(stock, plan)
    data.require(data.train)
    yield from _describe(data)

    noise = _noise_of(job, len(data.train))
    if privacy := job.sample_privacy:
        adder = f"a device with {len(data.train):,} samples"
        yield f"privacy   for {privacy}, {adder} adds noise of {noise:.3g} clipping norms a step"
    elif privacy := job.device_privacy:
        norms = noise_within([Bound(privacy)], 1 + job.rounds_after(1))
        added = f"noise of {norms:.3g} clipping norms to the sum of a round's updates"
        yield f"privacy   for {privacy}, the gateway adds {added}"
    steps, step_s, losses, delta = _trial(job, data, lineage.weights, noise)
    pace = f"{steps} step{'s' * (steps > 1)} of {1000 * step_s:.1f} ms on one core here"
    yield f"trial     {pace}; the loss went from {losses}"
    update, _ = encode(delta, plan.tensors, delta_limit_bytes(job, plan.tensors))
    first = lineage.route_from(b"")
    first_bytes, round_bytes = (
        len(setup.signed_plan) + (first.size if first else 0),
        2 * (len(update) + MESSAGE_BYTES),
    )
    whole = (
        f"; {decimal(first_bytes + job.rounds * round_bytes)} in all"
        if isinstance(job.rounds, int)
        else ""
    )
    each = f"about {decimal(round_bytes)} a round, up plus down"
    yield f"traffic   {decimal(first_bytes)} at first, and {each}{whole}"
    yield ""
    yield _boards(job, workshop, setup, round_bytes)
    yield "* modelled from the board's profile, for all of local_steps and without the link"


def _describe(data: Dataset) -> Iterator[str]:
    plan, schema = data.plan, data.plan.schema
    yield f"data      {len(data.train):,} samples to train on, and {len(data.held):,} held out"
    if data.skipped:
        yield f"skipped   {counted(data.skipped)}"
    for title, names in (("features", listed(schema.spec.features)), ("classes", schema.classes)):
        if names:
            shown = ", ".join(map(str, names[:30])) + ", ..." * (len(names) > 30)
            yield f"{title:10}{len(names)}: {shown}"
    sample, size = plan.recipe.sample, sum(spec.size_bytes for spec in plan.tensors)
    yield f"shapes    {sample.dtype} {sample.shape} in, {plan.output_shape} out"
    trained = sum(math.prod(spec.shape) for spec in plan.tensors if spec.role == "weight")
    yield f"model     {trained:,} parameters to train, {decimal(size)} in all"


def _noise_of(job: Job, samples: int) -> float:
    if not (privacy := job.sample_privacy):
        return 0.0
    steps = job.training.local_steps * (1 + job.rounds_after(1))
    return noise_within([Bound(privacy)], steps, min(job.training.batch_size / samples, 1))


def _trial(
    job: Job, data: Dataset, weights: Weights, noise: float
) -> tuple[int, float, str, Weights]:
    """One round's training, or as much as is quick."""
    plan, rng, losses = data.plan, np.random.default_rng(0), list[float]()
    trainer, lessons = suited_to(plan, Trainer(plan, max(plan.steps))), Lessons(data)
    trainer.load(weights, None, Guidance(weights, plan.remedies.proximal, lessons.offsets, noise))
    began_s = time.process_time()
    while len(losses) < job.training.local_steps and time.process_time() < began_s + TRIAL_S:
        x, y = lessons.batch(rng.integers(len(data.train), size=plan.recipe.batch_size), rng)
        losses.append(trainer.step(x, y, job.learning_rate(1), rng))
    step_s = (time.process_time() - began_s) / len(losses)
    with np.errstate(all="ignore"):
        delta = {name: np.asarray(now - weights[name]) for name, now in trainer.weights().items()}
    check_plausible(delta, sum(losses), plan.tensors)
    ends = losses[0], float(np.mean(losses[-5:]))
    if plan.recipe.privacy:  # Its steps tell no loss.
        ends = _loss(data, weights), _loss(data, weights | trainer.weights())
    return len(losses), step_s, f"{ends[0]:.4g} to {ends[1]:.4g}", delta


def _loss(data: Dataset, weights: Weights) -> float:
    count = min(len(data.train), data.plan.scored_samples)
    score = score_of(Predictor(data.plan).load(weights), data.plan, data.train, np.arange(count))
    return score.sums[0] / score.samples if score.samples else math.nan


def _boards(job: Job, workshop: Workshop, setup: Setup, round_bytes: int) -> Table:
    table = Table("board", box=None, pad_edge=False)
    for title in ("needs MiB", "has MiB", "round s*", "round bytes"):
        table.add_column(title, justify="right")
    table.add_column("")
    for board in sorted(shipped_boards(), key=lambda board: board.train_gflops):
        if board.name == GENERIC:
            continue
        room_mib = (
            modelled_room_mib(board_limit_mib(board.memory_mib)) - READER_MIB[job.data.format]
        )
        result = workshop.perform(Economize(setup, room_mib := rounded_room_mib(room_mib)))
        assert isinstance(result, Economized)
        plan = (
            open_plan(result.edition.signed_plan, verifying_key(_KEY))
            if result.edition
            else setup.plan
        )
        models = 1 + (plan.remedies.personal_pull is not None)
        round_s = (
            models
            * job.training.local_steps
            * modelled_step_s(plan.uncached_step_flops, board.train_gflops)
        )
        fits = need_mib(plan) <= room_mib
        cells = (
            (f"{round_s:.3g}", decimal(round_bytes), _remark(plan))
            if fits
            else ("", "", "does not fit")
        )
        table.add_row(board.name, f"{need_mib(plan):,}", f"{room_mib:,}", *cells)
    return table


def _remark(plan: Plan) -> str:
    return Choice(part_size=plan.economy.part_size, frozen_layers=plan.held_layers).economy
