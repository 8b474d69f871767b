"""One real coordinator on Mosquitto, under as many updates as a large fleet can send it.

    python benchmarks/load.py DATA [--devices 1000] [--seconds 30] [--set devices_per_round=100]

DATA is a folder with Fashion-MNIST as train.npz and test.npz. Ten simulated devices first train the
reference job for six rounds, and their coded updates are recorded. Then `fedling serve` runs that
job, test set and all, behind Mosquitto as `fedling mosquitto-config` sets it up, with TLS and a
certificate for each device. The devices (see `load_devices.py`) answer each task at once with one
of the recorded updates, and all have a seat in every round.

The rate is that of updates in closed rounds, by the wall clock and over whole rounds. Next the
broker is killed in mid-round and started again, so that all devices dial at once; and then the
coordinator, so that all open a session at once. At the end, the updates that the devices made are
matched one by one against the job's history. Memory is the kernel's high-water mark for the
coordinator, which also compiles the model. It fails if an update was lost, repeated or refused.
"""

import asyncio
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import click
from load_devices import LoadDevice
from process_trees import own_cpu_s
from reference_job import peak_mib

from coordinator.access import access_for
from coordinator.fleet import Registry
from coordinator.global_model import UPDATE_PREFIX
from coordinator.job_file import JobFile
from coordinator.mosquitto import write_mosquitto_config
from coordinator.records import PROGRESS_KEY, numbered, progress_in
from coordinator.status import read_summary
from fedling.machine import Changes, rows_under
from fedling.packing import unpack
from fedling.protocol.messages import Update
from fedling.shipped import MODELS
from fedling.store import read_rows
from fleet_lab.child import Child
from fleet_lab.proxy import free_port, listens
from fleet_lab.scenario import arrange
from fleet_lab.simulation.fleet import SimulatedFleet

RECORDING_DEVICES, RECORDED_ROUNDS = 10, 6
PATIENCE_S = 180.0
BUSY_SHARE = 0.05
"""A program is killed once this much of the fleet awaits a receipt."""


def record_updates(job: Path, data: Path, out: Path, settings: Sequence[str]) -> list[Update]:
    scenario = arrange(job, data, out, RECORDING_DEVICES, "dirichlet:0.5", settings=settings)
    fleet, updates = SimulatedFleet(scenario), []
    disk = fleet.nodes[fleet.coordinator].disk
    commit = disk.commit

    def record(changes: Changes) -> None:
        rows = filter(None, rows_under(changes, UPDATE_PREFIX).values())
        updates.extend(unpack(row, Update) for row in rows)
        commit(changes)

    disk.commit = record
    fleet.wait_for_round(RECORDED_ROUNDS)
    return updates


class Broker:
    def __init__(self, job_file: JobFile, folder: Path, port: int) -> None:
        self._config, self._port = write_mosquitto_config(job_file, folder), port

    def start(self) -> None:
        program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        self._process = subprocess.Popen([program, "-c", self._config], stderr=subprocess.DEVNULL)

    def listens(self) -> bool:
        return listens(self._port)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class Load:
    def __init__(
        self, job_file: JobFile, coordinator: Child, broker: Broker, devices: list[LoadDevice]
    ) -> None:
        self._job_file, self._coordinator, self._broker = job_file, coordinator, broker
        self._devices = devices

    async def run(self, seconds: float) -> None:
        await self._until(self._broker.listens)
        async with asyncio.TaskGroup() as group:
            connections = [group.create_task(device.stay_connected()) for device in self._devices]
            await self._until(lambda: all(device.assignment.rounds for device in self._devices))
            await self._measure_rate(seconds)
            await self._restart("broker", self._broker)
            peak = peak_mib(self._coordinator.pid)
            await self._restart("coordinator", self._coordinator)
            print(f"peak memory           {max(peak, peak_mib(self._coordinator.pid)):.0f} MiB")
            for device in self._devices:
                device.takes_tasks = False
            await self._until(lambda: not self._uploading())
            for connection in connections:
                connection.cancel()

    async def _measure_rate(self, seconds: float) -> None:
        pid = self._coordinator.pid
        first, began_s, cpu_s = await self._next_version(), time.monotonic(), own_cpu_s(pid)
        await asyncio.sleep(seconds)
        last = await self._next_version()
        took_s, cpu_s = time.monotonic() - began_s, own_cpu_s(pid) - cpu_s
        history = (await asyncio.to_thread(read_summary, self._job_file, True)).history
        rounds = [entry for entry in history if first < entry.round <= last]
        applied = sum(bool(part.share) for entry in rounds for part in entry.devices.values())
        print(f"applied               {applied:,} updates in {len(rounds)} rounds, {took_s:.1f} s")
        print(f"rate                  {applied / took_s:.0f} updates a second")
        print(f"coordinator's CPU     {1000 * cpu_s / applied:.2f} ms an update")

    async def _restart(self, name: str, program: Broker | Child) -> None:
        await self._until(lambda: self._uploading() > len(self._devices) * BUSY_SHARE, 0.001)
        in_flight = self._uploading()
        program.kill()
        await asyncio.sleep(0.5)  # What was already on its way says nothing of a recovery.
        program.start()
        began_s = time.monotonic()
        await self._until(lambda: all(d.machine.uplink.heard_at_s > began_s for d in self._devices))
        took_s = time.monotonic() - began_s
        print(f"{name + ' killed':21} {in_flight} uploads open; all back after {took_s:.1f} s")
        await self._next_version()

    def _uploading(self) -> int:
        return sum(device.is_uploading for device in self._devices)

    async def _next_version(self) -> int:
        before = version_of(self._job_file)
        await self._until(lambda: version_of(self._job_file) > before)
        return version_of(self._job_file)

    async def _until(self, condition: Callable[[], bool], gap_s: float = 0.05) -> None:
        async with asyncio.timeout(PATIENCE_S):
            while not condition():
                if self._coordinator.exit_code is not None:
                    raise click.ClickException(self._coordinator.last_words())
                await asyncio.sleep(gap_s)


def version_of(job_file: JobFile) -> int:
    return progress_in(read_rows(job_file.store, PROGRESS_KEY)).version


def audit(job_file: JobFile, devices: list[LoadDevice]) -> None:
    """An update must be in a closed round, or on disk for the round that is still open."""
    summary = read_summary(job_file, history=True)
    prefix = f"{numbered(UPDATE_PREFIX, summary.rounds + 1)}/"
    waiting = rows_under(read_rows(job_file.store, prefix), prefix)
    kept = Counter((name, unpack(row, Update).round) for name, row in waiting.items())
    for entry in summary.history:
        kept.update((name, entry.round - part.staleness) for name, part in entry.devices.items())
    made = Counter((d.name, number) for d in devices for number in d.assignment.rounds)
    refused = sum(device.updates_refused for device in summary.devices.values())
    lost, repeated = (made - kept).total(), (kept - made).total()
    faults = f"{lost} lost, {repeated} repeated, {refused} refused"
    print(f"updates made          {made.total():,}: {faults}")
    if lost or repeated or refused:
        raise SystemExit(1)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--job", type=click.Path(path_type=Path), default=MODELS / "fashion_mnist/job.yaml")
@click.option("--devices", "count", default=1000)
@click.option("--seconds", default=30.0)
@click.option("--set", "more", multiple=True)
def main(data: Path, job: Path, count: int, seconds: float, more: tuple[str, ...]) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with ExitStack() as stack:
        out, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        out.chmod(0o755)  # Started as root, Mosquitto reads its files as its own user.
        settings = [f"data.test={data}/test.npz", "rounds=endless"]
        recorded = record_updates(job, data / "train.npz", out, settings)
        mean_bytes = sum(len(update.delta) for update in recorded) // len(recorded)
        print(f"recorded              {len(recorded)} updates of {mean_bytes:,} bytes")
        settings += [f"broker.url=mqtts://127.0.0.1:{port}", "broker.ca=fleet", "dashboard.listen="]
        settings += [f"devices_per_round={count}", *more]
        job_file = JobFile.read(job, out / "state", settings)
        fleet = Registry(job_file.state).enroll(*(f"d{index}" for index in range(count)))
        bundles = (fleet.bundle(name, access_for(name, job_file, fleet)) for name in fleet.keys)
        devices = [LoadDevice(bundle, recorded) for bundle in bundles]
        command = ["fedling", "serve", str(job_file.path), "--state", str(job_file.state)]
        coordinator = Child([*command, *(f"--set={s}" for s in settings)], out / "serve.log", {})
        broker = Broker(job_file, out, port)
        for program in (broker, coordinator):
            program.start()
            stack.callback(program.kill)
        asyncio.run(Load(job_file, coordinator, broker, devices).run(seconds))
        coordinator.kill()
        audit(job_file, devices)


if __name__ == "__main__":
    main()
