"""The agent's state machine. After every event it looks at what it holds and does what is due.

an update in the outbox  -> upload it
a task in hand           -> train, connected or not
a parcel on order        -> fetch it
otherwise                -> wait for an order
"""

import math
from random import Random

from edge_agent.assignment import Assignment
from edge_agent.fitness import Fitness
from edge_agent.holdings import Holdings
from edge_agent.meter import HOUR_S, Meter
from edge_agent.reporter import Reporter
from edge_agent.uplink import Uplink
from edge_agent.work import (
    Assess,
    Assessed,
    Chore,
    Failed,
    Postponed,
    Restraint,
    Result,
    Survey,
    Surveyed,
    Train,
    Trained,
)
from fedling.errors import OUT_OF_MEMORY, FedlingError
from fedling.machine import (
    Datagram,
    DiskFailed,
    Effects,
    Entropy,
    Event,
    LinkChanged,
    Saved,
    Stopping,
)
from fedling.protocol.bundle import Bundle
from fedling.protocol.messages import (
    HEARTBEAT_S,
    Chunk,
    Order,
    Profile,
    Reply,
    Request,
    Status,
    Task,
)

TROUBLE_KEY = "trouble"


class AgentMachine:
    def __init__(
        self,
        bundle: Bundle,
        profile: Profile,
        restraint: Restraint,
        meter: Meter,
        entropy: Entropy,
        saved: Saved,
    ) -> None:
        self._effects = effects = Effects()
        self._meter = meter
        self.uplink = Uplink(bundle.name, bundle.key, meter.count, entropy, effects)
        self.holdings = Holdings(bundle.fleet_key, saved, effects)
        self.assignment = Assignment(saved, effects)
        self.fitness = Fitness(profile, Random(entropy(8)), saved, effects)
        self.fitness.tell(**vars(restraint))
        self._work: Chore | None = None
        self._holds_last_version = False
        self._saved_trouble = saved.get(TROUBLE_KEY, b"")
        self._halted_until_s = self._disk_retry_at_s = self._metered_at_s = -math.inf
        self._reporter, self._told_while_sending = Reporter(profile), False
        if self.assignment.progress and not self.holdings.plan:
            self.assignment.abandon()

    def handle(self, event: Event, now_s: float) -> Effects:
        try:
            self._on(event, now_s)
        except (FedlingError, MemoryError) as error:
            self.holdings.drop_download()
            self._fail(OUT_OF_MEMORY if isinstance(error, MemoryError) else str(error), now_s)
            self._halted_until_s = self.fitness.rests_until_s
        if now_s < self.fitness.rests_until_s:
            self._effects.wake_by(self.fitness.rests_until_s)
        elif self._work is None and not (self.fitness.profile.paused and self.holdings.plan):
            # Even a paused device tells of its data, or the job would begin without its classes.
            self._start_work(now_s)
        self.uplink.ask(self._request(now_s), now_s)
        profile = self.fitness.profile
        trouble = (
            self.uplink.trouble or profile.problem or (profile.paused and profile.restraint)
        ).encode()
        if trouble != self._saved_trouble and now_s >= self._disk_retry_at_s:
            self._saved_trouble = self._effects.save[TROUBLE_KEY] = trouble
        # A spent budget frees up by the meter's clock, which a power cut must not turn back.
        waiting = profile.paused and now_s >= max(
            self._metered_at_s + HOUR_S, self._disk_retry_at_s
        )
        if self._effects.save or waiting or isinstance(event, Stopping):
            self._metered_at_s = now_s
            self._effects.save |= self._meter.rows()
        return self._effects.take()

    def _on(self, event: Event, now_s: float) -> None:
        if isinstance(event, Datagram):
            if reply := self.uplink.receive(event.payload, now_s):
                self._on_reply(reply, now_s)
            elif self.uplink.in_doubt(now_s):
                self._reporter.tell()
        elif isinstance(event, LinkChanged):
            self.uplink.link_changed(event)
            self._reporter.on_link(event.up, now_s)
        elif isinstance(event, Result):
            self._on_result(event, now_s)
        elif isinstance(event, Restraint):
            self.fitness.tell(**vars(event))
            self._effects.notes.append(self.fitness.profile.restraint or "back at full speed")
        elif isinstance(event, DiskFailed):
            self._halted_until_s = self._disk_retry_at_s = event.retry_at_s
            self.fitness.rest(event.reason, event.retry_at_s)
        elif isinstance(event, Stopping):
            self.assignment.save_all()

    def _on_reply(self, reply: Reply, now_s: float) -> None:
        """A device that cannot train still takes orders, since a new plan may be its cure. Only
        a failure of the disk or of a transfer halts them, and a status follows the halt."""
        if isinstance(reply, Order):
            self._reporter.on_order(reply, self.uplink.sessions)
            if reply.job != self.holdings.job:  # Even while halted, since the next may be private.
                self.fitness.tell(skipped={}, census=None, score=None, personal=None)
        if now_s < self._halted_until_s:
            return
        if isinstance(reply, Order):
            self._on_order(reply)
        elif isinstance(reply, Chunk):
            self._on_chunk(reply)
        else:
            self.assignment.on_receipt(reply)
            # A status that crossed this receipt has left the coordinator thinking it is busy.
            if self._told_while_sending and not self.assignment.round:
                self._told_while_sending = False
                self._reporter.tell()

    def _on_order(self, order: Order) -> None:
        if order.job != self.holdings.job:
            self._change_job(order.job)
        self.fitness.read_by(order.spec)
        self.holdings.set_threshold(order.threshold)
        self._holds_last_version = order.finished and order.parcel is None
        if order.finished:
            self.assignment.abandon()
            self.fitness.tell(threshold=order.threshold)
        if not self.assignment.round and not self._begin(order.task):
            self.holdings.want(order)
        # A fetch tells the coordinator that its push arrived. Failing that, a status does.
        if not order.answers and (self.assignment.round or not self.holdings.errand):
            self._reporter.tell()

    def _on_chunk(self, chunk: Chunk) -> None:
        plan = self.holdings.plan
        if errand := self.holdings.on_chunk(chunk):
            if self.holdings.plan is not plan:
                self.fitness.forget()
            if not self._begin(errand.task):
                self._reporter.tell()

    def _begin(self, task: Task | None) -> bool:
        if task is None or task.model != self.holdings.replica.digest:
            return False
        self.holdings.drop_download()
        self.assignment.begin(task)
        return True

    def _change_job(self, job: bytes) -> None:
        """A job that is not compiled yet has an empty id, and asks for a fresh look at the data."""
        if self.holdings.job:
            self._meter.restart()
            self._effects.notes.append("the coordinator has begun a new job")
        else:
            self._meter.forget_idling()
        self.holdings.change_job(job)
        self.assignment.clear()
        self.fitness.forget()
        self.fitness.ceiling_mib = None

    def _start_work(self, now_s: float) -> None:
        weights, progress = self.holdings.replica.weights, self.assignment.progress
        plan, calibration, own = self.holdings.plan, self.fitness.calibration, self.assignment.own
        version, score = self.holdings.replica.version, self.fitness.profile.score
        job, ceiling_mib = self.holdings.job, self.fitness.ceiling_mib
        if (
            self._holds_last_version
            and plan
            and weights
            and not (score and score.version == version)
        ):
            self._work = Assess(plan, weights, own, version, ceiling_mib)
        else:
            self._work = self.fitness.survey_due(job, plan, weights, now_s)
        if self._work is None and plan and weights and progress and calibration:
            progress = self.assignment.resumed(weights)
            self._work = Train(plan, calibration, weights, own, progress, ceiling_mib, job)
        if self._work:
            self._effects.work.append(self._work)

    def _on_result(self, result: Result, now_s: float) -> None:
        work, self._work = self._work, None
        if work is None or work.plan is not self.holdings.plan or isinstance(result, Postponed):
            return
        if isinstance(work, Survey) and work.plan is None and work.asked != self.fitness.spec:
            return
        if isinstance(result, Assessed):
            self.fitness.tell(score=result.score, personal=result.personal)
            if result.own:
                self.assignment.keep_own(result.own, now_s, last=True)
            return
        self.fitness.tell(**vars(result.findings))
        if not isinstance(result, Trained):
            self.fitness.tell(room_mib=result.room_mib)
        if isinstance(result, Failed):
            self._fail(result.problem, now_s)
        elif isinstance(result, Surveyed):
            if now_s >= self.fitness.rests_until_s:
                self.fitness.on_surveyed(result)
        elif self.assignment.progress and self.assignment.progress.task is result.progress.task:
            self._on_trained(result, now_s)

    def _on_trained(self, result: Trained, now_s: float) -> None:
        progress, replica = result.progress, self.holdings.replica
        if progress.complete:
            speed = self.uplink.upload_bytes_per_s
            self.assignment.complete(progress, replica, self._meter, speed, now_s)
            self.fitness.succeed()
            done = f"{progress.tally.steps} steps in {progress.tally.train_s:.2f} s"
            self._effects.notes.append(f"round {progress.task.round}: {done}")
        else:
            self.assignment.checkpoint(progress, now_s)
        # After the update has proved sound, since its norms are in it.
        if result.own:
            self.assignment.keep_own(result.own, now_s)

    def _fail(self, problem: str, now_s: float) -> None:
        if self.assignment.progress:
            self.assignment.abandon()
            self._reporter.tell()
        if problem == OUT_OF_MEMORY and self.holdings.plan:
            self.fitness.on_out_of_memory(self.holdings.plan, now_s)
        self.fitness.fail(problem, now_s)

    def _request(self, now_s: float) -> Request | None:
        reporter, heartbeat_s = self._reporter, self.uplink.heard_at_s + HEARTBEAT_S
        if halt_ended := -math.inf < self._halted_until_s <= now_s:
            self._halted_until_s = -math.inf
        has_cause = halt_ended or (now_s >= heartbeat_s and not reporter.is_due)
        reporter.review(self.fitness.profile, self.uplink.sessions, has_cause)
        if reporter.is_due:
            return self._status(now_s)
        self._effects.wake_by(heartbeat_s)
        if now_s < self._halted_until_s:
            return None
        chunk_bytes = self.uplink.chunk_bytes
        return self.assignment.upload(chunk_bytes) or self.holdings.fetch(chunk_bytes)

    def _status(self, now_s: float) -> Status:
        held, in_hand, reporter = self.holdings, self.assignment.round, self._reporter
        self._told_while_sending |= bool(in_hand and not self.assignment.progress)
        state = held.job, held.plan_digest, held.replica.digest, in_hand
        news = reporter.untold_profile, self._meter.temperature_c, reporter.away_s(now_s)
        return Status(reporter.serial, *state, self._meter.usage(), *news)
