"""Excel's workbooks, in and out."""

import datetime
import json

import openpyxl
import pytest
from test_tables import TEXT, cells, opened, written

from safeserve.core.errors import FatalError
from safeserve.tools.tables import formats
from safeserve.tools.tables.added import Column, Content
from safeserve.tools.tables.table import Reading

DAY = datetime.datetime(2026, 5, 1)


def saved(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def table_of(path, **reading):
    return formats.open_table(path, Reading(**reading), TEXT)


def test_a_sheet_gives_what_excel_shows_and_comes_back_with_its_types(tmp_path):
    rows = [
        ["Tickets of May"],
        [],
        ["id", "text", "day", "fee"],
        [7, "late_x000D_\nagain", DAY, 1.5],
        ["08", 404, None, True],
    ]
    book = saved(path := tmp_path / "in.xlsx", Notes=[["Read me"]], May=rows)
    book["May"]["A4"].number_format = "000-00"
    book["May"]["G30"].number_format = "0.00"
    book.save(path)
    table = table_of(path)
    assert cells(table) == [["000-07", "late\r\nagain", "2026-05-01", "1.5"], ["08", "404", "", "TRUE"]]
    assert written(table, tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfid,text,day,fee,label\r\n000-07,")
    sheet = openpyxl.load_workbook(written(table, tmp_path / "out.xlsx")).active
    assert list(sheet.values)[1:] == [(*row, "a") for row in rows[3:]]
    assert sheet["A2"].number_format == "000-00"


def test_text_stays_text(tmp_path):
    texts = ["=1+1", "007", "#N/A", " two\r\nlines ", "bell\x07 _x0041_", "1E5", "😀"]
    lines = "".join(json.dumps({"text": text, "id": 2**60, "=n": 3}) + "\n" for text in texts)
    ours = [Column("label", Content.TEXT), Column("embedding", Content.VECTOR, 2)]
    path = written(opened(tmp_path, lines, "in.jsonl"), tmp_path / "out.xlsx", ours, [["=2", [0.5, 1.0]]] * len(texts))
    assert cells(table_of(path)) == [[text, str(2**60), "3", "=2", "0.5", "1"] for text in texts]
    header, *rows = openpyxl.load_workbook(path).active.rows
    assert {cell.data_type for cell in header} == {"s"}
    assert {"".join(cell.data_type for cell in row) for row in rows} == {"ssnsnn"}


def test_a_formula_that_was_never_calculated_is_not_lost(tmp_path):
    saved(tmp_path / "in.xlsx", One=[["text"], ["=( my card is lost"]])
    assert cells(table_of(tmp_path / "in.xlsx")) == [["=( my card is lost"]]


def test_several_sheets_need_a_choice(tmp_path):
    saved(path := tmp_path / "in.xlsx", May=[["text"], ["a"]], June=[["text"], ["b"]])
    with pytest.raises(FatalError, match=r"'May' and 'June'.*--sheet"):
        table_of(path)
    assert cells(table_of(path, sheet="june")) == [["b"]]
    with pytest.raises(FatalError, match="no sheet named 'July'"):
        table_of(path, sheet="July")


def test_a_text_that_no_cell_can_hold_is_refused_before_any_work(tmp_path):
    with pytest.raises(FatalError, match=r"32,767 characters, and line 3 .* needs 40,000"):
        formats.output_for(tmp_path / "out.xlsx", opened(tmp_path, f"text\na\n{'b' * 40_000}\n"), [])


def test_a_text_that_looks_like_an_escape_is_unescaped_once(tmp_path):
    saved(tmp_path / "in.xlsx", One=[["text", "n"], ["Order_x005F_x0020_Date", 1], ["Order_x0020_Date", 2]])
    assert [text for text, _ in cells(table_of(tmp_path / "in.xlsx"))] == ["Order_x0020_Date"] * 2


def test_a_json_number_stays_a_number(tmp_path):
    table = opened(tmp_path, '[{"text": "a", "fee": 1.10}]', "in.json")
    assert list(openpyxl.load_workbook(written(table, tmp_path / "out.xlsx")).active.values)[1] == ("a", 1.1, "a")
