import json
import os
import queue
import re
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from support.jobs import edit, use_broker
from support.programs import need, wait_for

from edge_agent.home import Home
from fedling.protocol.topics import Topics
from fedling.transport.access import Access, Address
from fedling.transport.client import Traffic
from fedling.transport.connection import Connection, LinkError
from fleet_lab.proxy import free_port, listens


def bundle_of(programs, name):
    return Home(programs.folder / name).membership().bundle


def listen(access, topic):
    heard = queue.SimpleQueue()
    address = Address.parse(access.urls[0])
    connection = Connection(address, access, topic, lambda *message: heard.put(message), Traffic())
    return connection, heard


def applied(programs, job, name):
    return programs.status(job)["devices"][name]["updates_applied"]


def version_held(programs, name):
    return int(
        re.search(r"version (\d+)", programs.run("fedling-agent", "status", "--state", name))[1]
    )


def test_on_an_open_broker_replayed_traffic_changes_nothing(job, programs, mosquitto):
    use_broker(job, f"{{url: '{mosquitto.start().url}'}}")
    programs.join(job, "a")
    tap, heard = listen(Access((mosquitto.url,)), "#")
    with closing(tap):
        agent = programs.agent("a")
        programs.run("fedling", "serve", job, "--exit-when-done")
        agent.terminate()
        recorded = [heard.get() for _ in range(heard.qsize())]
        assert len(recorded) > 30
        traffic = b"".join(payload for _, payload in recorded)
        assert b"generic" not in traffic
        assert b"\x28\xb5\x2f\xfd" not in traffic  # Each plan and delta starts with zstd's mark.

        serve = programs.start("fedling", "serve", job, "--set", "rounds=9")
        wait_for(lambda: "connected" in serve.log.read_text())
        for topic, payload in recorded * 2:
            tap.publish(topic, payload)
        wait_for(lambda: programs.status(job)["messages_refused"])
        wait_for(lambda: heard.qsize() >= 2 * len(recorded))
    assert (programs.status(job)["rounds"], applied(programs, job, "a")) == (6, 6)


def test_revoking_takes_effect_while_the_job_runs(job, programs):
    edit(job, "rounds: 6", "rounds: endless")
    for name in ("a", "b"):
        programs.join(job, name)
    serve, agents = programs.start("fedling", "serve", job), [programs.agent(name) for name in "ab"]
    wait_for(lambda: applied(programs, job, "b") > 2)
    programs.run("fedling", "revoke", job, "b")
    revoked_by = programs.status(job)["rounds"]
    wait_for(lambda: programs.status(job)["rounds"] > revoked_by + 10)
    assert version_held(programs, "b") <= revoked_by + 1 < version_held(programs, "a")
    assert programs.status(job)["devices"]["b"]["state"] == "revoked"
    assert "revoked" in programs.run("fedling-agent", "status", "--state", "b")
    assert "refused the credentials" in programs.run(
        "fedling-agent", "doctor", "--state", "b", code=1
    )

    agents[1].terminate()
    agents[1].wait()
    old_key, before = bundle_of(programs, "b").key, applied(programs, job, "b")
    programs.join(job, "b")
    assert bundle_of(programs, "b").key != old_key
    programs.agent("b")
    wait_for(lambda: applied(programs, job, "b") > before)

    secrets = [
        programs.folder / "a.bundle",
        *programs.folder.glob("a/*.db*"),
        *job.parent.rglob("*.db*"),
    ]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    written = json.loads(secrets[0].read_text())
    for process in (serve, *agents):
        assert written["key"] not in process.log.read_text()
        assert written["broker"]["password"] not in process.log.read_text()


@pytest.mark.slow
def test_a_cloned_card_is_named_in_status(job, programs):
    edit(job, "rounds: 6", "rounds: endless")
    programs.join(job, "a")
    shutil.copytree(programs.folder / "a", programs.folder / "copy")
    programs.start("fedling", "serve", job)
    programs.agent("a")
    wait_for(lambda: applied(programs, job, "a") > 2)
    programs.run("fedling-agent", "doctor", "--state", "a")
    assert programs.status(job)["devices"]["a"]["state"] == "online"
    programs.agent("copy")
    wait_for(lambda: "in use on two devices" in programs.run("fedling", "status", job))
    rounds = programs.status(job)["rounds"]
    wait_for(lambda: programs.status(job)["rounds"] > rounds + 5)


@pytest.mark.slow
def test_beyond_loopback_the_embedded_broker_has_tls_and_admits_only_the_enrolled(job, programs):
    port = free_port()
    use_broker(job, f"{{listen: '0.0.0.0:{port}', advertise: 127.0.0.1}}")
    for name in ("a", "b"):
        programs.join(job, name)
    programs.start("fedling", "serve", job, "--set", "quorum=1")
    programs.agent("a")
    wait_for(lambda: applied(programs, job, "a") == 6)

    bundle = bundle_of(programs, "b")
    access, topics = bundle.broker, Topics(bundle.fleet)
    assert access.urls == (f"mqtts://127.0.0.1:{port}",)
    listen(access, topics.down("b"))[0].close()
    for wrong, topic, message in [
        (replace(access, urls=(f"mqtt://127.0.0.1:{port}",)), topics.down("b"), "no MQTT answer"),
        (replace(access, username=None), topics.down("b"), "refused the credentials"),
        (replace(access, username="a"), topics.down("a"), "refused the credentials"),
        (access, topics.up("a"), "forbids"),
        (access, "#", "forbids"),
    ]:
        with pytest.raises(LinkError, match=message):
            listen(wrong, topic)


@pytest.mark.slow
def test_the_written_mosquitto_configuration(job, programs):
    assert "ca: fleet" in programs.run("fedling", "mosquitto-config", job, "--out", "conf", code=1)
    port = free_port()
    use_broker(job, f"{{url: 'mqtts://127.0.0.1:{port}', ca: fleet}}")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        programs.run("fedling", "mosquitto-config", job, "--out", folder)
        programs.start("mosquitto", "-c", f"{folder}/fedling.conf")
        wait_for(lambda: listens(port))
    for name in ("a", "b"):
        programs.join(job, name)
    a, b = (bundle_of(programs, name) for name in "ab")
    topics, (spy, heard) = Topics(b.fleet), listen(b.broker, "#")
    victim, victim_heard = listen(a.broker, topics.down("a"))
    with closing(spy), closing(victim):
        spy.publish(topics.down("a"), b"forged")
        programs.agent("a")
        programs.run("fedling", "serve", job, "--exit-when-done")
    assert applied(programs, job, "a") == 6
    assert {heard.get()[0] for _ in range(heard.qsize())} == {topics.down("b")}
    assert victim_heard.qsize() > 10
    assert b"forged" not in [victim_heard.get()[1] for _ in range(victim_heard.qsize())]
    with pytest.raises(LinkError):
        listen(replace(b.broker, certificate=None), "#")


@pytest.mark.parametrize(
    "proof", ["certificate: '{name}.crt', key: '{name}.key'", "username: fl, password_file: pw"]
)
@pytest.mark.slow
def test_an_outside_broker_with_its_own_authority(job, programs, mosquitto, proof):
    def issue(name, *more):
        key = (
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-keyout",
            f"job/{name}.key",
        )
        programs.run(
            "openssl",
            "req",
            "-x509",
            *key,
            "-out",
            f"job/{name}.crt",
            "-subj",
            f"/CN={name}",
            *more,
        )

    issue("ca", "-addext", "keyUsage=keyCertSign")
    for name in ("localhost", "a", "coordinator"):
        issue(
            name,
            "-CA",
            "job/ca.crt",
            "-CAkey",
            "job/ca.key",
            "-addext",
            f"subjectAltName=DNS:{name}",
        )
    job.with_name("pw").write_text("sesame\r\n")
    programs.run("mosquitto_passwd", "-b", "-c", "passwords", "fl", "sesame")
    by_certificate = "require_certificate true", "use_identity_as_username true"
    files = "cafile job/ca.crt", "certfile job/localhost.crt", "keyfile job/localhost.key"
    rules = by_certificate if "certificate" in proof else ["password_file passwords"]
    mosquitto.start(*files, *rules, "allow_anonymous false")
    use_broker(job, f"{{url: 'mqtts://localhost:{mosquitto.port}', ca: ca.crt, {proof}}}")
    programs.join(job, "a")
    programs.agent("a")
    programs.run("fedling", "serve", job, "--exit-when-done")
    assert applied(programs, job, "a") == 6
    with pytest.raises(LinkError, match="not trusted"):
        listen(
            replace(bundle_of(programs, "a").broker, urls=(f"mqtts://127.0.0.1:{mosquitto.port}",)),
            "#",
        )


def test_the_programs_open_no_connection_but_the_brokers(job, programs):
    """onnxruntime's telemetry falls silent under CI by itself, so no such variable is passed on."""
    bare = {"PATH": os.environ["PATH"], "HOME": str(home := programs.folder / "home")}
    home.mkdir()

    def traced(name, *command):
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        options = "-D", "-f", "--seccomp-bpf", "-e", calls, "-o", f"{name}.trace"
        return programs.start("strace", *options, need(name), *command, env=bare)

    programs.join(job, "a")
    agent = traced("fedling-agent", "run", "--state", "a")
    assert traced("fedling", "serve", job, "--exit-when-done").wait(200) == 0
    agent.terminate()
    assert agent.wait(30) == 0
    broker = Address.parse(bundle_of(programs, "a").broker.urls[0])
    for name in ("fedling", "fedling-agent"):
        dialled = set(
            re.findall(r"sa_family=AF_INET[^}]*", (programs.folder / f"{name}.trace").read_text())
        )
        assert dialled == {
            f'sa_family=AF_INET, sin_port=htons({broker.port}), sin_addr=inet_addr("127.0.0.1")'
        }
    assert not list(home.rglob("*onnxruntime*"))
