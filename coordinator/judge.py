"""Joins the devices' scores on their held-out data, and keeps the best version."""

from msgspec import Struct

from coordinator.device import Device
from coordinator.history import History
from coordinator.job import Job
from coordinator.lineage import Lineage
from coordinator.sweeps import Sweeps
from fedling.machine import Effects, Saved
from fedling.metrics import badness, joined, threshold_of
from fedling.packing import pack, unpack
from fedling.protocol.messages import Profile, Score

BEST_KEY = "best"


class Standing(Struct, frozen=True):
    version: int = 0
    scores: dict[str, Score] = {}
    threshold: float | None = None


class Judge:
    def __init__(
        self,
        job: Job,
        devices: dict[str, Device],
        lineage: Lineage,
        history: History,
        saved: Saved,
        effects: Effects,
    ) -> None:
        self._job, self._devices, self._lineage = job, devices, lineage
        self._history, self._effects = history, effects
        self._best = unpack(saved.get(BEST_KEY, pack({})), Standing)
        self.has_news, self._sweeps = True, Sweeps(effects)

    def hear(self, device: Device, profile: Profile) -> None:
        """A device's scores of the job's last version, which no update will carry."""
        record, score = device.record, profile.score
        if score and self._lineage.is_newest(score.version) and score != record.score:
            record.score, record.personal, self.has_news = score, profile.personal, True
            device.save()

    def has_scored(self, device: Device) -> bool:
        score = device.record.score
        return score is not None and self._lineage.is_newest(score.version)

    def review_last_version(self, now_s: float) -> bool:
        """Returns whether it did."""
        if due := self.has_news and self._sweeps.is_due(len(self._devices), now_s):
            self.has_news = False
            self._review()
        return due

    def close_version(self) -> None:
        """The round that began from it is closing, so no more of its scores will count."""
        if best := self._review():
            if best is not self._best:
                self._best, self._effects.save[BEST_KEY] = best, pack(best)
                self._lineage.keep()
            self._history.note_stale_rounds(self._lineage.version - best.version)

    def _review(self) -> Standing | None:
        """Returns the best version, unless the newest has no scores."""
        heeded = (d for d in self._devices.values() if d.record.conduct.is_heeded)
        scored = filter(self.has_scored, heeded)
        scores = {
            d.name: d.record.score for d in scored if d.record.score and d.record.score.samples
        }
        if not scores:
            return None
        total, anomaly = joined(scores.values()), self._job.task == "anomaly"
        threshold = threshold_of(total, self._job.false_alarms) if anomaly else None
        newest = Standing(self._lineage.version, scores, threshold)
        best = newest if self._beats_the_best(newest) else self._best
        self._history.on_scored(newest.version, total, threshold, best.version)
        return best

    def _beats_the_best(self, newest: Standing) -> bool:
        """On the devices that scored both on the same samples, so that it cannot win by who was
        absent, or lose to an easier day. Once all their samples have changed, it begins anew."""
        new, old = newest.scores, self._best.scores
        both = new.keys() & old.keys()
        alike = {name for name in both if new[name].mark == old[name].mark}

        def rating(scores: dict[str, Score]) -> tuple[float, ...]:
            return badness(self._job.task, joined([scores[name] for name in alike or scores]))

        return not old or bool(both and not alike) or rating(new) < rating(old)
