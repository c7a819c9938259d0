"""Recognises a model folder, and refuses a broken one before anything heavy is imported."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.checkpoint import calibration, sharding
from safeserve.checkpoint.adapter import MERGE_STEPS, Adapter, read_adapter
from safeserve.checkpoint.archive import check_format, is_packaged, read_version
from safeserve.checkpoint.calibration import Calibration
from safeserve.checkpoint.files import AGAIN, check_present, read_config, read_shapes
from safeserve.checkpoint.labels import MAP_FILE, find_labels
from safeserve.checkpoint.locate import ADAPTER_CONFIG, find_root
from safeserve.checkpoint.modules import SETFIT_CONFIG, module_folders, read_modules
from safeserve.checkpoint.saved_keys import CROSS, DENSE, SPARSE, TRANSFORMERS, Handover
from safeserve.checkpoint.sentence import SentenceModel, read_kind, read_sentence_model
from safeserve.checkpoint.torchserve_example import as_settings, read_example
from safeserve.checkpoint.vocabulary import check_tokenizer, tokenizer_files
from safeserve.checkpoint.weights import (
    ADAPTER_STEMS,
    Weights,
    check_against,
    check_no_others_named,
    find_files,
    read_weights,
)
from safeserve.core import task_names
from safeserve.core.errors import FatalError
from safeserve.core.log import log
from safeserve.core.prompts import Prompts
from safeserve.core.settings import SERVE_DEFAULTS, Settings, gather, is_from_the_hub

SETFIT_HEAD = "model_head.pkl"
LINEAR_HEAD = "model_head.safetensors"  # what packaging makes of it
# By the end of the name of the model's class. The first that fits counts.
_TASKS = {
    "ForSequenceClassification": task_names.CLASSIFICATION,
    "ForTokenClassification": task_names.TOKEN_CLASSIFICATION,
    "ForQuestionAnswering|ForQuestionAnsweringSimple": task_names.QUESTION_ANSWERING,
    "ForMaskedLM|XLMWithLMHeadModel|FlaubertWithLMHeadModel": task_names.FILL_MASK,
    "ForCausalLM|LMHeadModel|ForConditionalGeneration|MTModel|DecoderModel": task_names.CAUSAL,
    "Model|ForPreTraining": task_names.EMBEDDING,
}
_WITH_LABELS_OR_SPANS = (task_names.CLASSIFICATION, task_names.TOKEN_CLASSIFICATION, task_names.QUESTION_ANSWERING)


@dataclass(frozen=True)
class Checkpoint:
    root: Path
    body: Path  # where config.json and the weights are; for an adapter, its base's folder
    tokenizer: Path | str | None  # a folder or a Hub id; None if safeserve loads no transformers model itself
    config: dict[str, Any]
    weights: Weights
    adapter: Adapter | None
    sentence: SentenceModel | None
    head: Path | None  # SetFit's
    task: str  # the kind of model to load
    code: Path  # SageMaker's folder for a user's own code, which need not exist
    example: dict[str, Any]
    notes: list[str]  # what was repaired, and what may be wrong
    version: str | None  # the archive's
    labels: list[str] | None = None
    trusted: bool = False  # its own code may run
    calibration: Calibration | None = None
    added_prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the setting's

    @property
    def prompts(self) -> Prompts:
        if not self.sentence:
            return Prompts("", dict(self.added_prompts))
        by_name = {**self.sentence.prompts, **self.added_prompts}
        return Prompts(by_name.get(self.sentence.default_prompt_name or "", ""), by_name)

    @property
    def generates(self) -> bool:
        return task_names.generates(self.task)

    @property
    def seq2seq(self) -> bool:
        return self.task in task_names.SEQ2SEQ

    @property
    def saved_dtype(self) -> str:
        return self.config.get("dtype") or self.config.get("torch_dtype") or "float32"

    @property
    def handover(self) -> Handover | None:
        return self.sentence.handover if self.sentence else None

    @property
    def sparse(self) -> bool:
        return self.sentence is not None and self.sentence.kind == SPARSE

    @property
    def scored_tokens(self) -> tuple[int, int | None] | None:
        return self.sentence.scored_tokens if self.sentence else None

    @property
    def may_unpickle(self) -> bool:
        """Whether a pickle may name any class. A folder or an archive is its user's own, and so are its hooks."""
        return self.trusted or not is_from_the_hub(self.root)

    def chosen(self, environ: Mapping[str, str], flags: Mapping[str, str] = {}) -> dict[str, Any]:
        """The settings that someone has set, once they are known to suit the model."""
        values = gather(self.root, environ, flags, as_settings(self.example))
        served = self.under(Settings(**values))
        if served.task != task_names.CLASSIFICATION:
            if "threshold" in values:
                log.warning("threshold is not applied, because this model is not a classifier")
        elif calibration.is_foreign(path := self.root / calibration.FILE_NAME):
            log.warning("%s is not applied, because `safeserve calibrate` did not write it", path)
        if isinstance(served.tokenizer, Path):  # Here, so that an engine's start does not pay for it again.
            check_tokenizer(
                served.tokenizer, served.config.get("vocab_size") if served.weights.embedding_rows() else None
            )
        return values

    def settings_to_serve(self, flags: Mapping[str, str], defaults: Mapping[str, Any]) -> Settings:
        """`defaults` are for the settings that nobody has set."""
        return Settings(**{**SERVE_DEFAULTS, **defaults, **self.chosen(os.environ, flags)})

    def under(self, settings: Settings) -> "Checkpoint":
        """As these settings have it served. Any encoder can give embeddings, whatever head it has."""
        task = self.task if settings.task == "auto" else task_names.kind(settings.task)
        if task != self.task and self.sentence and self.sentence.kind != DENSE:  # The task names its transformer's.
            return _with_network(self.root, None, None, self.code, self.version).under(settings)
        unnamed = not self.config.get("architectures") and not self.sentence
        if (
            unnamed
            and settings.task == "auto"
            and (self.weights.head_rows() or "qa_outputs.weight" in self.weights.shapes)
        ):
            raise FatalError(
                f"{self.body / 'config.json'} names no architecture, and the weights have a head. Set task."
            )
        pretrained = task == task_names.FILL_MASK and any(
            name.endswith("PreTraining") for name in _classes(self.config)
        )
        if task != self.task and not (unnamed or pretrained) and (task != task_names.EMBEDDING or self.seq2seq):
            raise FatalError(f"The task is set to {settings.task}, and {self.root} holds a model for {self.task}.")
        if settings.model_parallel and not task_names.generates(task):
            raise FatalError("model_parallel is for generators. To use several GPUs for this model, set workers.")
        if settings.num_shard > 1:
            if task != task_names.CAUSAL:
                raise FatalError("num_shard is for causal generators. To use several GPUs for this model, set workers.")
            sharding.check(self.config, settings)
        if not settings.trust_remote_code:
            self._refuse_fetched_kernels()
        head = self.head if task == task_names.CLASSIFICATION else None
        served = dataclasses.replace(
            self, task=task, head=head, trusted=settings.trust_remote_code, added_prompts=settings.prompts
        )
        calibrated = task == task_names.CLASSIFICATION and settings.calibration
        served = dataclasses.replace(served, calibration=calibration.read(self.root) if calibrated else None)
        if head:
            _check_setfit_head(head)
        elif task in _WITH_LABELS_OR_SPANS and not self.handover and not self.scored_tokens:
            return dataclasses.replace(served, labels=served._check_head())
        return served

    def _refuse_fetched_kernels(self) -> None:
        """transformers takes an implementation like owner/name for a Hub repository, and would run what it holds."""
        configs = [self.config, *(module.config for module in read_modules(self.root) if module.kind in TRANSFORMERS)]
        if found := re.search(r'"\w*_implementation\w*": [^,]*?"([^"/]+/[^"]+)"', json.dumps(configs)):
            raise FatalError(f"{self.root} asks for the code of {found[1]}. If you trust that, set trust_remote_code.")

    def _check_head(self) -> list[str] | None:
        parts = [*([self.adapter.weights] if self.adapter else []), self.weights]
        if not self.trusted and not any(part.has_head() for part in parts):
            raise FatalError(
                f"{parts[0].files[0]} has no head for {self.task}, so its labels would be random. Save the trained "
                "model itself, not its base. To serve embeddings instead, set task to feature-extraction."
            )
        if self.task == task_names.QUESTION_ANSWERING:
            return None
        rows = next(filter(None, (part.head_rows() for part in parts)), None)
        return find_labels(self.root, self.config, rows, prefer_map="mode" in self.example)


def inspect(folder: Path) -> Checkpoint:
    check_format(folder)
    root = find_root(folder)
    head, version = _find_setfit_head(root), read_version(folder)
    code = (root if (root / "code").is_dir() else folder) / "code"
    if is_from_the_hub(root):  # We fetch no such folder, but another program that shares the cache may have.
        code = Path(os.devnull, "code")
    sentence = read_sentence_model(root) if head else _find_sentence_model(root)
    if not sentence or sentence.has_network:
        return _with_network(root, sentence, head, code, version)

    folders = module_folders(sentence.modules)
    files = [path for each in folders for path in find_files(each) or find_files(each, ADAPTER_STEMS)]
    shapes = {f"{path.parent}/{name}": shape for path in files for name, shape in read_shapes(path).items()}
    return Checkpoint(
        root=root,
        body=sentence.modules[0].folder,
        tokenizer=None,
        config={},
        weights=Weights(files, shapes),
        adapter=None,
        sentence=sentence,
        head=head,
        task=task_names.CLASSIFICATION if head or sentence.kind == CROSS else task_names.EMBEDDING,
        code=code,
        example=read_example(root),
        notes=[],
        version=version,
    )


def _find_sentence_model(root: Path) -> SentenceModel | None:
    """None for a folder that transformers alone describes."""
    if not (root / "modules.json").exists() and not (root / "1_Pooling").is_dir():
        return None
    if read_kind(root) != DENSE:
        return read_sentence_model(root)
    modules = read_modules(root)
    own = modules[0].folder if modules else root
    # A head outranks the modules of the sentence-transformers model that it was trained from.
    trained_as = read_config(own / ADAPTER_CONFIG, {}).get("task_type")
    if trained_as in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        return None
    if _task(read_config(own / "config.json", {})) in _WITH_LABELS_OR_SPANS:
        return None
    sentence = read_sentence_model(root)
    return None if sentence.has_network and len(modules) == 1 else sentence


def _with_network(
    root: Path, sentence: SentenceModel | None, head: Path | None, code: Path, version: str | None
) -> Checkpoint:
    """A folder whose transformers model safeserve loads itself."""
    modules = read_modules(root)
    own = modules[0].folder if modules else root
    files = find_files(own)
    whole = read_weights(own, files) if files or not (own / ADAPTER_CONFIG).exists() else None
    adapter = read_adapter(own, whole, is_packaged(root))
    body = adapter.base if adapter else own
    weights = whole or read_weights(body, find_files(body))
    config = read_config(body / "config.json")
    check_no_others_named(weights, config)
    if not config.get("auto_map"):
        check_against(weights, config)
    notes = list(weights.repairs)
    if adapter:
        config = _adapted(config, adapter)
        notes.append(f"The adapter in {own} is merged into the weights of {body}.")

    example, task = read_example(root), _task(config)
    if adapter and not modules and task == task_names.EMBEDDING:  # It takes the modules of its base.
        sentence = _find_sentence_model(body)
        if sentence and sentence.handover:
            raise FatalError(f"{root} is an adapter for {body}, where {sentence.handover.reason}. {MERGE_STEPS}")
    if sentence:
        task = task_names.CLASSIFICATION if head or sentence.kind == CROSS else task_names.EMBEDDING
    if task is None:
        raise FatalError(
            f"{body / 'config.json'} names {', '.join(_classes(config))}, which is for none of the tasks that "
            f"safeserve serves: {', '.join(task_names.NAMES)}."
        )
    # TorchServe's example packs no tokenizer, and fetches that of model_name.
    run = [own.parent] if adapter and own.name.startswith(("adapter", "checkpoint")) else []
    tokenizer = next(filter(tokenizer_files, (own, root, *run, body)), None) or example.get("model_name")
    if not tokenizer and adapter and adapter.base != own:
        tokenizer = adapter.config["base_model_name_or_path"]
    if not tokenizer:
        raise FatalError(f"{own} has no tokenizer. Save it there with tokenizer.save_pretrained(folder).")
    return Checkpoint(
        root, body, tokenizer, config, weights, adapter, sentence, head, task, code, example, notes, version
    )


def _classes(config: dict[str, Any]) -> list[str]:
    names = config.get("architectures") or ["Model"]
    return list(map(str, names)) if isinstance(names, list) else [str(names)]


def _task(config: dict[str, Any]) -> str | None:
    names = _classes(config)
    task = next((task for ends, task in _TASKS.items() if any(re.search(f"({ends})$", name) for name in names)), None)
    return task_names.SEQ2SEQ[0] if task == task_names.CAUSAL and config.get("is_encoder_decoder") else task


def _adapted(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """The base's config, with the class, the labels and the vocabulary that the training gave it."""
    own = read_config(adapter.folder / "config.json", {})
    config = config | {key: own[key] for key in ("id2label", "problem_type", "pad_token_id") if key in own}
    if adapter.architecture:
        config["architectures"] = [adapter.architecture]
    if rows := adapter.weights.embedding_rows():
        config["vocab_size"] = rows
    resized = adapter.weights.head_rows() not in (None, len(config.get("id2label") or ()))
    if "id2label" not in own and (resized or (adapter.folder / MAP_FILE).exists()):
        config.pop("id2label", None)
    return config


def _find_setfit_head(root: Path) -> Path | None:
    """A pickle beside the tensors comes from training again in an unpacked archive, so it is the newer."""
    if found := next((root / name for name in (SETFIT_HEAD, LINEAR_HEAD) if (root / name).exists()), None):
        return found
    card = root / "README.md"  # Before 1.0, setfit wrote no config of its own.
    tagged = card.is_file() and re.search(rb"^(- |library_name: )setfit\s*$", card.read_bytes()[:4096], re.MULTILINE)
    return root / SETFIT_HEAD if (root / SETFIT_CONFIG).exists() or (tagged and read_modules(root)) else None


def _check_setfit_head(path: Path) -> None:
    if not path.exists():
        raise FatalError(
            f"{path} cannot be read: it is missing, and setfit would make an untrained one. {AGAIN} To serve only "
            "the embeddings, set task to feature-extraction."
        )
    read_shapes(path) if path.name == LINEAR_HEAD else check_present(path)
