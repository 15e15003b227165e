"""The options of a row are read from text cells, and from columns with other names."""

import pytest

from gym_host_qa.detection import TaskProfile
from gym_host_qa.options import read_options
from gym_host_qa.tasks import QATask


def read_texts(**columns):
    return list(read_options(QATask(prompt="Which?", answer="A", **columns)).texts.values())


@pytest.mark.parametrize(
    "columns",
    [
        {"options": "A) oak B) elm C) ash"},
        {"options": "(A) oak; (B) elm; (C) ash"},
        {"options": "a ) oak , b ) elm , c ) ash"},
        {"options": "A. oak\r\nB. elm\r\nC. ash"},
        {"options": "oak\nelm\nash"},
        {"options": ["(a) oak", "(b) elm", "(c) ash"]},
        {"options": [{"key": "A", "value": "oak"}, {"key": "B", "value": "elm"}, {"key": "C", "value": "ash"}]},
        {"candidates": '["oak", "elm", "ash"]'},
        {"mc_answer1": "oak", "mc_answer2": "elm", "mc_answer3": "ash"},
        {"A": "oak", "B": "elm", "C": "ash", "candidates": ["x", "y"]},
    ],
)
def test_options_are_read(columns):
    assert read_texts(**columns) == ["oak", "elm", "ash"]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("A. vitamin B. only\nB. iron", ["vitamin B. only", "iron"]),
        ("A. vitamin C. only\nB. iron\nC. zinc", ["vitamin C. only", "iron", "zinc"]),
        ("A. iron\nB. vitamin C. only", ["iron", "vitamin C. only"]),
        ("A) P(B) B) P(A)", ["P(B)", "P(A)"]),
    ],
)
def test_label_inside_option_does_not_split_it(cell, expected):
    assert read_texts(options=cell) == expected


@pytest.mark.parametrize("cell", ["oak, elm", "A. vitamin B. B. iron", "A) oak", '["oak",\n"elm"'])
def test_ambiguous_cell_is_refused(cell):
    with pytest.raises(ValueError, match="must be a list"):
        read_texts(options=cell)


def test_unrelated_candidates_column_does_not_select_choice():
    assert TaskProfile([QATask(prompt="How many?", answer=7, candidates=["Ann", "Bo"])]).get_grader() == "number"


@pytest.mark.parametrize(("options", "expected"), [(["oak", "elm"], "index"), (["1.0", "0.0"], "text")])
def test_gold_may_be_written_as_float(options, expected):
    tasks = [QATask(prompt="Which?", answer=gold, options=options) for gold in ("0.0", "1.0")]
    assert TaskProfile(tasks).get_gold_format() == expected
