"""Whose replies a caller expects, and the defaults that follow. Some identical requests need different replies."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from safeserve.core import task_names
from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Answering, Decoding, Embedding, Entailment, Filling, Options, Tagging
from safeserve.core.settings import PROFILES, Settings
from safeserve.wire.message import Record, Style

PIPELINE, HUB, TEI, TORCHSERVE = PROFILES
OLD_HUB = "hub before 1.1"  # It expects the pipeline's zero-shot reply.
_ATTRIBUTE = re.compile(r"(?:^|[;,\s])profile=([^;,\s]*)")
_HUB_CLIENT = re.compile(r"\bhf_hub/(\d{1,4})\.(\d{1,4})")


def of(headers: Mapping[str, str], settings: Settings) -> str:
    """SageMaker passes on no header of the caller's but its custom attributes."""
    attribute = _ATTRIBUTE.search(headers.get("x-amzn-sagemaker-custom-attributes", ""))
    # Those attributes are free text, which may mean something else by a profile.
    named = headers.get("x-safeserve-profile") or (attribute[1] if attribute and attribute[1] in PROFILES else "")
    profile = named.strip().lower() or settings.profile
    if profile not in ("auto", *PROFILES):
        raise RequestError(Kind.INVALID_PARAMETER, f"X-Safeserve-Profile must be one of {', '.join(PROFILES)}.", named)
    if profile in ("auto", HUB) and (client := _HUB_CLIENT.search(headers.get("user-agent", ""))):
        return OLD_HUB if (int(client[1]), int(client[2])) < (1, 1) else HUB
    return PIPELINE if profile == "auto" else profile


def is_openai_client(headers: Mapping[str, str]) -> bool:
    """Programs that wrap one of OpenAI's libraries may change its User-Agent, but they leave its other headers."""
    return "OpenAI/" in headers.get("user-agent", "") or "x-stainless-lang" in headers


@functools.lru_cache(maxsize=16)
def default_record(settings: Settings, task: str, profile: str) -> Record:
    limits: dict[str, Any] = {"truncate": settings.truncate}
    if task_names.generates(task):
        key = {"summarization": "summary_text", "translation": "translation_text"}.get(task.partition("_")[0])
        causal = task == task_names.CAUSAL
        style = Style(key=key or "generated_text", nested=causal, with_prompt=causal, profile=profile)
        return Record([], Decoding(**limits), style=style)
    hosted = profile in (HUB, OLD_HUB, TEI)
    options = {
        task_names.CLASSIFICATION: lambda: (
            Options(top_k=None, best_only=False, **limits) if hosted else Options(**limits)
        ),
        task_names.ZERO_SHOT: lambda: Entailment(**limits),
        task_names.EMBEDDING: lambda: Embedding(pooled=hosted, normalize=profile == TEI, **limits),
        task_names.TAGGING: lambda: Tagging(**limits),
        task_names.ANSWERING: lambda: Answering(**limits),
        task_names.FILLING: lambda: Filling(**limits),
    }[task if task == task_names.ZERO_SHOT else task_names.kind(task)]()
    return Record([], options, style=Style(profile=profile))
