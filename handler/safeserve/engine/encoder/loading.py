"""What the start of every encoder in torch shares."""

import dataclasses
from typing import Any

from safeserve.encoders.load import load_encoder
from safeserve.engine import memory
from safeserve.engine.encoder import info
from safeserve.engine.interface import Setup
from safeserve.ipc.messages import ModelInfo
from safeserve.tasks.base import Task
from safeserve.tasks.load import load_task


def load_onto_device(setup: Setup) -> Task[Any]:
    task = load_task(setup.checkpoint, setup.settings, load_encoder(setup.checkpoint, setup.settings))
    task.encoder.model.to(setup.device.target)
    memory.detach_from_files(task.encoder.model)
    return task


def describe(task: Task[Any], setup: Setup, precision: str, layout: str) -> ModelInfo:
    weights = sum(tensor.numel() * tensor.element_size() for tensor in task.encoder.model.parameters())
    return dataclasses.replace(info.describe(task, setup.checkpoint, setup.settings, precision, layout), memory=weights)
