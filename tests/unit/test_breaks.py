"""Paragraphs and sentences, as people write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safeserve.core import breaks


def pieces(find, text):
    return [text[start:end] for start, end in find(text)]


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Smith paid $3.50 at 5 p.m. on Jan. 3.", "Was it too much?", "No!"],
        ["J. K. Rowling lives in the U.K. and not in the U.S.", "She likes it."],
        ["Bring a card, cash, etc.", "Then pay, e.g. Visa."],
        ["See No. 5 and Fig. 2 at example.com.", "I said no.", "Call me."],
        ['"Really?" she asked.', "He said, “Yes.”", "(So it goes.)", "I can't.", "Sorry."],
        ["hi.", "my card is lost.", "what now?"],
        ["Wait... is it here?", "It is\nwrapped by hand."],
        ["1. Open the app.", "2. Press Cards.", "It costs 20.", "Pay it."],
        ["Das gilt z.B. für Hr. Müller.", "Er kommt."],
        ["मेरा कार्ड खो गया।", "मदद करें।"],
    ],
    ids=lambda expected: expected[0][:12],
)
def test_sentences_with_spaces(expected):
    assert pieces(breaks.sentences, " ".join(expected)) == expected


def test_sentences_without_spaces():
    expected = ["我的卡丢了。", "他说：“别担心！”", "利率是3.5%吗?", "カードをなくしました。", "谢谢"]  # noqa: RUF001
    assert pieces(breaks.sentences, "".join(expected)) == expected


@pytest.mark.parametrize("gap", ["\n\n", "\r\n\r\n", "\r\r", " \n \t\n\n", "\n\u00a0\n", "\n>\n> >\n", "\u2029", "\f"])
def test_an_empty_line_parts_paragraphs_and_a_single_break_does_not(gap):
    expected = ["Hello,", "My card is lost.\r\nIt was blue.", "> Regards"]
    assert pieces(breaks.paragraphs, f"\n\n{gap.join(expected)}\n\n") == expected


def test_without_an_empty_line_a_line_that_ends_a_sentence_ends_a_paragraph():
    expected = ["My card is lost. It was\nblue.", "Ask Dr.\nSmith.", "Thanks"]
    assert pieces(breaks.paragraphs, "\n".join(expected) + "\n\n") == expected


@given(
    st.text(st.sampled_from('aB1 .!。"\n\r\t我'), max_size=60), st.sampled_from([breaks.paragraphs, breaks.sentences])
)
def test_the_pieces_are_in_order_and_leave_out_only_white_space(text, find):
    found = pieces(find, text)
    assert all(piece and piece == piece.strip() for piece in found)
    assert "".join("".join(found).split()) == "".join(text.split())


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028"])
def test_a_run_of_line_breaks_is_one_gap(line_break):
    """Found a pair at a time, it would take quadratic time."""
    assert len(breaks._EMPTY_LINE.findall(f"a{line_break * 100}b")) == 1
