"""Real Chromium, and records of a fleet too large to run."""

import json
import os
import random
from contextlib import closing

from selenium import webdriver

from coordinator import records
from coordinator.fleet import Registry
from coordinator.records import Contribution, Cost, DeviceRecord, Progress, RoundRecord, Span
from coordinator.timeline import PAGE_SPANS
from fedling.packing import pack
from fedling.protocol.messages import Profile
from fedling.store import Store
from support.programs import need, wait_for

QUIET = (
    "disable-gpu disable-quic no-first-run disable-background-networking "
    "disable-component-update disable-sync"
)


class Browser(webdriver.Chrome):
    def __init__(self):
        options = webdriver.ChromeOptions()
        options.binary_location = need("chromium")
        for flag in ["headless", *QUIET.split(), *["no-sandbox"] * (os.geteuid() == 0)]:
            options.add_argument(f"--{flag}")
        options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        options.add_argument("--window-size=1280,1000")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        super().__init__(options, webdriver.ChromeService(need("chromedriver", "chromium-driver")))

    def show(self, url):
        self.get("about:blank")
        self.errors(), self.requests()
        self.get(url)
        wait_for(lambda: self.round() is not None, 60)

    def round(self):
        drawn = self.execute_script("return document.body.dataset.round")
        return drawn and int(drawn)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.execute_script(script, selector)

    def errors(self):
        """They include whatever the page's policy had to block."""
        return [entry["message"] for entry in self.get_log("browser") if entry["level"] == "SEVERE"]

    def requests(self):
        events = (json.loads(entry["message"])["message"] for entry in self.get_log("performance"))
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        urls = (event["params"]["request"]["url"] for event in sent)
        return {url for url in urls if not url.startswith(("data:", "chrome:"))}


def write_records(job_file, names, rounds, spans, per_round=20, text="", first=1):
    """Each round takes 10 s, and each update 2 kB and 3 J. The last device is the slow one."""
    rng, rows, last = random.Random(0), {}, first + rounds - 1
    Registry(job_file.state).enroll(*(name for name in names if name.isalnum()))
    per_round, end_s = min(per_round, len(names)), 10.0 * last
    cost = Cost(1200, 800, 500, 3000, 1000, 200, 300, 0, 700, 1100, 50)
    for number in range(first, last + 1):
        parts = dict.fromkeys(rng.sample(names, per_round), Contribution(10, 0, 0.5, cost))
        metrics = {"accuracy": 0.95 - 0.8 / number**0.5, "loss": 2 / number**0.5}
        rows[records.numbered(records.ROUND_PREFIX, number)] = RoundRecord(
            10.0 * number, parts, 10_000 * number, 15_000 * number
        )
        rows[records.numbered(records.METRICS_PREFIX, number)] = metrics
    rows[records.PROGRESS_KEY] = Progress(last, last, end_s, first, metrics)
    updates = last * per_round // len(names)
    total = Cost(*(updates * getattr(cost, name) for name in Cost.__struct_fields__))
    for name in names:
        slow = name == names[-1]
        rows[records.DEVICE_PREFIX + name] = DeviceRecord(
            Profile(text[:64] or "pi4", True, skipped={text: 3} if text else {}),
            total=total,
            total_logged=total,
            updates_applied=updates,
            last_error=text,
            speeds=[4 if slow else rng.uniform(20, 80)],
            temperature_c=rng.randrange(40, 80),
            delay_s=end_s / 4 * slow,
        )
    step_s = end_s * len(names) / spans
    for index in range(spans):
        turn, device = divmod(index, len(names))
        kinds = "receiving", "training", "sending", "offline"
        (kind,) = rng.choices(kinds, (10, 40, 10, 1))
        span = Span(names[device], kind, turn * step_s, (turn + rng.uniform(0.5, 1)) * step_s)
        page = records.numbered(records.TIMELINE_PREFIX, index // PAGE_SPANS)
        rows.setdefault(page, []).append(span)
    with closing(Store(job_file.store)) as store:
        store.commit({key: pack(row) for key, row in rows.items()})
