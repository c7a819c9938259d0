"""What every encoder's start shares: putting its task on the device, and describing it to the supervisor."""

from typing import Any

from safeserve.core import task_names
from safeserve.core.jobs import Job
from safeserve.engine import memory
from safeserve.engine.interface import Setup
from safeserve.ipc.messages import ModelInfo
from safeserve.tasks.base import Task
from safeserve.tasks.load import load_task


def load_onto_device(setup: Setup) -> Task[Any]:
    task = load_task(setup.checkpoint, setup.settings)
    task.encoder.model.to(setup.device.target)
    memory.detach_from_files(task.encoder.model)
    return task


def describe(task: Task[Any], setup: Setup, precision: str, layout: str) -> ModelInfo:
    name = setup.checkpoint.task if setup.settings.task == "auto" else setup.settings.task
    return ModelInfo(
        task=name,
        also=[each for each in (task_names.kind(name), *task.also) if each != name],
        precision=precision,
        layout=layout,
        max_tokens=task.encoder.max_tokens,
        labels=list(task.labels),
        dimensions=task.dimensions,
        sparse=setup.checkpoint.sparse,
        trial=Job([task.trial[0]], [task.trial[1]]),
        warnings=list(task.encoder.warnings),
        memory=sum(tensor.numel() * tensor.element_size() for tensor in task.encoder.model.parameters()),
    )
