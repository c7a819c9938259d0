"""What a model is for, as far as that decides which routes it answers."""

from enum import Enum

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.settings import Settings
from safeserve.ipc.messages import ModelInfo


class Role(Enum):
    """What a message calls such a model, and where to call it."""

    CLASSIFIER = ("classifier", "/predict")
    RERANKER = ("reranker", "/rerank, /v1/rerank or /v2/rerank")
    EMBEDDER = ("dense embedding model", "/embed or /v1/embeddings")
    SPARSE = ("sparse embedding model", "/embed_sparse")
    GENERATOR = ("generator", "/generate, /v1/completions or /v1/chat/completions")
    OTHER = ("model for single tokens or spans", "/invocations")

    def __init__(self, noun: str, routes: str) -> None:
        self.noun = noun
        self.routes = routes


def main_role(checkpoint: Checkpoint, settings: Settings) -> Role:
    """It is known without loading the model."""
    served = checkpoint.under(settings)
    if served.generates:
        return Role.GENERATOR
    if served.task == task_names.EMBEDDING:
        return Role.SPARSE if served.sparse else Role.EMBEDDER
    if served.task != task_names.CLASSIFICATION:
        return Role.OTHER
    if settings.task != "auto":
        return Role.RERANKER if settings.task == task_names.RANKING else Role.CLASSIFIER
    labels = served.weights.head_rows() or len(served.config.get("id2label") or "1")
    return Role.RERANKER if labels == 1 and not served.head else Role.CLASSIFIER


def all_roles(main: Role, info: ModelInfo) -> set[Role]:
    """A reranker also classifies pairs, and a classifier with two labels also ranks."""
    if task_names.RANKING in (info.task, *info.also):
        return {Role.CLASSIFIER, Role.RERANKER}
    return {main}
