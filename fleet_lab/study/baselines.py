"""The ways to a model that are not federated. They take the job's settings and as many steps."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from coordinator.aggregate import taper_of
from coordinator.editions import Setup
from coordinator.lineage import Lineage
from coordinator.preparation import Prepare
from coordinator.records import SETUP_KEY
from coordinator.workshop import Workshop
from edge_agent.training import batches
from fedling.data.augment import varied
from fedling.data.census import take_census
from fedling.data.dataset import Dataset, Samples
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.machine import Effects
from fedling.metrics import metrics_of
from fedling.packing import unpack
from fedling.plan.format import Array, Weights
from fedling.plan.predictor import Predictor
from fedling.plan.trainer import Trainer
from fedling.scoring import batches_of, log_chances, score_of
from fleet_lab.scenario import Scenario
from fleet_lab.study.cells import Method, Outcome
from fleet_lab.study.costs import Costs

FETCHED_VALUES = 2**22


class Baselines:
    def __init__(self, scenario: Scenario) -> None:
        job_file = scenario.job_file()
        job = self._job = job_file.job
        sources = [Source(path) for path in scenario.data.values()]
        stocks = [stock_of(source, job.spec) for source in sources]
        censuses, sample = [take_census(stock, b"") for stock in stocks], stocks[0].sample
        workshop = Workshop(job_file, bytes(32), bytes)
        rows = workshop.prepare_for(Prepare(sample, censuses[0].columns, censuses))
        self.setup = unpack(rows[SETUP_KEY], Setup)
        plan = self._plan = self.setup.plan
        self._test = workshop.evaluator(plan).samples
        self._first = Lineage(plan.tensors, rows, Effects()).weights
        if job.data.format != "arrays":
            stocks = [stock_of(source, plan.schema.spec) for source in sources]
        self._shards = [Dataset(stock, plan).train for stock in stocks]
        self._trainer, self._costs = Trainer(plan, max(plan.steps)), Costs(scenario, plan)
        self._rounds = int(job.rounds)
        self._steps = (
            self._rounds * job.training.local_steps * min(len(stocks), job.devices_per_round)
        )

    def pooled(self) -> dict[Method, Outcome]:
        metrics = self._metrics(self._outputs(self._train(self._shards, self._steps)))
        return {"pooled": Outcome(metrics, *self._costs.pooled(self._steps))}

    @np.errstate(all="ignore")
    def alone(self) -> dict[Method, Outcome]:
        """Each model is folded in as it is trained, so memory does not grow with the fleet."""
        shards = [shard for shard in self._shards if shard]
        steps, total = max(self._steps // len(self._shards), 1), sum(map(len, shards))
        classifies = self._job.task == "classification"
        scores, votes, merged = [], np.zeros(()), dict[str, Array]()
        for shard in shards:
            outputs = self._outputs(weights := self._train([shard], steps))
            scores.append(self._metrics(outputs))
            share = len(shard) / total
            if classifies:
                outputs = np.exp(log_chances(outputs))
            votes = votes + share * outputs
            merged = {n: merged.get(n, 0) + share * tensor for n, tensor in weights.items()}
        merged = {name: np.asarray(t, self._first[name].dtype) for name, t in merged.items()}
        local = {name: float(np.mean([s.get(name, np.nan) for s in scores])) for name in scores[0]}
        voted = self._metrics(np.log(votes + 1e-30) if classifies else votes)
        costs = partial(self._costs.alone, steps)
        return {
            "local": Outcome({n: v for n, v in local.items() if np.isfinite(v)}, *costs(0, 0)),
            "merged": Outcome(self._metrics(self._outputs(merged)), *costs(1, 1)),
            "ensemble": Outcome(voted, *costs(1, len(shards) - 1)),
        }

    def _train(self, shards: list[Samples], steps: int) -> Weights:
        """Its rate follows that of the job's rounds, with their taper."""
        job, plan, rng = self._job, self._plan, np.random.default_rng(self._job.seed)
        self._trainer.load(self._first)
        for step, (x, y) in enumerate(islice(self._batches(shards, steps), steps)):
            number = 1 + step * self._rounds // steps
            rate = job.learning_rate(number) * taper_of(number, job)
            self._trainer.step(*varied(x, y, plan, rng), rate, rng)
        return self._trainer.weights()

    def _batches(self, shards: list[Samples], steps: int) -> Iterator[tuple[Array, Array]]:
        """Of the shards as one set. Many are fetched together, since each shard costs a call."""
        recipe, starts = self._plan.recipe, np.cumsum([0, *map(len, shards)])
        order = batches(starts[-1], recipe.batch_size, self._job.seed, 0)
        count = max(FETCHED_VALUES // (recipe.batch_size * int(np.prod(recipe.sample.shape))), 1)
        while True:
            wanted = np.stack(list(islice(order, min(count, steps))))
            rows, places = np.unique(wanted, return_inverse=True)
            owned = zip(
                shards, np.split(rows, rows.searchsorted(starts[1:-1])), starts, strict=False
            )
            parts = [shard[own - start] for shard, own, start in owned if len(own)]
            x, y = np.concatenate([p.x for p in parts]), np.concatenate([p.y for p in parts])
            yield from ((x[batch], y[batch]) for batch in places.reshape(wanted.shape))

    def _outputs(self, weights: Weights) -> Array:
        model, positions = (
            Predictor(self._plan).load(self._first | weights),
            np.arange(len(self._test)),
        )
        return np.concatenate([model(b.x) for b in batches_of(self._plan, self._test, positions)])

    def _metrics(self, outputs: Array) -> dict[str, float]:
        rows = iter(outputs)
        score = score_of(
            lambda x: np.stack(list(islice(rows, len(x)))),
            self._plan,
            self._test,
            np.arange(len(outputs)),
        )
        return metrics_of(self._job.task, score)
