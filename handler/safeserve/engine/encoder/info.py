"""What the supervisor is told about an encoder, in any mode."""

from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.jobs import Job
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder, TokenizingEncoder
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.scores import Classifier
from safeserve.ipc.messages import ModelInfo


def describe(task: Task[Any], checkpoint: Checkpoint, settings: Settings, precision: str, layout: str) -> ModelInfo:
    name = checkpoint.task if settings.task == "auto" else settings.task
    labeller = task.labeller if isinstance(task, Classifier) else None
    return ModelInfo(
        task=name,
        also=[each for each in (task_names.kind(name), *task.also) if each != name],
        precision=precision,
        layout=layout,
        max_tokens=task.encoder.max_tokens,
        labels=list(task.labels),
        scoring=labeller.scoring if labeller else None,
        temperature=labeller.temperature if labeller else None,
        threshold=labeller.threshold if labeller else None,
        calibration=checkpoint.calibration,
        prompts=task.prompts,
        dimensions=task.dimensions,
        sparse=checkpoint.sparse,
        pooling="splade" if checkpoint.sparse else _pooling(task.encoder),
        trial=Job([task.trial[0]], [task.trial[1]]),
        warnings=list(dict.fromkeys(task.encoder.warnings)),
    )


def _pooling(encoder: Encoder) -> str:
    if not isinstance(encoder, TokenizingEncoder):
        return "other"
    return "+".join(encoder.pooling.modes) if encoder.pooling else "mean"
