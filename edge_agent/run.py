"""Wires the agent's machine to the disk, the link and the workshop."""

import os
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from edge_agent.assignment import RESIDUAL_KEY, TASK_KEY
from edge_agent.discretion import Discretion
from edge_agent.engine import Engine
from edge_agent.holdings import DOWNLOAD_PREFIX, ERRAND_KEY, PLAN_KEY
from edge_agent.home import Home
from edge_agent.machine import AgentMachine
from edge_agent.memory import (
    keep_heap_compact,
    limit_memory,
    limit_mib,
    return_free_memory,
    room_gauge,
)
from edge_agent.meter import Meter, Reading
from edge_agent.owners_loader import source_of
from edge_agent.owners_model import owners_engine
from edge_agent.pace import Pace
from edge_agent.published import SERVICE_COPY, PublishingDisk
from edge_agent.replica import MODEL_PREFIX
from edge_agent.watch import Watch
from edge_agent.workshop import Workshop
from fedling.data.shelf import Shelf
from fedling.errors import FormatError
from fedling.files import locked
from fedling.loop import Loop
from fedling.machine import Event, Saved, Work
from fedling.plan.memory import model_need_mib, modelled_room_mib, need_mib
from fedling.privacy.ledger import Ledger
from fedling.protocol.messages import Profile
from fedling.protocol.signed_plan import open_plan
from fedling.protocol.topics import Topics
from fedling.store import Store, read_rows
from fedling.transport.link import Link


def run_agent(home: Home, pace: Pace) -> None:
    """Returns on SIGINT or SIGTERM. After a job ends, it waits for the next."""
    membership = home.membership()
    bundle, board = membership.bundle, membership.profile()
    # An emulated board has the speed of its profile, however many threads it is given.
    threads = 1 if pace.emulated else membership.threads or len(os.sched_getaffinity(0))
    limit = limit_mib(membership.memory_mib, membership.board)
    engine = Engine(threads, owners_engine(membership, limit, threads))
    limit_memory(limit, threads)
    if engine.torch is None:  # A plan's step has its own pool, where torch allocates as it goes.
        keep_heap_compact()
    room_mib = room_gauge(limit)
    topics, started_s = Topics(bundle.fleet), pace.now_s()
    # This thread codes, saves and talks; the others train.
    main_clock = time.pthread_getcpuclockid(threading.get_ident())

    def read() -> Reading:
        coding_s = time.clock_gettime(main_clock)
        return Reading(
            pace.now_s() - started_s, pace.cpu_s(), coding_s=coding_s, **vars(link.traffic)
        )

    with (
        locked(home.lock, f"another agent is running in {home.folder}"),
        closing(Store(home.state, replaceable=True)) as store,
    ):
        link = Link(bundle.broker, topics.down(bundle.name), topics.up, home.cap())
        _shed_what_cannot_fit(store, home, bundle.fleet_key, modelled_room_mib(limit))
        meter = Meter(board, read, store.load(), os.urandom, threading.RLock())
        profile, stopping = Profile(board.name, pace.emulated), threading.Event()
        watch, shelf = Watch(membership, meter, pace), Shelf(home.cache, source_of(membership))
        watch.start(stopping)
        means = room_mib, pace, engine, Discretion(Ledger(home.folder), membership.privacy_limit)
        workshop = Workshop(shelf, *means, stopping, lambda: watch.guest.restraint)

        def build(saved: Saved) -> AgentMachine:
            return AgentMachine(bundle, profile, watch.guest.restraint, meter, os.urandom, saved)

        def perform(work: Work) -> Event:
            return_free_memory()  # Coding and a new version leave holes, which add to the peak.
            return workshop.perform(work)

        public = Path(os.environ.get("RUNTIME_DIRECTORY", ""), SERVICE_COPY.name)
        is_service = public.parent.name == SERVICE_COPY.parent.name
        disk = PublishingDisk(store, home, public) if is_service else store
        Loop(link, perform, stopping).run(build, disk, watch.news)


def _shed_what_cannot_fit(store: Store, home: Home, fleet_key: bytes, room_mib: int) -> None:
    """State that was saved under a higher limit would end every start. An unsent update is kept."""
    with suppress(KeyError, FormatError):
        plan = open_plan(read_rows(home.state, PLAN_KEY)[PLAN_KEY], fleet_key)
        if need_mib(plan) > room_mib:
            store.erase(TASK_KEY, RESIDUAL_KEY)
        if model_need_mib(plan) > room_mib:
            store.erase(MODEL_PREFIX, DOWNLOAD_PREFIX, ERRAND_KEY)
