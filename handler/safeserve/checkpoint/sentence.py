"""What a sentence-transformers folder says about its model, in the old layout and the new."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safeserve.checkpoint import saved_keys
from safeserve.checkpoint.files import read_config
from safeserve.checkpoint.modules import MODEL_CONFIG, Module, find_handover, read_modules
from safeserve.checkpoint.saved_keys import DENSE, POOLING_FLAGS, SPARSE, Handover
from safeserve.checkpoint.weights import find_files, read_weights
from safeserve.core.errors import FatalError


@dataclass(frozen=True)
class SentenceModel:
    folder: Path
    kind: str  # DENSE, SPARSE or CROSS
    modules: list[Module]
    handover: Handover | None
    prompts: dict[str, str]
    default_prompt_name: str | None
    similarity: str
    dimensions: int | None  # a dense embedding is cut to so many
    active_dimensions: int | None  # a sparse embedding keeps so many
    activation: str | None  # a cross-encoder's
    version: str | None  # of the library that saved it

    @property
    def static(self) -> bool:
        return self.modules[0].kind == "StaticEmbedding"

    @property
    def scored_tokens(self) -> tuple[int, int | None] | None:
        """For a language model that reranks: the ids of its yes, and of its no if that counts."""
        if self.handover or self.modules[-1].kind != "LogitScore":
            return None
        config = self.modules[-1].config
        return config["true_token_id"], config.get("false_token_id")

    @property
    def chats(self) -> bool:
        """Whether each text goes through the tokenizer's chat template."""
        return self.has_network and "message" in (self.modules[0].config.get("modality_config") or {})

    @property
    def has_network(self) -> bool:
        """Whether safeserve loads its transformers model, which can then be compiled."""
        return not self.handover and not self.static


def read_kind(root: Path) -> str:
    return read_config(root / MODEL_CONFIG, {}).get("model_type", DENSE)


def read_sentence_model(root: Path) -> SentenceModel:
    if not read_config(root / "modules.json", kind=list):
        raise FatalError(f"{root / 'modules.json'} lists no module. Save the model again.")
    modules, kind, config = read_modules(root), read_kind(root), read_config(root / MODEL_CONFIG, {})
    if kind not in saved_keys.PIPELINES:
        raise FatalError(
            f"{root / MODEL_CONFIG} has model_type {kind}, and safeserve serves {', '.join(saved_keys.PIPELINES)}."
        )
    handover = find_handover(root, kind, modules)
    for module in modules:
        if module.kind == "Pooling" and not handover:
            pooling_modes(module)
        elif module.kind in ("Dense", "LayerNorm", "StaticEmbedding"):
            read_weights(module.folder, find_files(module.folder))

    prompts = {name: text or "" for name, text in (config.get("prompts") or {}).items()}
    routes = {"query": "", "document": ""}  # The library always has these, and they choose a Router's modules.
    default = config.get("default_prompt_name")
    if default is not None and default not in routes | prompts:
        raise FatalError(f"{root / MODEL_CONFIG} has default_prompt_name {default}, and no such prompt. Add it.")
    similarity = config.get("similarity_fn_name")
    if similarity not in saved_keys.SIMILARITIES:
        similarity = "dot" if kind == SPARSE else "cosine"
    return SentenceModel(
        folder=root,
        kind=kind,
        modules=modules,
        handover=handover,
        prompts=routes | prompts if handover else prompts,
        default_prompt_name=default,
        similarity=similarity,
        dimensions=config.get("truncate_dim") if kind == DENSE else None,
        active_dimensions=config.get("max_active_dims"),
        activation=config.get("activation_fn"),
        version=(config.get("__version__") or {}).get("sentence_transformers"),
    )


def pooling_modes(module: Module) -> list[str]:
    config = module.config
    flagged = [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes: Any = config.get("pooling_mode") or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if not set(modes) <= set(POOLING_FLAGS):
        raise FatalError(f"{module.config_path} must name a pooling among {', '.join(POOLING_FLAGS)}.")
    return modes
