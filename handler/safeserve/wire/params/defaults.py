"""A model's own parameters, which apply where a request says nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from safeserve.checkpoint import calibration
from safeserve.checkpoint.calibration import Calibration
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Job
from safeserve.core.options import (
    ClassifyOptions,
    EncoderOptions,
    Options,
    PromptOptions,
    RankOptions,
    SamplingParams,
    ZeroShotOptions,
)
from safeserve.core.parameters import overridden
from safeserve.core.prompts import Prompts
from safeserve.core.settings import Settings
from safeserve.wire.dialects import profiles
from safeserve.wire.message import Record, RouteRules, Style
from safeserve.wire.params import encoder, sampling


def beneath(given: dict[str, Any], own: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """A request's parameters, with those of the model's that this kind of request takes."""
    options = record.options
    # Clients write null for all that their user has left out. No client does so for these.
    meant = ("id", "split", "merge", *(["top_k"] if isinstance(options, ClassifyOptions) else []))
    said = {name: value for name, value in given.items() if value is not None or name in meant}
    if isinstance(options, SamplingParams):
        echoes = record.style.dialect == "inputs"  # OpenAI's bodies have a default of their own.
        suiting = {name: value for name, value in own.items() if echoes or name not in ("return_full_text", "echo")}
        return overridden(suiting, said, sampling.ALIASES)
    options = encoder.asked_for(options, {**own, **said})
    suiting = {name: value for name, value in own.items() if encoder.takes(options, name)}
    return overridden(suiting, said, encoder.ALIASES)


def options_of(settings: Settings, task: str, sparse: bool) -> Options:
    """Those of a request that gives no parameter. Raises FatalError unless the model takes all of its own."""
    record, own = profiles.default_record(settings, task, profiles.PIPELINE, sparse, RouteRules()), settings.parameters
    try:
        if isinstance(record.options, SamplingParams):
            sampling.check_may_be_defaults(own)
            return sampling.read_sampling_params(dict(own), record.options, record.style)[0]
        return encoder.read_options(dict(own), record.options, record.style)[0]
    except RequestError as error:
        raise refusal(error) from None


def without_ranking(settings: Settings) -> Settings:
    """For a classifier that ranks too. Some of its parameters are only for the requests that rank."""
    own = settings.parameters
    only_for_ranking = [
        name for name in own if encoder.takes(RankOptions(), name) and not encoder.takes(ClassifyOptions(), name)
    ]
    try:
        encoder.read_options({name: own[name] for name in only_for_ranking}, RankOptions(), Style())
    except RequestError as error:
        raise refusal(error) from None
    return dataclasses.replace(settings, parameters={name: own[name] for name in own if name not in only_for_ranking})


def trial(settings: Settings, task: str, sparse: bool, usual: Job) -> Job | None:
    """A request with only the model's own parameters, some of which the engine alone can judge."""
    options = options_of(settings, task, sparse)
    if isinstance(options, ZeroShotOptions):  # It takes no pair.
        return Job(["It works."], [options]) if options.candidate_labels else None
    return Job(usual.texts, [options]) if settings.parameters and isinstance(options, EncoderOptions) else None


def refusal(error: RequestError) -> FatalError:
    return FatalError(f"In the setting parameters (-p): {error.reply}")


def check(settings: Settings, task: str, sparse: bool, prompts: Prompts, fitted: Calibration | None) -> None:
    """Raises FatalError now for what would otherwise fail every request, or be ignored."""
    options = options_of(settings, task, sparse)
    if not isinstance(options, PromptOptions):
        if settings.prompts:
            raise FatalError("The setting prompts is for embeddings, rerankers and classifiers. Leave it out.")
        return
    try:
        prompts.find(options)
    except RequestError as error:
        raise refusal(error) from None
    if fitted and isinstance(options, ClassifyOptions):
        fitted.check_holds(calibration.parameters_of(options, prompts))


def check_model(checkpoint: Checkpoint, settings: Settings) -> None:
    """The same for a model that has not been loaded."""
    served = checkpoint.under(settings)
    task = served.task if settings.task == "auto" else settings.task
    may_rank = task_names.kind(task) == task_names.CLASSIFICATION
    check(without_ranking(settings) if may_rank else settings, task, served.sparse, served.prompts, served.calibration)
