"""The dashboard and the report, in real Chromium."""

import csv
import json
import re
import socket
import stat
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium.webdriver import ActionChains
from support.browser import Browser, write_records
from support.programs import wait_for

from coordinator.dashboard.lanes import Painter
from coordinator.dashboard.link import read_link
from coordinator.dashboard.report import write_report
from coordinator.dashboard.server import make_app
from coordinator.dashboard.view import MAX_POINTS, Viewer
from coordinator.job_file import JobFile
from coordinator.records import Span
from fleet_lab.proxy import free_port

MARKUP = '=1+1</script><!--<img src=x onerror="alert(1)"><b>\\&amp;%{x}$head'
NAMES = ["constructor", "7", "=<b>&lt;</b>"]


@pytest.fixture(scope="module")
def browser():
    with Browser() as running:
        yield running


@pytest.fixture
def job_file(job):
    return JobFile.read(job)


def get(port, path, **headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.headers, answer.read().decode()


def samples(text, name):
    families = text_string_to_metric_families(text)
    return [s for family in families for s in family.samples if s.name == f"fedling_{name}"]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_the_page_follows_a_job_by_itself(job, job_file, programs, browser):
    programs.join(job, "a")
    with ExitStack() as held:
        with suppress(OSError):
            held.enter_context(socket.create_server(("127.0.0.1", 8080)))
        serve = programs.start("fedling", "serve", job)
        url = wait_for(lambda: read_link(job_file))
    assert f"dashboard at {url}" in serve.log.read_text()
    assert url.startswith("http://127.0.0.1:")
    browser.show(url)
    assert browser.round() == 0
    assert browser.texts("#holders h2, #holders p") == ["a holds the job back", "never seen"]
    programs.agent("a")
    wait_for(lambda: browser.round() == 6 and len(browser.texts("#by-energy .point")) == 6)
    assert "estimated energy" in browser.texts("#by-energy .xtitle")[0]
    assert browser.texts("#timeline .ytick") == ["a "]
    assert all(request.startswith(url) for request in browser.requests())
    assert not browser.errors()

    port = urlsplit(url).port
    _, headers, text = get(port, "/metrics", Host=f"localhost:{port}")
    assert samples(text, "rounds_total")[0].value == 6
    assert {s.labels["energy_source"] for s in samples(text, "device_info")} == {"estimated"}
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    for host in ("other.example", f"localhost.other.example:{port}", "a@localhost", "[", ""):
        assert get(port, "/view.json", Host=host)[0] in (400, 403)
    assert get(port, "/static/server.py")[0] == 404
    serve.terminate()
    assert serve.wait(20) == 0
    wait_for(lambda: "Out of date" in browser.texts("#link")[0])


@pytest.mark.slow
def test_beyond_loopback_it_needs_the_token(job, job_file, programs, browser):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        setting = f"--set=dashboard.listen=127.0.0.1:{taken.getsockname()[1]}"
        assert "set dashboard.listen" in programs.run("fedling", "serve", job, setting, code=1)
    port = free_port()
    serve = programs.start("fedling", "serve", job, f"--set=dashboard.listen=0.0.0.0:{port}")
    link = wait_for(lambda: read_link(job_file))
    token = (job_file.state / "dashboard.token").read_text()
    for path in job_file.state.glob("dashboard.*"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert link.endswith(f":{port}/?token={token}")
    assert link in programs.run("fedling", "status", job)
    for path in ("/", "/view.json", "/metrics", "/static/page.js", "/?token=", "/?token=%C3%A9"):
        assert get(port, path)[0] == 401
    assert get(port, "/metrics", Authorization=f"Bearer {token[:-1]}")[0] == 401
    assert get(port, "/metrics", Authorization=f"Bearer {token}", Host="gateway")[0] == 200
    browser.show(f"http://127.0.0.1:{port}/?token={token}")
    assert browser.current_url == f"http://127.0.0.1:{port}/"
    assert browser.get_cookie(f"fedling-{port}")["httpOnly"]
    assert not browser.errors()
    assert token not in serve.log.read_text()
    browser.get("about:blank")


def test_a_lab_run_ends_with_a_report(job, programs, browser):
    data, out = job.with_name("train.npz"), programs.folder / "out"
    said = programs.run("fedling-lab", "run", job, "--data", data, "--out", out, "--simulate")
    page = out / "report/report.html"
    assert str(page) in said
    browser.show(page.as_uri())
    assert browser.round() == 6
    assert "modelled time" in browser.texts("#tiles")[0]
    assert browser.texts("#devices .dot") == ["done"] * 4
    assert browser.requests() <= {page.as_uri()}
    assert not browser.errors()
    summary = json.loads((out / "summary.json").read_text())
    rounds, updates = (read_csv(page.with_name(f"{name}.csv")) for name in ("rounds", "updates"))
    assert float(rounds[-1]["accuracy"]) == summary["metrics"]["accuracy"]
    assert len(updates) == sum(d["updates_applied"] for d in summary["devices"].values())
    assert "training" in {row["activity"] for row in read_csv(page.with_name("timeline.csv"))}


@pytest.mark.slow
def test_suspects_and_personal_scores_are_shown(job, programs, browser):
    options = "--simulate", "--mislabel=d1", "--set=training.personal_pull=0.1", "--out=out"
    trusted = "--set=data.trusted=test.npz"
    said = programs.run("fedling-lab", "run", job, "--data", "job/train.npz", *options, trusted)
    assert "d1: suspect: its updates are left out" in said
    assert "the fleet's model does worst on d1" in said
    browser.show((programs.folder / "out/report/report.html").as_uri())
    first, *others = browser.texts("#devices tr")
    assert all(text in first for text in ("d1", "Suspect: its updates", "worst, personal"))
    assert all("personal" in row and "Suspect" not in row for row in others)
    assert not browser.errors()
    row = read_csv(programs.folder / "out/report/devices.csv")[1]
    assert float(row["personal_accuracy"]) > 0.5 > float(row["held_out_accuracy"])


def test_what_devices_write_stays_text(job, job_file, programs, browser):
    assert "no records" in programs.run("fedling", "report", job, code=1)
    write_records(job_file, NAMES, rounds=5, spans=30, text=MARKUP)
    programs.run("fedling", "report", job)
    page = job.with_name("report") / "report.html"
    browser.show(page.as_uri())
    assert browser.texts("#devices .error") == [MARKUP] * 3
    assert browser.texts("#holders h2") == [f"{NAMES[-1]} held the job back"]
    assert MARKUP in browser.texts("#holders p")[0]
    assert f"skipped {MARKUP}: 3" in browser.texts("#devices")[0]
    assert sorted(label.strip() for label in browser.texts("#timeline .ytick")) == sorted(NAMES)
    lanes = browser.find_element("css selector", "#timeline .nsewdrag")
    browser.execute_script("arguments[0].scrollIntoView()", lanes)
    ActionChains(browser).move_to_element_with_offset(
        lanes, 0, -lanes.size["height"] // 3
    ).perform()
    assert wait_for(lambda: browser.texts(".hovertext"), 20)[0].startswith(f"{NAMES[-1]}: ")
    assert not browser.texts("img, #devices b")
    assert browser.requests() <= {page.as_uri()}
    assert not browser.errors()

    devices = {row["device"]: row for row in read_csv(page.with_name("devices.csv"))}
    assert devices[f"'{NAMES[-1]}"]["last_error"] == f"'{MARKUP}"
    for path in page.parent.glob("*.csv"):
        assert not [c for row in read_csv(path) for c in row.values() if re.match("[=+@]", c)]
    text = make_app(job_file, None, 80).test_client().get("/metrics").text
    told = {s.labels["device"]: s.labels["last_error"] for s in samples(text, "device_info")}
    assert told == dict.fromkeys(NAMES, MARKUP)


@pytest.mark.slow
def test_a_thousand_devices(job_file, tmp_path, browser):
    write_records(job_file, [f"d{n}" for n in range(1000)], 1000, 10_000, per_round=5, first=1001)
    points = Viewer(job_file).view().points
    assert len(points) == MAX_POINTS
    assert [(p.round, p.bytes, p.energy_j) for p in (points[0], points[-1])] == [
        (number, number * 5 * 2000, number * 5 * 3) for number in (1001, 2000)
    ]
    browser.show(write_report(job_file, tmp_path).as_uri())
    assert browser.texts("#shown")[0].endswith("20 of 1,000")
    assert browser.texts("#timeline .ytick")[0] == "d999 "
    browser.find_element("id", "next").click()
    assert browser.texts("#shown")[0].startswith("21")
    browser.find_element("xpath", "//th/button[.='Device']").click()
    assert browser.texts("#timeline .ytick")[0] == "d0 "
    browser.find_element("id", "filter").send_keys("d42")
    assert len(browser.texts("#devices tr")) == 11
    assert not browser.errors()


def test_thinning_keeps_the_shortest_trouble():
    painter = Painter()
    spans = [
        Span("a", "training", 0, 5e5),
        Span("a", "offline", 100, 101),
        Span("b", "sending", 5e5, 1e6),
    ]
    lanes = painter.lanes([painter.table(spans)], ["a", "b", "c"], 0).lanes
    assert lanes == {"a": "5" + "1" * 499 + "0" * 500, "b": "0" * 500 + "3" * 500, "c": "0" * 1000}
