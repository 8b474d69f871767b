"""An owner's cap on traffic, counted from outside the agent."""

from contextlib import closing

import pytest
from support.jobs import use_broker
from support.programs import wait_for

from fedling.transport.access import Address
from fleet_lab.fleet_file import Link
from fleet_lab.proxy import Network, Proxy, free_port

pytestmark = pytest.mark.slow


def test_the_cap_holds_through_kills_and_a_new_join(job, programs):
    with closing(Network()) as network:
        proxy, port = Proxy(network, Link()), free_port()
        through = proxy.front(Address("127.0.0.1", port)).host_and_port
        use_broker(job, f"{{listen: '127.0.0.1:{port}', advertise: 'mqtts://{through}'}}")
        programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
        join = "fedling-agent", "join", "a.bundle", "--data", "job/train.npz", "--state", "a"
        programs.start("fedling", "serve", job, "--set=rounds=endless", "--set=compression=none")

        def moved():
            return proxy.up.carried_bytes + proxy.down.carried_bytes

        def run_until(condition):
            programs.run(*join, "--daily-mb", 1, "--monthly-mb", 20)
            agent = programs.agent("a")
            wait_for(lambda: condition(agent.log.read_text()))
            status = programs.run("fedling-agent", "status", "--state", "a")
            agent.kill()
            agent.wait()
            return status

        assert "give a number" in programs.run(*join, "--daily-mb", "nan", code=2)
        run_until(lambda _: moved() > 100_000)
        run_until(lambda log: "daily cap of 1 MB is used up" in log)
        before = moved()
        status = run_until(lambda log: "daily cap of 1 MB is used up" in log)
    assert 600_000 < before == moved() < 1_000_000
    assert all(words in status for words in ("of 1 MB daily", "of 20 MB monthly", "is used up"))
