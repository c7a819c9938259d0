"""The modules that a sentence-transformers folder lists, and whether safeserve can run them itself."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.checkpoint import saved_keys
from safeserve.checkpoint.files import AGAIN, read_config
from safeserve.checkpoint.saved_keys import Handover, Keys
from safeserve.core.errors import FatalError

MODEL_CONFIG, SETFIT_CONFIG = "config_sentence_transformers.json", "config_setfit.json"
# The library's first versions named this file after the architecture.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)


class Module(NamedTuple):
    kind: str  # the name of one of the library's classes, or the whole import path of any other
    folder: Path

    @property
    def config_path(self) -> Path:
        if self.kind not in saved_keys.TRANSFORMERS:
            return self.folder / "config.json"
        paths = [self.folder / name for name in TRANSFORMER_CONFIGS]
        return next(filter(Path.exists, paths), paths[0])

    @property
    def config(self) -> dict[str, Any]:
        optional = self.kind in (*saved_keys.TRANSFORMERS, "Normalize", "Dropout")
        return read_config(self.config_path, {} if optional else None)


def read_modules(root: Path) -> list[Module]:
    path = root / "modules.json"
    try:
        modules = [Module(_kind(entry["type"]), root / entry["path"]) for entry in read_config(path, [], list)]
    except (KeyError, TypeError, AttributeError):
        raise FatalError(f"{path} must give each module's type and path. {AGAIN}") from None
    if any(
        ".." in module.folder.parts[len(root.parts) :] or not module.folder.is_relative_to(root) for module in modules
    ):
        raise FatalError(f"{path} puts a module outside the model's folder. {AGAIN}")
    return modules


def _kind(import_path: str) -> str:
    found = re.fullmatch(r"sentence_transformers\.(?:\w+\.)*([A-Z]\w*)", import_path)
    return found[1] if found else import_path


def module_folders(modules: list[Module]) -> list[Path]:
    """With those of a Router's own modules, which only its config lists."""
    folders = [module.folder for module in modules]
    for folder in list(folders):
        folders += [folder / name for name in _routes(folder) if "/" not in name and name != ".."]
    return folders


def _routes(folder: Path) -> dict[str, Any]:
    """A Router's modules, each by its folder's name. Before version 5, the library kept them in config.json."""
    listed = [read_config(folder / name, {}).get("types") for name in ("config.json", "router_config.json")]
    return {name: kind for types in listed if isinstance(types, dict) for name, kind in types.items()}


def find_handover(root: Path, kind: str, modules: list[Module]) -> Handover | None:
    """None if safeserve implements everything that the folder holds."""
    found = list(_handovers(root, kind, modules))
    return max(found, key=lambda each: (each.needs_trust, each.package == "setfit"), default=None)


def _handovers(root: Path, kind: str, modules: list[Module]) -> Iterator[Handover]:
    def of_keys(path: Path, config: dict[str, Any], keys: Keys) -> list[Handover]:
        package = "setfit" if path.name == SETFIT_CONFIG else "sentence-transformers"
        names = saved_keys.unimplemented(config, keys)
        return [Handover(f"{path.relative_to(root)} sets {', '.join(names)}", package)] if names else []

    for module in modules:
        if "." in module.kind:
            yield Handover(f"modules.json lists the module {module.kind}", needs_trust=True)
        elif module.kind not in (*saved_keys.TRANSFORMERS, *saved_keys.MODULES):
            yield Handover(f"modules.json lists the module {module.kind}")
    for folder in module_folders(modules):
        for named in _classes_named_in(folder):
            if "." in _kind(named):
                yield Handover(f"{folder.name} names the class {named}", needs_trust=True)
    kinds = [module.kind for module in modules]
    if not re.fullmatch(saved_keys.PIPELINES[kind], " ".join(kinds)):
        yield Handover(f"modules.json lists {', '.join(kinds)} for a {kind}")
    for entry in read_config(root / "modules.json", kind=list):
        yield from of_keys(root / "modules.json", entry, saved_keys.MODULE_ENTRY)
    for name, keys in ((MODEL_CONFIG, saved_keys.MODEL), (SETFIT_CONFIG, saved_keys.SETFIT)):
        yield from of_keys(root / name, read_config(root / name, {}), keys)
    for module in modules:
        if module.kind in saved_keys.TRANSFORMERS:
            yield from of_keys(
                module.config_path, module.config, saved_keys.transformer_keys(kind, "LogitScore" in kinds)
            )
            yield from _of_architecture(root, module, "LogitScore" in kinds)
            if "message" in (module.config.get("modality_config") or {}):
                yield from _of_chat_template(root, module, alone=len(modules) == 1 and kind == saved_keys.DENSE)
        elif keys := saved_keys.MODULES.get(module.kind, {}):
            yield from of_keys(module.config_path, module.config, keys)
        if module.kind == "LogitScore" and not isinstance(module.config.get("true_token_id"), int):
            raise FatalError(f"{module.config_path} must give a true_token_id. {AGAIN}")
        if module.kind == "Dense":
            activation = str(module.config.get("activation_function", "torch.nn.Tanh"))
            if not activation.startswith("torch.nn."):
                reason = f"{module.config_path.relative_to(root)} names the activation {activation}"
                yield Handover(reason, needs_trust=True)


def _classes_named_in(folder: Path) -> list[str]:
    """Older versions of the library import and call whatever a Router or a table of words names."""
    named = [*_routes(folder).values()]
    named.append(read_config(folder / "wordembedding_config.json", {}).get("tokenizer_class", ""))
    return list(map(str, named))


def _of_architecture(root: Path, module: Module, scores_logits: bool) -> Iterator[Handover]:
    """The library saves the encoder of M2M100, Pegasus and their kin as a class that transformers cannot load alone."""
    path = module.folder / "config.json"
    config = read_config(path, {})
    for name in config.get("architectures") or ():
        if str(name).endswith("Encoder"):
            yield Handover(f"{path.relative_to(root)} names the architecture {name}")
    generates = module.config.get("transformer_task") == "text-generation"
    if scores_logits and not (generates and config.get("model_type") in saved_keys.PLAIN_LOGITS):
        yield Handover(f"modules.json lists the module LogitScore after a {config.get('model_type')}")


def _of_chat_template(root: Path, module: Module, alone: bool) -> Iterator[Handover]:
    """The library tells a template that asks for `task` whether it has a query or a document."""
    path = module.folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
    if alone or template is None or re.search(r"\{[{%][^}]*\btask\b", template):
        yield Handover(f"{module.config_path.relative_to(root)} sets modality_config")
