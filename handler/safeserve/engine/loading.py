"""Puts the model on the device, and makes the runner that eager mode uses."""

import torch

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import machine
from safeserve.core.settings import Settings
from safeserve.engine.device import Device
from safeserve.engine.packing import PACKED, Packer
from safeserve.engine.runner import Runner
from safeserve.tasks import pretrained
from safeserve.tasks.classification import SequenceClassification
from safeserve.tasks.task import Task


def import_for(checkpoint: Checkpoint) -> None:
    if checkpoint.setfit:
        import safeserve.tasks.setfit  # noqa: F401
    pretrained.import_classes(checkpoint)


def thread_count(settings: Settings) -> int:
    return settings.threads or max(1, machine.cpu_limit() // max(1, settings.workers))


def load_task(checkpoint: Checkpoint, device: Device) -> Task:
    task: Task
    if checkpoint.setfit:
        from safeserve.tasks.setfit import SetFit  # only SetFit needs scikit-learn

        task = SetFit(checkpoint)
    else:
        task = SequenceClassification(checkpoint)
    task.model.to(device.target)
    return task


def make_packer(task: Task, device: Device, settings: Settings, layout: str) -> Packer:
    return Packer(layout, task.prepare.bounds.max_tokens, settings.batch_tokens or device.batch_tokens)


def eager_runner(task: Task, device: Device, packer: Packer, precision: str) -> Runner:
    """Casts the task's model in place, so a float32 reference has to be taken first."""
    task.model.to(getattr(torch, precision))
    return Runner(task, device, packer, task.network(packer.layout == PACKED))
