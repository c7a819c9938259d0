"""Which class runs each kind of encoder in torch, and how it reaches the device."""

import dataclasses
from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.settings import Settings
from safeserve.engine import memory
from safeserve.engine.encoder import info
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.stock.encoder.heads import LogitScoreEncoder, SequenceEncoder, TokenEncoder
from safeserve.engine.stock.encoder.library import LibraryEncoder
from safeserve.engine.stock.encoder.splade import SpladeEncoder
from safeserve.engine.stock.encoder.states import StatesEncoder
from safeserve.engine.stock.encoder.static import StaticEncoder
from safeserve.engine.stock.interface import Setup
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.load import load_task
from safeserve.ipc.messages import ModelInfo


def load_encoder(checkpoint: Checkpoint, settings: Settings) -> Encoder:
    if checkpoint.handover:
        return LibraryEncoder(checkpoint, settings)
    if checkpoint.sentence and checkpoint.sentence.static:
        return StaticEncoder(checkpoint.sentence, settings)
    if checkpoint.sparse:
        return SpladeEncoder(checkpoint, settings)
    if checkpoint.scored_tokens:
        return LogitScoreEncoder(checkpoint, settings)
    if checkpoint.head or checkpoint.task == task_names.EMBEDDING:
        return StatesEncoder(checkpoint, settings)
    return (SequenceEncoder if checkpoint.task == task_names.CLASSIFICATION else TokenEncoder)(checkpoint, settings)


def load_onto_device(setup: Setup) -> Task[Any]:
    task = load_task(setup.checkpoint, setup.settings, load_encoder(setup.checkpoint, setup.settings))
    task.encoder.model.to(setup.device.target)
    memory.detach_from_files(task.encoder.model)
    return task


def describe(task: Task[Any], setup: Setup, precision: str, layout: str) -> ModelInfo:
    weights = sum(tensor.numel() * tensor.element_size() for tensor in task.encoder.model.parameters())
    return dataclasses.replace(info.describe(task, setup.checkpoint, setup.settings, precision, layout), memory=weights)
