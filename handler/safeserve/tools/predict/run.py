"""Labels a file: the answers go into a journal, which is joined with the input once it is whole."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safeserve.archives.source import for_other_machines, open_model
from safeserve.checkpoint.folder import Checkpoint
from safeserve.checkpoint.identity import file_stamp
from safeserve.core import extras, machine
from safeserve.core.breaks import Span
from safeserve.core.errors import FatalError
from safeserve.core.files import key, sha256, writing
from safeserve.core.log import log
from safeserve.core.settings import Settings
from safeserve.hosts.local.session import Session
from safeserve.tools.predict.answers import answer, settings_for
from safeserve.tools.predict.columns import Columns, Labelled
from safeserve.tools.predict.journal import AGAIN, Journal
from safeserve.tools.predict.progress import Progress
from safeserve.tools.predict.texts import Chunk, FileOptions, TextColumns
from safeserve.tools.tables import added, formats
from safeserve.tools.tables.table import Table
from safeserve.wire.params.encoder import takes

_CHANGE_ANSWERS = ("task", "threshold", "precision", "truncate", "max_input_tokens", "max_text_chars", "max_windows")


@dataclass(frozen=True)
class Order:
    model: str
    flags: Mapping[str, Any]
    file: FileOptions
    output: Path
    ray_address: str | None = None


class Outcome(NamedTuple):
    rows: int
    failed: int
    truncated: int
    written: int  # rows, which are more where each is a piece
    may_split: bool
    columns: list[str]


def label_file(order: Order) -> Outcome:
    path, output = order.file.path, order.output
    partial, draft = output.with_name(f"{output.name}.partial"), output.with_name(f"{output.name}.writing")
    _check_output(path, output, partial, draft)
    with open_model(order.model, order.flags) as source, contextlib.closing(Journal(partial)) as journal:
        settings = Settings(**source.checkpoint.chosen(os.environ, order.flags))
        checkpoint = source.checkpoint.under(settings)
        if checkpoint.generates:
            raise FatalError(f"{order.model} generates text, and predict is for encoders. Use safeserve.load.")
        stamp, texts = file_stamp(path), TextColumns(order.file, checkpoint.task)
        table, defaults = texts.table, settings_for(0 if order.ray_address else texts.table.count)
        here = {**order.flags, "device": "cpu"} if order.ray_address else order.flags  # The GPUs are the cluster's.
        with contextlib.closing(Session(source, here, defaults)) as session:
            columns = Columns(
                session.info, session.settings, {"model": source.name, "model_version": session.model_version}
            )
            named = added.beside(table.columns, columns.columns)
            place = texts.places[0 if columns.options.splits_first else -1]
            writer = formats.output_for(output, _without_texts(table, place) if columns.by_piece else table, named)
            journal.resume(_run_key(order, texts, session), columns.by_piece)
            if journal.rows:
                log.info("%s", f"resuming after {journal.rows:,} rows, from {partial}")
            progress, remaining = (
                Progress(table.count, journal.rows),
                itertools.islice(texts.chunks(), journal.chunks, None),
            )
            if order.ray_address:
                session.close()  # It has shown that the model works, and which columns it gives.
                labelled = _on_ray(order, settings, checkpoint, session.identity.digest, remaining, table.count)
            else:
                labelled = (list(map(columns.cells, answer(session, each, columns.parameters))) for each in remaining)
            with contextlib.closing(labelled):
                for cells in labelled:
                    journal.add(cells)
                    progress.show(journal.rows)
        try:
            if file_stamp(path) == stamp:
                if columns.by_piece:
                    table = table.in_pieces(place, lambda: map(columns.spans, journal.read()))
                    writer = formats.output_for(output, table, named)
                with writing(output, AGAIN):
                    writer.write(draft, itertools.chain.from_iterable(journal.read()))
            if file_stamp(path) != stamp:
                partial.unlink()
                raise FatalError(f"{path} changed while it was being labelled, so nothing was written.")
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)
        partial.unlink()
        spreads = formats.spreads_vectors(output)
        names = [name for column in named for name in (column.headings if spreads else [column.name])]
        return Outcome(
            journal.rows, journal.failed, journal.truncated, table.count, takes(columns.options, "split"), names
        )


def _without_texts(table: Table, place: int) -> Table:
    """To see whether the rest can be written. Only a text's pieces have to fit, and they are not known yet."""

    def spans() -> Iterator[list[Span | None]]:
        return ([(0, 0) if isinstance(row.cells[place], str) else None] for row in table.rows())

    return table.in_pieces(place, spans)


def _on_ray(
    order: Order, settings: Settings, model: Checkpoint, digest: str, chunks: Iterator[Chunk], rows: int
) -> Generator[list[Labelled], None, None]:
    extras.require("ray", "--ray runs the model on Ray")
    from safeserve.tools.predict import on_ray

    resolved = {"device": settings.device, "parameters": settings.parameters, "prompts": settings.prompts}
    flags = {**_shared(dataclasses.asdict(settings)), **order.flags, **resolved}
    memory = machine.expected_memory(sum(path.stat().st_size for path in model.weights.files))
    work = on_ray.Assignment(for_other_machines(order.model), flags, digest, rows, memory)
    return on_ray.label(str(order.ray_address), work, chunks)


def _shared(settings: Mapping[str, Any]) -> dict[str, Any]:
    """This shell's variables do not reach other machines."""
    return {name: settings[name] for name in (*_CHANGE_ANSWERS, "calibration", "trust_remote_code")}


def _run_key(order: Order, texts: TextColumns, session: Session) -> str:
    settings = _shared(dataclasses.asdict(session.settings))
    file = (sha256(order.file.path), order.file.reading, texts.places)
    where_given = filter(None, (session.settings.prompts, order.file.reading.sheet))
    return key(file, session.identity.digest, settings, session.settings.parameters, *where_given)


def _check_output(path: Path, output: Path, *beside: Path) -> None:
    formats.format_of(output)
    if path.exists() and any(each.exists() and each.samefile(path) for each in (output, *beside)):
        raise FatalError(f"{output} is the input, which is never overwritten. Give -o another name.")
    if output.is_dir():
        raise FatalError(f"{output} is a folder. Give -o a file's name.")
    output.parent.mkdir(parents=True, exist_ok=True)
