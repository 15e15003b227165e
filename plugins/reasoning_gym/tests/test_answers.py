"""No answer is evaluated as code, and junk neither gets a reward nor fails an episode."""

import builtins
import decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reasoning_gym import create_dataset
from reasoning_gym.utils import extract_answer

from gym_host_reasoning_gym.catalog import CATEGORIES
from gym_host_reasoning_gym.generation import DatasetSpec, generate_entry
from gym_host_reasoning_gym.grading import compute_reward, extract_final_answer, needs_grading_subprocess
from gym_host_reasoning_gym.guards import GUARDS

EVAL_DATASETS = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"),
    *("polynomial_multiplication", "simple_integration", "intermediate_integration"),
)
JUNK_ANSWERS = (
    "",
    "qzxjunk",
    "I don't know",
    "Not sure",
    "None",
    "nan",
    "[NaN]",
    "inf",
    "{}",
    "null",
    "-",
    "?",
    "²",
    "\0",
)
EXPENSIVE_ANSWERS = (
    *("9**9**9", "1e999999999", "1e-999999999", "9" * 1999, "A+999999999", "R999999999", "[0]*10**12"),
    *(
        "(" * 999 + "1" + ")" * 999,
        "[" * 1999,
        "-" * 1998 + "1",
        "1," * 999,
        " " * 1990 + "x",
        "\\frac" + " " * 1990 + "x",
    ),
)


@pytest.mark.parametrize("name", CATEGORIES)
def test_junk_gets_zero_reward_and_is_not_evaluated(name, get_entry, monkeypatch):
    spec, evaluated, real_eval = DatasetSpec(name), [], eval
    entry = get_entry(name)
    for answer in JUNK_ANSWERS:
        assert compute_reward(spec, answer, entry) == 0, answer
    for answer in EXPENSIVE_ANSWERS:  # answers that are graded on the event loop must terminate
        if not needs_grading_subprocess(spec, answer):
            assert 0 <= compute_reward(spec, answer.strip(), entry) < 1, answer[:20]
    monkeypatch.setattr(builtins, "eval", lambda code, *rest: evaluated.append(str(code)) or real_eval(code, *rest))
    compute_reward(spec, "len('marker')", entry)
    assert not [code for code in evaluated if "marker" in code]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EVAL_DATASETS)
async def test_code_that_library_would_evaluate_is_not_executed(runner, tmp_path, name):
    path = tmp_path / "written"
    code = f"open({str(path)!r}, 'w').close()"
    obfuscated = "eval(" + "+".join(f"chr({ord(letter)})" for letter in code) + ")"
    for answer in (code, obfuscated, f"[{code}]", f"sin({code!r})", f"S({code!r})", f"[f'{{{obfuscated}}}']"):
        assert await runner.get_reward(name, 0, answer) == 0
    assert not path.exists()
    create_dataset(name).score_answer(code, generate_entry(DatasetSpec(name), 0))
    assert path.exists()


@pytest.mark.parametrize(
    "answer",
    [
        "x.n()",
        "integrate(x)",
        "expand(x)",
        "N(x)",
        "x(1)",
        "sin(x)(x)",
        "x if x else x",
        "sin(*x)",
        "1j",
        "x, x",
        "_",
        "x._x",
        "__import__",
        "C_x",
        "1_0.x",
    ],
)
def test_formula_guard_rejects_non_elementary_expressions(answer):
    assert not GUARDS["simple_integration"](answer, {})


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("simple_integration", "9**9**9**9"),
        ("rush_hour", "A+99999999999"),
        ("rubiks_cube", "R99999999999"),
        ("propositional_logic", "¬" * 3000 + "(" * 3000),
        ("arc_agi", "1 " * 100_000),
    ],
    ids=lambda value: value[:20],
)
async def test_expensive_answer_gets_zero_reward(runner, name, answer):
    assert await runner.get_reward(name, 0, answer) == 0


@pytest.mark.parametrize(
    ("name", "make_exploit"),
    [
        ("coin_flip", lambda entry: "0"),
        ("complex_arithmetic", lambda entry: "n a n"),
        ("game_of_life_halting", lambda entry: str(entry["answer"] != "True")),
        ("number_sorting", lambda entry: str(["N"] * len(entry["metadata"]["sorted_numbers"])).replace("'N'", "NaN")),
        ("number_sorting", lambda entry: str([float(number) + 0.5 for number in entry["metadata"]["sorted_numbers"]])),
        ("puzzle24", lambda entry: "6*4*1*1"),
        ("puzzle24", lambda entry: "5*5-1/2"),
        ("simple_integration", lambda entry: f"integrate({entry['metadata']['integrand']})"),
        ("polynomial_multiplication", lambda entry: f"expand({entry['metadata']['polynomial_expr']})"),
    ],
)
async def test_library_grader_exploit_gets_zero_reward(runner, name, make_exploit):
    entry = generate_entry(DatasetSpec(name), 1)
    assert create_dataset(name).score_answer(make_exploit(entry), entry) == 1
    assert await runner.get_reward(name, 1, make_exploit(entry)) == 0


@pytest.mark.parametrize(
    ("name", "reformat", "reward"),
    [
        ("binary_matrix", lambda gold: [[int(cell) for cell in row.split()] for row in gold.splitlines()], 0.1),
        ("n_queens", lambda gold: [row.split() for row in gold.splitlines()], 0.5),
        ("spiral_matrix", lambda gold: [int(cell) for cell in gold.split()], 0.1),
        ("string_insertion", list, 0.1),
        ("simple_integration", lambda gold: f"({gold}) + ln(2) + Rational(1, 3) + 1e-3", 1),
        ("simple_integration", lambda gold: gold.replace("+ C", "+ C_1 + constant"), 1),
        ("countdown", lambda gold: f"-(-({gold}))", 1),
        ("countdown", lambda gold: f"{gold}.", 1),
        ("game_of_life_halting", str.lower, 1),
        ("chain_sum", lambda gold: f"{gold}.0", 1),
    ],
)
async def test_reformatted_gold_keeps_its_score(runner, name, reformat, reward):
    assert await runner.get_reward(name, 0, reformat(generate_entry(DatasetSpec(name), 0)["answer"])) == reward


@pytest.mark.parametrize("name", ["gcd", "chain_sum"])
def test_substring_credit_is_only_for_a_decorated_gold(name):
    entry, upstream = {"answer": "42"}, create_dataset(name)
    for answer in ("142", "420", "-42", ".42", "42.5", "1,042", "42/5", "42!", "41 or 42", "not 42"):
        assert upstream.score_answer(answer, entry) > 0.05 and compute_reward(DatasetSpec(name), answer, entry) == 0
    for answer in ("**42**", "$42$", "(42)", "**42**."):
        assert compute_reward(DatasetSpec(name), answer, entry) == upstream.score_answer(answer, entry) > 0.05


def test_probability_with_two_correct_digits_gets_library_score():
    entry, upstream = {"answer": "0.171875"}, create_dataset("coin_flip")
    for answer in ("0.17", "0.171", "0.172", "0.1719", "11/64"):
        assert compute_reward(DatasetSpec("coin_flip"), answer, entry) == upstream.score_answer(answer, entry) > 0.5
    for answer in ("0", "0.1", "0.5", "0.017", "17"):
        assert compute_reward(DatasetSpec("coin_flip"), answer, entry) == 0


def test_copied_premises_and_tautologies_get_zero_reward():
    def compute_logic_reward(answer, example="(Q ∧ P)"):
        metadata = {"premises": ["(P → Q)", "P"], "variables": ["P", "Q"], "example_answer": example}
        entry = {"answer": None, "metadata": metadata}
        assert create_dataset("propositional_logic").score_answer(answer, entry) >= 0.25
        return compute_reward(DatasetSpec("propositional_logic"), answer, entry)

    assert [compute_logic_reward(answer) for answer in ("(P → Q)", "P→Q", "P", "P ∧ (P → Q)", "Q → Q")] == [0] * 5
    assert [compute_logic_reward(answer) for answer in ("P ∧ Q", "Q ↔ P", "Q")] == [1, 1, 0.25]
    weakened = ("P ∨ Q", "Q → P", "¬¬P", "¬P ∨ Q", "(P ∨ Q) ∧ (P → Q)", "(P ∧ (P → Q)) ∨ ¬P", "P ↔ (P → Q)")  # noqa: RUF001
    assert [compute_logic_reward(answer) for answer in weakened] == [0] * len(weakened)
    assert compute_logic_reward("P → Q", example="(P → Q)") == 1


async def test_only_last_answer_tags_outside_thinking_are_graded(runner):
    gold = generate_entry(DatasetSpec("chain_sum"), 0)["answer"]
    result = await runner.get_result("chain_sum", 0, f"<answer>1</answer> No: <answer>\n{gold}\n</answer> Done.")
    assert (result.reward, result.answered, result.extracted_answer, result.expected_answer) == (1, True, gold, gold)
    for reply in (gold, f"<answer>{gold}", f"<think><answer>{gold}</answer></think>", "<answer>" * 100_000):
        result = await runner.get_result("chain_sum", 0, reply)
        assert (result.reward, result.answered, result.expected_answer) == (0, False, gold)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text(st.characters(exclude_characters="<")), min_size=1, max_size=5))
def test_answer_extraction_matches_library(texts):
    reply = "".join(f"<answer>{text}</answer>" if index % 2 else text for index, text in enumerate(texts))
    assert extract_final_answer(reply) == extract_answer(reply)


def test_generation_does_not_change_decimal_precision():
    before = decimal.getcontext().prec
    with decimal.localcontext(prec=before + 1):
        generate_entry(DatasetSpec("decimal_arithmetic"), 0)
        assert decimal.getcontext().prec == before + 1
