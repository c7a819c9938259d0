"""Cells of true labels, as labelling tools and data sets write them."""

import pytest

from safeserve.core.errors import FatalError
from safeserve.tools.evaluation import truth

NEWS = ["World", "Sports", "Tech", "C#", "Arts, crafts"]


@pytest.mark.parametrize(
    "cell",
    [
        "World#Tech",
        "tech; WORLD",
        "World/Tech",
        "World Tech",
        "World\nTech",
        ["World", "Tech"],
        '["World", "Tech"]',
        "['World', 'Tech']",
        "['World' 'Tech']",
        '{"choices": ["World", "Tech"]}',
        {"World": 1.0, "Sports": 0.0, "Tech": 1.0},
        {"World": 0.9, "Sports": 0.02, "Tech": 1},
        "1,0,1,0,0",
        "[1. 0. 1. 0. 0.]",
        [True, False, True, False, False],
        "0,2",
        [0, 2],
    ],
    ids=str,
)
def test_several_labels_in_a_cell(cell):
    assert truth.read([cell, ""], NEWS, True, "m") == [("Tech", "World"), ()]


def test_a_label_may_hold_a_separator_and_an_unknown_one_keeps_its_neighbours():
    cells = ["C##World", "Arts, crafts,Tech", "Tech#Weather"]
    assert truth.read(cells, NEWS, True, "m") == [("C#", "World"), ("Arts, crafts", "Tech"), ("Tech", "Weather")]


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("other", ["C#", "C++", "C-"])
def test_a_label_is_not_taken_for_one_that_it_starts_with(other, multi_label):
    assert truth.read(["C", other], ["C", "Go"], multi_label, "m") == [("C",), (other,)]


def test_flags_are_not_taken_for_places():
    assert truth.read(["0,0,1"], NEWS[:3], True, "m") == [("Tech",)]
    assert truth.read(["0,1", "1"], NEWS[:2], True, "m") == [("Sports", "World"), ("Sports",)]


def test_a_single_label_may_come_as_a_list_but_not_with_another():
    assert truth.read([["World"], "['Tech']", "Arts, crafts"], NEWS, False, "m") == [("World",), ("Tech",), (NEWS[4],)]
    with pytest.raises(FatalError, match="'World' and 'Tech', and m gives exactly one"):
        truth.read(["Tech", "World#Tech"], NEWS, False, "m")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ([1, 2, 3, 4], list("0123")),
        (["1.0", "2.0", "3.0", "4.0"], NEWS[:4]),
        ([1, 2, 3, 4], [f"LABEL_{place}" for place in range(4)]),
        ([0, 1, 2, 3], list("1234")),
        ([1, 2, 3, 4, "unknown"], list("0123")),
        ([-1, 0, 1], NEWS[:3]),
    ],
)
def test_a_shift_is_named(cells, labels):
    with pytest.raises(FatalError, match="shifted by 1"):
        truth.read(cells, labels, False, "m")


def test_a_class_that_the_model_lacks_is_no_shift():
    assert truth.read([0, 1, 1, 2], NEWS[:2], False, "m") == [("World",), ("Sports",), ("Sports",), ("2",)]


def test_numbers_in_another_order_show_in_the_answers():
    cells = [0, 1, 2] * 20
    wanted = truth.read(cells, NEWS, False, "m")
    truth.check_numbering(cells, wanted, wanted, "m")
    truth.check_numbering(cells, wanted, [("World",)] * 60, "m")  # A model may simply be poor.
    with pytest.raises(FatalError, match=r"its 0 is read as 'World', and the model calls those rows 'Sports'.* 100%"):
        truth.check_numbering(cells, wanted, [(NEWS[cell + 1],) for cell in cells], "m")
    with pytest.raises(FatalError, match="in another order"):
        truth.check_numbering([*cells, "?"], [*wanted, ("?",)], [(NEWS[cell + 1],) for cell in [*cells, 0]], "m")


def test_two_models_are_judged_by_one_truth():
    def read(cells, labels):
        return truth.read(cells, labels, False, "m")

    old, new = ["billing", "refund"], ["Account", "Billing", "Refund"]
    truth.check_same(read(old, new), read(old, old), "old")
    with pytest.raises(FatalError, match="'Account' to the one, and 'billing' to old"):
        truth.check_same(read([0, 1], new), read([0, 1], old), "old")
