"""Scores a version on the gateway's test set. The scores are reported and steer nothing."""

from pathlib import Path

import numpy as np

from fedling.data.blocks import DataError
from fedling.data.dataset import Dataset, Samples
from fedling.data.stock import Stock
from fedling.plan.format import Plan, Weights
from fedling.plan.predictor import Predictor
from fedling.protocol.messages import Score
from fedling.scoring import score_of


class Evaluator:
    def __init__(self, plan: Plan, stock: Stock, path: Path) -> None:
        self.plan, self.samples = plan, every_sample(stock, plan, path)
        self.skipped = self.samples.data.skipped

    def score(self, weights: Weights) -> Score:
        model, samples = Predictor(self.plan).load(weights), self.samples
        return score_of(model, self.plan, samples, np.arange(len(samples)))


def every_sample(stock: Stock, plan: Plan, path: Path) -> Samples:
    try:
        data = Dataset(stock, plan, all_held=True)
        data.require(data.held)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return data.held
