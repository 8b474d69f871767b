"""Wires the coordinator's machine to the disk, the broker and the workshop."""

import itertools
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from coordinator.access import access_for
from coordinator.agreement import carried_on
from coordinator.curator import Curator
from coordinator.dashboard.link import link_file
from coordinator.editions import EDITION_PREFIX, Setup
from coordinator.fleet import Registry
from coordinator.history import History
from coordinator.job import Job
from coordinator.job_file import JobFile
from coordinator.machine import CoordinatorMachine, Enrolled
from coordinator.records import PROGRESS_KEY, SETUP_KEY
from coordinator.workshop import Workshop
from fedling.compiler.errors import SampleError
from fedling.files import locked
from fedling.loop import Loop
from fedling.machine import Effects, Saved
from fedling.packing import pack, unpack
from fedling.protocol.topics import COORDINATOR
from fedling.store import Store, exists, read_rows
from fedling.transport.hub import Hub
from fedling.transport.link import Link

log = logging.getLogger(__name__)


def serve(job_file: JobFile, exit_when_done: bool) -> None:
    """Returns on SIGINT or SIGTERM, or when the job is done if so asked."""
    job, registry = job_file.job, Registry(job_file.state)
    busy = f"a coordinator is already serving {job_file.state}"
    with locked(job_file.lock, busy):
        link_file(job_file).unlink(missing_ok=True)
        fleet = registry.read()
        workshop = Workshop(job_file, fleet.signing_key, os.urandom)

        def enrolment_news() -> Iterator[Enrolled]:
            nonlocal fleet
            if registry.changed():
                fleet = registry.read()
                yield Enrolled(fleet.keys)

        def build(saved: Saved) -> CoordinatorMachine:
            return CoordinatorMachine(job, fleet.keys, exit_when_done, os.urandom, saved)

        with closing(open_job(job_file, workshop)) as store, locked(job_file.serving, busy):
            if exit_when_done and _is_finished(job_file, store.load()):
                log.info("the job is finished; raise `rounds` to go on")
                return
            _guard_budget(job, store)
            if job.dashboard.is_on:
                from coordinator.dashboard.server import start_dashboard

                start_dashboard(job_file)
            access, topics = access_for(COORDINATOR, job_file, fleet), fleet.topics
            if not job.broker.urls:
                from coordinator.broker import start_broker

                start_broker(job.broker, lambda: fleet)
            brokers = (replace(access, urls=(url,)) for url in access.urls)
            hub = Hub([Link(broker, topics.up("+"), topics.down) for broker in brokers])
            Loop(hub, workshop.perform, threading.Event()).run(build, store, enrolment_news)


def open_job(job_file: JobFile, workshop: Workshop) -> Store:
    """Carries on with the saved job if the model is the same, and else sets that job aside.

    A model that fails to compile leaves the saved job as it is.
    """
    _bring_back(job_file, workshop)
    store = Store(job_file.store)
    row = store.load().get(SETUP_KEY)
    old = unpack(row, Setup) if row else None
    same_source = old is not None and old.source == workshop.source_of(old.files)
    unchanged = old is not None and same_source and old.shaping == workshop.shaping
    rows = {SETUP_KEY: pack(old)} if unchanged else _compile(job_file, workshop, old)
    new = unpack(rows[SETUP_KEY], Setup) if rows else None
    if new:
        workshop.read_gateway_data(new.plan)
    # A newer compiler may write another graph for the very same source.
    alike = old and new and same_source and old.plan.tensors == new.plan.tensors
    if old and new and (alike or old.identity == new.identity):
        rows = {SETUP_KEY: pack(replace(new, job=old.job))} if new != old else {}
    elif old:
        store.close()
        _set_aside(job_file)
        store = Store(job_file.store)
        if new and not workshop.test_sample and (new.plan.schema.classes or new.plan.schema.inputs):
            rows = {}  # The last job's census may be long out of date.
    outdated = [key for key in store.load() if rows and key.startswith(EDITION_PREFIX)]
    store.commit(dict.fromkeys(outdated) | rows)
    return store


def _compile(job_file: JobFile, workshop: Workshop, old: Setup | None) -> dict[str, bytes]:
    """Empty when the devices must first tell of their data."""
    if workshop.test_sample:
        return workshop.prepare(workshop.test_sample)
    workshop.check_model_file()
    if old and (old.meaning, old.plan.recipe.task) == (workshop.meaning, job_file.job.task):
        with suppress(SampleError):
            return workshop.prepare(old.plan.data_sample, carried_on(job_file.job, old.plan.schema))
    return {}


def _set_aside(job_file: JobFile) -> None:
    folder = job_file.store.parent
    place = folder.rename(folder.with_name(f"{folder.name}.{len(_earlier_jobs(folder)) + 1}"))
    log.warning("the model has changed, so a new job begins; the last one is kept in %s", place)


def _bring_back(job_file: JobFile, workshop: Workshop) -> None:
    """An edit that is undone before the new job has had a round costs nothing."""
    store, earlier = job_file.store, _earlier_jobs(job_file.store.parent)
    if not (earlier and exists(store)) or read_rows(store, PROGRESS_KEY):
        return
    row = read_rows(earlier[-1] / store.name, SETUP_KEY).get(SETUP_KEY)
    if row and (last := unpack(row, Setup)).source == workshop.source_of(last.files):
        shutil.rmtree(store.parent)
        earlier[-1].rename(store.parent)
        log.info("the model is as it was, so the job in %s carries on", earlier[-1])


def _earlier_jobs(folder: Path) -> list[Path]:
    places = (folder.with_name(f"{folder.name}.{n}") for n in itertools.count(1))
    return list(itertools.takewhile(Path.exists, places))


def _guard_budget(job: Job, store: Store) -> None:
    """No fall back to the spare may refund what the gateway has spent."""
    if job.device_privacy:
        store.always_spared = PROGRESS_KEY
        if not (history := History(job, store.load(), Effects())).ended:
            Curator(job.device_privacy, history, os.urandom).bound.check_not_spent()


def _is_finished(job_file: JobFile, saved: Saved) -> bool:
    history = History(job_file.job, saved, Effects())
    return history.ended and not history.evaluating
