"""Loads what the user wrote for a job: the module, its pretrained weights and its loss."""

import os
from dataclasses import dataclass

from torch import nn

from coordinator.job_file import JobFile
from coordinator.sources import files_read
from fedling.compiler.draws import Draws
from fedling.compiler.fine_tuning import names_matching, prepare_fine_tuning
from fedling.compiler.loading import load_loss, load_module
from fedling.compiler.objective import Loss
from fedling.compiler.pretrained import load_pretrained
from fedling.compiler.privacy.layers import has_statistics, replace_batch_norms
from fedling.data.spec import Schema
from fedling.plan.format import Sample


@dataclass(frozen=True)
class UserModel:
    """`files` are those that went into it, relative to the model's folder. `random` holds the
    fingerprints of its tensors that are independent random draws."""

    module: nn.Module
    loss: Loss | None
    files: list[str]
    random: set[bytes]

    @property
    def has_embedding(self) -> bool:
        return any(isinstance(layer, nn.Embedding) for layer in self.module.modules())


def load_user_model(job_file: JobFile, sample: Sample, schema: Schema) -> UserModel:
    job, (file, function) = job_file.job, job_file.model
    loss, named, draws = None, [], Draws()
    with files_read(file.parent) as files, draws:
        if job.training.loss:
            loss_file, loss_name = job_file.function(job.training.loss, "loss")
            loss = load_loss(loss_file, loss_name)
            named.append(loss_file)
        module = load_module(file, function, job.seed, sample.shape, schema.outputs)
    layers = job.fine_tune.layers
    if job.fine_tune.weights:
        named.append(weights := job_file.resolve(job.fine_tune.weights))
        learning = names_matching(module, layers.train, "train") if layers else None
        with draws:
            load_pretrained(module, weights, learning)
    if layers:
        with draws:
            prepare_fine_tuning(module, layers)
    if job.privacy:
        replace_batch_norms(module, keep_statistics=bool(layers) or has_statistics(module))
    relative = {os.path.relpath(path, file.parent) for path in named}
    return UserModel(module, loss, sorted({*files, *relative}), draws.independent(module))
