"""Loads a model's tokenizer, and finds the bounds that an encoder's tokens have to keep."""

import importlib
from pathlib import Path
from typing import Any

import transformers
from tokenizers import normalizers

from safeserve.checkpoint import bounds, vocabulary
from safeserve.checkpoint.folder import Checkpoint
from safeserve.core.errors import FatalError
from safeserve.core.files import read_json, write_json
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings
from safeserve.diagnostics.stack import release
from safeserve.engine.tokens import tokenizer_json
from safeserve.engine.tokens.tokenizer import Tokenizer


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    assert checkpoint.tokenizer
    options: dict[str, Any] = {"trust_remote_code": checkpoint.trusted}
    if "do_lower_case" in checkpoint.example and not checkpoint.generates:
        options["do_lower_case"] = str(checkpoint.example["do_lower_case"]).lower() == "true"
    remedy = f"Save the model's own into {checkpoint.root} with tokenizer.save_pretrained(folder)."
    try:
        tokenizer = read_tokenizer(checkpoint.tokenizer, local_files_only=True, **options)
    except FatalError:
        raise
    except Exception as error:  # tokenizers raises bare Exceptions.
        if not isinstance(checkpoint.tokenizer, str):
            check_sentencepiece(checkpoint.tokenizer)
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
            raise FatalError(f"The tokenizer in {checkpoint.tokenizer} cannot be loaded ({reason}). {remedy}") from None
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.tokenizer, **options)
        except OSError:
            message = f"{checkpoint.body} has no tokenizer, and the Hub did not give that of {checkpoint.tokenizer}."
            raise FatalError(f"{message} {remedy}") from None
    return tokenizer


def check_sentencepiece(folder: Path) -> None:
    """For a tokenizer that did not load. Without these packages, transformers blames tiktoken."""
    if not (found := [*folder.glob("*.model"), *folder.glob("*.spm")]):
        return
    try:
        for module in ("sentencepiece", "google.protobuf"):
            importlib.import_module(module)
    except ImportError:
        raise FatalError(f"{found[0]} is a sentencepiece tokenizer. Run: pip install sentencepiece protobuf") from None


def read_tokenizer(source: Path | str, **options: Any) -> Any:
    """What newer libraries saved is put into the older form, in a copy."""
    folder = Path(source)
    config = read_json(folder / "tokenizer_config.json") if release(transformers.__version__) < (5, 0) else {}
    saved_by_5 = config and "added_tokens_decoder" not in config
    if not (folder / "tokenizer.json").is_file() or not (saved_by_5 or tokenizer_json.OLD):
        return transformers.AutoTokenizer.from_pretrained(source, **options)
    described = read_json(folder / "tokenizer.json")
    tokenizer_json.suit_installed_version(described)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if (template := folder / "chat_template.jinja").is_file():
        config["chat_template"] = template.read_text(encoding="utf-8")
    with scratch_folder("tokenizer") as older:
        for path in folder.iterdir():
            Path(older, path.name).symlink_to(path.resolve())
        write_json(Path(older, "tokenizer.json"), described)
        write_json(Path(older, "tokenizer_config.json"), config)
        return transformers.AutoTokenizer.from_pretrained(older, **options)


def for_encoder(
    stock: Any,
    checkpoint: Checkpoint,
    settings: Settings,
    config: dict[str, Any],
    rows: int,
    first_position: int,
    warnings: list[str],
) -> Tokenizer:
    """The model has so many `rows` in its table of words. Adds to `warnings`."""
    saved = checkpoint.sentence.modules[0].config if checkpoint.sentence else {}
    if saved.get("do_lower_case"):
        _lower_case(stock)
    warnings += vocabulary.check_sizes(rows, stock.vocab_size, len(stock))
    stated = saved.get("max_seq_length")  # It outranks the tokenizer's own length.
    own = bounds.own_limit(config, first_position, stated or stock.model_max_length)
    if stated and bounds.reads_any_length(config):
        own = stated
    longest = bounds.longest_text(own, settings.max_input_tokens, warnings)
    return Tokenizer(stock, bounds.work_out(config, rows, first_position, longest, stock.pad_token_id))


def _lower_case(tokenizer: Any) -> None:
    """Inside the tokenizer, as sentence-transformers does it, so that a special token in a text stays one."""
    if not tokenizer.is_fast:
        getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True
        return
    backend = tokenizer.backend_tokenizer
    others = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
