"""CSV: a column headed `inputs` or `text`, two columns for a pair, or one text to a row with no header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator

from safeserve.core.errors import Kind, RequestError
from safeserve.core.requests import Text

_HEADINGS = ("inputs", "text")
_QUESTION = ["question", "context"]
_DELIMITERS = ",;\t|"
_NO_SEPARATOR = "\ud800"  # half an emoji, which decoded text never holds
_HEADER_WITHIN = 10  # rows; a report may have a title above its table
_REMEDY = 'Put a header row on top that names the column of texts "inputs", and quote texts that hold a separator.'

Row = tuple[int, list[str]]

csv.field_size_limit(max(csv.field_size_limit(), 2**30))  # max_text_chars is the limit, and says so


def texts(body: str, questions: bool = False) -> Iterator[tuple[int, Text]]:
    """Each text, with its line."""
    body = body.rstrip("\x1a")
    delimiters = _DELIMITERS
    if hint := re.match(r'"?sep=([,;\t|])"?\n', body):  # Excel's
        body, delimiters = body[hint.end() - 1 :], hint[1]
    tables = [found for delimiter in delimiters if (found := _find_header(body, delimiter, questions))]
    if not tables and questions:
        raise RequestError(Kind.INVALID_BODY, 'The CSV needs a header row with the columns "question" and "context".')
    if not tables:
        return _without_header(body, delimiters[0])
    return _below_header(body, *max(tables, key=lambda found: (-found[1], len(found[2]))), questions)


def _rows(body: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            # A quoted empty string is a text. Blank lines, and rows of bare separators, are not.
            if cells == [""] or any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        message = f'The CSV has an unmatched quote at line {line}. Quote the whole text, and write " inside it as "".'
        raise RequestError(Kind.INVALID_BODY, message) from None


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place for place, cell in enumerate(cells) if cell.strip()), default=0) + 1]


def _headings(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').lower().replace(" ", "_").replace("-", "_") for cell in _trimmed(cells)]


def _find_header(body: str, delimiter: str, questions: bool) -> tuple[str, int, list[str]] | None:
    above = 0
    try:
        for line, cells in itertools.islice(_rows(body[:65536], delimiter), _HEADER_WITHIN):
            names = _headings(cells)
            # Below the first row, a lone "text" is just a text.
            has_texts = "inputs" in names or ("text" in names and (len(names) > 1 or not above))
            if set(_QUESTION) <= set(names) if questions else has_texts:
                return delimiter, line, names
            above += 1
    except RequestError:  # under the wrong delimiter, quotes land in the wrong places
        pass
    return None


def _below_header(
    body: str, delimiter: str, header_line: int, names: list[str], questions: bool
) -> Iterator[tuple[int, Text]]:
    headings = _QUESTION
    if not questions:
        headings = [next(name for name in _HEADINGS if name in names), *["text_pair"] * ("text_pair" in names)]
    if any(names.count(heading) > 1 for heading in headings):
        message = f"The CSV header at line {header_line} has two columns of one name. Send one."
        raise RequestError(Kind.INVALID_BODY, message)
    columns = list(map(names.index, headings))
    if len(names) == 1:
        delimiter = _separator_of_one_column(body, header_line)
    for line, row in _rows(body, delimiter):
        cells = _trimmed(row)
        if line < header_line and (len(names) == 1 or len(cells) >= len(names)):
            message = (
                f"Line {line} of the CSV stands above the header, and may be a title or a text. Remove or move it."
            )
            raise RequestError(Kind.INVALID_BODY, message)
        if line <= header_line or (_headings(cells) == names and names != ["text"]):  # joined files repeat it
            continue
        if len(names) == 1:  # With one column, a separator can only be part of the text.
            yield line, delimiter.join(cells)
        elif len(cells) > len(names):
            message = f"Line {line} of the CSV has {len(cells)} cells, and the header has {len(names)}. Quote the text."
            raise RequestError(Kind.INVALID_BODY, message)
        elif max(columns) >= len(row):
            message = f'Line {line} of the CSV has nothing in the column "{names[max(columns)]}".'
            raise RequestError(Kind.INVALID_INPUT, message)
        else:
            yield line, row[columns[0]] if len(columns) == 1 else (row[columns[0]], row[columns[1]])


def _separator_of_one_column(body: str, header_line: int) -> str:
    """Spreadsheets pad a lone column with separators. Without any, each line is whole, trailing comma and all."""
    header = body.split("\n", header_line)[header_line - 1].rstrip(" ")
    return header[-1] if header[-1] in _DELIMITERS else _NO_SEPARATOR


def _without_header(body: str, delimiter: str) -> Iterator[tuple[int, str]]:
    first = [cells[0] for _, cells in itertools.islice(_rows(body, delimiter), _HEADER_WITHIN)]
    for other in _DELIMITERS[1:]:
        if len(first) > 1 and all(other in text for text in first) and '"' not in body[:1]:
            raise RequestError(Kind.INVALID_BODY, f"The CSV seems to have columns separated by {other!r}. {_REMEDY}")
    for line, cells in _rows(body, delimiter):
        if len(cells := _trimmed(cells)) > 1:
            message = f"Line {line} of the CSV has {len(cells)} cells, and no header says which is the text. {_REMEDY}"
            raise RequestError(Kind.INVALID_BODY, message)
        yield line, cells[0]
