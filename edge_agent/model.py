"""The fleet's newest model, for an application on the device."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path

from numpy.typing import ArrayLike

from edge_agent.holdings import PLAN_KEY, THRESHOLD_KEY, saved_threshold
from edge_agent.home import Home
from edge_agent.own_model import OWN_KEY, OwnModel
from edge_agent.published import FLEET_KEY, SERVICE_COPY, model_rows, stamp
from edge_agent.replica import MODEL_PREFIX, Replica
from fedling.data.spec import listed
from fedling.errors import FedlingError
from fedling.inference import Inference, Prediction
from fedling.machine import Effects, Saved, rows_under
from fedling.plan.predictor import Predictor
from fedling.plan.runtime import Resources
from fedling.protocol.signed_plan import open_plan

NO_MODEL = "this device has no trained model yet: let `fedling-agent run` take part in a round"


class Model:
    """Each call uses one whole version: the newest that the agent has saved. Threads may share it.

    While the agent holds no trained model, as when a new job begins, the last one stays in use.
    """

    def __init__(self, state: str | PathLike[str] | None = None, threads: int = 1) -> None:
        usual = SERVICE_COPY if SERVICE_COPY.is_file() else Home.default().folder
        self._place, self._resources = Path(state) if state else usual, Resources(threads)
        self._swapping, self._stamp = threading.Lock(), stamp(self._place)
        self._rows: Saved = {}
        self._inference = self._load()

    @property
    def version(self) -> int:
        return self._newest().version

    @property
    def is_personal(self) -> bool:
        """Whether the device's own model is in use, having done better on its held-out data."""
        return self._newest().is_personal

    @property
    def classes(self) -> tuple[str, ...]:
        return self._newest().plan.schema.classes

    @property
    def features(self) -> tuple[int | str, ...]:
        """A table's columns, in the order in which `predict` takes them."""
        return listed(self._newest().plan.schema.spec.features)

    def predict(self, sample: ArrayLike) -> Prediction:
        """Of one sample, in its raw units."""
        return self._newest().of_sample(sample)

    def predict_files(
        self, path: str | PathLike[str], skipped: Counter[str] | None = None
    ) -> Iterator[Prediction]:
        """Of each sample in a file or folder. What is left out is counted in `skipped`."""
        return self._newest().of_files(Path(path), Counter() if skipped is None else skipped)

    def _newest(self) -> Inference:
        """One thread loads a new version, while the others go on with the old."""
        if self._swapping.acquire(blocking=False):
            try:
                with suppress(FedlingError, OSError):
                    if (now := stamp(self._place)) != self._stamp:
                        self._inference, self._stamp = self._load(), now
            finally:
                self._swapping.release()
        return self._inference

    def _load(self) -> Inference:
        if (rows := model_rows(self._place)) == self._rows:
            return self._inference
        # If the agent has only added versions, only those are decoded.
        known = {k: v for k, v in self._rows.items() if k not in (THRESHOLD_KEY, OWN_KEY)}
        self._rows = {}
        if PLAN_KEY not in rows:
            raise FedlingError(NO_MODEL)
        if not (known and known.items() <= rows.items()):
            known, self._plan = {}, open_plan(rows[PLAN_KEY], rows[FLEET_KEY])
            self._replica = Replica(self._plan.tensors, {}, Effects())
        added = {key: row for key, row in rows.items() if key not in known}
        self._replica.replay(rows_under(added, MODEL_PREFIX).values())
        if not self._replica.version:
            raise FedlingError(NO_MODEL)
        own = OwnModel.saved_in(rows).under(self._plan)
        weights = self._replica.weights | (own.tensors if own.is_better else {})
        run = Predictor(self._plan, self._resources).load(weights)
        self._rows = rows
        return Inference(
            self._plan, self._replica.version, run, saved_threshold(rows), own.is_better
        )
