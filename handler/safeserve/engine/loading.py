"""Which workload a checkpoint is."""

from safeserve.checkpoint.folder import SETFIT_HEAD, Checkpoint
from safeserve.core import machine
from safeserve.core.settings import Settings
from safeserve.engine.decoder.model import Generator
from safeserve.engine.encoder.model import Encoder
from safeserve.engine.interface import Setup, Workload
from safeserve.models import pretrained


def import_for(checkpoint: Checkpoint) -> None:
    if checkpoint.head and checkpoint.head.name == SETFIT_HEAD:
        import safeserve.tasks.setfit.pickled_head  # noqa: F401
    pretrained.import_classes(checkpoint)


def thread_count(settings: Settings) -> int:
    return settings.threads or max(1, machine.cpu_limit() // max(1, settings.workers))


def load(setup: Setup) -> Workload:
    return Generator(setup) if setup.checkpoint.generates else Encoder(setup)
