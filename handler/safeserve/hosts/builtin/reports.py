"""What the server says about itself: its list of models, a model's description, and its metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from safeserve import __version__
from safeserve.hosts.builtin.instance import Instance
from safeserve.hosts.builtin.model import ServedModel
from safeserve.hosts.builtin.models import Models
from safeserve.hosts.builtin.roles import Role
from safeserve.service.metrics import Metrics, Series
from safeserve.wire.message import Reply
from safeserve.wire.params.sampling import MOST_STOPS

_HISTOGRAMS = ("safeserve_request_seconds", "safeserve_score")


def listed(model: ServedModel) -> dict[str, Any]:
    """As OpenAI lists a model, with our status added."""
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "safeserve", "status": model.status()}


def info(model: ServedModel, instance: Instance) -> dict[str, Any]:
    """The keys of TEI's /info and of TGI's that have a meaning here."""
    about, settings, role = instance.service.info, instance.version.settings, instance.version.role
    labels = {
        "id2label": dict(enumerate(about.labels)),
        "label2id": {name: row for row, name in enumerate(about.labels)},
    }
    kinds = {Role.CLASSIFIER: {"classifier": labels}, Role.RERANKER: {"reranker": labels}}
    embedding = (
        {"embedding": {"dimensions": about.dimensions, "pooling": about.pooling}}
        if role in (Role.EMBEDDER, Role.SPARSE)
        else None
    )
    longest = about.budgets.max_input_tokens if about.budgets else about.max_tokens
    return {
        "model_id": model.name,
        "model_sha": instance.service.model_version,
        "model_dtype": instance.status["precision"],
        "model_pipeline_tag": about.task,
        "model_type": kinds.get(role, embedding),
        "served_model_name": model.name,
        "max_concurrent_requests": settings.max_open_requests,
        "max_client_batch_size": settings.max_texts,
        "max_input_length": longest,
        "max_input_tokens": longest,
        "max_total_tokens": about.budgets.max_total_tokens if about.budgets else None,
        "max_batch_tokens": instance.status["batch_tokens"],
        "max_best_of": 1,
        "max_stop_sequences": MOST_STOPS,
        **dict.fromkeys(("tokenization_workers", "validation_workers"), settings.workers),
        "tasks": [about.task, *about.also],
        "profile": settings.profile,
        "has_chat_template": about.chats,
        "auto_truncate": settings.truncate,
        "router": "safeserve",
        "version": __version__,
    }


class Prometheus(Collector):
    """The names are those on TorchServe, and so is the label ModelName."""

    def __init__(self, models: Models, unassigned: Metrics, last_bucket: str = "+Inf") -> None:
        """`unassigned` counts the requests that were for no version of any model."""
        self._models, self._unassigned, self._last_bucket = models, unassigned, last_bucket

    def reply(self) -> Reply:
        return Reply(200, "text/plain; version=0.0.4; charset=utf-8", generate_latest(self))

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for (name, label), labels, value in self._samples():
            if (stem := name.rpartition("_")[0]) in _HISTOGRAMS:
                family, kind = stem, "histogram"
            else:
                family, kind = (stem, "counter") if name.endswith("_total") else (name, "gauge")
            own = {label[0]: self._last_bucket if label == ("le", "Inf") else label[1]} if label else {}
            families.setdefault(family, Metric(family, "", kind)).add_sample(name, labels | own, value)
        return list(families.values())

    def _samples(self) -> Iterator[tuple[Series, dict[str, str], float]]:
        memory = self._models.memory
        yield Series("safeserve_memory_bytes"), {}, memory.used
        yield Series("safeserve_memory_limit_bytes"), {}, memory.limit
        yield Series("safeserve_store_warnings"), {}, len(self._models.warnings)
        yield from ((series, {"ModelName": ""}, value) for series, value in self._unassigned.outcomes().items())
        for model in self._models:
            status, named = model.status(), {"ModelName": model.name}
            yield Series("safeserve_model_loaded"), named, model.instance is not None
            yield Series("safeserve_model_failed"), named, bool(model.error or model.update_error)
            yield Series("safeserve_workers_failed"), named, sum(bool(each["error"]) for each in status["workers"])
            versions = {each.status["model_version"]: each for each in (model.previous, model.version) if each}
            for version_name, version in versions.items():
                values = version.metrics.counters(version.status)
                values |= Metrics.gauges(status) if version is model.version else {}
                yield from (
                    (series, named | {"model_version": version_name}, value) for series, value in values.items()
                )
