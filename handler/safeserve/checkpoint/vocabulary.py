"""Whether a folder has a tokenizer, and whether that belongs to the model."""

from pathlib import Path

from safeserve.checkpoint.files import AGAIN, check_present, read_config
from safeserve.core.errors import FatalError

_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_WORTH_PARSING = 4e6  # bytes. A larger file would take most of a second, and loading it checks the same.


def tokenizer_files(folder: Path) -> list[Path]:
    return [path for pattern in _FILES for path in sorted(folder.glob(pattern)) if not path.name.startswith(".")]


def check_tokenizer(folder: Path, rows: int | None) -> None:
    path = tokenizer_files(folder)[0]
    check_present(path)
    read_config(folder / "tokenizer_config.json", {})
    if path.stat().st_size > _WORTH_PARSING or path.name not in _FILES[:2]:
        return
    if path.name == "vocab.txt":
        base, added = len(set(path.read_bytes().splitlines())), len(read_config(folder / "added_tokens.json", {}))
    elif isinstance(model := (described := read_config(path)).get("model"), dict):
        base, added = len(model.get("vocab") or ()), len(described.get("added_tokens") or ())
    else:
        raise FatalError(f"{path} does not describe a tokenizer. {AGAIN}")
    if rows and base:
        check_sizes(rows, base, base + added, f"The tokenizer in {path}")


def check_sizes(rows: int, base_tokens: int, all_tokens: int, subject: str = "The tokenizer") -> list[str]:
    """Refuses another model's tokenizer. Returns a warning where it may be one, or where added tokens lack rows."""
    sizes = f"{subject} has {base_tokens:,} tokens, and the model's embedding has {rows:,} rows"
    # Embeddings are padded to a round size, but not by thousands of rows and a fifth of the whole.
    if base_tokens > rows or all_tokens < min(0.8 * rows, rows - 2048):
        raise FatalError(
            f"{sizes}, so they do not belong together. Save the tokenizer that the model was trained with into its "
            "folder."
        )
    if all_tokens > rows:
        return [
            f"{all_tokens - rows} added tokens have no embedding row, so a text that holds one is refused. "
            "Call model.resize_token_embeddings(len(tokenizer)) before training."
        ]
    if rows % 8 and all_tokens < rows - 512:  # as BERT's cased vocabulary is to its uncased one
        return [f"{sizes}. Check that it is the one that the model was trained with."]
    return []
