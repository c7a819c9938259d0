"""Whose replies a caller expects, and the defaults that follow. Some identical requests need different replies."""

import dataclasses
import functools
import re
from collections.abc import Mapping

from safeserve.core import task_names
from safeserve.core.errors import Kind, RequestError
from safeserve.core.options import (
    ClassifyOptions,
    EmbedOptions,
    EncoderOptions,
    EntityOptions,
    FillMaskOptions,
    QuestionOptions,
    SamplingParams,
    ZeroShotOptions,
)
from safeserve.core.settings import PROFILES, Settings
from safeserve.wire.message import Record, RouteRules, Style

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


@functools.lru_cache(maxsize=256)
def default_record(settings: Settings, task: str, profile: str, sparse: bool, rules: RouteRules) -> Record:
    style = Style(profile=profile, cosine=rules.cosine)
    if sparse:
        return Record([], EmbedOptions(truncate=settings.truncate, sparse=True), style=style)
    if not task_names.generates(task):
        return Record(
            [],
            dataclasses.replace(_default_options(task, profile, rules.pooled), truncate=settings.truncate),
            style=style,
        )
    key = {"summarization": "summary_text", "translation": "translation_text"}.get(task.partition("_")[0])
    causal = task == task_names.CAUSAL
    style = Style(key=key or "generated_text", nested=causal, with_prompt=causal, profile=profile)
    rules_of = "tgi" if rules.tgi_sampling or (rules.is_root and profile in (HUB, OLD_HUB)) else "transformers"
    return Record([], SamplingParams(truncate=settings.truncate, rules_of=rules_of), style=style)


def _default_options(task: str, profile: str, pooled: bool) -> EncoderOptions:
    if task == task_names.ZERO_SHOT:
        return ZeroShotOptions()
    hosted = profile in (HUB, OLD_HUB, TEI)
    return {
        task_names.CLASSIFICATION: ClassifyOptions(top_k=None, best_only=False) if hosted else ClassifyOptions(),
        task_names.EMBEDDING: EmbedOptions(pooled=hosted or pooled, normalize=profile == TEI),
        task_names.TOKEN_CLASSIFICATION: EntityOptions(),
        task_names.QUESTION_ANSWERING: QuestionOptions(),
        task_names.FILL_MASK: FillMaskOptions(),
    }[task_names.kind(task)]
