"""`python -m safeserve.archives.export MODEL FOLDER TASK TRUSTED` writes an archive's versions of the model's files.

They are an adapter's merged weights, and a SetFit head as tensors if it is linear.
"""

import shutil
import sys
from pathlib import Path

from safeserve.checkpoint.folder import LINEAR_HEAD, Checkpoint, inspect
from safeserve.core import extras
from safeserve.core.errors import FatalError
from safeserve.core.settings import Settings
from safeserve.engine.tasks.setfit import head_pickle
from safeserve.engine.tasks.setfit.linear_forms import as_linear
from safeserve.engine.tasks.setfit.linear_head import LinearHead
from safeserve.engine.tasks.setfit.task import SetFit


def export(checkpoint: Checkpoint, settings: Settings, folder: Path) -> None:
    if checkpoint.head and (head := _linear_head(checkpoint, settings)):
        head.save(folder / LINEAR_HEAD)
    if checkpoint.adapter:
        _merge_adapter(checkpoint, folder)


def _linear_head(checkpoint: Checkpoint, settings: Settings) -> LinearHead | None:
    """With torch, the head is also tried on its body."""
    assert checkpoint.head
    if not extras.has_torch():
        if (found := head_pickle.outline(checkpoint.head)) is None:  # It is compressed, or has other classes.
            extras.require("sklearn", f"{checkpoint.head} has to be loaded to be read")
            found = head_pickle.load(checkpoint.head, checkpoint.may_unpickle)
        return as_linear(found)
    from safeserve.engine.stock.encoder.load import load_encoder

    head = SetFit(checkpoint, settings, load_encoder(checkpoint, settings)).head
    return head if isinstance(head, LinearHead) else None


def _merge_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    assert checkpoint.adapter
    extras.require("adapters", f"{checkpoint.adapter.folder} holds an adapter", "peft")
    from safeserve.engine.stock import pretrained

    model, tokenizer, _ = pretrained.load(checkpoint, checkpoint.saved_dtype if checkpoint.generates else "float32")
    if (sentence := checkpoint.sentence) and sentence.folder != checkpoint.root:  # The modules are the base's.
        for path in sentence.folder.iterdir():
            if path.is_dir() and path.name[0].isdecimal():
                shutil.copytree(path, folder / path.name)
            elif path.name in ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"):
                shutil.copy(path, folder)
    for part in (model, tokenizer):
        part.save_pretrained(folder / checkpoint.adapter.folder.relative_to(checkpoint.root))


if __name__ == "__main__":
    try:
        settings = Settings(task=sys.argv[3], trust_remote_code=sys.argv[4] == "True", calibration=False)
        export(inspect(Path(sys.argv[1])).under(settings), settings, Path(sys.argv[2]))
    except FatalError as error:
        sys.exit(str(error))
