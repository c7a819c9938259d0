"""Recognises a model folder, and refuses a broken one before anything heavy is imported."""

import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.checkpoint.archive import check_format
from safeserve.checkpoint.example import as_settings, read_example
from safeserve.core.errors import StartError
from safeserve.core.settings import CAUSAL, CLASSIFICATION, SEQ2SEQ, gather

SETFIT_HEAD = "model_head.pkl"
LINEAR_HEAD = "model_head.safetensors"  # what packaging makes of it
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "DecoderModel")


@dataclass(frozen=True)
class Checkpoint:
    root: Path
    body: Path  # where config.json and the weights are
    tokenizer: Path | str  # a folder, or a Hub id
    config: dict[str, Any]
    weights: list[Path]
    head: Path | None  # SetFit's
    task: str
    code: Path  # SageMaker's folder for a user's own code, which need not exist

    @property
    def generates(self) -> bool:
        return self.task != CLASSIFICATION

    @property
    def seq2seq(self) -> bool:
        return self.task in SEQ2SEQ

    def chosen(self, environ: Mapping[str, str], flags: Mapping[str, str] = {}) -> dict[str, Any]:
        """The settings that someone has set."""
        values = gather(self.root, environ, flags, as_settings(read_example(self.root)))
        task = values.get("task", "auto")
        if task not in ("auto", self.task) and not (self.seq2seq and task.startswith(SEQ2SEQ)):
            raise StartError(f"The task is set to {task}, and {self.root} holds a model for {self.task}.")
        if values.get("model_parallel") and not self.generates:
            raise StartError("model_parallel is for generators. To use several GPUs for this model, set workers.")
        return values

    def digest(self) -> str:
        """Covers everything that a compiled artifact depends on."""
        digest = hashlib.sha256()
        configs = [self.body / name for name in ("config.json", "tokenizer_config.json", "sentence_bert_config.json")]
        for path in [*filter(Path.exists, configs), *self.weights]:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.hexdigest()


def read_config(path: Path, default: Any = None) -> Any:
    if default is not None and not path.exists():
        return default
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartError(f"{path} is missing. Copy the whole folder that save_pretrained wrote.") from None
    except (OSError, ValueError) as error:
        raise StartError(f"{path} cannot be read as JSON: {error}. Copy or save the model again.") from None


def find_root(folder: Path) -> Path:
    """The folder itself, or the one folder inside it that holds a model, as in a .mar or a tarred directory."""
    if not folder.is_dir():
        raise StartError(f"{folder} is not a folder.")
    if _holds_model(folder):
        return folder
    nested = [child for child in sorted(folder.iterdir()) if _holds_model(child)]
    if len(nested) == 1:
        return nested[0]
    if nested:
        raise StartError(f"{folder} holds several models: {', '.join(path.name for path in nested)}. Name one of them.")
    raise StartError(f"{folder} has no config.json. Name the folder that save_pretrained wrote.")


def has_model(folder: Path) -> bool:
    return folder.is_dir() and any(map(_holds_model, [folder, *folder.iterdir()]))


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "modules.json").is_file()


def inspect(folder: Path) -> Checkpoint:
    check_format(folder)
    root = find_root(folder)
    # A pickle beside the tensors comes from training again in an unpacked archive, so it is the newer.
    head = next((root / name for name in (SETFIT_HEAD, LINEAR_HEAD) if (root / name).exists()), None)
    if head is None and (root / "config_setfit.json").exists():
        head = root / SETFIT_HEAD
    body = root / read_config(root / "modules.json", [{"path": ""}])[0]["path"] if head else root
    config = read_config(body / "config.json")
    if head:
        _check_file(head)
    task = CLASSIFICATION if head else _task(root, config)
    tokenizer: Path | str | None = body
    if not any(next(body.glob(pattern), None) for pattern in _TOKENIZER_FILES):
        tokenizer = read_example(root).get("model_name")  # TorchServe's example packs none, and fetches this one.
    if not tokenizer:
        raise StartError(f"{body} has no tokenizer. Save it there with tokenizer.save_pretrained(folder).")
    weights = _weight_files(body)
    for path in weights:
        _check_file(path)
    return Checkpoint(
        root, body, tokenizer, config, weights, head, task, (root if (root / "code").is_dir() else folder) / "code"
    )


def _task(root: Path, config: dict[str, Any]) -> str:
    names = config.get("architectures") or []
    if any(name.endswith("ForSequenceClassification") for name in names):
        return CLASSIFICATION
    if any(name.endswith(_GENERATORS) for name in names):
        return SEQ2SEQ[0] if config.get("is_encoder_decoder") else CAUSAL
    found = ", ".join(names) or "no architecture"
    raise StartError(
        f"{root} is neither a classifier nor a generator: its config.json names {found}, and there is no "
        f"{SETFIT_HEAD}. Save the model with its head, as a class like AutoModelForCausalLM loads it."
    )


def _weight_files(body: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (body / name).exists():
            return [body / name]
        if (index := body / f"{name}.index.json").exists():
            return [body / shard for shard in sorted(set(read_config(index)["weight_map"].values()))]
    raise StartError(f"{body} has no model.safetensors or pytorch_model.bin. Copy or save the model again.")


def _check_file(path: Path) -> None:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(64)
            if start.startswith(b"version https://git-lfs"):
                raise StartError(f"{path} is a git-lfs pointer, not the file. Run: git lfs pull")
            expected = 1
            if path.suffix == ".safetensors":
                expected = 8 + struct.unpack_from("<Q", start.ljust(8, b"\0"))[0]
                if expected <= size:
                    file.seek(8)
                    tensors = json.loads(file.read(expected - 8))
                    tensors.pop("__metadata__", None)
                    expected += max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    except OSError as error:
        raise StartError(f"{path} cannot be read: {error.strerror}. Copy or save the model again.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise StartError(f"{path} is not a safetensors file. Copy or save the model again.") from None
    if size < expected:
        raise StartError(f"{path} is truncated: it has {size:,} of {expected:,} bytes. Copy or save the model again.")
