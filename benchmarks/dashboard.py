"""Times the dashboard for 1,000 devices with the longest history that a job keeps.

    python benchmarks/dashboard.py

It needs the `dev` extra, Chromium and ChromeDriver.
"""

import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.request import Request, urlopen

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.browser import Browser, write_records
from support.jobs import write_job

from coordinator.dashboard.link import link_file
from coordinator.dashboard.report import write_report
from coordinator.dashboard.server import REST_RATIO, start_dashboard
from coordinator.job_file import JobFile
from coordinator.records import KEPT_DEVICE_ROUNDS, KEPT_ROUNDS
from coordinator.timeline import KEPT_PAGES, PAGE_SPANS

DEVICES, TICK_S = 1000, 0.002


def timed(title: str, work: Callable[[], object]) -> float:
    """Meanwhile this thread stands for the coordinator's loop, and notes how late it wakes."""
    worker, gaps_s = threading.Thread(target=work), [0.0]
    began_s, cpu_s = time.monotonic(), time.process_time()
    worker.start()
    while worker.is_alive():
        slept_s = time.monotonic()
        time.sleep(TICK_S)
        gaps_s.append(time.monotonic() - slept_s - TICK_S)
    took_s, cpu_s = time.monotonic() - began_s, time.process_time() - cpu_s
    print(f"{title}: {took_s:.3f} s, {cpu_s:.3f} s of CPU; the loop waited {max(gaps_s):.3f} s")
    return cpu_s


def fetch(url: str) -> bytes:
    with urlopen(Request(url, headers={"Accept-Encoding": "gzip"})) as answer:
        return bytes(answer.read())


def main(folder: Path) -> None:
    job_file = JobFile.read(write_job(folder))
    names, per_round = [f"d{n}" for n in range(DEVICES)], KEPT_DEVICE_ROUNDS // KEPT_ROUNDS
    write_records(job_file, names, KEPT_ROUNDS, KEPT_PAGES * PAGE_SPANS, per_round)
    start_dashboard(job_file)
    url = link_file(job_file).read_text()
    cpu_s = timed("first view", lambda: fetch(f"{url}view.json"))
    timed("cached view", lambda: fetch(f"{url}view.json"))
    time.sleep(1 + REST_RATIO * cpu_s)
    timed("later view", lambda: fetch(f"{url}view.json"))
    timed("/metrics", lambda: fetch(f"{url}metrics"))
    print(f"a view is {len(fetch(f'{url}view.json')) / 1e3:.0f} kB on the wire")
    with Browser() as browser:
        for title in ("in a browser just started", "again"):
            began_s = time.monotonic()
            browser.show(url)
            print(f"opening the page {title}: {time.monotonic() - began_s:.2f} s")
        redraw = """const began = performance.now(), done = arguments[0];
            draw().then(() => requestAnimationFrame(() => done(performance.now() - began)))"""
        times_ms = [browser.execute_async_script(redraw) for _ in range(5)]
        print(f"drawing it again: {statistics.median(times_ms) / 1e3:.2f} s")
    began_s = time.monotonic()
    page = write_report(job_file, folder / "report")
    print(
        f"report: {time.monotonic() - began_s:.1f} s, a page of {page.stat().st_size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
