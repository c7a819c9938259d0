"""Loads a model with sentence-transformers or setfit, where safeserve does not implement all that it holds."""

import contextlib
import importlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

import transformers

from safeserve.checkpoint import saved_keys
from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.locate import ADAPTER_CONFIG
from safeserve.checkpoint.modules import SETFIT_CONFIG, module_folders
from safeserve.checkpoint.sentence import SentenceModel
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.diagnostics.catalogue import describe
from safeserve.diagnostics.stack import release
from safeserve.engine.metadata.tokenizer import check_sentencepiece
from safeserve.engine.stock import compat
from safeserve.engine.tasks.setfit import head_pickle

_WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


def load(checkpoint: Checkpoint) -> Any:
    """A SentenceTransformer, a SparseEncoder or a CrossEncoder, on the CPU. For SetFit, its body."""
    sentence, handover = checkpoint.sentence, checkpoint.handover
    assert sentence and handover
    needs = f"{checkpoint.root} needs {handover.package}, because {handover.reason}."
    if handover.needs_trust and not checkpoint.trusted:
        raise FatalError(f"{needs} That is code of the model's choosing. If you trust it, set trust_remote_code.")
    try:
        package = importlib.import_module(handover.package.replace("-", "_"))
    except ImportError as error:
        raise FatalError(
            f"{needs} It cannot be imported ({error}). Run: {extras.install_line(handover.package)}"
        ) from None
    _check_version(sentence, needs)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with _refusing_random_weights(), weights_only(checkpoint):
            model = (
                _setfit_body(package, checkpoint) if handover.package == "setfit" else _sentence(package, checkpoint)
            )
    except (FatalError, MemoryError):
        raise
    except Exception as error:
        for folder in module_folders(sentence.modules):
            check_sentencepiece(folder)
        raise FatalError(f"{needs} That cannot load it either: {describe(error).splitlines()[0][:300]}") from None
    # The library takes a text that looks like an address or a path for a picture, and would fetch it.
    if others := [each for each in getattr(model, "modalities", ()) if each not in ("text", "message")]:
        raise FatalError(
            f"{checkpoint.root} also reads the modality {others[0]}, and safeserve serves only text models."
        )
    compat.keep_sparse_attention(model)
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def weights_only(checkpoint: Checkpoint) -> Iterator[None]:
    """With torch before 2.6, older versions of the library run whatever a module's pytorch_model.bin names."""
    forcing = not checkpoint.trusted and _WEIGHTS_ONLY not in os.environ
    if forcing:
        os.environ[_WEIGHTS_ONLY] = "1"
    try:
        yield
    finally:
        if forcing:
            del os.environ[_WEIGHTS_ONLY]


def _check_version(sentence: SentenceModel, needs: str) -> None:
    """An older library would ignore the keys that it does not know."""
    installed = importlib.import_module("sentence_transformers").__version__
    if sentence.version and (saved := release(sentence.version)[:2]) > release(installed)[:2]:
        raise FatalError(
            f"{needs} It was saved by version {sentence.version}, and this is {installed}. "
            f"Run: {extras.install_line(f'sentence-transformers>={saved[0]}.{saved[1]}')}"
        )


def _sentence(package: Any, checkpoint: Checkpoint) -> Any:
    assert checkpoint.sentence
    model_class = getattr(package, checkpoint.sentence.kind)
    # A model's own code, and an adapter's base, may live in another repository.
    self_contained = not checkpoint.trusted and not (checkpoint.body / ADAPTER_CONFIG).exists()
    options = {"device": "cpu", "trust_remote_code": checkpoint.trusted, "local_files_only": self_contained}
    known = inspect.signature(model_class.__init__).parameters
    return model_class(str(checkpoint.root), **{name: value for name, value in options.items() if name in known})


def _setfit_body(setfit: Any, checkpoint: Checkpoint) -> Any:
    """safeserve runs the head itself, so it can serve only where setfit, too, makes nothing of the new keys."""
    path = checkpoint.root / SETFIT_CONFIG
    with head_pickle.in_place_of_joblib(checkpoint.may_unpickle):
        model = setfit.SetFitModel.from_pretrained(
            str(checkpoint.root), device="cpu", trust_remote_code=checkpoint.trusted
        )
    for name in saved_keys.unimplemented(read_config(path), saved_keys.SETFIT):
        if hasattr(model, name):
            raise FatalError(f"{path} sets {name}, which setfit applies and safeserve does not. Upgrade safeserve.")
    return model.model_body


@contextlib.contextmanager
def _refusing_random_weights() -> Iterator[None]:
    """transformers makes up the weights that a file lacks, and the library does not pass its report on."""
    stock = vars(transformers.PreTrainedModel)["from_pretrained"]

    def from_pretrained(model_class: type, *arguments: Any, **options: Any) -> Any:
        wants_report = options.pop("output_loading_info", False)
        model, report = stock.__func__(model_class, *arguments, **options, output_loading_info=True)
        if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
            raise FatalError(
                f"{model.name_or_path} lacks {len(missing)} of the model's weights, such as {min(missing)}. They would "
                "be random. Save the trained model again."
            )
        return (model, report) if wants_report else model

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    try:
        yield
    finally:
        transformers.PreTrainedModel.from_pretrained = stock
