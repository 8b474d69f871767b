"""Does the coordinator's slow work: compiles the job's model and evaluates its versions.

torch is imported only to compile, so a restart with an unchanged model never loads it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING

from msgspec.structs import replace

from coordinator.agreement import agreed, candidates, fitted_to_outputs
from coordinator.budget import delta_limit_bytes
from coordinator.defence import Vet
from coordinator.editions import Economize, Economized, Edition, Reissue, Reissued, Setup
from coordinator.evaluation import Evaluator, every_sample
from coordinator.history import Evaluate, Evaluated
from coordinator.job import FineTune
from coordinator.job_file import JobFile
from coordinator.lineage import first_rows
from coordinator.preparation import Prepare, Prepared, Rejected
from coordinator.records import SETUP_KEY
from coordinator.sources import fingerprint, stamps_of
from coordinator.vetting import Vetter
from fedling.codec.decode import model_digest
from fedling.codec.encode import encode_exactly
from fedling.codec.first_model import encode_first_model
from fedling.compiler.errors import CompileError, SampleError
from fedling.data.blocks import DataError
from fedling.data.census import take_census
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.data.spec import DataSpec, Schema
from fedling.data.stock import Stock
from fedling.errors import FedlingError
from fedling.machine import Entropy, Event, Work
from fedling.packing import digest, pack
from fedling.plan.format import PLAN_FORMAT, Plan, Sample, Weights
from fedling.plan.memory import need_mib
from fedling.protocol.messages import Census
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
        self._vetter: Vetter | None = None
        self._economies: Economies | None = None
        self._test: tuple[DataSpec, Stock] | None = None

    @cached_property
    def test_sample(self) -> Sample | None:
        """Numbered arrays need no census, so with a test set the job is compiled at once."""
        if not (path := self._file.test):
            return None
        if not path.exists():
            raise DataError(f"{path} does not exist")
        if self._examples:
            return None
        stock = self._test_stock(self._job.spec) if self._job.data.format == "arrays" else None
        return (
            stock.sample if stock and (self._job.data.classes or not stock.layout.named) else None
        )

    @cached_property
    def _examples(self) -> Prepare | None:
        """What the devices of a private job would otherwise have to tell."""
        if not (written := self._job.privacy and self._job.privacy.examples):
            return None
        if not (path := self._file.resolve(written)).exists():
            raise DataError(f"privacy.examples: {path} does not exist")
        census = take_census(stock := stock_of(Source(path), self._job.spec), b"")
        return Prepare(stock.sample, census.columns, [census])

    @property
    def meaning(self) -> bytes:
        return digest(pack(self._job.meaning)) if self._job.meaning else b""

    def source_of(self, files: list[str]) -> bytes:
        (file, function), job = self._file.model, self._job
        settings = file.name, function, job.task, job.seed
        tuning = [pack(job.fine_tune)] if job.fine_tune != FineTune() else []
        return digest(pack(settings), fingerprint(file.parent, files), *tuning, self.meaning)

    @property
    def shaping(self) -> bytes:
        job, training = self._job, self._job.training
        settings = (
            job.recipe(self.test_sample or _ANY_SAMPLE),
            training.loss,
            training.precision,
            job.spec,
            (training.proximal, training.personal_pull, training.local_norms, training.augment),
            [
                stamps_of(self._file.resolve(f), job.spec)
                for f in (job.data.anchor, job.data.generator)
                if f
            ],
        )
        return digest(pack([settings, version("fedling"), PLAN_FORMAT]), self._signing_key)

    def perform(self, work: Work) -> Event:
        if isinstance(work, Prepare):
            try:
                return Prepared(self.prepare_for(work))
            except SampleError as error:
                return Rejected(work, str(error))
        if isinstance(work, Economize):
            return self._economize(work.setup, work.room_mib)
        if isinstance(work, Reissue):
            plan = replace(
                work.setup.plan, schema=replace(work.setup.plan.schema, classes=work.classes)
            )
            return Reissued(replace(work.setup, plan=plan, signed_plan=self._signed(plan)))
        if isinstance(work, Vet):
            return self._vetter_of(work.plan).vet(work)
        assert isinstance(work, Evaluate)
        evaluator = self.evaluator(work.plan)
        return Evaluated(work.version, evaluator.score(work.weights), evaluator.skipped)

    def read_gateway_data(self, plan: Plan) -> None:
        """So that a fault in it shows before the job begins."""
        if self._file.test:
            self.evaluator(plan)
        if self._job.data.trusted:
            self._vetter_of(plan)

    def evaluator(self, plan: Plan) -> Evaluator:
        assert self._file.test
        if self._evaluator is None or self._evaluator.plan != plan:
            self._evaluator = Evaluator(plan, self._test_stock(plan.schema.spec), self._file.test)
        return self._evaluator

    def check_model_file(self) -> None:
        from fedling.compiler.loading import load_function

        load_function(*self._file.model)

    def prepare_for(self, told: Prepare) -> dict[str, bytes]:
        """The anchor set's classes count too, though no device has them yet."""
        told = self._examples or told
        censuses = list(told.censuses)
        if anchor := self._job.data.anchor:
            stock = stock_of(Source(self._file.resolve(anchor)), self._job.spec)
            censuses.append(Census(classes=take_census(stock, b"").classes))
        schema = agreed(self._job, told.sample, told.columns, censuses)
        return self.prepare(told.sample, schema, censuses)

    def prepare(
        self, sample: Sample, schema: Schema | None = None, censuses: Sequence[Census] = ()
    ) -> dict[str, bytes]:
        """The rows with which a job begins."""
        from coordinator.remedies import remedies_for
        from fedling.compiler.compile import refuse_statistics

        model, plan, weights = self._fit(sample, schema or agreed(self._job, sample, (), ()))
        plan = fitted_to_outputs(plan, censuses)
        refuse_statistics(model.module, plan.tensors if self._job.privacy else ())
        delta_limit_bytes(self._job, plan.tensors)
        if (precision := self._job.training.precision) != "auto":
            plan = plan.narrowed([precision])
        plan = replace(plan, remedies=remedies_for(self._file, plan, model.module))
        self.read_gateway_data(plan)
        traits = [plan.tensors, plan.evaluation, plan.recipe.task, plan.recipe.sample]
        identity = digest(pack(traits), model_digest(weights), self.meaning)
        origin = model.files, self.source_of(model.files), self.shaping, identity
        setup = Setup(self._entropy(JOB_ID_BYTES), *origin, plan, self._signed(plan), self.meaning)
        if self._job.compression == "none":
            first_model = encode_exactly(weights, plan.tensors)
        else:
            first_model = encode_first_model(weights, plan.tensors, model.random)
        return {SETUP_KEY: pack(setup)} | first_rows(first_model, plan.tensors)

    def _vetter_of(self, plan: Plan) -> Vetter:
        if self._vetter is None or self._vetter.plan != plan:
            path = self._file.resolve(self._job.data.trusted or "")
            self._vetter = Vetter(
                every_sample(stock_of(Source(path), plan.schema.spec), plan, path)
            )
        return self._vetter

    def _test_stock(self, spec: DataSpec) -> Stock:
        assert self._file.test
        if self._test is None or self._test[0] != spec:
            self._test = spec, stock_of(Source(self._file.test), spec)
        return self._test[1]

    def _load_model(self, sample: Sample, schema: Schema) -> "UserModel":
        from coordinator.user_model import load_user_model

        return load_user_model(self._file, sample, schema)

    def _fit(self, sample: Sample, schema: Schema) -> tuple["UserModel", Plan, Weights]:
        errors = []
        for tried, settled in candidates(sample, schema):
            model = self._load_model(tried, settled)
            if self._job.task == "generation":
                settled = replace(settled, generated=tried.shape)
                tried = Sample((math.prod(tried.shape) + 1 + len(schema.classes),), "float32")
            try:
                plan, weights = self._compile(model, tried)
                return model, replace(plan, schema=settled), weights
            except SampleError as error:
                errors.append(error)
        raise errors[0]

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
                whole = {"schema": plan.schema, "evaluation": plan.evaluation}
                plan = replace(self._economies_of(setup).within(room_mib), **whole)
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
            model = self._load_model(setup.plan.data_sample, setup.plan.schema)
            self._economies = Economies(model.module, setup.plan, model.loss)
        return self._economies

    def _signed(self, plan: Plan) -> bytes:
        signed = sign_plan(plan, self._signing_key)
        open_plan(signed, verifying_key(self._signing_key))  # As every device will.
        return signed
