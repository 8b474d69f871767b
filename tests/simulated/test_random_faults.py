"""Seeded storms of faults, then calm. `--seeds 1000` is the long form. Failures name the seed."""

from collections import Counter
from random import Random

import numpy as np
from msgspec.structs import replace

from coordinator.aggregate import Voice, combine, mix_of
from coordinator.job_file import JobFile
from coordinator.optimizer import Optimizer
from fedling.codec.decode import added, decode, model_digest
from fedling.packing import unpack
from fedling.protocol.messages import Update
from fleet_lab.simulation.radio import Chaos

STORM_S = 60
FAULTS = ["power_cut", "link_down", "stall", "full_disk"]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


class Witness:
    """Sees every write that reaches a disk, and nothing of the machines' own bookkeeping."""

    def __init__(self, fleet):
        self.sent, self.acknowledged, self.models = {}, set(), set()
        for name in fleet.names:
            self._watch(name, fleet.nodes[name])

    def _watch(self, name, node):
        commit = node.disk.commit

        def watched(changes):
            before = node.disk.rows.get("outbox")
            try:
                commit(changes)
            finally:
                if outbox := node.disk.rows.get("outbox"):
                    update = unpack(outbox, Update)
                    assert self.sent.setdefault((name, update.round), update) == update
                elif before:
                    self.acknowledged.add((name, unpack(before, Update).round))
            replica = node.driver.machine.holdings.replica
            if replica.weights and any(key.startswith("model/") for key in changes):
                self.models.add((replica.version, model_digest(replica.weights)))

        node.disk.commit = watched


def storm(fleet, rng):
    fleet.chaos = Chaos(*(rng.choice([0, 0.05, 0.25]) for _ in range(3)))
    end_s, everyone = fleet.now_s + STORM_S, [*fleet.names, fleet.coordinator]
    while fleet.now_s < end_s:
        name, roll = rng.choice(everyone), rng.random()
        if roll < 0.2:
            fleet.nodes[name].disk.cut_power = rng.choice(["before", "after"])
        elif roll < 0.4:
            fleet.set_fault(name, rng.choice(FAULTS if name in fleet.names else FAULTS[::3]), True)
        elif roll < 0.45:
            fleet.set_broker_down(True)
        elif roll < 0.5:
            fleet.jump_clock(name, rng.choice([1, 100, 1e6]))
        else:
            heal(fleet, name)
        fleet.run_for(rng.expovariate(1.5))
    fleet.chaos = Chaos()
    for name in everyone:
        fleet.nodes[name].disk.cut_power = None
        heal(fleet, name)


def heal(fleet, name):
    fleet.set_broker_down(False)
    for kind in FAULTS:
        if name in fleet.names or kind != "link_down":
            fleet.set_fault(name, kind, False)


def flat(weights):
    return np.concatenate(list(weights.values()), None)


def expected_change(history, sent, specs, job_in):
    """The sum of every round's step, worked out afresh from what the devices sent."""
    total, optimizer = 0, Optimizer()
    for entry in history:
        updates = {n: sent[n, entry.round - d.staleness] for n, d in entry.devices.items()}
        voices = {n: Voice(u.samples, u.steps, entry.round - u.round) for n, u in updates.items()}
        mix = mix_of(voices, entry.round, job_in(entry.round))
        deltas = ((decode(updates[n].delta, specs), factor) for n, factor in mix.factors.items())
        total = total + np.float64(1) * flat(optimizer.step(combine(deltas, specs), mix))
    return total


def test_nothing_is_lost_or_doubled_and_progress_resumes(simulate, seed):
    rng = Random(seed)
    devices = [
        {"steps_per_s": rng.choice([2, 5, 10]), "link": rng.choice(["wifi", "lte", "radio"])}
        for _ in range(rng.randint(1, 4))
    ]
    schedule, compression = (
        rng.choice(["auto", "sync", "fedbuff"]),
        rng.choice(["auto"] * 3 + ["none"]),
    )
    settings = [
        f"schedule={schedule}",
        f"compression={compression}",
        "rounds=endless",
        "data.test=",
        "defences=none",  # What they leave of an update hangs on the rounds before.
    ]
    fleet = simulate(devices, *settings, seed=seed)
    witness, gateway = Witness(fleet), fleet.nodes[fleet.coordinator]
    specs = gateway.driver.machine.campaign.model.lineage.specs
    first = flat(gateway.driver.machine.campaign.model.lineage.weights)

    storm(fleet, rng)
    before = fleet.summary().devices
    calm = fleet.wait_until(
        lambda now: all(
            now.devices[n].updates_applied > before[n].updates_applied + 1 for n in before
        ),
        timeout_s=110,
    )
    fleet.kill(fleet.coordinator)
    old = fleet.job_file
    fleet.job_file = JobFile(replace(old.job, rounds=calm.rounds + 1), old.path, old.state)
    fleet.exit_when_done = False
    fleet.start(fleet.coordinator)
    summary = fleet.wait_until(lambda now: {d.state for d in now.devices.values()} == {"done"}, 110)

    model = gateway.driver.machine.campaign.model
    applied = Counter(
        (n, e.round - d.staleness) for e in summary.history for n, d in e.devices.items()
    )
    pending = {(name, update.round) for name, update in model.updates.items()}
    assert set(applied.values()) == {1}
    assert not pending & applied.keys()
    assert witness.acknowledged <= applied.keys() | pending
    assert not any(device.updates_refused for device in summary.devices.values())
    exact = flat(added(model.lineage.weights, model._residual))
    jobs = {False: old.job, True: fleet.job_file.job}
    change = expected_change(summary.history, witness.sent, specs, lambda n: jobs[n > calm.rounds])
    np.testing.assert_allclose(exact - first, change, atol=1e-5)
    assert witness.models
    assert all(model.lineage.is_version(*held) for held in witness.models)
    for name in fleet.names:
        replica = fleet.nodes[name].driver.machine.holdings.replica
        assert model_digest(replica.weights) == model_digest(model.lineage.weights)
