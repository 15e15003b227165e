"""The math grader, with the real math-verify: `tox -e qa_math`."""

# ruff: noqa: RUF001 (the non-ASCII characters are intended)

import pytest
import sympy

from gym_host import EpisodeError
from gym_host.testing import check_plugin
from gym_host_qa.graders import symbolic


@pytest.mark.parametrize(
    ("gold", "correct", "incorrect"),
    [
        ("\\frac{1}{2}", ["\\boxed{0.5}", "Answer: 1/2", "So it is $\\dfrac12$.", "\\boxed{x = \\frac{2}{4}}"], ["2"]),
        ("So we get $\\boxed{2\\sqrt{2}}$.", ["\\boxed{\\sqrt8}", "Answer: 2*sqrt(2)"], ["2", "\\boxed{2.83}"]),
        ("x^2 - 1", ["The answer is \\((x-1)(x+1)\\).", "\\boxed{x^2-1} so \\boxed{-1+x^2}"], ["\\boxed{x^2}"]),
        ("1, -2", ["\\boxed{-2, 1}", "Answer: $x=1$ or $x=-2$"], ["\\boxed{1}", "\\boxed{1, -2, 3}"]),
        ("[0, \\infty)", ["\\boxed{[0,\\infty)}"], ["\\boxed{(0,\\infty)}"]),
        ("\\text{Evelyn}", ["\\boxed{\\text{Evelyn}}", "Answer: Evelyn"], ["Answer: Carla"]),
        ("\\begin{pmatrix}1\\\\2\\end{pmatrix}", ["\\boxed{\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}}"], ["1"]),
        ("2 * 500\n#### 1,000", ["She makes $1,000 a day.", "1e3", "\\boxed{10^3}", "\\boxed{\\$1000}"], ["500"]),
        (5, ["\\boxed{5 \\text{ cm}}", "Answer: **5**"], ["2 3", "3, 4 or 5", "\\boxed{5 \\text{ or 4}}", "not 5"]),
        (5, [], ["\\boxed{4} \\boxed{5}", "\\boxed{5} or 4", "\\boxed{\\pm 5}", "$5$ or $4$", "4 or $5$", "", "{"]),
        (5, [], ["Answer: 4} \\boxed{5", "Answer: 5}{4", "\\boxed{5 \\text{ million}}"]),
        ("xyz+1", ["\\boxed{1 + zyx}"], ["\\boxed{xyz-1}", "\\boxed{1}"]),
        ("\\frac{abc}{4R}", ["\\boxed{\\frac{cab}{4R}}"], ["\\boxed{4}"]),
        (1, ["It is 1 two-day trip.", "Answer: 1 km/hour"], ["\\boxed{abc+1}", "\\boxed{1 - abc}"]),
        ("2x+3c", ["\\boxed{3c+2x}"], ["\\boxed{2x+3}"]),
        ("4ab", ["\\boxed{4ba}"], ["\\boxed{4}"]),
        ("3h", ["\\boxed{3h}"], ["\\boxed{3m}", "3"]),
        (
            "12",
            ["\\boxed{12\\,\\text{cm}^2}", "\\boxed{12^\\circ}", "Answer: 12 cm", "\\boxed{12 \\text{ m}}"],
            ["\\boxed{12t}"],
        ),
        (1e-9, ["\\boxed{10^{-9}}"], ["0", "0.0", "\\boxed{0.000000002}"]),
        (-5, ["答案是-5。", "答案是 $-5$。", "\\boxed{－５}", "Ответ: −5"], ["答案是5。", "Answer: 5-"]),
        (5, ["答案是5。", "Answer: $5$ apples"], ["答案是-5。", "Answer: -$5$", "It is $5$ million.", "\\boxed{5万}"]),
        (
            5,
            [],
            [
                "\\boxed{5 \\text{ hundred}}",
                "\\boxed{5 \\text{ squared}}",
                "\\boxed{\\$5M}",
                "\\boxed{5⅓}",
                "\\boxed{5²}",
            ],
        ),
        (5, [], ["\\boxed{5 \\text{ thirds}}", "\\boxed{5\\text{k}}", "\\boxed{5!}", "\\boxed{5 \\text{ or more}}"]),
        (500, ["\\boxed{5 \\text{ hundred}}", "\\boxed{5 × 10²}"], []),
        ("\\frac{7}{3}", ["\\boxed{2⅓}", "\\boxed{2\\frac13}"], ["\\boxed{2}"]),
        (10, ["There are \\boxed{10}.\n\nAlternatively, note that every multiple of 6 is a multiple of 3."], []),
        (10, ["\\boxed{10}. Alternatively, $x = 3$ gives the same count."], ["\\boxed{10}.\n\nAlternatively, 12."]),
        (10, ["It is $\\frac{1}{2} \\cdot 20$, or $\\boxed{10}$."], ["\\boxed{10}. Alternatively, $\\frac{1}{2}$."]),
        (4, ["The equation is $2x + \\boxed{\\phantom{2}} = 2x + 4$, so the box holds $\\boxed{4}$."], []),
        (
            "\\frac{1}{2^{60}}",
            ["\\boxed{2^{-60}}", "\\boxed{\\frac{1}{4^{30}}}"],
            ["\\boxed{\\frac{1}{2^{61}}}", "0", "0.0"],
        ),
        ("e^{-100}", ["\\boxed{\\frac{1}{e^{100}}}"], ["\\boxed{e^{-101}}"]),
        ("1 + 2^{-70}", ["\\boxed{2^{-70} + 1}"], ["\\boxed{1 + 2^{-71}}"]),
        ("\\frac{1}{2004!}", ["\\boxed{\\frac{1}{2004!}}"], ["\\boxed{\\frac{1}{2006!}}"]),
        ("(1, 3^{-50})", ["\\boxed{(1, \\frac{1}{3^{50}})}"], ["\\boxed{(1, 3^{-51})}"]),
        ("\\frac{x}{2^{60}}", ["\\boxed{2^{-60} x}"], ["\\boxed{\\frac{x}{2^{61}}}"]),
        ("1.6 \\times 10^{-19}", ["\\boxed{16 \\times 10^{-20}}", "1.6e-19"], ["\\boxed{3.2 \\times 10^{-19}}"]),
        ("\\sqrt{3 + 2\\sqrt{2}}", ["\\boxed{1 + \\sqrt{2}}"], []),
        (
            "101_2",
            ["\\boxed{101_{2}}", "\\boxed{101₂}", "\\boxed{101}", "\\boxed{101_{\\text{two}}}"],
            ["\\boxed{101_3}"],
        ),
        ("101_2", ["\\boxed{101 \\text{ (base 2)}}"], ["\\boxed{101_{10}}", "\\boxed{101₃}", "Answer: 101 base 3"]),
        ("101", ["\\boxed{101_{10}}"], ["\\boxed{101_2}"]),
        ("4:30 \\text{ p.m.}", ["\\boxed{\\text{4:30 PM}}", "Answer: 4:30 pm"], ["\\boxed{4:30 \\text{ a.m.}}"]),
        ("4:30 \\text{ p.m.}", ["\\boxed{04:30}"], ["\\boxed{2:15 \\text{ p.m.}}", "\\boxed{\\frac{2}{15}}"]),
        ("7 \\text{ a.m.}", ["\\boxed{7:00 \\text{ AM}}"], ["\\boxed{7 \\text{ p.m.}}"]),
        ("5 \\text{ km}", ["\\boxed{5}", "\\boxed{5 \\text{ kilometers}}"], ["\\boxed{5 \\text{ m}}", "Answer: 5 cm"]),
        ("44 \\text{ BC}", ["\\boxed{44 \\text{ B.C.}}"], ["\\boxed{44 \\text{ AD}}"]),
        ("40^\\circ \\text{N}", ["\\boxed{40^\\circ}"], ["\\boxed{40^\\circ \\text{S}}"]),
        ("$8 \\%$", ["\\boxed{8\\%}", "Answer: 8 %", "\\boxed{0.08}"], ["\\boxed{9\\%}"]),
        ("\\frac{3}{2,\\!500}", ["\\boxed{\\frac{3}{2500}}", "\\boxed{\\frac{3}{2{,}500}}"], ["\\boxed{\\frac{3}{2}}"]),
        ("\\$1,\\!250.50", ["\\boxed{1250.5}"], ["\\boxed{1}"]),
        ("\\frac \\pi4", ["\\boxed{\\frac{\\pi}{4}}", "\\boxed{π/4}"], ["\\boxed{\\pi}"]),
        ("1, -2", ["$\\boxed{1}$ and $\\boxed{-2}$"], ["\\boxed{1} \\boxed{-2} \\boxed{3}"]),
        (0.25, ["1/4", "It is 0.25 of the cake."], ["0.26"]),
    ],
)
async def test_replies_match_gold_answer(get_reward, gold, correct, incorrect):
    assert [reply for reply in correct + incorrect if await get_reward("math", gold, reply)] == correct


async def test_answer_that_times_out_scores_zero(get_reward):
    for reply in ("\\boxed{9^{9^{9^{9}}}}", "\\boxed{" + "(" * 400 + "x" + ")" * 400 + "}"):
        assert await get_reward("math", 5, reply, settings={"math_timeout": 1}) == 0
    assert await get_reward("math", 5, "5", settings={"math_timeout": 1}) == 1


@pytest.mark.parametrize("gold", ["\\frac{", "?", "x" * 2000])
async def test_unparsable_gold_is_invalid_task(get_reward, gold):
    with pytest.raises(EpisodeError, match="no expression that math-verify can read"):
        await get_reward("math", gold, "5")


async def test_a_reply_is_never_run_as_python(get_reward, tmp_path):
    code = f"open('{tmp_path}/ran', 'w')"
    for form in ("{}", "\\text{{{}}}", "\\begin{{pmatrix}}{}\\end{{pmatrix}}", "f({})", "\\gcd({}, 2)"):
        assert await get_reward("math", 5, f"\\boxed{{{form.format(code)}}}") == 0
    with symbolic._patch_libraries(), pytest.raises(ValueError, match="only numerals"):
        sympy.sympify(code)
    assert list(tmp_path.iterdir()) == [] and sympy.sympify("1 + 1") == 2


def test_the_plugin_passes_every_check():
    check_plugin(["qa"], settings={"grader": "math"})


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        (r"3\sqrt{13}", "Answer: 3√13", 1),
        (r"\sqrt{x+1}", "Answer: √(x+1)", 1),
        (r"\sqrt{\frac{3}{2}}", "Answer: √3/2", 0),
        (r"(-\infty,3]", "Answer: (-∞, 3]", 1),
        (r"\text{4:30 p.m.}", r"\boxed{4{:}30\ \mathrm{p.m.}}", 1),
        (r"\text{4:30 p.m.}", r"\boxed{4:30} a.m.", 0),
        ("5", r"$\boxed{5}$ million", 0),
    ],
)
async def test_unicode_symbols_and_modifiers_outside_box(get_reward, gold, reply, expected):
    assert await get_reward("math", gold, reply) == expected
