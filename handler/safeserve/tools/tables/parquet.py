"""Parquet, read and written in batches with pyarrow."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from safeserve.core.errors import FatalError
from safeserve.tools.tables.added import Added, Column, Content
from safeserve.tools.tables.table import Row, Spans, Table

_BATCH = 4096  # rows
_TYPES = {
    Content.TEXT: pa.string(),
    Content.NUMBER: pa.float64(),
    Content.WHOLE: pa.int64(),
    Content.FLAG: pa.bool_(),
    Content.TEXTS: pa.list_(pa.string()),
    Content.JSON: pa.string(),
}


class Parquet(Table):
    unit = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = sum(map(len, self.batches()))
        self.schema = pq.ParquetFile(path).schema_arrow
        self.columns = self.schema.names

    def batches(self) -> Iterator[pa.RecordBatch]:
        try:
            with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                yield from file.iter_batches(_BATCH, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise FatalError(f"{self.path} cannot be read as Parquet: {error}") from None

    def rows(self) -> Iterator[Row]:
        cells = (row for batch in self.batches() for row in zip(*map(_values, batch.columns), strict=True))
        return (Row(number, row) for number, row in enumerate(cells, 1))

    def in_pieces(self, place: int, spans: Spans) -> Table:
        return _ParquetInPieces(self, place, spans)


class _ParquetInPieces(Parquet):
    """It stays in Arrow, so the other columns keep their types."""

    def __init__(self, whole: Parquet, place: int, spans: Spans) -> None:
        self._whole, self._place, self._spans = whole, place, spans
        self.path, self.columns, self.count = whole.path, whole.columns, sum(map(len, spans()))
        texts = whole.schema.field(place)
        if pa.types.is_dictionary(texts.type):  # Its indices may be too narrow for so many pieces.
            texts = texts.with_type(texts.type.value_type)
        self.schema = whole.schema.set(place, texts)

    def batches(self) -> Iterator[pa.RecordBatch]:
        spans = self._spans()
        for batch in self._whole.batches():
            texts = batch.column(self._place).to_pylist()
            pieces = iter([(row, span) for row in range(len(batch)) for span in next(spans)])
            while some := list(itertools.islice(pieces, _BATCH)):
                rows = pa.array([row for row, _ in some])
                cut = [texts[row][slice(*span)] if span else texts[row] for row, span in some]
                arrays = [
                    pa.array(cut, self.schema.types[place]) if place == self._place else column.take(rows)
                    for place, column in enumerate(batch.columns)
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)


def _values(column: pa.Array) -> list[Any]:
    """Python's own dates would lose nanoseconds, and JSON has no NaN."""
    kind = column.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.string()).to_pylist()
    if pa.types.is_floating(kind):
        return [value if value == value else None for value in column.to_pylist()]
    return column.to_pylist()


class ParquetOutput:
    def __init__(self, table: Table, columns: Sequence[Column]) -> None:
        self._table, self._columns = table, columns
        self._schema = table.schema if isinstance(table, Parquet) else _common_schema(table)

    def write(self, path: Path, added: Iterator[Added]) -> None:
        schema = self._schema
        for column in self._columns:
            schema = schema.append(pa.field(column.name, _type(column), metadata=dict(column.about) or None))
        about = {f"safeserve.{name}": text for column in self._columns for name, text in column.about.items()}
        schema = schema.with_metadata({**(schema.metadata or {}), **about})  # for readers that know only Parquet's own
        with pq.ParquetWriter(path, schema) as writer:
            for batch in self._batches():
                by_column = zip(*itertools.islice(added, len(batch)), strict=True)
                ours = map(_array, self._columns, by_column)
                writer.write_batch(pa.RecordBatch.from_arrays([*batch.columns, *ours], schema=schema))

    def _batches(self) -> Iterable[pa.RecordBatch]:
        if isinstance(self._table, Parquet):
            return filter(len, self._table.batches())
        return (_as_batch(self._table, rows, self._schema) for rows in _in_batches(self._table))


def _type(column: Column) -> pa.DataType:
    return pa.list_(pa.float32(), column.size) if column.content is Content.VECTOR else _TYPES[column.content]


def _array(column: Column, cells: Sequence[Any]) -> pa.Array:
    if column.content is Content.JSON:
        cells = [None if cell is None else json.dumps(cell, ensure_ascii=False) for cell in cells]
    if column.content is Content.VECTOR:  # Before version 26, pyarrow cannot read a null of a fixed size.
        cells = [[math.nan] * column.size if cell is None else cell for cell in cells]
    return pa.array(cells, _type(column))


def _in_batches(table: Table) -> Iterator[list[Row]]:
    rows = table.rows()
    return iter(lambda: list(itertools.islice(rows, _BATCH)), [])


def _as_batch(table: Table, rows: list[Row], schema: pa.Schema | None = None) -> pa.RecordBatch:
    arrays = []
    for place, name in enumerate(table.columns):
        try:
            cells = [row.cells[place] for row in rows]
            arrays.append(pa.array(cells, schema.types[place] if schema else None))
            if not schema and not _same_values(cells, arrays[-1].to_pylist()):
                raise pa.ArrowInvalid
        except (pa.ArrowException, OverflowError, UnicodeError):
            raise _no_single_type(table, f"the column {name!r}") from None
    return pa.RecordBatch.from_arrays(arrays, names=table.columns)


def _common_schema(table: Table) -> pa.Schema:
    """A CSV's cells stay strings, so that 007 is not turned into 7."""
    schema = pa.schema([(name, pa.null()) for name in table.columns])
    for rows in _in_batches(table):
        try:
            schema = pa.unify_schemas([schema, _as_batch(table, rows).schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise _no_single_type(table, f"a column ({error})") from None
    for column in schema:  # Arrow has types that Parquet lacks, such as an object without keys.
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([column])).close()
        except pa.ArrowException:
            raise _no_single_type(table, f"the column {column.name!r}") from None
    for rows in _in_batches(table):  # A whole number may be too large for the floats of another batch.
        _as_batch(table, rows, schema)
    return schema


def _same_values(given: Any, stored: Any) -> bool:
    """Among numbers, Arrow turns true into 1.0 without a word."""
    if isinstance(given, list) and isinstance(stored, list):
        return all(map(_same_values, given, stored))
    if isinstance(given, dict) and isinstance(stored, dict):
        return all(_same_values(value, stored[key]) for key, value in given.items())
    return isinstance(given, bool) == isinstance(stored, bool)


def _no_single_type(table: Table, column: str) -> FatalError:
    return FatalError(f"Parquet has no type for all the values of {column} in {table.path}. Write JSON Lines instead.")
