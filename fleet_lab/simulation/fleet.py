"""A whole fleet in one process, reproducible from the job's seed."""

import os
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from coordinator import workshop as gateway
from coordinator.export import last_model
from coordinator.figures import Summary
from coordinator.fleet import Fleet as Members
from coordinator.fleet import Registry
from coordinator.machine import CoordinatorMachine
from coordinator.records import MODELLED_KEY, progress_in
from coordinator.summary import STATE_PREFIXES, summarize
from edge_agent.discretion import Discretion
from edge_agent.engine import Engine
from edge_agent.guest import HOLD_S, Guest, Manners
from edge_agent.machine import AgentMachine
from edge_agent.memory import limit_mib
from edge_agent.meter import Meter, Reading
from edge_agent.sensors.health import HealthSensors
from edge_agent.workshop import Workshop
from fedling.data.shelf import Shelf
from fedling.data.sources import Source
from fedling.errors import FedlingError
from fedling.machine import Datagram, Event, Saved, Work
from fedling.plan.memory import modelled_room_mib
from fedling.privacy.ledger import Ledger
from fedling.protocol.messages import Profile
from fedling.protocol.session import KEY_BYTES
from fedling.protocol.topics import COORDINATOR
from fedling.store import Store
from fedling.transport.access import Access
from fleet_lab.fleet import Fleet
from fleet_lab.fleet_file import DeviceSpec, Link
from fleet_lab.pace import ModelledPace
from fleet_lab.scenario import Scenario
from fleet_lab.sensors import AILMENTS, build_tree, set_ailment
from fleet_lab.simulation.clock import Clock
from fleet_lab.simulation.node import Node, Program
from fleet_lab.simulation.radio import Chaos, Radio

DEVICES_PER_PAUSE = 10
"""A summary costs more the larger the fleet, so within a round it is made that much less often."""


class _SharedEngine(Engine):
    def release(self) -> None:
        """The next device is about to need the same trainer."""


class SimulatedFleet(Fleet):
    """Training and the links take modelled time; coding and the gateway's work take none."""

    tick_s = 0.25
    timeout_s = 3600.0
    exit_when_done = True

    def __init__(self, scenario: Scenario, compiled: Saved | None = None) -> None:
        """`compiled` is that attribute of an earlier fleet with the same model, to save time."""
        if len(scenario.emulated) < len(scenario.devices):
            raise FedlingError("real devices cannot join a simulated run; leave out --simulate")
        # Timing the variants would tie the result to this machine's load.
        job = scenario.job_file().job
        timed = job.training.precision == "auto" and not job.sample_privacy
        super().__init__(scenario, scenario.job_file(*["training.precision=int8"] * timed))
        self.clock, self.chaos, self._rng = Clock(), Chaos(), Random(self.job_file.job.seed)
        keys = {name: self._rng.randbytes(KEY_BYTES) for name in self.names}
        self._members, self._engine = Members(bytes(KEY_BYTES), keys), _SharedEngine()
        self._gateway = gateway.Workshop(
            self.job_file, self._members.signing_key, self._rng.randbytes
        )
        sample = self._gateway.test_sample
        self.compiled = compiled or (self._gateway.prepare(sample) if sample else {})
        self.nodes: dict[str, Node] = {}
        self.radios: dict[str, Radio] = {}
        self._guests = {
            device.name: Guest(device.profile, Manners()) for device in scenario.devices
        }
        self._add(COORDINATOR, None)
        self.nodes[COORDINATOR].disk.rows.update(self.compiled, **{MODELLED_KEY: b""})
        for device in scenario.devices:
            self._add(device.name, device)
            if job.sample_privacy:
                self.ledger(device.name).begin()
        for node in self.nodes.values():
            node.set_power(True)

    @property
    def now_s(self) -> float:
        return self.clock.now_s

    @property
    def done(self) -> bool:
        driver = self.nodes[COORDINATOR].driver
        return driver is not None and driver.done

    def summary(self, history: bool = True) -> Summary:
        node = self.nodes[COORDINATOR]
        rows = {k: v for k, v in node.disk.rows.items() if history or k.startswith(STATE_PREFIXES)}
        serving = node.driver is not None and not self.done
        return summarize(rows, self.names, serving, self.job_file.job)

    def model(self) -> bytes:
        return last_model(self.nodes[COORDINATOR].disk.rows)

    def close(self) -> None:
        """Leaves the coordinator's state on disk, for `fedling status` and `export`."""
        Registry(self.job_file.state).enroll(*self.names)
        with closing(Store(self.job_file.store)) as store:
            store.commit(dict(self.nodes[COORDINATOR].disk.rows))

    def jump_clock(self, name: str, by_s: float) -> None:
        self.nodes[name].jump_clock(by_s)

    def set_broker_down(self, down: bool) -> None:
        for radio in self.radios.values():
            radio.broker_down = down
            if down:
                radio.reset()

    def _apply_fault(self, name: str, kind: str, active: bool) -> None:
        node, radio = self.nodes[name], self.radios[name]
        if kind == "power_cut":
            node.set_power(not active)
        elif kind == "stall":
            node.set_stalled(active)
        elif kind == "full_disk":
            node.disk.full = active
        elif kind in AILMENTS:
            set_ailment(self._sysfs(name), kind, active)
            for after_s in (0, HOLD_S + 1):
                self.clock.at(self.now_s + after_s, partial(self._review, name))
        else:
            radio.cut = active
            if active:
                radio.reset()

    def ledger(self, name: str) -> Ledger:
        return Ledger(self._home(name))

    def _home(self, name: str) -> Path:
        return self.scenario.folder / "devices" / name

    def _sysfs(self, name: str) -> Path:
        return build_tree(self._home(name) / "sys")

    def _review(self, name: str) -> None:
        health = HealthSensors(self._sysfs(name)).read()
        self.nodes[name].feed(self._guests[name].review(health, 0, 0, 0, self.now_s))

    def _pass(self, seconds: float) -> None:
        self.clock.run_until(self.now_s + seconds)

    def _rounds_done(self) -> int:
        return progress_in(self.nodes[COORDINATOR].disk.rows).version

    def _await_news(self) -> None:
        rounds = self._rounds_done()
        for _ in range(0, len(self.names), DEVICES_PER_PAUSE):
            super()._await_news()
            if self.done or self._rounds_done() > rounds:
                return

    def _add(self, name: str, device: DeviceSpec | None) -> None:
        boot = partial(self._boot_agent, device) if device else self._boot_coordinator
        relay = partial(self._relay, to_coordinator=device is not None)
        node = Node(self.clock, boot, lambda datagram: radio.transmit(datagram, relay))
        radio: Radio = Radio(self.clock, node, device.link if device else Link(), self._rng)
        self.nodes[name], self.radios[name] = node, radio

    def _relay(self, datagram: Datagram, to_coordinator: bool) -> None:
        radio = self.radios[COORDINATOR if to_coordinator else datagram.device]
        for hold_s in self.chaos.holds_s(self._rng):
            self.clock.at(self.now_s + hold_s, partial(radio.receive, datagram))

    def _boot_coordinator(self, _saved: Saved) -> Program:
        job, keys = self.job_file.job, self._members.keys
        entropy = os.urandom if job.privacy else self._rng.randbytes
        build = partial(CoordinatorMachine, job, keys, self.exit_when_done, entropy)
        return Program(build, lambda work: (self._gateway.perform(work), 0.0))

    def _boot_agent(self, device: DeviceSpec, saved: Saved) -> Program:
        board, radio, entropy = device.profile, self.radios[device.name], self._rng.randbytes
        pace = ModelledPace(board.train_gflops, device.steps_per_s)
        room_mib = modelled_room_mib(limit_mib(device.memory_mib, device.board))
        shelf = Shelf(self._home(device.name) / "cache", Source(self.scenario.data[device.name]))
        means = pace, self._engine, Discretion(self.ledger(device.name)), threading.Event()
        workshop = Workshop(shelf, lambda: room_mib, *means)
        radio.up.carried_bytes = radio.down.carried_bytes = 0
        booted_s = self.now_s

        def read() -> Reading:
            traffic = radio.up.carried_bytes, radio.down.carried_bytes
            return Reading(self.now_s - booted_s, pace.cpu_s(), *traffic)

        def perform(work: Work) -> tuple[Event, float]:
            before_s = pace.now_s()
            return workshop.perform(work), pace.now_s() - before_s

        bundle = self._members.bundle(device.name, Access(("mqtt://simulated",)))
        meter, profile = Meter(board, read, saved, entropy), Profile(board.name, emulated=True)
        guest = self._guests[device.name]
        return Program(
            lambda rows: AgentMachine(bundle, profile, guest.restraint, meter, entropy, rows),
            perform,
        )
