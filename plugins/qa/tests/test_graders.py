# ruff: noqa: RUF001 (the non-ASCII characters are intended)
import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host import EpisodeError

seeded = settings(derandomize=True, max_examples=40, deadline=None)
CITIES = ["Cusco", "Lima", "A town in St. Lucia", "Both A and B"]
GOLD_AND_OTHER = {"number": ("18", "19"), "exact": ("Lima", "Cusco"), "choice": ("B", "C")}
FORMS = [
    *("{0}", "{0}.", "**{0}**", "Answer: {0}", "**Answer:** {0}", "**Answer**: {0}", "**Final answer: {0}**"),
    *("Working: 3 + 4 = 7.\n#### {0}", "So we get $\\boxed{{{0}}}$.", "\\[\n\\boxed{{\\text{{{0}}}}}\n\\]"),
    *("<answer>\n{0}\n</answer>", "The answer is {0}.", "### Final Answer\n\n{0}", "Answer:\n```\n{0}\n```"),
    *("Answer: {0}\r\n\r\nI hope that this helps!", "Answer: \\boxed{{{0}}}\n\nSo it is \\boxed{{{0}}}."),
    *("#### Step 1: read it\nThere are 3 parts to this.\n#### Final answer\n{0}", '{{"answer": "{0}"}}'),
    *("At first I thought the answer is {1}.\nBut that is wrong.\nAnswer: {0}", "I use \\boxed{{}}: \\boxed{{{0}}}"),
    *("Answer: Let us think about {1} step by step.\n#### {0}", "It cannot be {1}, as I have shown above.\n{0}"),
    *("\\boxed{{{0}}}\nI checked that the answer is correct.", "Final Answer: The final answer is ${0}$"),
]
HEDGES = [
    *("{0} or {1}", "{0}, {1}", "{0}\n{1}", "- {0}\n- {1}", "1. {0}\n2. {1}", "Answer: {0} or {1}", "{0}/{1}"),
    *("\\boxed{{{0}}} \\boxed{{{1}}}", "\\boxed{{{0}}} or {1}", "{0} or \\boxed{{{1}}}", "\\boxed{{{0}, {1}}}"),
    *("Answer: {0}\nAnswer: {1}", "#### {0}\n#### {1}", "Answer: {0}\n\\boxed{{{1}}}", "Answer: {0}\nOr {1}."),
    *("The answer is {0}. Or maybe {1}.", "The answer is {0}.\nThe answer is {1}.", "Answer:\n- {0}\n- {1}"),
    *("**{0}** or **{1}**", "**{0}** or {1}", "Answer: {0} (or {1})", "<answer>{0}</answer><answer>{1}</answer>"),
    *("$\\boxed{{{0}}}$, or perhaps ${1}$", "\\boxed{{{0} \\text{{ or }} {1}}}", "Answer: {0} and {1}"),
]


@pytest.mark.parametrize("grader", GOLD_AND_OTHER)
async def test_final_answer_is_extracted_from_common_formats(get_reward, grader):
    gold, other = GOLD_AND_OTHER[grader]
    for correct, incorrect, expected in ((gold, other, 1), (other, gold, 0)):
        replies = [form.format(correct, incorrect) for form in FORMS]
        assert [reply for reply in replies if await get_reward(grader, gold, reply, choices=CITIES) != expected] == []


@pytest.mark.parametrize("grader", GOLD_AND_OTHER)
async def test_multiple_candidates_score_zero(get_reward, grader):
    gold, other = GOLD_AND_OTHER[grader]
    replies = [form.format(*pair) for form in HEDGES for pair in ((gold, other), (other, gold))]
    assert [reply for reply in replies if await get_reward(grader, gold, reply, choices=CITIES)] == []


@pytest.mark.parametrize(
    ("grader", "gold", "correct", "incorrect"),
    [
        ("number", "2 * 500 = <<2*500=1000>>1000\n#### 1,000", ["1000", "$1,000.00", "1e3", "1{,}000"], ["1", "500"]),
        ("number", 0.5, ["1/2", "\\boxed{\\frac{1}{2}}", ".50", "5 \\times 10^{-1}"], ["50%", "1/0", "5", "-0.5"]),
        ("number", -5, ["\u22125", "It lost -$5.", "x = 2 - 7 = -5", "$-5^\\circ$"], ["5", "3-5", "x - 5", "not -5"]),
        ("number", 2, ["2 m^2", "2cm", "1+1=2"], ["2+2", "2^2", "\\sqrt{2}", "2\\pi", "2x", "more than 2", "x > 2"]),
        ("number", 5, ["The answer is 5. It took 3 days.", "In 3 days he ran **5 km**."], ["3, 4 or 5", "5 million"]),
        ("number", 5, ["5\n\nThat is the sum."], ["3, 4, \\boxed{5}", "\\boxed{5}, 6", "x=4, x=5", "4 5", "\\boxed{5"]),
        ("number", [1.5, 7], ["1 1/2", "1\\frac12", "7"], ["1", "Answer: 7\n8"]),
        ("number", 0.1 + 0.2, ["0.3"], ["0.31"]),
        ("number", 10**20, [str(10**20)], [str(10**20 + 1)]),
        ("number", 0, ["0", "-0.0"], ["", "none"]),
        ("exact", ["St. Louis", "STL"], ["Answer: st.  louis.", '"stl"'], ["St", "Not St. Louis"]),
        ("exact", "C++", ["`c++`"], ["C"]),
        ("exact", "*", ["*", "Answer: *"], ["", "."]),
        ("exact", False, ["No.", "Answer: false"], ["yes", "0"]),
        ("exact", 42.0, ["42"], ["-42", "4.2"]),
        ("exact", "007", ["007"], ["7"]),
        ("exact", "one\ntwo", ["One\ntwo"], ["two"]),
        ("exact", "this or that", ["Answer: This or that"], ["this"]),
        ("choice", "B", ["b", "(B)", "B. Lima", "Lima", "I think it is B.", "Option B, because A is wrong"], ["I"]),
        ("choice", "B", ["A good guess is B", "B) Lima\nIt lies on the coast."], ["B. Cusco", "not B", "A B C D"]),
        ("choice", "lima", ["Answer: B"], ["Answer: A", "B. Lima or A. Cusco", "A. Cusco is high up\nB. Lima"]),
        ("choice", "(D)", ["D. Both A and B", "Answer: Both A and B"], ["A and B"]),
        ("choice", "C", ["Answer: C. A town in St. Lucia"], ["A", "2"]),
    ],
)
async def test_replies_match_gold_answer(get_reward, grader, gold, correct, incorrect):
    assert [reply for reply in correct + incorrect if await get_reward(grader, gold, reply, choices=CITIES)] == correct


async def test_a_sentence_may_repeat_the_questions_numbers_but_a_list_may_not(get_reward):
    replies = ["It takes 3 hours to load the 200 GB.", "200 or 3", "200, 3", "3 hours, or 200 hours"]
    assert [await get_reward("number", 3, reply, prompt="How long do 200 GB take?") for reply in replies] == [
        1,
        0,
        0,
        0,
    ]


async def test_tolerance_is_relative(get_reward):
    overrides = {"tolerance": 0.01}
    assert [await get_reward("number", 200, reply, settings=overrides) for reply in ("202", "203")] == [1, 0]


async def test_truncated_reply_requires_marked_answer(get_reward):
    replies = ["Then she has 18", "Answer: 18\nTo see why, we"]
    assert [await get_reward("number", 18, reply, stop_reason="max_output_tokens") for reply in replies] == [0, 1]


@pytest.mark.parametrize(
    ("gold", "columns"),
    [
        ("B", {"prompt": "Which?\nOptions:\n(A) x\n(B) y"}),
        ("B", {"options": ["A)21", "B)22"]}),
        ("2", {"choices": {"text": ["x", "y"], "label": ["1", "2"]}}),
        ("b", {"choices": [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}]}),
        ("y", {"options": {"A": "x", "B": "y", "C": None}}),
        ("y", {"A": "x", "B": "y"}),
        ("B) y", {"choices": ["x", "y"]}),
        ("y", {"choices": '["x", "y"]'}),
        ("y", {"choices": "['x', 'y']"}),
        (1, {"choices": [1, 2], "settings": {"gold": "index"}}),
        (2, {"choices": [1, 2]}),
        ("y", {"choices": "['x' 'y']"}),
        ("B", {"choice0": "x", "choice1": "y"}),
        ("B", {"a": "x", "b": "y"}),
        ("B", {"Choices": ["x", "y"]}),
        ("B", {"Option A": "x", "Option B": "y"}),
        ("B", {"option_1": "x", "option_2": "y"}),
        ("B", {"opa": "x", "opb": "y"}),
        ("B", {"answerA": "x", "answerB": "y"}),
        ("B", {"endings": ["x", "y"]}),
        ("B", {"prompt": "哪个？Ａ．橡树Ｂ．榆树"}),
        ("B", {"prompt": "Which? a) x b) y"}),
        ("B", {"prompt": "Which is larger, A or B?"}),
        (20, {"choices": [10, 20]}),
        (False, {"choices": ["True", "False"]}),
        (2, {"choices": ["x", "y"], "settings": {"gold": "position"}}),
        ("A", {"choices": ["O", "A"], "settings": {"gold": "text"}}),
    ],
)
async def test_option_and_gold_formats_are_parsed(get_reward, gold, columns):
    assert [await get_reward("choice", gold, letter, **columns) for letter in "AB"] == [0, 1]


@pytest.mark.parametrize(
    ("grader", "gold", "columns", "message"),
    [
        *(("number", gold, {}, "is not one number") for gold in ("Lima", "3 or 4", "2^3", True, "1/0", [1, "x"])),
        ("choice", "E", {"choices": CITIES}, "none of its 4 options"),
        ("choice", 2, {"choices": CITIES}, "gold=index or gold=position"),
        ("choice", "A", {}, "neither its columns nor its question has options"),
        ("choice", "1", {"choices": ["1", "2"]}, "gold=index or gold=position or gold=text"),
        ("choice", "A", {"choices": "x or y"}, "must be a list"),
        ("choice", "A", {"choices": list(range(27))}, "at most 26"),
    ],
)
async def test_unparsable_gold_is_invalid_task(get_reward, grader, gold, columns, message):
    with pytest.raises(EpisodeError, match=message) as caught:
        await get_reward(grader, gold, "", **columns)
    assert (caught.value.kind, caught.value.terminal) == ("invalid_task", True)


TOKENS = ["\\boxed{", "}", "{", "Answer: ", "#### ", "<answer>", "</answer>", "\n", " ", " or ", ", ", ". ", "**", "="]
TOKENS += ["3", "4", "A", "B", "-", "/", "$", "\\", "\\frac", "e9", "the answer is ", "(", "\ud800", "٣", "²"]


@seeded
@given(st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_no_reply_matches_two_gold_answers(get_reward, reply):
    async def check_graders():
        for grader, golds in (("number", (3, 4, 34, -3)), ("choice", "AB"), ("exact", "34AB")):
            assert sum([await get_reward(grader, gold, reply, choices=CITIES) for gold in golds]) <= 1

    asyncio.run(check_graders())


@seeded
@given(st.integers(-(10**12), 10**12), st.sampled_from(FORMS), st.sampled_from(["{}", "{:,}", "{:,}.00"]))
def test_integers_are_parsed_in_every_format(get_reward, number, form, style):
    reply = form.format(style.format(number), number + 1)
    assert [asyncio.run(get_reward("number", gold, reply)) for gold in (number, number + 1)] == [1, 0]


async def test_the_text_of_all_candidates_is_bounded(get_reward):
    replies = ["".join(f"\\boxed{{7{' ' * spaces}}}" for spaces in range(900, 900 + count)) for count in (2, 9)]
    assert [await get_reward("number", 7, reply) for reply in replies] == [1, 0]


@pytest.mark.parametrize("grader", GOLD_AND_OTHER)
async def test_repetitive_reply_scores_zero(get_reward, grader):
    for token in [*TOKENS, "9", "1,", "a ", "or ", "9e999 ", "<<", "\\text{", "\\quad"]:
        for reply in (token * 20_000, f"Answer: {token * 900}", f"{token * 80}\\boxed{{0}}{token * 80}" * 5):
            assert await get_reward(grader, "D" if grader == "choice" else 7, reply, choices=CITIES) == 0
