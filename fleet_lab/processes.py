"""A fleet of real processes: the coordinator, and each agent behind its own proxy."""

import os
import signal
import time

import msgspec
from msgspec.structs import replace

from coordinator.access import access_for, local_address
from coordinator.export import EXPORT_PREFIXES, last_model
from coordinator.figures import Summary
from coordinator.fleet import Registry
from coordinator.job_file import JobFile
from coordinator.status import read_summary
from edge_agent.home import Home, Membership
from fedling.errors import FedlingError
from fedling.protocol.topics import COORDINATOR
from fedling.store import read_rows
from fedling.transport.access import Access, Address
from fleet_lab.child import Child
from fleet_lab.fleet import Fleet
from fleet_lab.fleet_file import DeviceSpec, Link
from fleet_lab.hosted import BOARD_VARIABLE
from fleet_lab.proxy import Network, Proxy, free_port
from fleet_lab.scenario import Scenario
from fleet_lab.sensors import AILMENTS, build_tree, set_ailment

MAX_PROCESSES = 200


class ProcessFleet(Fleet):
    def __init__(self, scenario: Scenario) -> None:
        if len(scenario.emulated) > MAX_PROCESSES:
            raise FedlingError(f"more than {MAX_PROCESSES} devices need --simulate")
        real = [device.name for device in scenario.devices if device.real]
        # Real boards dial the job's own address. Without them, any free port on loopback serves.
        named = real or scenario.job_file().job.broker.urls
        broker = () if named else (f"broker.listen=127.0.0.1:{free_port()}", "broker.advertise=")
        super().__init__(scenario, scenario.job_file(*broker))
        registry = Registry(self.job_file.state)
        if real:
            registry.adopt(Registry(JobFile.read(scenario.job_path).state), real)
        self._members = registry.enroll(*self.names)
        self._network, self._started_s = Network(), time.monotonic()
        self.proxies: dict[str, Proxy] = {}
        local = ["dashboard.listen="] * self.job_file.job.dashboard.is_on
        self.children = {COORDINATOR: self._coordinator((*scenario.settings, *broker, *local))}
        try:
            self.children[COORDINATOR].start()
            for device in scenario.emulated:
                self.children[device.name] = self._agent(device)
                self.children[device.name].start()
        except BaseException:
            self.close()
            raise

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._started_s

    @property
    def done(self) -> bool:
        return self.children[COORDINATOR].exit_code == 0

    def summary(self, history: bool = True) -> Summary:
        return read_summary(self.job_file, history)

    def model(self) -> bytes:
        return last_model(read_rows(self.job_file.store, *EXPORT_PREFIXES))

    def close(self) -> None:
        for child in self.children.values():
            child.ask_to_end()
        for child in self.children.values():
            child.wait()
        self._network.close()

    def jump_clock(self, name: str, by_s: float) -> None:
        self.children[name].shift_clock(by_s)

    def home(self, name: str) -> Home:
        return Home(self.scenario.folder / "devices" / name / "state")

    def _apply_fault(self, name: str, kind: str, active: bool) -> None:
        child = self.children[name]
        if kind == "power_cut":
            (child.kill if active else child.start)()
        elif kind == "stall":
            child.send(signal.SIGSTOP if active else signal.SIGCONT)
        elif kind == "full_disk":
            child.set_disk_full(active)
        elif kind in AILMENTS:
            set_ailment(self.home(name).folder.with_name("sys"), kind, active)
        elif name in self.proxies:
            self.proxies[name].set_cut(active)
        else:
            raise FedlingError("a link to an outside TLS broker cannot be shaped or cut")

    def _pass(self, seconds: float) -> None:
        time.sleep(seconds)
        for name, child in self.children.items():
            if child.exit_code not in (None, 0):
                raise FedlingError(f"{name.lstrip('_')}: {child.last_words()}")

    def _coordinator(self, settings: tuple[str, ...]) -> Child:
        command = ["fedling", "serve", str(self.job_file.path), "--exit-when-done"]
        command += ["--state", str(self.job_file.state), *(f"--set={s}" for s in settings)]
        return Child(command, self.scenario.folder / "coordinator.log", {})

    def _agent(self, device: DeviceSpec) -> Child:
        home = self.home(device.name)
        access = self._through_proxy(device, access_for(device.name, self.job_file, self._members))
        bundle = self._members.bundle(device.name, access)
        data, cores = str(self.scenario.data[device.name]), len(os.sched_getaffinity(0))
        threads = max(cores // len(self.scenario.emulated), 1)
        home.join(Membership(bundle, data, device.board, device.memory_mib, threads))
        sysfs = build_tree(home.folder.with_name("sys"))
        board = device.profile if device.board or device.steps_per_s else None
        emulation = msgspec.json.encode([str(sysfs), board, device.steps_per_s])
        environment = {BOARD_VARIABLE: emulation.decode()}
        command = ["fedling-agent", "run", "--state", str(home.folder)]
        return Child(command, home.folder.with_name("agent.log"), environment)

    def _through_proxy(self, device: DeviceSpec, access: Access) -> Access:
        """An outside broker's certificate names its host, which a proxy's address would not."""
        broker = self.job_file.job.broker
        brokers = [Address.parse(url) for url in broker.urls] or [local_address(broker)]
        if any(address.tls for address in brokers) and not access.pinned:
            if device.link != Link():
                raise FedlingError("a link to an outside TLS broker cannot be shaped or cut")
            return access
        proxy = self.proxies[device.name] = Proxy(self._network, device.link)
        return replace(access, urls=tuple(str(proxy.front(address)) for address in brokers))
