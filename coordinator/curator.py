"""Privacy for whole devices, kept by the gateway (DP-FedAvg; McMahan et al., 2018).

Each update is clipped and counts alike, and the mean gets noise. The gateway knows who takes part
and anyone may watch, so the accounts claim nothing for sampling.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from coordinator.aggregate import Mix, Noising
from coordinator.history import History
from fedling.machine import Entropy
from fedling.plan.privacy import Privacy
from fedling.privacy.accountant import Bound, cost_of, epsilon_of, noise_within
from fedling.privacy.gaussian import KEY_BYTES

SPENT = "the job's privacy budget is spent; raise privacy.epsilon to go on"


@dataclass(frozen=True)
class Curator:
    privacy: Privacy
    history: History
    entropy: Entropy

    @property
    def bound(self) -> Bound:
        progress = self.history.progress
        return Bound(self.privacy, progress.privacy_spent * cost_of(1), progress.version, SPENT)

    def protect(self, mix: Mix, lengths: dict[str, float], rounds_left: int) -> Mix:
        """Charges the round, with enough noise that the budget lasts. No update then moves the
        mean by more than the `reach`."""
        noise = noise_within([self.bound], 1 + rounds_left)
        spent = self.history.progress.privacy_spent + noise**-2
        self.history.note_privacy(spent, epsilon_of(spent * cost_of(1), self.privacy.delta))
        reach = self.privacy.clip_norm * mix.taper / len(mix.factors)
        factors = {
            name: replace(f, gain=min(f.gain, reach / f.share / lengths[name]))
            if lengths[name]
            else f
            for name, f in mix.factors.items()
        }
        return replace(
            mix, factors=factors, noising=Noising(self.entropy(KEY_BYTES), noise * reach)
        )
