"""Labels a file: the answers go into a journal, which is joined with the input once it is whole."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.archives.source import open_model
from safeserve.checkpoint.identity import file_stamp
from safeserve.core.errors import FatalError
from safeserve.core.files import key, sha256
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.labelling.answers import answer, settings_for
from safeserve.labelling.columns import Columns
from safeserve.labelling.journal import Journal
from safeserve.labelling.progress import Progress
from safeserve.labelling.texts import Chunk, FileOptions, Texts
from safeserve.local.session import Session
from safeserve.tables import added, formats
from safeserve.tables.added import Added

_CHANGE_ANSWERS = ("task", "threshold", "precision", "truncate", "max_input_tokens", "max_text_chars", "max_windows")


@dataclass(frozen=True)
class Order:
    model: str
    flags: Mapping[str, str]
    parameters: Mapping[str, Any]
    file: FileOptions
    output: Path
    ray_address: str | None = None


class Outcome(NamedTuple):
    rows: int
    failed: int
    columns: list[str]


def label_file(order: Order) -> Outcome:
    path, output = order.file.path, order.output
    partial, draft = output.with_name(f"{output.name}.partial"), output.with_name(f"{output.name}.writing")
    _check_output(path, output, partial, draft)
    with open_model(order.model, order.flags) as source, contextlib.closing(Journal(partial)) as journal:
        checkpoint = source.checkpoint.under(Settings(**source.checkpoint.chosen(os.environ, order.flags)))
        if checkpoint.generates:
            raise FatalError(f"{order.model} generates text, and predict is for encoders. Use safeserve.load.")
        stamp, texts = file_stamp(path), Texts(order.file, checkpoint.task)
        table, defaults = texts.table, settings_for(0 if order.ray_address else texts.table.count)
        with contextlib.closing(Session(source, order.flags, defaults)) as session:
            columns = Columns(session.info, session.settings, order.parameters)
            named = added.beside(table.columns, columns.columns)
            writer = formats.output_for(output, table, named)
            journal.resume(_run_key(order, texts, session))
            if journal.rows:
                log.info("%s", f"resuming after {journal.rows:,} rows, from {partial}")
            progress, remaining = (
                Progress(table.count, journal.rows),
                itertools.islice(texts.chunks(), journal.chunks, None),
            )
            for cells in _label(order, session, columns, remaining, table.count):
                journal.add(cells)
                progress.show(journal.rows)
        try:
            if file_stamp(path) == stamp:
                writer.write(draft, journal.read())
            if file_stamp(path) != stamp:
                partial.unlink()
                raise FatalError(f"{path} changed while it was being labelled, so nothing was written.")
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)
        partial.unlink()
        return Outcome(journal.rows, journal.failed, [column.name for column in named])


def _label(
    order: Order, session: Session, columns: Columns, chunks: Iterator[Chunk], rows: int
) -> Iterator[list[Added]]:
    if order.ray_address is None:
        return (list(map(columns.cells, answer(session, chunk, columns.parameters))) for chunk in chunks)
    try:
        from safeserve.labelling import on_ray
    except ImportError as error:
        raise FatalError(f"--ray needs Ray ({error}). Run: pip install 'safeserve[ray]'") from None
    session.close()  # It has shown that the model works, and which columns it gives.
    model = str(Path(order.model).resolve()) if Path(order.model).exists() else order.model
    settings = dataclasses.asdict(session.settings)
    work = on_ray.Work(model, {**_shared(settings), **order.flags}, order.parameters, session.identity.digest, rows)
    return on_ray.label(order.ray_address, work, chunks)


def _shared(settings: Mapping[str, Any]) -> dict[str, Any]:
    """This shell's variables do not reach other machines."""
    return {name: settings[name] for name in (*_CHANGE_ANSWERS, "calibration", "trust_remote_code")}


def _run_key(order: Order, texts: Texts, session: Session) -> str:
    settings = _shared(dataclasses.asdict(session.settings))
    file = (sha256(order.file.path), order.file.reading, texts.places)
    return key(file, session.identity.digest, settings, dict(order.parameters))


def _check_output(path: Path, output: Path, *beside: Path) -> None:
    formats.format_of(output)
    if path.exists() and any(each.exists() and each.samefile(path) for each in (output, *beside)):
        raise FatalError(f"{output} is the input, which is never overwritten. Give -o another name.")
    if output.is_dir():
        raise FatalError(f"{output} is a folder. Give -o a file's name.")
    output.parent.mkdir(parents=True, exist_ok=True)
