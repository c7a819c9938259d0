"""Which of a folder's files are the model, as against the data, logs and secrets that a training run leaves there."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from safeserve.checkpoint import calibration
from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.folder import LINEAR_HEAD, SETFIT_HEAD, Checkpoint
from safeserve.checkpoint.locate import ADAPTER_CONFIG
from safeserve.checkpoint.modules import MODEL_CONFIG, SETFIT_CONFIG, TRANSFORMER_CONFIGS, module_folders, read_modules
from safeserve.checkpoint.vocabulary import tokenizer_files
from safeserve.checkpoint.weights import ADAPTER_STEMS, find_files
from safeserve.core import settings

# Every name that transformers' tokenizers save under. A test compares this list with the installed version's.
TOKENIZER_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("tokenizer.model", "spiece.model", "spm.model", "spm_char.model", "sentencepiece.model", "tiktoken.model"),
    *("sentencepiece.bpe.model", "source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json"),
    *("entity_vocab.json", "emoji.json", "byte_maps.json", "normalizer.json", "prophetnet.tokenizer"),
    *("word_pronunciation.json", "word_shape.json"),
)
_NAMES = {
    *TOKENIZER_NAMES,
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json", ADAPTER_CONFIG),
    *("modules.json", "router_config.json", "wordembedding_config.json", MODEL_CONFIG, *TRANSFORMER_CONFIGS),
    *(SETFIT_CONFIG, SETFIT_HEAD, LINEAR_HEAD, settings.FILE_NAME, calibration.FILE_NAME),
    *("index_to_name.json", "setup_config.json", "model-config.yaml"),
}
_NUMBERED = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_OTHER_TOKENIZERS = re.compile(r".+\.tiktoken|\w+tokenizer_config\.json|tokenizer\.[\d.]+\.json")
_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?")  # A model's terms may require that they go along.
_LIBRARY_FOLDERS = (".libs", ".dylibs")  # the only hidden ones that pip installs


def is_model_file(name: str) -> bool:
    return name in _NAMES or bool(_NUMBERED.fullmatch(name) or _OTHER_TOKENIZERS.fullmatch(name))


def needed_files(checkpoint: Checkpoint) -> set[Path]:
    """All below the model's root that serving it can read, apart from code/. A model card may quote training texts."""
    root = checkpoint.root
    modules = module_folders(checkpoint.sentence.modules if checkpoint.sentence else read_modules(root)[:1])
    files: set[Path] = set()
    for folder in {root, checkpoint.body, *modules}:
        if folder.is_relative_to(root) and folder.is_dir():
            files |= _of_one_folder(folder, whole=folder not in (root, checkpoint.body, *modules[:1]))
    if not checkpoint.head and not checkpoint.may_unpickle:  # A stranger's pickle that nothing has checked.
        files.discard(root / SETFIT_HEAD)
    if calibration.is_foreign(root / calibration.FILE_NAME):
        files.remove(root / calibration.FILE_NAME)
    return files


def _of_one_folder(folder: Path, whole: bool) -> set[Path]:
    """With `whole`, the folder is a module's, which only its library has written to."""
    weights = {*find_files(folder), *find_files(folder, ADAPTER_STEMS)}
    files = {path for path in weights if path.parent == folder} | set(folder.glob("additional_chat_templates/*.jinja"))
    for path in folder.iterdir():
        if _NUMBERED.fullmatch(path.name) and not path.name.endswith(".json"):
            continue  # Only the weights that are read count, and not a second copy in another format.
        if is_model_file(path.name) or _LICENCE.fullmatch(path.name) or (whole and not path.name.startswith(".")):
            files.add(path)
    python = _own_python(folder)
    named = {text for path in python for text in _strings(path) if not text.startswith(".")}
    files |= {*tokenizer_files(folder)[:1], *(path for path in folder.iterdir() if path.name in named)}
    return {path for path in files if path.is_file()} | python


def _own_python(folder: Path) -> set[Path]:
    """The files of the classes that the configs name, and what those import from beside them."""
    named = [module.kind for module in read_modules(folder)]
    for name in ("config.json", "tokenizer_config.json"):
        for classes in _as_list(read_config(folder / name, {}).get("auto_map")):
            named += map(str, _as_list(classes))
    return with_their_imports(folder, [name.rpartition(".")[0] for name in named])


def _as_list(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]


def with_their_imports(folder: Path, modules: list[str]) -> set[Path]:
    """The files of those modules that lie in the folder."""
    found: set[Path] = set()
    waiting = list(modules)
    while waiting:
        if not (name := waiting.pop().partition(".")[0]).isidentifier():
            continue
        for path in [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")]:
            if path not in found:
                found.add(path)
                waiting += _imports(path)
    return found


def _nodes(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # Running it says so, if it is ever run.
        return []


def _strings(path: Path) -> set[str]:
    """Among them are the names of the files that it reads, such as a tokenizer's vocabulary."""
    return {node.value for node in _nodes(path) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _imports(path: Path) -> Iterator[str]:
    for node in _nodes(path):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def code_files(folder: Path) -> Iterator[Path]:
    """A hook may read any file beside it, and whole libraries may be installed there. Nothing hidden is meant."""
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        hidden = path.name.startswith(".") and path.name not in _LIBRARY_FOLDERS
        if hidden or path.suffix == ".env" or path.name == "__pycache__" or (path / "pyvenv.cfg").exists():
            continue
        if path.is_file():
            yield path
        else:
            yield from code_files(path)
