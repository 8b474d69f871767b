"""Does the coordinator's slow work: compiles the job's model and evaluates its versions.

torch is imported only to compile, so a restart with an unchanged model never loads it.
"""

from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

from msgspec.structs import replace

from coordinator.budget import delta_limit_bytes
from coordinator.editions import Economize, Economized, Edition, Setup
from coordinator.evaluation import Evaluator
from coordinator.history import Evaluate, Evaluated
from coordinator.job import FineTune
from coordinator.job_file import JobFile
from coordinator.lineage import first_rows
from coordinator.preparation import Prepare, Prepared, Rejected
from coordinator.records import SETUP_KEY
from coordinator.sources import fingerprint
from fedling.codec.decode import model_digest
from fedling.codec.encode import encode_exactly
from fedling.codec.first_model import encode_first_model
from fedling.compiler.errors import CompileError, SampleError
from fedling.data.arrays import DataError, Dataset, read_arrays
from fedling.errors import FedlingError
from fedling.machine import Entropy, Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import PLAN_FORMAT, Plan, Sample, Weights
from fedling.plan.memory import need_mib
from fedling.protocol.signed_plan import open_plan, sign_plan, verifying_key

if TYPE_CHECKING:
    from coordinator.user_model import UserModel
    from fedling.compiler.economies import Economies

JOB_ID_BYTES = 4
_ANY_SAMPLE = Sample((), "float32")


class Workshop:
    def __init__(self, job_file: JobFile, signing_key: bytes, entropy: Entropy) -> None:
        self._file, self._job = job_file, job_file.job
        self._signing_key, self._entropy = signing_key, entropy
        self._evaluator: Evaluator | None = None
        self._economies: Economies | None = None

    @cached_property
    def test(self) -> Dataset | None:
        written = self._job.data.test
        return read_arrays(self._file.resolve(written)) if written else None

    def source_of(self, files: list[str]) -> bytes:
        (file, function), job = self._file.model, self._job
        settings = file.name, function, job.task, job.seed
        tuning = [pack(job.fine_tune)] if job.fine_tune != FineTune() else []
        return digest(pack(settings), fingerprint(file.parent, files), *tuning)

    @property
    def shaping(self) -> bytes:
        training, sample = self._job.training, self.test.sample if self.test else None
        settings = self._job.recipe(sample or _ANY_SAMPLE), training.loss, training.precision
        return digest(pack([settings, version("fedling"), PLAN_FORMAT]), self._signing_key)

    def perform(self, work: Work) -> Event:
        if isinstance(work, Prepare):
            try:
                return Prepared(self.prepare(work.sample))
            except SampleError as error:
                return Rejected(work.sample, str(error))
        if isinstance(work, Economize):
            return self._economize(work.setup, work.room_mib)
        assert isinstance(work, Evaluate)
        return Evaluated(work.version, self.evaluator(work.plan).metrics(work.weights))

    def evaluator(self, plan: Plan) -> Evaluator:
        assert self.test
        try:
            self._evaluator = self._evaluator or Evaluator(plan, self.test)
        except DataError as error:
            raise DataError(f"{self._job.data.test}: {error}") from None
        return self._evaluator

    def load_model(self) -> "UserModel":
        from coordinator.user_model import load_user_model

        return load_user_model(self._file)

    def prepare(self, sample: Sample) -> dict[str, bytes]:
        """The rows with which a job begins."""
        model = self.load_model()
        plan, weights = self._compile(model, sample)
        delta_limit_bytes(self._job, plan.tensors)
        if (precision := self._job.training.precision) != "auto":
            plan = plan.narrowed([precision])
        traits = [plan.tensors, plan.evaluation, plan.recipe.task, plan.recipe.sample]
        identity = digest(pack(traits), model_digest(weights))
        origin = model.files, self.source_of(model.files), self.shaping, identity
        setup = Setup(self._entropy(JOB_ID_BYTES), *origin, plan, self._signed(plan))
        if self._job.compression == "none":
            first_model = encode_exactly(weights, plan.tensors)
        else:
            first_model = encode_first_model(weights, plan.tensors, model.random)
        return {SETUP_KEY: pack(setup)} | first_rows(first_model, plan.tensors)

    def _compile(self, model: "UserModel", sample: Sample) -> tuple[Plan, Weights]:
        """Whole numbers are indices to a model that takes them, and readings to any other."""
        from fedling.compiler.compile import compile_module

        try:
            return compile_module(model.module, self._job.recipe(sample), model.loss)
        except SampleError as error:
            if sample.dtype == "float32":
                raise
            as_indices = error
        try:
            return self._compile(model, Sample(sample.shape, "float32"))
        except SampleError as as_readings:
            # A model with an embedding most likely wanted the indices.
            raise as_indices if model.has_embedding else as_readings from None

    def _economize(self, setup: Setup, room_mib: int) -> Economized:
        """The device gets only the variants that it has room to try."""
        try:
            plan = setup.plan
            if need_mib(plan) > room_mib:
                plan = self._economies_of(setup).within(room_mib)
            most_mib = max(room_mib, need_mib(plan))
            plan = plan.narrowed([p for p in plan.steps if need_mib(plan, p) <= most_mib])
            return Economized(room_mib, Edition(self._signed(plan), need_mib(plan)))
        except FedlingError as error:
            return Economized(room_mib, None, f"no plan for its {room_mib} MiB: {error}")

    def _economies_of(self, setup: Setup) -> "Economies":
        from fedling.compiler.economies import Economies

        if self._economies is None:
            if self.source_of(setup.files) != setup.source:
                raise CompileError("the model's files have changed; restart `fedling serve`")
            model = self.load_model()
            self._economies = Economies(model.module, setup.plan, model.loss)
        return self._economies

    def _signed(self, plan: Plan) -> bytes:
        signed = sign_plan(replace(plan, evaluation=b""), self._signing_key)
        open_plan(signed, verifying_key(self._signing_key))  # As every device will.
        return signed
