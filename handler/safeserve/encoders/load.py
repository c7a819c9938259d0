"""Which class runs each kind of model in torch."""

from safeserve.checkpoint.folder import Checkpoint
from safeserve.core import task_names
from safeserve.core.settings import Settings
from safeserve.encoders.base import Encoder
from safeserve.encoders.heads import SequenceEncoder, TokenEncoder
from safeserve.encoders.library import LibraryEncoder
from safeserve.encoders.splade import SpladeEncoder
from safeserve.encoders.states import StatesEncoder
from safeserve.encoders.static import StaticEncoder


def load_encoder(checkpoint: Checkpoint, settings: Settings) -> Encoder:
    if checkpoint.handover:
        return LibraryEncoder(checkpoint, settings)
    if checkpoint.sentence and checkpoint.sentence.static:
        return StaticEncoder(checkpoint.sentence, settings)
    if checkpoint.sparse:
        return SpladeEncoder(checkpoint, settings)
    if checkpoint.head or checkpoint.task == task_names.EMBEDDING:
        return StatesEncoder(checkpoint, settings)
    return (SequenceEncoder if checkpoint.task == task_names.CLASSIFICATION else TokenEncoder)(checkpoint, settings)
