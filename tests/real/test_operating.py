import os
import re
import shutil
import socket
import sys

import pytest
from support.jobs import use_broker, write_job
from support.programs import Mosquitto, wait_for

from fleet_lab.proxy import free_port, listens

pytestmark = pytest.mark.slow


def failures(programs, name):
    output = programs.run("fedling-agent", "doctor", "--state", name, code=1)
    return dict(re.findall(r"^FAIL (\w+) +(.*)", output, re.MULTILINE))


def test_the_doctor_has_its_own_message_for_each_fault(job, programs, mosquitto):
    assert "fedling-agent join" in failures(programs, "a")["credentials"]
    port = free_port()
    use_broker(job, f"{{listen: 'mqtts://127.0.0.1:{port}'}}")
    shutil.copy(job.with_name("train.npz"), data := programs.folder / "data.npz")
    programs.join(job, "a", data)
    assert "nothing listens" in failures(programs, "a")["broker"]

    use_broker(
        other := write_job(programs.folder / "other"), f"{{listen: 'mqtts://127.0.0.1:{port}'}}"
    )
    programs.join(other, "b")
    programs.start("fedling", "serve", job)
    wait_for(lambda: listens(port))
    assert "is not trusted" in failures(programs, "b")["broker"]
    healthy = programs.run("fedling-agent", "doctor", "--state", "a")
    subjects = [
        "credentials",
        "board",
        "sensors",
        "disk",
        "data",
        "privacy",
        "broker",
        "coordinator",
    ]
    assert re.findall(r"^ok +(\w+)", healthy, re.MULTILINE) == subjects
    data.write_bytes(b"")
    assert list(failures(programs, "a")) == ["data"]

    use_broker(other, f"{{url: '{mosquitto.start().url}'}}")
    programs.join(other, "b")
    assert "no coordinator answers" in failures(programs, "b")["coordinator"]
    programs.run("fedling", "revoke", other, "b")
    serve = programs.start("fedling", "serve", other)
    wait_for(lambda: "connected" in serve.log.read_text())
    assert "does not know this device's key" in failures(programs, "b")["coordinator"]


def test_different_protocol_versions_say_so_at_both_ends(job, programs):
    programs.join(job, "a")
    programs.start("fedling", "serve", job)
    newer = (
        "from fedling.protocol import session; session.PROTOCOL += 1; import edge_agent.__main__"
    )
    programs.start(sys.executable, "-c", newer, "run", "--state", "a")
    verdict = "the agent speaks protocol 2 and the coordinator 1, so upgrade the coordinator"
    wait_for(lambda: verdict in programs.status(job)["devices"]["a"]["state"])
    wait_for(lambda: verdict in programs.run("fedling-agent", "status", "--state", "a"))


def test_a_gateway_is_restored_elsewhere_and_nobody_enrols_again(job, programs):
    use_broker(job, f"{{listen: 'mqtts://127.0.0.1:{free_port()}'}}")
    programs.join(job, "a", shutil.copy(job.with_name("train.npz"), programs.folder))
    programs.agent("a")
    serve = programs.start("fedling", "serve", job, "--set", "rounds=endless")
    wait_for(lambda: programs.status(job)["rounds"] > 2)
    programs.run("fedling", "backup", job, "--out", "gateway.backup")
    saved_by = programs.status(job)["rounds"]
    wait_for(lambda: programs.status(job)["rounds"] > saved_by + 3)
    serve.kill()
    serve.wait()
    first_rounds = programs.status(job)["history"][:2]

    shutil.rmtree(job.with_name("state"))
    job = job.parent.rename(programs.folder / "new") / job.name
    (cut := programs.folder / "cut.backup").write_bytes(
        (programs.folder / "gateway.backup").read_bytes()[:-9]
    )
    assert "cut short" in programs.run("fedling", "restore", job, cut, code=1)
    programs.run("fedling", "restore", job, "gateway.backup")
    assert "already holds a fleet" in programs.run(
        "fedling", "restore", job, "gateway.backup", code=1
    )
    programs.run("fedling", "serve", job, "--exit-when-done", "--set", f"rounds={saved_by + 5}")
    status = programs.status(job)
    assert status["history"][:2] == first_rounds
    assert status["rounds"] == status["devices"]["a"]["updates_applied"] == saved_by + 5


def test_the_units_verify_and_are_hardened(job, programs):
    odd = job.parent.rename(programs.folder / 'my "100%" $job') / job.name
    programs.join(odd, "a", odd.parent)
    odd.parent.chmod(0o744)
    install = "fedling-agent", "install-service", "--state", "a", "--root", "image"
    assert "chmod -R o+rX" in programs.run(*install, code=1)
    odd.parent.chmod(0o755)
    programs.run(*install)
    programs.run("fedling", "install-service", odd, "--root", "image")
    units = sorted((programs.folder / "image/etc/systemd/system").glob("*.service"))
    assert [unit.name for unit in units] == ["fedling-agent.service", "fedling-coordinator.service"]
    for unit in units:
        assert programs.run("systemd-analyze", "verify", unit) == ""
        programs.run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)
        assert (unit.parent / "multi-user.target.wants" / unit.name).is_symlink()
    assert r'my \"100%%\" $$job/job.yaml"' in units[1].read_text()
    assert "has not joined" in programs.run("fedling-agent", "status", "--state", "a", code=1)
    assert "a, on a" in programs.run(
        "fedling-agent", "status", "--state", "image/var/lib/fedling-agent"
    )


def test_a_unit_for_the_torch_engine_sees_the_gpu_and_the_owners_model(job, programs):
    (image := programs.folder / "image/etc").mkdir(parents=True)
    (image / "group").write_text("root:x:0:\nvideo:x:44:\n")
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    join = "fedling-agent", "join", "a.bundle", "--data", "job/train.npz", "--state", "a"
    assert "is not a file" in programs.run(*join, "--torch-model", "job/modle.py", code=1)
    programs.run(*join, "--torch-model", "job/model.py")
    programs.run("fedling-agent", "install-service", "--state", "a", "--root", "image")
    unit = image / "systemd/system/fedling-agent.service"
    assert programs.run("systemd-analyze", "verify", unit) == ""
    settings = dict(line.split("=", 1) for line in unit.read_text().splitlines() if "=" in line)
    assert (settings["PrivateDevices"], settings["SupplementaryGroups"]) == ("no", "video")
    assert f'"-{job.parent}"' in settings["BindReadOnlyPaths"]


def test_the_agent_reports_ready_and_feeds_the_watchdog_while_offline(job, programs):
    programs.join(job, "a")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{(name := f'fedling-test-{os.getpid()}')}")
        systemd.settimeout(60)
        programs.agent("a", env=os.environ | {"NOTIFY_SOCKET": f"@{name}"})
        assert [systemd.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


def test_devices_move_to_another_broker_of_the_list(start_fleet, job, programs):
    first, second = Mosquitto(programs).start(), Mosquitto(programs).start()
    use_broker(job, f"{{url: ['{first.url}', '{second.url}']}}")
    fleet = start_fleet(
        job, job.with_name("train.npz"), devices=2, settings=["rounds=endless", "quorum=2"]
    )
    fleet.wait_for_round(2)
    first.kill()
    fleet.wait_for_round(fleet.summary().rounds + 3)
    first.start()
    fleet.kill("d0")
    fleet.start("d0")
    rounds = fleet.summary().rounds + 3
    assert fleet.wait_for_round(rounds).rounds >= rounds


NATS_NODE = """
server_name: n{index}
listen: 127.0.0.1:{client}
jetstream {{ store_dir: nats-{index} }}
mqtt {{ listen: 127.0.0.1:{mqtt} }}
cluster {{ name: fedling, listen: 127.0.0.1:{route}, routes: [{routes}] }}
"""


def test_a_job_finishes_on_a_nats_cluster_while_a_node_is_killed(start_fleet, job, programs):
    ports = [{kind: free_port() for kind in ("client", "mqtt", "route")} for _ in range(3)]
    routes, nodes = ", ".join(f"nats://127.0.0.1:{node['route']}" for node in ports), []
    for index, node in enumerate(ports):
        (config := programs.folder / f"n{index}.conf").write_text(
            NATS_NODE.format(index=index, routes=routes, **node)
        )
        nodes.append(programs.start("nats-server", "-c", config))
    wait_for(lambda: any("metadata leader" in node.log.read_text() for node in nodes))
    urls = [f"mqtt://127.0.0.1:{node['mqtt']}" for node in ports]
    use_broker(job, f"{{url: {urls}}}")
    (fleet_file := job.with_name("fleet.yaml")).write_text("devices: [{count: 3, steps_per_s: 20}]")
    fleet = start_fleet(
        job, job.with_name("train.npz"), fleet=fleet_file, settings=["rounds=12", "quorum=3"]
    )
    fleet.wait_for_round(3)
    in_use = re.findall(r"connected to (\S+)", fleet.children["d0"].log.read_text())[-1]
    fronts = fleet.home("d0").membership().bundle.broker.urls
    nodes[fronts.index(in_use)].kill()
    summary = fleet.wait_for_round(12, timeout_s=180)
    assert [device.updates_applied for device in summary.devices.values()] == [12] * 3
    assert fleet.proxies["d0"].connections >= 2
