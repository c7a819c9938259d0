"""The architectures that the mode native implements. Nothing here imports torch."""

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.families import bert, distilbert, electra, gpt2, llama, mpnet, roberta
from safeserve.families.family import Family

FAMILIES: dict[str, type[Family]] = {  # by the model_type in config.json
    "bert": bert.Bert,
    "roberta": roberta.Roberta,
    "xlm-roberta": roberta.Roberta,
    "camembert": roberta.Roberta,
    "mpnet": mpnet.Mpnet,
    "distilbert": distilbert.DistilBert,
    "electra": electra.Electra,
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
    kinds = [kind for kind, family in FAMILIES.items() if family.generates == checkpoint.generates]
    if (kind := config.get("model_type")) not in kinds:
        return f"it implements {', '.join(kinds)}, and this model is a {kind}"
    if key := FAMILIES[kind].unimplemented_key(config):
        return f"it does not implement the {key} that config.json sets"
    return None


def head_of(checkpoint: Checkpoint) -> str | None:
    """The task whose head follows the body. None where the states themselves are wanted."""
    return None if checkpoint.head or checkpoint.task == task_names.EMBEDDING else checkpoint.task
