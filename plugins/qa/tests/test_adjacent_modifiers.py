"""A negation, a sign or a factor applies to the answer beside it, also from outside a box."""

import pytest


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Answer: $-\\boxed{5}$", [-5]),
        ("It is negative $\\boxed{5}$.", [-5]),
        ("The total is $\\boxed{5}$ thousand.", [5000]),
        ("$\\boxed{5}\\times10^3$", [5000]),
        ("答案是\\boxed{5}千", [5000]),
        ("$\\boxed{5}\\pi$", []),
        ("The answer is not \\boxed{5}.", []),
        ("答案是三分之5", []),
        ("答案是5分之3", [0.6]),
        ("- \\boxed{5} apples", [5]),
        ("$9 - \\boxed{5} = 4$", [5]),
        ("$\\boxed{5}^2$", []),
        ("$(\\boxed{5})^{2}$", []),
        ("$\\sqrt{\\boxed{5}}$", []),
        ("$\\sqrt[3]{\\boxed{5}}$", []),
        ("$2^{\\boxed{5}}$", []),
        ("$\\boxed{5}!$", []),
        ("$\\boxed{5}\\sqrt{2}$", []),
        ("So \\(x = \\boxed{5} + 1\\).", []),
        ("$2 \\times \\boxed{5}$", []),
        ("$\\frac{\\boxed{5}}{2}$", []),
        ("So \\(x = \\frac{3}{\\boxed{5}}\\).", [0.6]),
        ("$\\frac{\\boxed{3}}{\\boxed{5}}$", [0.6]),
        ("$\\boxed{5} \\frac{\\text{m}}{\\text{s}}$", [5]),
        ("It is **\\boxed{5}**!", [5]),
        ("It is \\boxed{5}!", [5]),
        ("$2 + 3 = \\boxed{5}^\\circ$", [5]),
        ("\\boxed{5}/h", [5]),
        ("\\boxed{5} m^2", [5]),
        ("\\boxed{5} - a prime", [5]),
        ("Answer: 5 (2 + 3)", [5]),
    ],
)
async def test_number_includes_adjacent_modifiers(get_reward, reply, expected):
    assert [gold for gold in (5, -5, 5000, 0.6) if await get_reward("number", gold, reply)] == expected


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Fill in the blank: $25 = \\square^2$", "$25 = \\boxed{5}^{2}$"),
        ("$2.5 = \\dfrac{\\boxed{\\phantom{0}}}{2}$", "$\\frac{\\boxed{5}}{2}$"),
        ("The side is $k\\sqrt{3}$. Find k.", "$\\boxed{5}\\sqrt{3}$"),
        ("How many million?", "\\boxed{5} million"),
        ("The area is kπ. Find k.", "$\\boxed{5}\\pi$"),
    ],
)
async def test_factor_or_formula_in_question_is_not_part_of_answer(get_reward, prompt, reply):
    assert await get_reward("number", 5, reply, prompt=prompt) == 1


@pytest.mark.parametrize(
    "reply",
    [
        *("Answer: anything but A", "Answer: other than A", "Answer: Q&A is unclear", "not \\boxed{A}"),
        *("A는 정답이 아닙니다.", "Aは正しくありません。", "答案是除A以外的选项"),
    ],
)
async def test_excluded_letter_is_not_chosen(get_reward, reply):
    assert await get_reward("choice", "A", reply, choices=["oak", "elm"]) == 0


async def test_exact_includes_formula_around_box(get_reward):
    assert [await get_reward("exact", gold, "$\\boxed{5}^2$") for gold in ("5", "5^2")] == [0, 1]
