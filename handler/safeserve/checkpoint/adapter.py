"""A PEFT adapter: its settings, its weights, and where its base model is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.checkpoint import hub
from safeserve.checkpoint.files import AGAIN, read_config
from safeserve.checkpoint.locate import ADAPTER_CONFIG
from safeserve.checkpoint.weights import ADAPTER_STEMS, Weights, find_files, read_weights
from safeserve.core.errors import FatalError

MERGE_STEPS = "Load it with PEFT, call merge_and_unload(), and save the result and its tokenizer with save_pretrained."
COPIED_BASE = ".safeserve-base"  # in a server's private copy of an adapter's folder
_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
    "FEATURE_EXTRACTION": "Model",
}


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]
    weights: Weights
    base: Path  # the adapter's own folder, where that holds the base's weights too

    @property
    def architecture(self) -> str | None:
        """The end of the name of the class that it was trained on."""
        named = (self.config.get("auto_mapping") or {}).get("base_model_class")
        return _CLASSES.get(str(self.config.get("task_type")), named)


def read_adapter(folder: Path, whole: Weights | None, packaged: bool) -> Adapter | None:
    """`whole` holds the full weights in the folder, if there are any. In an archive of ours, they are final."""
    path = folder / ADAPTER_CONFIG
    if whole and whole.unmerged and not path.exists():
        raise FatalError(
            f"{whole.files[0]} holds an unmerged LoRA adapter, and there is no {ADAPTER_CONFIG} to give its scale. "
            f"Copy that file from the training run. Or: {MERGE_STEPS}"
        )
    if not path.exists():
        return None
    config = read_config(path)
    named = str(config.get("base_model_name_or_path") or "")
    if whole and not whole.unmerged and not (named and _near(folder, named) == folder.resolve()):
        if packaged or not find_files(folder, ADAPTER_STEMS):
            return None
        raise FatalError(
            f"{folder} holds an adapter beside full weights, which may or may not have it merged. If they have, remove "
            f'{ADAPTER_CONFIG}. If they are its base, set base_model_name_or_path there to ".".'
        )
    if config.get("peft_type") != "LORA":
        raise FatalError(
            f"{path} is of type {config.get('peft_type')}, and only LoRA and DoRA merge here. {MERGE_STEPS}"
        )
    if whole and whole.unmerged:
        return Adapter(folder, config, whole, folder)
    if not (files := find_files(folder, ADAPTER_STEMS)):
        raise FatalError(f"{folder} has {ADAPTER_CONFIG}, but no adapter_model.safetensors. {AGAIN}")
    weights = read_weights(folder, files)
    if not weights.unmerged:
        raise FatalError(f"{files[0]} holds no LoRA weights. Save the adapter again with the PEFT model's own method.")
    return Adapter(folder, config, weights, folder if whole else _find_base(path, named, config.get("revision")))


def _near(folder: Path, named: str) -> Path | None:
    """A relative path was written from wherever the training ran, which is the adapter's folder or one above it."""
    places = (start / Path(named).expanduser() for start in (folder, *folder.resolve().parents))
    return next((place.resolve() for place in places if find_files(place)), None)


def _find_base(path: Path, named: str, revision: str | None) -> Path:
    if (copied := path.parent / COPIED_BASE).is_dir():
        return copied.resolve()
    try:
        if named and (
            base := _near(path.parent, named) or (hub.is_id(named) and hub.cached_or_fetched(named, revision))
        ):
            return base
    except FatalError:
        pass
    raise FatalError(
        f"{path.parent} holds only an adapter, and its base model, {named or 'which it does not name'}, is neither "
        f"here nor to be had from the Hub. Set base_model_name_or_path in {path.name} to the base's folder. Or merge "
        "it where the base is, with `safeserve package`."
    )
