"""Has an engine and the model's own library answer the same texts, each in a process of its own."""

import contextlib
import dataclasses
import logging
import math
import pickle
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from safeserve.checkpoint.folder import LINEAR_HEAD, Checkpoint
from safeserve.core import extras, machine, modes, task_names
from safeserve.core.errors import FatalError, RequestError
from safeserve.core.jobs import Job, Result
from safeserve.core.log import log
from safeserve.core.scratch import scratch_folder
from safeserve.core.settings import Settings
from safeserve.diagnostics import catalogue
from safeserve.families import why_not_native
from safeserve.ipc.messages import ModelSpec
from safeserve.supervisor.supervisor import Supervisor
from safeserve.tools.comparison.samples import Sample, samples

_BYTES_PER_WEIGHT = 12  # two copies in float32, and room to run them


@dataclass(frozen=True)
class Comparison:
    library: str
    compared: list[str] = field(default_factory=list)  # the inputs that both answered
    differences: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # why an input, or the whole model, was not compared

    def __str__(self) -> str:
        if self.differences:
            return (
                f"The answers differ from those of {self.library}: {'; '.join(self.differences)}. Please report this."
            )
        skipped = "; ".join(self.skipped)
        if not self.compared:
            return f"The answers were not compared with those of {self.library}: {skipped}."
        same = f"The answers match those of {self.library} for {', '.join(self.compared)}."
        return f"{same} Not compared: {skipped}." if skipped else same


def compare(checkpoint: Checkpoint, settings: Settings) -> Comparison:
    """In eager mode and float32, since the probe holds every other mode and precision to that."""
    checkpoint = checkpoint.under(settings)
    library = "setfit" if checkpoint.head else "sentence-transformers" if checkpoint.sentence else "transformers"
    if obstacle := _obstacle(checkpoint, settings, library):
        return Comparison(library, skipped=[obstacle])
    log.info("comparing the answers with those of %s", library)
    settings = _plainest(settings)
    with scratch_folder("verdict") as scratch:
        verdict = scratch / "verdict"
        command = [sys.executable, "-m", "safeserve.tools.comparison.reference", str(verdict)]
        quiet = subprocess.DEVNULL
        # The child imports the library while the engine starts.
        with subprocess.Popen([*command, library], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as child:
            try:
                max_tokens, answered, refused = _our_answers(checkpoint, settings)
            except FatalError as error:
                child.kill()
                raise _not_compared(library, f"the model does not answer here in float32: {error}") from None
            child.communicate(pickle.dumps((checkpoint, settings, max_tokens, answered)))
        if child.returncode:
            raise _not_compared(library, catalogue.diagnose_exit(child.returncode).cause)
        found: Comparison = pickle.loads(verdict.read_bytes())
    return dataclasses.replace(found, skipped=found.skipped + refused)


def require_answers_without_torch(checkpoint: Checkpoint, settings: Settings) -> None:
    """No library can run there, but a native model can still show that it answers. Raises FatalError."""
    checkpoint = checkpoint.under(settings)
    pickled = any(path.suffix != ".safetensors" for path in checkpoint.weights.files)
    if extras.has_torch() or why_not_native(checkpoint) or pickled:
        return
    try:
        _our_answers(
            checkpoint, dataclasses.replace(_plainest(settings), device="cpu", model_parallel=False, num_shard=1)
        )
    except FatalError as error:
        raise FatalError(f"The model does not answer here. To go on anyway, add --no-compare. {error}") from None


def _plainest(settings: Settings) -> Settings:
    device = "cpu" if settings.device == "cpu" else "auto"  # An archive for a GPU may be made on a machine without one.
    settings = dataclasses.replace(
        settings, compile=(modes.EAGER,), precision="float32", device=device, preload=False, truncate=True
    )
    return dataclasses.replace(
        settings, calibration=False, threshold=None, prompts={}
    )  # The library knows of none of them.


def _not_compared(library: str, cause: str) -> FatalError:
    return FatalError(
        f"The comparison with {library} failed: {cause.rstrip('.')}. To go on without it, add --no-compare."
    )


def _obstacle(checkpoint: Checkpoint, settings: Settings, library: str) -> str | None:
    if not extras.is_installed(library.replace("-", "_")):
        return f"it is not installed ({extras.install_line(library)})"
    if not extras.has_torch():
        return f"it needs the extra `torch` ({extras.install_line(*extras.PACKAGES['torch'])})"
    if checkpoint.head and checkpoint.head.name == LINEAR_HEAD:
        return "it cannot read an archive's head, so check the folder that the archive was made from"
    own_tokenizer = checkpoint.tokenizer in (None, checkpoint.body) and "do_lower_case" not in checkpoint.example
    if checkpoint.notes or not own_tokenizer:
        return "safeserve repairs or merges this folder, and the library would read it as it is"
    if checkpoint.seq2seq and settings.task not in ("auto", task_names.SEQ2SEQ[0]):
        return f"its version 5 has no pipeline for {settings.task}"
    if checkpoint.task == task_names.QUESTION_ANSWERING:
        return f"its version 5 has no pipeline for {checkpoint.task}"
    if _BYTES_PER_WEIGHT * sum(map(math.prod, checkpoint.weights.shapes.values())) > machine.free_memory():
        return "two copies of the model in float32 do not fit in the free memory"
    return None


def _our_answers(checkpoint: Checkpoint, settings: Settings) -> tuple[int, list[Sample], list[str]]:
    """The longest text in tokens, the samples that were answered, and why the others were not."""
    answered, refused = [], []
    with _quiet_log(), contextlib.closing(Supervisor(ModelSpec(checkpoint.root, settings))) as supervisor:
        info = supervisor.wait_until_ready()
        for sample in samples(checkpoint, [info.task, *info.also], info.max_tokens):
            [number] = supervisor.submit([Job([sample.text], [sample.options])])
            outcome = supervisor.collect({number: None})[number]
            if isinstance(outcome, Result):
                answered.append(sample._replace(ours=outcome.predictions[0]))
            elif isinstance(outcome, RequestError) and outcome.kind.status >= 500:
                raise FatalError(f"{sample.name}: {outcome.message}")
            elif isinstance(outcome, RequestError):
                refused.append(f"{sample.name}, which safeserve refuses ({outcome.message})")
    return info.max_tokens, answered, refused


@contextlib.contextmanager
def _quiet_log() -> Iterator[None]:
    """This engine is not the one that the user asked about."""
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
