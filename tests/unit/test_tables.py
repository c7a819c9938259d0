"""Files as people save them give the same rows as clean ones, and what is written keeps every cell."""

import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from safeserve.core.errors import FatalError
from safeserve.tools.predict.journal import Journal
from safeserve.tools.tables import formats
from safeserve.tools.tables.added import Column, Content, beside
from safeserve.tools.tables.table import Reading, Wanted

TEXT = Wanted("--text-column", ("text", "inputs"))
CLEAN = 'id,text\n007,"late, again"\n8,café\n'
ROWS = [["007", "late, again"], ["8", "café"]]
LABEL = [Column("label", Content.TEXT)]
reusing_the_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def opened(folder, content, name="in.csv", **reading):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = formats.open_table(folder / name, Reading(**reading), TEXT)
    table.find(TEXT)
    return table


def cells(table):
    rows = [list(row.cells) for row in table.rows()]
    assert len(rows) == table.count
    return rows


def written(table, path, columns=LABEL, added=None):
    formats.output_for(path, table, columns).write(path, iter(added or [["a"]] * table.count))
    return path


@pytest.mark.parametrize(
    ("content", "reading"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n") + "\x1a", {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("id;text\n007;late, again\n8;café", {}),
        ("id\ttext\n007\tlate, again\n\n8\tcafé\n\t\n\t\n", {}),
        ("sep=;\r\nid;text\r\n007;late, again\r\n8;café\r\n", {}),
        ("Tickets of May,\n,\n" + CLEAN, {}),
        ('id,text,,\n007,"late, again",,\n8,café,,\n,,,\n', {}),
        ('id, text\n007, "late, again"\n8, café\n', {}),
        ("id^text\n007^late, again\n8^café\n", {"delimiter": "^"}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.encode("utf-16-be"), {}),
        (CLEAN.encode("utf-8-sig"), {"encoding": "cp1252"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_rows(tmp_path, content, reading):
    table = opened(tmp_path, content, **reading)
    assert (table.columns, cells(table)) == (["id", "text"], ROWS)


def test_in_a_single_column_a_blank_line_is_a_row_and_a_comma_is_text(tmp_path):
    assert cells(opened(tmp_path, 'Text\nlate, again\n\n"a ""b"""\n\n')) == [["late, again"], [""], ['a "b"']]


@pytest.mark.parametrize("text", ["Hi,\nrefund me", "Hi,\n\nrefund me\nAnn", "Hi\nsorry, it is late", "No, thanks\n"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_letter_is_one_text(tmp_path, text, order):
    content = "".join(",".join(row[::order]) + "\n" for row in (("id", "text"), ("1", f'"{text}"')))
    assert cells(opened(tmp_path, content)) == [["1", text][::order]]


def test_quotes_can_be_plain_characters(tmp_path):
    assert cells(opened(tmp_path, 'id\ttext\n1\t"Hello" she said\n', quotes=False)) == [["1", '"Hello" she said']]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,message\n1,hello\n", "'id' and 'message'.*--text-column"),
        ("a.csv", "id,kind\n1,text\n2,image\n", "'id' and 'kind'.*--text-column"),
        ("a.csv", "my card is late\nwhere is it\n", "put a header row"),
        ("a.csv", "text,inputs\na,b\n", "Choose with --text-column"),
        ("a.csv", "text,text\na,b\n", "Rename one"),
        ("a.csv", CLEAN + "9,late, again\n", "Line 4 .* 3 cells"),
        ("a.csv", CLEAN + '9,"late\n10,b\n', "Line 4 .*--no-quotes"),
        ("a.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
        ("a.txt", "id\tbody\n1\thello\n", "'id' and 'body'.*--text-column"),
        ("a.csv", "", "is empty"),
        ("a.csv", 'text\n"Stop" he said\n', "Line 2 .* has text after a closing quote"),
        ("a.tsv", 'id\ttext\n1\t"Great film\n2\tdull\n3\ta screen of 27"\n4\tok\n', "line 2 .*--quotes .*--no-quotes"),
        ("a.csv", 'id,text\n1,"Great film\n2,dull\n3,a screen of 27"\n4,ok\n', "line 2 .*--quotes"),
        ("a.csv", 'id;text\n1;"Great film\n\n2\n3;a screen of 27"\n', "line 2 .*--quotes"),
        ("a.csv", 'id,text\n0,"two\nlines"\n1,"Great film\n2,dull\n3,of 27"\n', "line 4 .*--quotes"),
        ("a.csv", 'id;text\n1;"Great film\n2;a wide, flat 27"\n', "line 2 .*--quotes"),
        ("a.tsv", 'id\ttext\tnote\n1\t"Great film\n2\tdull\ta\n3\tof 27"\tb\n', "line 2 .*--quotes"),
        ("a.txt", 'text\n"Great film\ndull\na screen of 27"\nok\n', "line 2 .*--quotes"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "Line 2 "),
        ("a.jsonl", '{"text": "a", "text": "b"}', "twice"),
        ("a.jsonl", "[" * 100_000, "one JSON array"),
        ("a.json", '[{"text": "a"},\n', "one JSON array.*line 2"),
        ("a.parquet", "PAR1 cut short", "as Parquet"),
        ("a.xlsx", "PK", "as a workbook"),
        ("a.xls", "", "must end in .*xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unclear_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(FatalError, match=cause):
        opened(tmp_path, content, name)


ANY_CELL = st.text(st.sampled_from('ab ,;\t|"\r\n=é😀'), max_size=6)


@reusing_the_folder
@given(st.lists(st.tuples(st.just("1"), ANY_CELL, ANY_CELL), max_size=5), st.sampled_from(",;\t|"), st.booleans())
def test_every_cell_survives_any_separator(tmp_path, rows, delimiter, as_tsv):
    source = io.StringIO(newline="")
    csv.writer(source, delimiter=delimiter).writerows([("id", "text", "note"), *rows])
    path = written(
        opened(tmp_path, source.getvalue(), sure_of_quotes=True), tmp_path / ("out.tsv" if as_tsv else "out.csv")
    )
    with path.open(newline="", encoding="utf-8") as file:
        found = csv.reader(file, delimiter="\t" if as_tsv else ";" if delimiter == ";" else ",")
        assert list(found)[1:] == [[*row, "a"] for row in rows]


@reusing_the_folder
@given(st.text(st.sampled_from(',;"\n\r a{}:\0'), max_size=30), st.sampled_from(["a.csv", "a.jsonl"]))
def test_any_content_is_read_or_refused(tmp_path, content, name):
    try:
        table = opened(tmp_path, ("id,text\n" if name == "a.csv" else '{"text":"a"}\n') + content, name)
    except FatalError as error:
        assert name in str(error)
    else:
        assert all(len(row) == len(table.columns) for row in cells(table))


def test_a_json_line_is_kept_as_it_was_written(tmp_path):
    lines = ['{"id":12345678901234567890.10,"text":"caf\\u00e9 \\ud83d" }', "{}"]
    path = written(opened(tmp_path, "\n\n".join(lines), "in.jsonl"), tmp_path / "out.jsonl")
    assert path.read_text().splitlines() == [lines[0][:-2] + ', "label": "a"}', '{"label": "a"}']


def test_parquet_keeps_its_types_and_other_formats_get_their_text(tmp_path):
    source = pa.table(
        {
            "text": pa.array(["a", None]).dictionary_encode(),
            "at": pa.array([1, 2], pa.timestamp("ns")),
            "day": [datetime.date(2026, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
            "share": [0.5, float("inf")],
            "tags": [[b"x"], []],
        }
    )
    pq.write_table(source, tmp_path / "in.parquet")
    table = formats.open_table(tmp_path / "in.parquet", Reading(), TEXT)
    again = pq.read_table(written(table, tmp_path / "out.parquet"))
    assert again.drop_columns("label").equals(pq.read_table(tmp_path / "in.parquet"))
    assert json.loads(written(table, tmp_path / "out.jsonl").read_text().splitlines()[0]) == {
        "text": "a",
        "at": "1970-01-01 00:00:00.000000001",
        "day": "2026-01-02",
        "price": "1.10",
        "share": 0.5,
        "tags": ["eA=="],
        "label": "a",
    }


def test_parquet_from_text_has_one_type_for_each_column_or_is_refused(tmp_path):
    assert pq.read_table(written(opened(tmp_path, CLEAN), tmp_path / "a.parquet"))["id"].to_pylist() == ["007", "8"]
    late = '{"text": "a"}\n' * 5000 + '{"text": "b", "n": 1}\n'
    assert pq.read_table(written(opened(tmp_path, late, "in.jsonl"), tmp_path / "b.parquet"))["n"][-1].as_py() == 1
    with pytest.raises(FatalError, match=r"'n'.*Write JSON Lines"):
        formats.output_for(tmp_path / "c.parquet", opened(tmp_path, late + '{"n": "x"}', "in.jsonl"), LABEL)


def test_our_cells_stay_text_in_a_spreadsheet_and_theirs_stay_as_they_were(tmp_path):
    columns = [Column("=name", Content.TEXT), Column("score", Content.NUMBER)]
    path = written(opened(tmp_path, "text\n=1+1\n"), tmp_path / "out.csv", columns, [["@risk", -1e-07]])
    assert path.read_text().splitlines() == ["text,'=name,score", "=1+1,'@risk,-1e-07"]


def test_our_columns_take_no_name_that_is_in_use():
    ours = [*LABEL, Column("error", Content.TEXT), Column("error", Content.TEXT), Column("v", Content.VECTOR, 2)]
    names = [column.name for column in beside(["Label", "predicted_label", "v_1"], ours)]
    assert names == ["predicted_predicted_label", "error", "predicted_error", "predicted_v"]


@pytest.mark.parametrize("pieces", [1, 2])
def test_a_journal_that_is_cut_anywhere_keeps_its_whole_chunks(tmp_path, pieces):
    chunks = [[[["a", True, None]] * pieces, [[None, None, "empty"]]], [[["b", False, None]] * pieces]]
    journal = Journal(path := tmp_path / "out.partial")
    journal.resume("key", pieces > 1)
    for chunk in chunks:
        journal.add(chunk)
    with pytest.raises(FatalError, match="Another"):
        Journal(path)
    journal.close()
    whole = path.read_bytes()
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        journal = Journal(path)
        journal.resume("key", pieces > 1)
        assert journal.chunks == max(0, whole[:end].count(b"\n") - 1)
        for chunk in chunks[journal.chunks :]:
            journal.add(chunk)
        assert (list(journal.read()), journal.failed, journal.truncated) == (chunks[0] + chunks[1], 1, 1)
        journal.close()
    journal = Journal(path)
    with pytest.raises(FatalError, match="another file, model or options"):
        journal.resume("other")
    journal.close()
    assert path.read_bytes() == whole


def test_a_text_of_several_lines_is_read_where_it_cannot_be_rows_or_is_vouched_for(tmp_path):
    assert cells(opened(tmp_path, 'id\ttext\n1\t"Hello\nAl"\n', "in.tsv")) == [["1", "Hello\nAl"]]
    assert cells(opened(tmp_path, 'id,text\n1,"Hello\nRegards, Al"\n')) == [["1", "Hello\nRegards, Al"]]
    assert len(cells(opened(tmp_path, 'id,text\n1,"Due:\n$1,000"\n2,"Hello\nAl"\n'))) == 2
    assert cells(opened(tmp_path, 'id,text\n1,"Due:\n$1,000"\n', sure_of_quotes=True)) == [["1", "Due:\n$1,000"]]


@pytest.mark.parametrize(
    ("name", "start", "repeated", "cause"),
    [
        ("in.csv", 'id,text\n1,"', "late card\n", "Line 2 .* not closed"),
        ("in.csv", "id,text\n1,", "late card ", "Line 2 .* more than"),
        ("in.jsonl", '{"text": "', "late card ", "Line 1 .* more than"),
    ],
)
def test_a_row_without_an_end_is_refused_in_bounded_memory(tmp_path, name, start, repeated, cause):
    csv.field_size_limit(2**30)  # as any other code in the process may
    (path := tmp_path / name).write_text(start + ("late card " * 99 + repeated) * 100_000)
    tracemalloc.start()
    try:
        with pytest.raises(FatalError, match=cause):
            formats.open_table(path, Reading(), TEXT)
        assert tracemalloc.get_traced_memory()[1] < 160e6
    finally:
        tracemalloc.stop()


def test_a_text_from_another_format_stays_text_in_a_spreadsheet(tmp_path):
    table = opened(tmp_path, '{"text": "=1+1", "@id": -7, "n": "-1.5", "call": "+cmd"}', "in.jsonl")
    assert written(table, tmp_path / "out.csv").read_text().split() == [
        "text,'@id,n,call,label",
        "'=1+1,-7,-1.5,'+cmd,a",
    ]
    pq.write_table(pa.table({"text": ["=1+1"]}), tmp_path / "in.parquet")
    table = formats.open_table(tmp_path / "in.parquet", Reading(), TEXT)
    assert written(table, tmp_path / "out.tsv").read_text().split() == ["text", "label", "'=1+1", "a"]


@pytest.mark.parametrize(("encoding", "reading"), [("utf-8-sig", {}), ("cp1252", {"encoding": "cp1252"})])
def test_excels_csv_comes_back_as_excel_opens_it(tmp_path, encoding, reading):
    table = opened(tmp_path, "id;text\r\n007;café, late\r\n".encode(encoding), **reading)
    assert written(table, tmp_path / "out.csv").read_bytes() == "id;text;label\r\n007;café, late;a\r\n".encode(
        "utf-8-sig"
    )


def test_a_csv_with_semicolons_gets_its_own_kind_of_numbers(tmp_path):
    ours = [Column("label", Content.TEXT), Column("score", Content.NUMBER)]
    for fee, score in (("1,5", "0,25"), ("1.5", "0.25")):
        path = written(opened(tmp_path, f"text;fee\na;{fee}\n"), tmp_path / "out.csv", ours, [["é.", 0.25]])
        assert path.read_text() == f"\ufefftext;fee;label;score\na;{fee};é.;{score}\n"


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.txt", '"Late", again\r\ncafé, text\r\n\r\n'),
        ("in.txt", 'Tickets\n\ntext\tid\n"""Late"", again"\t1\ncafé, text\t2\n'),
        ("in.json", json.dumps([{"text": '"Late", again'}, {"text": "café, text"}], indent=2)),
        ("in.json", json.dumps(['"Late", again', "café, text"])),
        ("in.json", '{"text": "\\"Late\\", again"}\n{"text": "café, text"}'),
    ],
)
def test_lines_arrays_and_gzip(tmp_path, name, content, compressed):
    suffix, (pack, unpack) = (".gz", (gzip.compress, gzip.decompress)) if compressed else ("", (bytes, bytes))
    table = opened(tmp_path, pack(content.encode("utf-16")), name + suffix)
    found = json.loads(unpack(written(table, tmp_path / f"out.json{suffix}").read_bytes()))
    assert [(each["text"], each["label"]) for each in found] == [('"Late", again', "a"), ("café, text", "a")]


def test_a_piece_that_starts_like_a_formula_stays_text(tmp_path):
    table = opened(tmp_path, "id,text\n1,Sum. =1+1\n2,\n").in_pieces(1, lambda: iter([[(0, 4), (5, 9)], [None]]))
    assert written(table, tmp_path / "out.csv").read_text().split() == [
        "id,text,label",
        "1,Sum.,a",
        "1,'=1+1,a",
        "2,,a",
    ]


def test_numbers_that_json_lacks_do_not_break_a_line(tmp_path):
    nan, inf = float("nan"), float("inf")
    pq.write_table(
        pa.table({"text": ["a"], "x": [-inf], "v": [[nan, 1.0]], "o": [{"y": inf}]}), tmp_path / "in.parquet"
    )
    line = written(formats.open_table(tmp_path / "in.parquet", Reading(), TEXT), tmp_path / "out.jsonl").read_text()
    expected = {"text": "a", "x": "-Infinity", "v": [None, 1], "o": {"y": "Infinity"}, "label": "a"}
    assert json.loads(line, parse_constant=pytest.fail) == expected


@pytest.mark.parametrize("values", [["1.5", "true"], ["[1.5]", "[true]"], ["{}"], ["[{}]"]], ids=" ".join)
def test_a_column_that_parquet_would_change_or_lose_is_refused_before_any_work(tmp_path, values):
    table = opened(tmp_path, "".join(f'{{"text": "a", "n": {each}}}\n' for each in values), "in.jsonl")
    with pytest.raises(FatalError, match=r"'n'.*Write JSON Lines"):
        formats.output_for(tmp_path / "out.parquet", table, LABEL)


def test_a_line_of_prose_that_has_the_word_text_is_no_header(tmp_path):
    lines = ["Reach me by phone, text, or mail", "It was lost, stolen, or eaten"]
    assert cells(opened(tmp_path, "\n".join(lines), "in.txt")) == [[line] for line in lines]
    assert cells(opened(tmp_path, "ticket id,text\n7,late", "in.txt")) == [["7", "late"]]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv"])
def test_json_numbers_keep_their_digits(tmp_path, suffix):
    table = opened(tmp_path, '[{"text": "a", "fee": 12345678901234567.89, "all": {"of": [1.10]}}]', "in.json")
    for each in (table, table.in_pieces(0, lambda: iter([[(0, 1)]]))):
        found = written(each, tmp_path / f"out.{suffix}").read_text()
        assert ("12345678901234567.89" in found, "[1.10]" in found) == (True, True)
    assert pq.read_table(written(table, tmp_path / "out.parquet"))["all"].to_pylist() == [{"of": [1.1]}]


def test_a_missing_vector_is_one_that_every_pyarrow_can_read(tmp_path):
    ours = [Column("embedding", Content.VECTOR, 2)]
    found = pq.read_table(written(opened(tmp_path, CLEAN), tmp_path / "out.parquet", ours, [[[1, 2]], [None]]))
    assert str(found["embedding"].to_pylist()) == "[[1.0, 2.0], [nan, nan]]"
