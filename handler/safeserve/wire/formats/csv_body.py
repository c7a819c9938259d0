"""CSV: a column headed `inputs` or `text`, two columns for a pair, or one text to a row with no header."""

import csv
import itertools
import re
from collections.abc import Iterator

from safeserve.core.errors import Kind, RequestError
from safeserve.core.jobs import Text
from safeserve.wire.formats import csv_header, quotes
from safeserve.wire.formats.csv_header import TopRow
from safeserve.wire.formats.media import MARK
from safeserve.wire.message import SkippedLines

_HEADINGS = ("inputs", "text")
_QUESTION = ["question", "context"]
_COLUMN_NAMES = {
    *("inputs", "question", "id", "index", "row", "no", "name", "user", "author", "date", "time", "title", "subject"),
    *("label", "category", "class", "intent", "sentiment", "topic", "score", "language", "source"),
}
_LINE = re.compile(r"[^\r\n]*(?:\r?\r\n|[\r\n])|[^\r\n]+")  # Python on Windows is apt to end rows with \r\r\n.
_REMEDY = 'Put a header row on top that names the column of texts "inputs", and quote texts that hold a separator.'

Row = tuple[int, list[str]]


def texts(body: str, skipped: SkippedLines, questions: bool = False) -> Iterator[tuple[int, Text]]:
    """Each text, with its line. Lines that are no rows of the table are added to `skipped`.

    Callers join the reply to their rows by position, so a row that would get no answer is refused.
    """
    quotes.allow_cells_of(len(body))  # max_text_chars is the limit, and says so
    body = body.rstrip("\r\n\x1a")
    delimiters = csv_header.DELIMITERS
    if hint := csv_header.EXCELS_HINT.match(body):
        body, delimiters = body[hint.end() :], hint[1]
    tops = [csv_header.top_rows(_rows(body[:65536], delimiter), delimiter) for delimiter in delimiters]
    header = csv_header.find(tops, _names_a_question if questions else _names_the_texts)
    if not header and questions:
        raise RequestError(Kind.INVALID_BODY, 'The CSV needs a header row with the columns "question" and "context".')
    if not header:
        return _without_header(body, delimiters[0], skipped)
    if not hint and _may_be_a_sentence(header):
        raise RequestError(Kind.INVALID_BODY, f"Line {header.line} of the CSV may be a header or a text. {_REMEDY}")
    return _below_header(body, header, questions, skipped)


def _all_rows(body: str, delimiter: str) -> Iterator[Row]:
    line = 1  # on which the next row starts
    lines = enumerate(_LINE.finditer(body), 1)
    unmarked = (text[0].removeprefix(MARK) if number == line else text[0] for number, text in lines)
    reader = csv.reader(unmarked, delimiter=delimiter, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        message = f'The CSV has an unmatched quote at line {line}. Quote the whole text, and write " inside it as "".'
        raise RequestError(Kind.INVALID_BODY, message) from None


def _is_filled(cells: list[str]) -> bool:
    """A quoted empty string is a text. Blank lines, and rows of bare separators, are not."""
    return cells == [""] or any(cell.strip() for cell in cells)


def _rows(body: str, delimiter: str) -> Iterator[Row]:
    return (row for row in _all_rows(body, delimiter) if _is_filled(row[1]))


def _table(body: str, delimiter: str, header_line: int, width: int, skipped: SkippedLines) -> Iterator[Row]:
    """The filled rows. In a single column a blank line is an empty cell, and among several it is no row at all."""
    strays, begun, gap = quotes.StrayQuotes(delimiter, width, tabbed=delimiter == "\t"), False, None
    for line, cells in _all_rows(body, delimiter):
        if not _is_filled(cells):
            skipped.add(line)
            is_row = line > header_line if len(cells) > 1 else begun and width == 1
            gap = gap or (line if is_row else None)
        elif gap:
            message = (
                f"Line {gap} of the CSV is an empty row. It would get no answer, and shift the later ones. Remove it."
            )
            raise RequestError(Kind.INVALID_BODY, message)
        else:
            begun = line >= header_line
            strays.look_at(line, cells)
            yield line, cells
    if strays.line:
        message = (
            f"The quote at line {strays.line} of the CSV may open a text of several lines, or be a character that "
            'joins rows. If it is a character, quote the text and write it as "". Otherwise send JSON Lines.'
        )
        raise RequestError(Kind.INVALID_BODY, message)


def _trimmed(cells: list[str]) -> list[str]:
    """A blank text is still a cell."""
    return csv_header.trimmed(cells) or cells[:1]


def _headings(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"').lower().replace(" ", "_").replace("-", "_") for cell in _trimmed(cells)]


def _names_the_texts(cells: list[str], above: list[TopRow]) -> bool:
    """Below the first row, a lone "text" may be just a text."""
    names = _headings(cells)
    return "inputs" in names or ("text" in names and (len(names) > 1 or not above))


def _names_a_question(cells: list[str], _: list[TopRow]) -> bool:
    return set(_QUESTION) <= set(_headings(cells))


def _may_be_a_sentence(header: TopRow) -> bool:
    """As "call; text" may. It is spaced like prose, and no other name in it is one that tables have."""
    names, spaced = _headings(header.cells), any(cell.startswith(" ") for cell in _trimmed(header.cells)[1:])
    words = {word for name in names for word in name.split("_")}
    return spaced and names[0] != "text" and not words & _COLUMN_NAMES and not any("_" in cell for cell in header.cells)


def _below_header(body: str, header: TopRow, questions: bool, skipped: SkippedLines) -> Iterator[tuple[int, Text]]:
    delimiter, header_line, names = header.delimiter, header.line, _headings(header.cells)
    headings = _QUESTION
    if not questions:
        headings = [next(name for name in _HEADINGS if name in names)]
        if "text_pair" in names:
            headings.append("text_pair")
    if any(names.count(heading) > 1 for heading in headings):
        message = f"The CSV header at line {header_line} has two columns of one name. Send one."
        raise RequestError(Kind.INVALID_BODY, message)
    columns = list(map(names.index, headings))
    if len(names) == 1:
        delimiter = _separator_of_one_column(body, header_line)
    for line, row in _table(body, delimiter, header_line, len(names), skipped):
        cells = _trimmed(row)
        if line < header_line and (len(names) == 1 or len(cells) >= len(names)):
            message = (
                f"Line {line} of the CSV stands above the header, and may be a title or a text. Remove or move it."
            )
            raise RequestError(Kind.INVALID_BODY, message)
        if line == header_line:
            continue
        if line < header_line:
            skipped.add(line)
        elif len(names) > 1 and _headings(cells) == names:  # as where two files were joined
            message = f"Line {line} of the CSV repeats the header. It would get no answer, and shift the later ones."
            raise RequestError(Kind.INVALID_BODY, f"{message} Remove it.")
        elif len(names) == 1:  # With one column, a separator can only be part of the text.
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
    header = next(itertools.islice(_LINE.finditer(body), header_line - 1, None))[0].rstrip(" \r\n")
    return header[-1] if header[-1] in csv_header.DELIMITERS else csv_header.NO_SEPARATOR


def _without_header(body: str, delimiter: str, skipped: SkippedLines) -> Iterator[tuple[int, str]]:
    top = list(itertools.islice(_rows(body, delimiter), csv_header.WITHIN))
    for line, cells in top[:-1]:
        if _headings(cells) == ["text"]:
            message = f"Line {line} of the CSV may be a header below a title, or a text. {_REMEDY}"
            raise RequestError(Kind.INVALID_BODY, message)
    first = [cells[0] for _, cells in top]
    for other in csv_header.DELIMITERS[1:]:
        if len(first) > 1 and all(other in text for text in first) and '"' not in body[:1]:
            raise RequestError(Kind.INVALID_BODY, f"The CSV seems to have columns separated by {other!r}. {_REMEDY}")
    for line, cells in _table(body, delimiter, 0, 1, skipped):
        if len(cells := _trimmed(cells)) > 1:
            message = f"Line {line} of the CSV has {len(cells)} cells, and no header says which is the text. {_REMEDY}"
            raise RequestError(Kind.INVALID_BODY, message)
        yield line, cells[0]
