"""Which class does each task."""

from collections.abc import Callable
from typing import Any

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.settings import Settings
from safeserve.engine.encoder.base import Encoder
from safeserve.engine.tasks.base import Task
from safeserve.engine.tasks.classification import SequenceClassification
from safeserve.engine.tasks.embedding import Embedder
from safeserve.engine.tasks.fill_mask import FillMask
from safeserve.engine.tasks.question_answering import QuestionAnswering
from safeserve.engine.tasks.setfit.linear_head import LinearHead
from safeserve.engine.tasks.setfit.task import SetFit
from safeserve.engine.tasks.token_classification import TokenClassification

_TASKS: dict[str, Callable[[Checkpoint, Settings, Encoder], Task[Any]]] = {
    task_names.CLASSIFICATION: SequenceClassification,
    task_names.EMBEDDING: Embedder,
    task_names.TOKEN_CLASSIFICATION: TokenClassification,
    task_names.QUESTION_ANSWERING: QuestionAnswering,
    task_names.FILL_MASK: FillMask,
}


def load_task(
    checkpoint: Checkpoint, settings: Settings, encoder: Encoder, head: LinearHead | None = None
) -> Task[Any]:
    """`head` is SetFit's, if its pickle has been read before."""
    if checkpoint.head:
        return SetFit(checkpoint, settings, encoder, head)
    return _TASKS[checkpoint.task](checkpoint, settings, encoder)
