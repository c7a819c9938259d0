import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.core.errors import RequestError
from safeserve.core.jobs import LabelScores
from safeserve.core.options import ClassifyOptions
from safeserve.core.settings import Settings
from safeserve.wire import render
from safeserve.wire.message import CSV, JSON, JSON_LINES, TEXT, Incoming, Part
from safeserve.wire.parse import parse_request

FORM = "application/x-www-form-urlencoded"


def read(body, content_type=JSON, accept="", **limits):
    parts = body if isinstance(body, dict) else {"body": Part(body if isinstance(body, bytes) else body.encode())}
    return parse_request(Incoming(parts, {"content-type": content_type, "accept": accept}), Settings(**limits))


def refusal(*args, **kwargs):
    with pytest.raises(RequestError) as caught:
        read(*args, **kwargs)
    return caught.value


def reply(body, content_type=JSON, accept="", limit=10**6, labels=("yes", "no")):
    request = read(body, content_type, accept)
    render.check_reply_can_fit(request, labels, limit)
    pairs = list(zip(labels, (0.75, 0.25), strict=True))
    predictions = [
        LabelScores(pairs[: each.top_k], text == "long") for text, each in zip(*request.job()[:2], strict=True)
    ]
    return render.encoder_reply(request, predictions, limit).body.decode()


@pytest.mark.parametrize(
    ("body", "content_type", "texts"),
    [
        ('{"inputs": "é"}', "Application/JSON; Charset=UTF-8", ["é"]),
        ('\ufeff{"inputs": ["a", "b"]}\r\n', JSON, ["a", "b"]),
        ('{"inputs": "é"}'.encode("utf-16"), "application/json; charset=utf-8", ["é"]),
        ('{"inputs": "é"}'.encode("utf-16-be"), "application/json; charset=utf-16", ["é"]),
        ('{"inputs": "“é”"}'.encode("cp1252"), 'application/json; charset="windows-1252"', ["“é”"]),
        (b"a\x81b", "text/plain; charset=ISO-8859-1", ["a\x81b"]),
        ("é".encode("utf-8-sig"), "text/plain; charset=ISO-8859-1", ["é"]),
        ("é", "text/plain; charset=us-ascii", ["é"]),
        ("一つ".encode("utf-16-le"), "text/plain; charset=utf-16le", ["一つ"]),
        ("Привет".encode("utf-16-le"), "text/plain; charset=utf-16", ["Привет"]),
        ('["No" he said] and left', TEXT, ['["No" he said] and left']),
        ('["No"] he said', "", ['["No"] he said']),
        ("[] buy milk", TEXT, ["[] buy milk"]),
        ("  I am Alex \r\n  \r\n", TEXT, ["  I am Alex "]),
        ('inputs\r\n"Hi\r\nHi\rI am Alex"\r\n', CSV, ["Hi\r\nHi\rI am Alex"]),
        ('{"inputs": "Hi\r\n\ufeffthere"}', JSON, ["Hi\r\n\ufeffthere"]),
        ("id,text\r1,a\r\r\ufeff2,b\r,\r", CSV, ["a", "b"]),
        ("text\r\r\na\r\r\nb\r\r\n", CSV, ["a", "b"]),
        ('id,text\n1,"Hello\nRegards, Al"', CSV, ["Hello\nRegards, Al"]),
        ("inputs\nfoo\nInputs\nbar", CSV, ["foo", "Inputs", "bar"]),
        ("id; text\n1; a", CSV, [" a"]),
        ("Customer name; text\nAl; hi", CSV, [" hi"]),
        ("text | mood\nhi | good", CSV, ["hi "]),
        (json.dumps('["Hello"] he said ["bye"]'), JSON, ['["Hello"] he said ["bye"]']),
        ('"[1]"', JSON, ["[1]"]),
        (json.dumps({"inputs": '{"inputs": "a"}'}), JSON, ['{"inputs": "a"}']),
        ('{"inputs": "half \\ud83d, whole \\ud83d\\ude00"}', JSON, ["half \ufffd, whole 😀"]),
        ('{"inputs": "two\nlines"}', JSON, ["two\nlines"]),
        ('["a", {"text": "b"}]', JSON, ["a", "b"]),
        ('{"text": "a"}', "application/vnd.api+json", ["a"]),
        ('{"inputs": []}', JSON, []),
        ('{"inputs": ""}', JSON, [""]),
        ('{"inputs":"good"}\n{"inputs":"bad"}\n', JSON, ["good", "bad"]),
        ('{"inputs":"a"}\r\n\r\n"b"\r\n\ufeff{"inputs":["c\u2028d"]}', JSON_LINES, ["a", "b", "c\u2028d"]),
        ('{"inputs": "a"}', "", ["a"]),
        ('{"inputs": "a"}', TEXT, ["a"]),
        ("[urgent] my card\r\nis lost\r\n", "", ["[urgent] my card\r\nis lost"]),
        ('"Quoted", she said', TEXT, ['"Quoted", she said']),
        ("good film", "text/csv; charset=utf-8", ["good film"]),
        ('\ngood\n"bad, very"\n""\n', CSV, ["good", "bad, very", ""]),
        ("inputs\nI like it.\nthanks, at last,\n", CSV, ["I like it.", "thanks, at last,"]),
        ('\ufeff"Inputs",,\r\n"a, b",,\r\n,,\r\n', CSV, ["a, b"]),
        ('id;text\n1;a, b\n2;"c;\nd"\n', CSV, ["a, b", "c;\nd"]),
        ("sep=;\nReport for May\n\nid; inputs\n1;a\n2;\n", CSV, ["a", ""]),
        ("text\tid\na\t1\n", "text/tab-separated-values", ["a"]),
        ("call\ntext\n", CSV, ["call", "text"]),
        ({"data": Part(b"a b")}, FORM, ["a b"]),
        ({"file": Part(b'{"inputs": "a"}', "application/octet-stream")}, "multipart/form-data; boundary=x", ["a"]),
        ({"body": Part(b"inputs\na\nb", CSV)}, "multipart/form-data; boundary=x", ["a", "b"]),
        ({"data": Part(b"over gRPC")}, "", ["over gRPC"]),
    ],
)
def test_bodies_as_people_send_them(body, content_type, texts):
    assert read(body, content_type).job().texts == texts


@pytest.mark.parametrize(
    ("body", "content_type", "status", "words"),
    [
        ("", JSON, 400, "empty"),
        ('{"inputs": "blue shirt}', JSON, 400, "line 1, column 12"),
        ("{'inputs': 'a'}", "", 400, "not valid JSON"),
        ('{"inputs": "a"}\n{"inputs": "b', JSON_LINES, 400, "line 2"),
        (b'{"inputs":"ma\xf1ana"}', JSON, 400, "UTF-8 at byte 13"),
        ('{"inputs": null}', JSON, 400, "inputs must be a string or a list of strings. Got: null"),
        ('{"inputs": 7}', JSON, 400, "Got: 7"),
        ('{"inputs": NaN}', JSON, 400, "Got: NaN"),
        ('{"inputs": [["a"]]}', JSON, 400, "inputs[0] must be a string. Got: a list"),
        ('"a"\n\n{"inputs": ["a", null]}', JSON_LINES, 400, "line 3: inputs[1] must be a string"),
        ('{"inputs": {"text": "a", "text_pair": 1}}', JSON, 400, "must be a string"),
        ('{"input": "a"}', JSON, 400, 'no "inputs"'),
        ('{"inputs": "a", "inputs": "b"}', JSON, 400, "twice"),
        ('{"inputs": "a", "parameters": {"topk": 2}}', JSON, 400, 'Got: "topk"'),
        ('{"inputs": "a", "temperature": 2}', JSON, 400, 'Got: "temperature"'),
        ('{"inputs": "a", "top_k": 1, "parameters": {"top_k": 2}}', JSON, 400, "twice"),
        ('{"inputs": "a", "parameters": {"top_k": true}}', JSON, 400, "top_k must be a whole number"),
        ('{"inputs": "a", "truncate": false, "truncation": true}', JSON, 400, "disagree"),
        ('{"safeserve": "stop"}', JSON, 400, "status"),
        ("[" * 100_000, JSON, 400, "nested too deeply"),
        ("9" * 5000, JSON, 400, "number that is too long"),
        ("thanks for the reply, I finally got through", CSV, 400, "no header"),
        ("id;body\n1;hello\n", CSV, 400, "separated by ';'"),
        ("id,inputs\n1,a, b\n", CSV, 400, "Line 2 of the CSV has 3 cells"),
        ("id,inputs\n1\n", CSV, 400, "nothing in the column"),
        ('inputs\n"open\nnext\n', CSV, 400, "unmatched quote at line 2"),
        ("My texts\ninputs\na\n", CSV, 400, "above the header"),
        ("call; text\nme; later\nyou; now", CSV, 400, "Line 1 of the CSV may be a header or a text"),
        ("My texts\ntext\na\n", CSV, 400, "Line 2 of the CSV may be a header below a title"),
        (json.dumps('{"inputs": "bad film"}'), JSON, 400, "serialised twice"),
        (json.dumps('["bad film", "good film"]'), TEXT, 400, "serialised twice"),
        (json.dumps(str({"inputs": "bad film"})), JSON_LINES, 400, "serialised twice"),
        ("call 911; text\nme; later", CSV, 400, "may be a header or a text"),
        (json.dumps('[["a", "b"]]'), JSON, 400, "serialised twice"),
        (r'["he said \"hi\"", "b', TEXT, 400, "not valid JSON"),
        ('["a"]\n["b"', TEXT, 400, "not valid JSON"),
        ("['good', 'bad'", TEXT, 400, "not valid JSON"),
        ('["good film" "bad film"', TEXT, 400, "not valid JSON"),
        ('["a", "b",]', TEXT, 400, "not valid JSON"),
        ('["a", "b', "", 400, "not valid JSON"),
        ('{"inputs": "blue shirt}', TEXT, 400, "not valid JSON"),
        ({"trace": Part(b"1"), "body": Part(b'"a"')}, JSON, 400, "Unknown parameter. The known are: threshold"),
        ({}, FORM, 400, "-H 'Content-Type: application/json'"),
        ({'{"inputs": "a': Part(b'b"}')}, FORM, 400, "-H 'Content-Type: application/json'"),
        ({"a": Part(b"x"), "b": Part(b"y")}, "multipart/form-data", 400, "2 fields"),
        (gzip.compress(b"hello", mtime=0), "", 400, "UTF-8"),
        ("a", "application/x-npy", 415, "Content-Type must be"),
        ("a", "text/plain; charset=punycode", 415, "charset"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_name_their_cause(body, content_type, status, words):
    error = refusal(body, content_type)
    assert error.kind.status == status
    assert words in error.reply


@pytest.mark.parametrize(
    ("body", "content_type", "limit"),
    [
        ('{"inputs": "0123456789"}', JSON, {"max_body_bytes": 23}),
        ('{"inputs": "0123456789"}', JSON, {"max_text_chars": 9}),
        ('{"inputs": ["a", "b", "c"]}', JSON, {"max_texts": 2}),
        ('"a"\n"b"\n"c"', JSON_LINES, {"max_texts": 2}),
        ("a\nb\nc", CSV, {"max_texts": 2}),
    ],
)
def test_each_limit_holds_at_its_edge(body, content_type, limit):
    [(name, value)] = limit.items()
    error = refusal(body, content_type, **limit)
    assert error.kind.status == 413
    assert f"{value} ({name})" in error.message
    assert read(body, content_type, **{name: value + 1}).records


def test_a_body_of_only_an_end_of_file_mark_is_empty():
    assert "empty" in refusal(b"\x1a\n").message


def test_parameters():
    body = '{"inputs": "a", "parameters": {"return_all_scores": true, "truncation": "longest_first", "max_length": 9}}'
    assert read(body, truncate=False).job().options == [
        ClassifyOptions(None, False, False, truncate=True, max_tokens=9)
    ]
    assert read('{"inputs": "a"}', truncate=False).job().options == [ClassifyOptions(truncate=False)]
    form = {"data": Part(b"a"), "parameters": Part(b'{"truncate": false}')}
    assert read(form, "multipart/form-data").job().options == [ClassifyOptions(truncate=False)]


@pytest.mark.parametrize(
    ("body", "content_type"),
    [("a", TEXT), ("inputs\na", CSV), ('"a"', JSON), ('{"inputs": "a", "top_k": 3}', JSON_LINES)],
)
def test_parameters_in_the_url_apply_to_every_format(body, content_type):
    parts = {"top_k": Part(b"3"), "truncate": Part(b"False"), "model_name": Part(b"m"), "body": Part(body.encode())}
    assert read(parts, content_type).job().options == [ClassifyOptions(3, False, truncate=False)]


def test_parameters_in_the_url_reach_a_body_that_is_known_by_its_keys():
    parts = {"top_n": Part(b"1"), "body": Part(b'{"query": "a", "texts": ["b", "c"]}')}
    assert read(parts).records[0].style.most == 1


@pytest.mark.parametrize(
    ("body", "content_type", "named"),
    [
        ("id,text\n1,a\n\n3,b", CSV, "line 3 ("),
        ("Report\r\n\r\nid,text\r\n1,a\r\n2,b", CSV, "lines 1, 2 ("),
        ("\n" * 20 + "b", CSV, "lines 1, 2, 3, 4, 5, 6, 7, 8 and 12 more ("),
        ('\n"a"\r\n\r\n"b"\n\n', JSON_LINES, "lines 1, 3 ("),
        ("id,text\n1,a\n\n\n", CSV, None),
        ('\n\n{\n\n"inputs": "a"}', JSON, None),
    ],
)
def test_a_line_without_an_answer_is_named(body, content_type, named):
    warning = read(body, content_type).skipped.warning
    assert named in warning if named else warning == ""


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("id,text\n1,a\n,\n3,b", "Line 3 of the CSV is an empty row"),
        ("id,text\n,\n3,b", "Line 2 of the CSV is an empty row"),
        ("text\na\n\nb", "Line 3 of the CSV is an empty row"),
        (",\na,\nb,", "Line 1 of the CSV is an empty row"),
        ("a\n \nb", "Line 2 of the CSV is an empty row"),
        ("id,text\n1,a\n\ufeffid,text\n2,b", "Line 3 of the CSV repeats the header"),
        ("call, text\nme, later", "may be a header or a text"),
        ('id\ttext\n1\t"Great film\n2\tdull\n3\ta screen of 27"\n4\tok', "quote at line 2"),
        ('id,text\n1,"Great film\n2,dull\n3,a screen of 27"\n4,ok', "quote at line 2"),
    ],
)
def test_a_row_that_would_get_no_answer_is_refused(body, cause):
    error = refusal(body, CSV)
    assert (error.kind.status, cause in error.message) == (400, True), error.message


YES, NO = '{"label":"yes","score":0.75}', '{"label":"no","score":0.25}'


@pytest.mark.parametrize(
    ("body", "content_type", "accept", "expected"),
    [
        ('{"inputs": "a"}', JSON, "", f"[{YES}]"),
        ('{"inputs": ["a", "b"]}', JSON, "*/*", f"[{YES},{YES}]"),
        ('{"inputs": []}', JSON, "", "[]"),
        ('{"inputs": "a", "top_k": null}', JSON, "", f"[{YES},{NO}]"),
        ('{"inputs": ["a"], "top_k": 1}', JSON, "", f"[[{YES}]]"),
        ('{"inputs": "a", "return_all_scores": true}', JSON, "", f"[[{YES},{NO}]]"),
        ('{"inputs": "long"}', JSON, "", '[{"label":"yes","score":0.75,"truncated":true}]'),
        ('{"inputs": "a"}', JSON_LINES, "", f"{YES}\n"),
        ('"a"\n["b", "c"]\n{"inputs": "d", "top_k": 2}', JSON_LINES, "", f"{YES}\n[{YES},{YES}]\n[{YES},{NO}]\n"),
        ('{"inputs": ["a", "b"]}', JSON, "application/JSONLines", f"{YES}\n{YES}\n"),
        ("a\nb", CSV, "text/html, image/gif, *; q=.2, */*; q=.2", f"[{YES},{YES}]"),
        ("a\nlong", CSV, "application/json;q=0.5, text/csv", "label,score,truncated\nyes,0.75,false\nyes,0.75,true\n"),
        ('{"inputs": "a", "top_k": 2}', JSON, CSV, "label,score,label_2,score_2\nyes,0.75,no,0.25\n"),
    ],
)
def test_reply_shapes(body, content_type, accept, expected):
    assert reply(body, content_type, accept) == expected


def test_what_cannot_be_answered_as_asked_is_refused():
    assert refusal('"a"', JSON, "application/xml").kind.status == 406
    assert "several lines" in refusal("a\nb", TEXT, JSON_LINES).message


def test_a_label_stays_text_in_csv():
    assert reply('{"inputs": "a", "top_k": 2}', JSON, CSV, labels=("=1+1", "-1")).endswith("'=1+1,0.75,-1,0.25\n")


def test_a_reply_too_large_is_refused_before_the_model_runs_where_that_is_certain():
    body = json.dumps(["a"] * 100)
    with pytest.raises(RequestError, match="at least"):
        reply(body, limit=2000)
    with pytest.raises(RequestError, match="2,901 bytes"):
        reply(body, limit=2900)
    assert len(reply(body, limit=2901)) == 2901


TEXTS = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff\x1a")), min_size=1, max_size=5)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@given(TEXTS, ENCODINGS, st.booleans(), st.sampled_from(["\n", "\r\n", "\n\n"]))
def test_json_lines_round_trip(texts, encoding, escaped, ending):
    body = "".join(json.dumps({"inputs": text}, ensure_ascii=escaped) + ending for text in texts)
    assert read(body.encode(encoding), JSON_LINES).job().texts == texts


@given(TEXTS, ENCODINGS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.booleans())
def test_csv_round_trip(texts, encoding, delimiter, quoting, with_ids):
    output = io.StringIO()
    rows = [[*[place] * with_ids, text] for place, text in [("id", "inputs"), *enumerate(texts)]]
    csv.writer(output, delimiter=delimiter, quoting=quoting).writerows(rows)
    try:
        found = read(output.getvalue().encode(encoding), CSV).job().texts
    except RequestError as error:
        assert re.search("is an empty row|may open a text of several lines", error.message)
    else:  # Rows of spaces at the end are no rows, and without them nothing has moved.
        assert (found, "".join(texts[len(found) :]).strip()) == (texts[: len(found)], "")


@given(st.lists(st.sampled_from(["a", "inputs", "Text", "id", ",", ";", " ", "\n", "\n", "\r\n"]), max_size=14))
def test_every_csv_line_but_the_header_is_answered_or_named(pieces):
    body = "".join(pieces)
    try:
        request = read(body, CSV)
    except RequestError as error:
        assert error.kind.status == 400
    else:
        unaccounted = len(body.rstrip("\r\n").splitlines()) - len(request.records) - request.skipped.count
        assert unaccounted in ((0, 1) if re.search("inputs|Text", body) else (0,))


_KEYS = st.sampled_from(
    ["inputs", "text", "parameters", "options", "top_k", "truncate", "max_length", "function_to_apply", "safeserve"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(_KEYS | st.just("return_all_scores"), inner, max_size=4)
    ),
    max_leaves=8,
)
_PIECES = st.sampled_from([*',;"\t|\n\r {}[]:\\\x1a\ufeff', "inputs", "text", "sep=", "a", '"inputs"', "\\ud83d", "1"])
_BODIES = st.one_of(
    st.binary(),
    _VALUES.map(lambda value: json.dumps(value).encode()),
    st.dictionaries(_KEYS, _VALUES, max_size=2).map(lambda rest: json.dumps({"inputs": "a"} | rest).encode()),
    st.lists(_PIECES, max_size=25).map(lambda pieces: "".join(pieces).encode()),
)
_TYPES = st.sampled_from([JSON, JSON_LINES, CSV, CSV, TEXT, "", FORM, "multipart/form-data"])
_CHARSETS = st.just("") | (st.sampled_from(["utf-16", "cp037", "hex", "gbk"]) | st.text()).map("; charset={}".format)


@given(_BODIES, _TYPES, _CHARSETS, st.sampled_from(["", JSON, JSON_LINES, CSV]) | st.text(), st.none() | _BODIES)
def test_any_body_gets_an_answer_or_a_4xx(body, content_type, charset, accept, parameters):
    if content_type in (FORM, "multipart/form-data"):
        body = {"data": Part(body), **({"parameters": Part(parameters)} if parameters else {})}
    try:
        if not read(body, content_type + charset, accept).wants_status:
            reply(body, content_type + charset, accept)
    except RequestError as error:
        assert 400 <= json.loads(render.error_reply(error).body)["code"] < 500


@given(st.sampled_from([JSON, JSON_LINES, CSV, ""]), st.lists(_PIECES | st.just("SECRET"), max_size=12))
def test_what_is_logged_never_quotes_the_body(content_type, pieces):
    for body in (
        "".join(pieces),
        '{"SECRET": 1}',
        '{"inputs": "a", "SECRET": 1}',
        '{"inputs": "a", "top_k": "SECRET"}',
    ):
        try:
            read(body, content_type)
        except RequestError as error:
            assert "SECRET" not in error.message
