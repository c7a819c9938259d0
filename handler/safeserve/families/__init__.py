"""The architectures that the mode native implements. Nothing here imports torch."""

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.families import (
    albert,
    bert,
    deberta,
    distilbert,
    electra,
    gemma,
    gpt2,
    llama,
    modernbert,
    mpnet,
    nomic,
    roberta,
)
from safeserve.families.family import Config, Family

FAMILIES: dict[str, type[Family]] = {  # by the model_type in config.json
    "bert": bert.Bert,
    "roberta": roberta.Roberta,
    "xlm-roberta": roberta.Roberta,
    "camembert": roberta.Roberta,
    "mpnet": mpnet.Mpnet,
    "distilbert": distilbert.DistilBert,
    "electra": electra.Electra,
    "albert": albert.Albert,
    "deberta-v2": deberta.Deberta,
    "modernbert": modernbert.ModernBert,
    "nomic_bert": nomic.NomicBert,
    "gte": nomic.Gte,
    "gemma3_text": gemma.Gemma3,
    "gpt2": gpt2.Gpt2,
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "qwen2": llama.Qwen2,
    "qwen3": llama.Qwen3,
}


def why_not_native(checkpoint: Checkpoint) -> str | None:
    config, sentence = checkpoint.config, checkpoint.sentence
    if checkpoint.sparse or (sentence and not sentence.has_network):
        return "it does not implement this kind of model"
    kinds = [
        kind for kind, family in FAMILIES.items() if (family.generates if checkpoint.generates else family.encodes)
    ]
    if (kind := config.get("model_type")) not in kinds:
        return f"it implements {', '.join(kinds)}, and this model is a {kind}"
    if checkpoint.trusted and config.get("auto_map"):
        return f"trust_remote_code is set, so the model's own code runs in place of transformers' {kind}"
    looks_ahead = checkpoint.generates and config.get("is_causal") is False
    if key := "is_causal" if looks_ahead else FAMILIES[kind].unimplemented_key(config):
        return f"it does not implement the {key} that config.json sets"
    return None


def family_of(checkpoint: Checkpoint, resolved: Config, positions: int) -> Family:
    """`resolved` is transformers' own config, with its defaults filled in."""
    config = dict(resolved)
    if window := checkpoint.config.get("sliding_window"):  # Some versions of transformers halve Gemma's on loading.
        config["sliding_window"] = window
    if checkpoint.scored_tokens:
        config["scored_tokens"] = checkpoint.scored_tokens
    return FAMILIES[config["model_type"]](config, head_of(checkpoint), positions)


def head_of(checkpoint: Checkpoint) -> str | None:
    """The task whose head follows the body. None where the states themselves are wanted."""
    return None if checkpoint.head or checkpoint.task == task_names.EMBEDDING else checkpoint.task
