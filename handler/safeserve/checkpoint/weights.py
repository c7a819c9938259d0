"""A folder's weight files, and what their names and shapes show to be wrong with them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safeserve.checkpoint.files import AGAIN, Shapes, read_config, read_shapes
from safeserve.checkpoint.locate import nested_models
from safeserve.core.errors import FatalError

ADAPTER_STEMS = ("adapter_model", "adapter_model")
_WRAPPERS = {
    r"(?<![^.])_orig_mod\.": "was saved while compiled, so `_orig_mod.` is taken out of its keys",
    r"^module\.": "was saved inside DataParallel, so `module.` is taken out of its keys",
}
_NUMBERED_SHARD = re.compile(r"-(\d+)-of-(\d+)\.\w+$")
_LAYER = re.compile(r"((?:\w+\.)?(?:encoder|transformer)\.layer\.)(\d+)(\..+)")  # BERT and its kin
_EMBEDDING = re.compile(r"(\w+\.)?(embeddings\.word_embeddings|wte|(decoder\.)?embed_tokens|shared)\.weight")
_LAST_LAYERS = ("classifier", "classifier.out_proj", "score", "classification_head.out_proj")
_HEAD_WORDS = re.compile("classif|score|head|logit|summary|qa_|cls|proj")
QUANTISED = re.compile(r"(.+?)\.(weight\.(?:nested_)?(?:absmax|quant_map)|weight\.quant_state\..+|SCB|weight_format)$")
LOW_RANK = re.compile(r"\.(lora_\w+|trainable_tokens_\w+)")


@dataclass(frozen=True)
class Weights:
    files: list[Path]
    shapes: Shapes  # by plain name
    repairs: list[str] = field(default_factory=list)  # Where there are any, transformers cannot read the files itself.

    def embedding_rows(self) -> int | None:
        return next((shape[0] for name, shape in self.shapes.items() if _EMBEDDING.fullmatch(name)), None)

    def head_rows(self) -> int | None:
        shapes = (self.shapes.get(f"{name}.weight", ()) for name in _LAST_LAYERS)
        return next((shape[0] for shape in shapes if len(shape) == 2 and shape[1] > 1), None)  # 4 bits: one column

    def has_head(self) -> bool:
        return any(map(_HEAD_WORDS.search, self.shapes))

    @property
    def unmerged(self) -> bool:
        return any(map(LOW_RANK.search, self.shapes))


def plain_name(key: str) -> str | None:
    """Without what torch.compile, DataParallel and PEFT add. None for a weight that a trained copy has replaced."""
    for pattern in (*_WRAPPERS, r"^base_model\.model\.", r"\.base_layer(?=\.)", r"\.modules_to_save(\.default)?(?=\.)"):
        key = re.sub(pattern, "", key)
    return None if ".original_module." in key else key


def find_files(folder: Path, stems: tuple[str, str] = ("model", "pytorch_model")) -> list[Path]:
    for stem, suffix in zip(stems, (".safetensors", ".bin"), strict=True):
        if (path := folder / (stem + suffix)).exists() or path.is_symlink():
            return [path]
        if (index := folder / f"{stem}{suffix}.index.json").exists():
            if not isinstance(shards := read_config(index).get("weight_map"), dict) or not shards:
                raise FatalError(f"{index} lists no shards. {AGAIN}")
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
        for path in folder.glob(f"{stem}-*-of-*{suffix}"):
            if found := _NUMBERED_SHARD.search(path.name):
                numbers = (f"{number:0{len(found[1])}}" for number in range(1, min(int(found[2]), 9999) + 1))
                return [folder / f"{stem}-{number}-of-{found[2]}{suffix}" for number in numbers]
    return []


def read_weights(folder: Path, files: list[Path]) -> Weights:
    if not files:
        inside = [path for path in nested_models(folder) if path.name.startswith("checkpoint")]
        remedy = f"To serve a checkpoint inside it, name that folder, such as {inside[-1]}." if inside else AGAIN
        raise FatalError(f"{folder} has no model.safetensors or pytorch_model.bin. {remedy}")
    saved = {key: shape for path in files for key, shape in read_shapes(path).items()}
    repairs = [what for pattern, what in _WRAPPERS.items() if any(re.search(pattern, key) for key in saved)]
    if len(files) > 1 and not any(folder.glob("*.index.json")):
        repairs.append("has no index, so the shards are found by their names")
    shapes = {name: shape for key, shape in saved.items() if (name := plain_name(key))}
    if _check_quantised(files[0], shapes):
        repairs.append(
            "was quantised by bitsandbytes, and is expanded again; for smaller weights, set precision to int8"
        )
    return Weights(files, shapes, [f"{files[0].name} {what}." for what in repairs])


def _check_quantised(path: Path, shapes: Shapes) -> bool:
    layers: dict[str, set[str]] = {}
    for found in filter(None, map(QUANTISED.match, shapes)):
        layers.setdefault(found[1], set()).add(found[2].removeprefix("weight.").partition(".")[0])
    for layer, parts in layers.items():
        four = {"absmax", "quant_map", "quant_state"}
        if parts - {"weight_format"} not in ({"SCB"}, four, four | {"nested_absmax", "nested_quant_map"}):
            raise FatalError(
                f"{path} was quantised by bitsandbytes, and lacks some of the scales of {layer}. Load the base model "
                "without quantization_config, add the adapter, call merge_and_unload(), and save that."
            )
    return bool(layers)


def check_no_others_named(weights: Weights, config: dict[str, Any]) -> None:
    """transformers would load those in place of the files that are proven and packaged."""
    path = weights.files[0]
    usual = path.name if len(weights.files) == 1 else "model.safetensors.index.json"
    if (named := config.get("transformers_weights")) not in (None, usual):
        raise FatalError(
            f"The config beside {path} names other weights, {named}, in transformers_weights. Give the ones to serve "
            f"the name {usual}, and remove that key."
        )


def check_against(weights: Weights, config: dict[str, Any]) -> None:
    """What can be told without the model's class. Loading then checks every name."""
    path, rows, stated = weights.files[0], weights.embedding_rows(), config.get("vocab_size")
    if rows and stated and rows != stated and not config.get("is_encoder_decoder"):
        raise FatalError(
            f"{path} has {rows:,} embedding rows, and config.json has vocab_size {stated:,}. They come from different "
            "saves; save the model again with save_pretrained."
        )
    layers: dict[int, dict[str, str]] = {}
    for found in filter(None, map(_LAYER.fullmatch, weights.shapes)):
        if not LOW_RANK.search(found[0]) and not QUANTISED.match(found[0]):
            layers.setdefault(int(found[2]), {})[found[3]] = found[1]
    count = config.get("num_hidden_layers") or config.get("n_layers")
    if not layers or not isinstance(count, int):
        return
    if max(layers) + 1 != count:
        raise FatalError(
            f"{path} has {max(layers) + 1} layers, and config.json has {count}. They come from different saves; save "
            "the model again with save_pretrained."
        )
    for number in range(count):
        for name, prefix in layers[min(layers)].items():
            others = all(name in each for place, each in layers.items() if place != number)
            if count > 2 and others and name not in layers.get(number, {}):
                raise FatalError(f"{path} lacks {prefix}{number}{name}, which would be random. {AGAIN}")
