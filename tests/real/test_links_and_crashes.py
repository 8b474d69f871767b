"""Faults that users of other runtimes reported, with real processes and brokers."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from support.jobs import edit, use_broker, write_model
from support.programs import need, wait_for

from fedling.store import spare_of

pytestmark = pytest.mark.slow


@pytest.fixture
def start(start_fleet, job):
    def with_devices(devices, *settings):
        (fleet := job.with_name("fleet.yaml")).write_text(f"devices: {devices}")
        return start_fleet(job, job.with_name("train.npz"), fleet=fleet, settings=settings)

    return with_devices


def wide(units):
    return f"nn.Linear(24, {units}), nn.ReLU(), nn.Linear({units}, 3)"


def test_the_link_stays_up_through_training_ten_times_the_keepalive(start, job, mosquitto):
    use_broker(job, f"{{url: '{mosquitto.start().url}', keepalive_s: 2}}")
    fleet = start("[{steps_per_s: 2}]", "rounds=1", "training.local_steps=40")
    summary = fleet.finish()
    assert summary.time_s >= 20
    assert summary.devices["d0"].updates_applied == 1
    assert fleet.proxies["d0"].connections == 1


def test_a_megabyte_on_a_slow_link_is_cut_halfway_and_does_not_start_over(start, job, mosquitto):
    use_broker(job, f"{{url: '{mosquitto.start().url}', keepalive_s: 5}}")
    write_model(job.parent, wide(9700))
    fleet = start("[{link: {down_kbit_s: 160}}]", "compression=none")
    proxy = fleet.proxies["d0"]
    fleet.wait_until(lambda _: proxy.down.carried_bytes > 500_000)
    fleet.cut_link("d0")
    fleet.restore_link("d0")
    fleet.wait_until(lambda now: now.devices["d0"].version == 0)
    assert 950_000 < proxy.down.carried_bytes < 1_150_000
    assert proxy.connections == 2


def test_a_large_model_passes_a_broker_with_small_packets(start, job, mosquitto):
    use_broker(job, f"{{url: '{mosquitto.start('max_packet_size 65536').url}'}}")
    write_model(job.parent, wide(50_000))
    fleet = start("[{}]", "compression=none", "rounds=1", "training.learning_rate=0.0001")
    device, proxy = fleet.finish().devices["d0"], fleet.proxies["d0"]
    assert (device.updates_applied, device.state, proxy.connections) == (1, "done", 1)
    assert device.bytes_down > 5_000_000
    assert device.bytes_up == pytest.approx(proxy.up.carried_bytes, rel=0.01)
    assert device.bytes_down == pytest.approx(proxy.down.carried_bytes, rel=0.01)


def test_the_broker_restarts_and_forgets_and_ctrl_c_works_meanwhile(start, job, mosquitto):
    use_broker(job, f"{{url: '{mosquitto.start().url}'}}")
    fleet = start("[{count: 3, steps_per_s: 20}]", "rounds=endless")
    fleet.wait_for_round(2)
    fleet.run_for(0.2)
    mosquitto.kill()
    fleet.run_for(1)
    for name in ("d2", fleet.coordinator):
        fleet.children[name].send(signal.SIGINT)
        wait_for(lambda name=name: fleet.children[name].exit_code == 0, timeout_s=10)
        assert "Traceback" not in fleet.children[name].log.read_text()
    fleet.start(fleet.coordinator)
    mosquitto.start()
    fleet.wait_for_round(4)
    mosquitto.kill()
    mosquitto.start()
    assert set(fleet.wait_for_round(7).history[-1].devices) == {"d0", "d1"}


def test_an_agent_killed_and_restarted_at_once_is_the_same_device(start):
    fleet = start("[{count: 2, steps_per_s: 20}]", "rounds=endless")
    before = fleet.wait_for_round(2).devices["d1"]
    fleet.kill("d1")
    fleet.start("d1")
    after = fleet.wait_until(
        lambda now: now.devices["d1"].updates_applied > before.updates_applied + 2
    )
    assert list(after.devices) == ["d0", "d1"]
    assert not after.devices["d1"].state.startswith("cloned")


def test_damaged_state_files_fall_back_to_the_last_good_state(start):
    fleet = start("[{count: 2, steps_per_s: 100}]", "rounds=endless")
    files = {"d0": fleet.home("d0").state, fleet.coordinator: fleet.job_file.store}
    rounds = fleet.wait_until(lambda _: all(spare_of(f).exists() for f in files.values())).rounds
    for name, file in files.items():
        fleet.kill(name)
        Path(f"{file}-wal").unlink()
        file.write_bytes(os.urandom(file.stat().st_size))
        fleet.start(name)
    later = fleet.wait_for_round(rounds + 20)
    fleet.wait_until(
        lambda now: now.devices["d0"].updates_applied > later.devices["d0"].updates_applied
    )
    assert later.metrics["accuracy"] > 0.95
    for name in files:
        assert "fell back to the last good state" in fleet.children[name].log.read_text()


def test_a_full_disk_gives_a_clear_error_and_corrupts_nothing(start):
    fleet = start("[{count: 2, steps_per_s: 50}]", "rounds=endless")
    fleet.wait_for_round(2)
    fleet.fill_disk("d0")
    fleet.wait_until(lambda now: "cannot write" in now.devices["d0"].last_error)
    fleet.fill_disk(fleet.coordinator)
    fleet.wait_until(lambda _: "cannot write" in fleet.children[fleet.coordinator].log.read_text())
    stuck = fleet.summary()
    for name in ("d0", fleet.coordinator):
        fleet.free_disk(name)
    after = fleet.wait_until(
        lambda now: not now.devices["d0"].last_error and now.rounds > stuck.rounds + 1
    )
    assert after.history[: stuck.rounds - 1] == stuck.history[:-1]


def test_a_clock_days_behind_that_jumps_mid_round_changes_nothing(job, programs):
    library = next(Path(need("faketime")).parents[1].glob("lib/*/faketime/libfaketimeMT.so.1"))
    (offset := programs.folder / "offset").write_text("-400d")
    faked = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
    }
    faked |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    edit(job, "rounds: 6", "rounds: endless")
    programs.join(job, "a")
    programs.start("fedling", "serve", job)
    started_s = time.monotonic()
    agent = programs.agent("a", env=os.environ | faked)
    for shift in ("+1", "+900d", "-3d", "+0"):
        rounds = programs.status(job)["rounds"]
        wait_for(lambda rounds=rounds: programs.status(job)["rounds"] > rounds + 2)
        offset.with_suffix(".new").write_text(shift)
        offset.with_suffix(".new").replace(offset)
    assert "libfaketime" in Path(f"/proc/{agent.pid}/maps").read_text()
    status = programs.status(job)
    assert status["devices"]["a"]["updates_applied"] == status["rounds"]
    assert 0 < status["devices"]["a"]["energy_j"] < 25 * (time.monotonic() - started_s)


def test_a_real_board_joins_emulated_ones(start, job, programs):
    programs.join(job, "bench")
    programs.agent("bench")
    fleet = start("[{steps_per_s: 50}, {name: bench, real: true}]", "quorum=2")
    devices = fleet.finish().devices
    assert [(d.updates_applied, d.emulated) for d in devices.values()] == [(6, False), (6, True)]


def test_reconnecting_leaks_no_sockets(start):
    fleet = start("[{}]", "rounds=endless")
    fleet.wait_for_round(1)
    agent, proxy = psutil.Process(fleet.children["d0"].pid), fleet.proxies["d0"]
    before = agent.num_fds()
    for _ in range(6):
        fleet.cut_link("d0")
        fleet.restore_link("d0")
        fleet.wait_for_round(fleet.summary().rounds + 3)
    assert proxy.connections >= 7
    assert agent.num_fds() < before + 5
