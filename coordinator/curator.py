"""Privacy for whole devices, kept by the gateway (DP-FedAvg; McMahan et al., 2018).

Each update is clipped and counts alike, and the mean gets noise. The gateway knows who takes part
and anyone may watch, so the accounts claim nothing for sampling.
"""

from msgspec.structs import replace

from coordinator.aggregate import Mix, Noising
from coordinator.job import Job, JobPrivacy
from fedling.machine import Entropy
from fedling.privacy.accountant import Bound, cost_of, epsilon_of, noise_within
from fedling.privacy.randomness import KEY_BYTES

SPENT = "the job's privacy budget is spent; raise privacy.epsilon to go on"


class Curator:
    """What has been `spent` is the sum, over rounds, of one over the noise's square."""

    def __init__(self, job: Job, privacy: JobPrivacy, entropy: Entropy) -> None:
        self._job, self._privacy, self._entropy = job, privacy, entropy

    @classmethod
    def of(cls, job: Job, entropy: Entropy) -> "Curator | None":
        by_device = job.privacy and job.privacy.level == "device"
        return cls(job, job.privacy, entropy) if job.privacy and by_device else None

    def epsilon(self, spent: float) -> float:
        return epsilon_of(spent * cost_of(1), self._privacy.delta)

    def check(self, spent: float) -> None:
        self._bound(spent).check_not_spent()

    def noise(self, spent: float, number: int) -> float:
        """For this round and each that follows it."""
        return noise_within([self._bound(spent)], 1 + self._job.rounds_after(number))

    def protect(self, mix: Mix, lengths: dict[str, float], noise: float) -> Mix:
        """No update moves the mean by more than the `bound`."""
        bound = self._privacy.clip_norm * mix.taper / len(mix.factors)
        factors = {
            name: replace(f, gain=min(f.gain, bound / (f.share * lengths[name] or bound / f.gain)))
            for name, f in mix.factors.items()
        }
        noising = Noising(self._entropy(KEY_BYTES), noise * bound)
        return replace(mix, factors=factors, noising=noising)

    def _bound(self, spent: float) -> Bound:
        return Bound(self._privacy, spent * cost_of(1), SPENT)
