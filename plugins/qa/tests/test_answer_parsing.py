"""An answer is parsed whole: a sign, a magnitude, a suffix or a negation is never dropped."""

# ruff: noqa: RUF001 (the non-ASCII characters are intended)

import pytest

TREES = ["oak", "elm", "ash", "yew"]
HEIGHTS = ["3 m", "12 m", "20 m", "7 m"]


@pytest.fixture
def get_accepted(get_reward):
    """`await get_accepted(grader, golds, reply)` returns the gold answers for which `reply` scores 1."""

    async def filter_golds(grader, golds, reply, **columns):
        return [gold for gold in golds if await get_reward(grader, gold, reply, **columns)]

    return filter_golds


CHOICE_REPLIES = {
    "": [
        *("Answer: N/A", "Answer: n/a", "Answer: N.A.", "**Answer:** N / A", "N/A", "\\boxed{N/A}", "Answer: (N/A)"),
        *("Answer: N/A (no option fits)", "The answer is N/A.", "Antwort: k.A.", "Answer: I don't know", "Answer: NA"),
        *("Answer: None of A, B, C or D", "Answer: A valid answer cannot be given", "Answer: A or E", "Answer: #N/A"),
        *("Answer: not C", "Answer: Not (C)", "The answer is not C.", "It isn't C.", "Answer: neither A nor B"),
        *("I don't think the answer is C.", "I am not sure that it is C.", "Answer: C is wrong", "It cannot be C."),
        *("Answer: anything except C", "答案不是C。", "选项A和B都不对。", "Cではない。", "Antwort: nicht C"),
        *("\\boxed{C}\nAnswer: B", "Answer: B\n\\boxed{\\text{C}}", "\\boxed{ash}\nAnswer: B", "\\boxed{12}"),
        *(
            "Answer: D, if not B",
            "Answer: D, not B, maybe C",
            "Answer: not only A but also B",
            "Answer: A as well as B",
        ),
        *(
            "答案是A或B。",
            "答案是A和C。",
            "答案：A、C",
            "答えはAまたはBです。",
            "Antwort: A oder B",
            "Respuesta: A o B",
        ),
        *("Answer: B. It could also be C", "Answer: B (C is also possible)", "Answer: AB", "Answer: B.\nOr maybe C."),
        *("Answer: B (ash)", "Answer: B, but it may be C", "\\boxed{B}或者C", "정답은 A 또는 B입니다."),
        *("Answer: A) oak B) elm", "Answer: A or elm", "Answer: A (oak) or elm", "Answer: non-A", "Answer: A vs B"),
    ],
    "A": ["Answer: A", "Answer: a", "Answer: A, not B", "Answer: A because B is wrong", "答案是A", "Answer: A (oak)"],
    "C": [
        *(
            "选项A和B都不对。答案是C。",
            "答案是C",
            "答案：Ｃ",
            "故选C。",
            "所以应该选C项。",
            "答案是（C）。",
            "【答案】C",
        ),
        *(
            "正解はCです。",
            "答えは「C」です。",
            "정답은 C입니다.",
            "Aではない。Cが正しい。",
            "不是A，而是C。",
            "答案是C，不是A。",
        ),
        *("คำตอบคือC", "Ответ: C", "La respuesta correcta es C.", "Die Antwort ist C, nicht B.", "Réponse : C"),
        *("A和B都不对，所以选C。", "Answer: Ⓒ", "**答案：C**", "The answer is (C). U.S. forests have many."),
    ],
    "D": [
        *("The answer is D, the tree that does not shed leaves.", "Answer: D, not B", "The incorrect statement is D."),
        *(
            "Answer: D (not B)",
            "Answer: D, not B or C",
            "Answer: D rather than B",
            "It is not B but D.",
            "Answer: D, yew",
        ),
        *("The tree that does not shed leaves is D.", "The one that isn't deciduous is (D).", "The wrong one is D."),
        *("A and B are wrong, so it is D.", "The answer is D, which isn't deciduous.", "Answer: D; B is incorrect"),
        *(
            "Answer: **D**, not B",
            "Answer: D. It is not B.",
            "All are deciduous except one, option D.",
            "Answer: D - not B",
        ),
        *(
            "Answer: D, since neither A nor B is evergreen",
            "Answer: D, unlike A",
            "The answer is D as it doesn't shed.",
        ),
        "**Select the closest answer:**\n- The closest is evergreen.\n\nThe answer is (D).",
        "Answer: D\n\nAlternatively, note that A and B shed their leaves in autumn.",
    ],
}


@pytest.mark.parametrize("expected", CHOICE_REPLIES)
async def test_choice_reads_only_the_affirmed_letter(get_accepted, expected):
    accepted = {reply: await get_accepted("choice", "ABCD", reply, choices=TREES) for reply in CHOICE_REPLIES[expected]}
    assert {reply: letters for reply, letters in accepted.items() if letters != list(expected)} == {}


@pytest.mark.parametrize(
    "reply",
    [
        "So the height is $\\boxed{12}$ m.\nAnswer: B",
        "So the height is $\\boxed{12}$. The answer is (B).",
        "The answer is (B), as the height is $\\boxed{12}$.",
        "So $\\boxed{A = 12}$ and $\\boxed{h = \\frac{24}{2}}$.\n**Answer:** B",
        "The current is $\\boxed{12 \\text{ A}}$.\nAnswer: B",
        "So $\\boxed{12}$, which is $\\boxed{B}$.",
        "$\\boxed{12 \\text{ m}}$\nAnswer: B",
    ],
)
async def test_box_without_an_option_does_not_hide_the_letter(get_accepted, reply):
    assert await get_accepted("choice", "ABCD", reply, choices=HEIGHTS) == ["B"]


async def test_declining_matches_an_option_with_that_text(get_accepted):
    assert await get_accepted("choice", "AB", "Answer: N/A", choices=["oak", "N/A"]) == ["B"]


# Each answer is correct for its value, and incorrect for the number that remains if a part is dropped.
NUMBERS = [
    (-5, 5, ["－5", "−5", "–5", "‐5", "﹣5", "－５", "- 5", "-$5", "$-5", "- $5", "-5 °C", "➖5", "ー5", "-٥", "(5)"]),
    (-5, 5, ["negative 5", "minus 5", "负5", "零下5度", "マイナス5", "минус 5", "5-", "($5)", "**-5**", "$- 5$"]),
    (-0.5, 0.5, ["- \\frac{1}{2}", "-\\dfrac12", "\\frac{-1}{2}", "\\frac{1}{-2}", "-½", "-(1/2)", "-.5", "$-\\,0.5$"]),
    ("7/3", 2, ["2⅓", "2 ⅓", "2 1/3", "2\\frac{1}{3}", "2¹⁄₃", "2 and 1/3"]),
    (2_000_000, 2, ["$2M", "2M", "$2m", "€2 mn", "2 million", "2 Millionen", "2 millones", "2 млн", "200万", "2百万"]),
    (
        2_000_000,
        2,
        ["2 × 10⁶", "2·10^6", "2E+6", "2 000 000", "2'000'000", "20,00,000", "20 lakh", "２，０００，０００"],
    ),
    (300, 3, ["3 hundred", "3 Hundred", "3-hundred", "3百", "3백", "3 hundred apples", "٣٠٠", "३००"]),
    (300_000, 3, ["3 hundred thousand", "300k", "$300K", "30万円", "30만 원"]),
    (35_000, 3, ["3万5千", "3万5000", "3.5万"]),
    (36, 3, ["3 dozen", "3 dozen eggs"]),
    (0.005, 5, ["5‰", "5 × 10⁻³"]),
    (
        5,
        -5,
        [
            "5 kg",
            "5kg",
            "5千克",
            "5个",
            "5 m²",
            "5 ㎡",
            "5 m/s²",
            "5 km/h",
            "5℃",
            "5 K",
            "5%",
            "+5",
            "≈ 5",
            "~5",
            "5th",
        ],
    ),
    (
        5,
        4,
        ["5, not 4", "5 (not 4)", "5 rather than 4", "5 because 4 + 1 makes it", "5 ✅", "5 Äpfel", "5 яблок", "5개"],
    ),
    (5, 4, ["5 times", "5 dollars per day", "5 (five)", "₹5", "US$5", "5 €", "x = 5", "5 - the total", "5 o'clock"]),
    (5, 2, ["5 (2 cats + 3 dogs)", "5, as 2 are left", "→ 5", "<5>", "5Ω", "5<|im_end|>"]),
    (5000, 5, ["5 (thousand)", "5 (in thousands)", "5 Tsd.", "5 mil", "5千"]),
]


@pytest.mark.parametrize(("value", "partial_value", "answers"), NUMBERS)
async def test_number_keeps_signs_and_magnitudes(get_accepted, value, partial_value, answers):
    replies = [
        form.format(answer) for answer in answers for form in ("Answer: {}", "答案是{}。", "\\boxed{{{}}}", "{}")
    ]
    accepted = {reply: await get_accepted("number", [value, partial_value], reply) for reply in replies}
    assert {reply: golds for reply, golds in accepted.items() if golds != [value]} == {}


async def test_number_that_cannot_be_parsed_whole_scores_zero(get_accepted):
    answers = [
        *(
            "2⁶",
            "2²",
            "2ⁿ",
            "2₃",
            "2_3",
            "2**3",
            "2!",
            "2+",
            "2...",
            "2̅",
            "2.(3)",
            "2π",
            "2 pi",
            "2i",
            "2n",
            "√2",
            "∛2",
        ),
        *("±2", "∓2", "≤2", "＜2", "▲2", "2 squared", "2 thirds", "2 and a half", "2 hours and a half", "2 point five"),
        *(
            "2 factorial",
            "twice 2",
            "half of 2",
            "the square root of 2",
            "over 2",
            "up to 2",
            "2 or more",
            "2 or three",
        ),
        *(
            "2 below zero",
            "2 zillion",
            "2个半",
            "2以上",
            "不是2",
            "大于2",
            "nicht 2",
            "2 CR",
            "2/x",
            "x/2",
            "2 × n",
            "2–3",
        ),
        *("2〜3", "2或3", "2 oder 3", "2:30", "2,5", "**2** million", "-**2**", "**2**⁶", "**2** and a half"),
        *("-USD 2", "- **2**", "2 miljoner", "2 sqrt(x)", "2 at most", "2 (negative)", "2, not sure, could be 3"),
    ]
    assert [answer for answer in answers if await get_accepted("number", [2, 26, 22, 23], f"Answer: {answer}")] == []
    assert await get_accepted("number", [10, 106], "Answer: 10⁶") == []


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("How many dozens of eggs?", "Answer: 7 dozen", 7),
        ("What is the revenue, in millions?", "Answer: $7 million", 7),
        ("How many quarters has she?", "Answer: 7 quarters", 7),
        ("What is the molarity?", "Answer: 7 M", 7),
        ("What is the temperature?", "Answer: 7K", 7),
        ("A dozen cost $1. How many eggs?", "Answer: 7 dozen", 84),
        ("What is the sum?", "The answer is 7!", 7),
        *(("What is the sum?", reply, 7) for reply in ("Answer - 7", "Total — 7", "Answer:\n- 7", "- 7 eggs")),
        ("What is the sum?", "Over 3 days, he ran **7** miles.", 7),
        ("It takes 30 minutes. And 4 of them?", "Answer: 7 hours 30 minutes", None),
    ],
)
async def test_question_decides_what_is_a_unit(get_accepted, prompt, reply, expected):
    assert await get_accepted("number", [7, 84, 7000, 7_000_000], reply, prompt=prompt) == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("gold", "correct", "incorrect"),
    [
        *((gold, "-3.5", "3.5") for gold in ("(3.5)", "3.5-", "($3.50)", "$(3.50)", "3.5−", "(3.5%)", "（3.5）")),
        ("(1,200)", "-1200", "1200"),
        ("5 km", "5 kilometres", "5 m"),
        ("4 p.m.", "4 PM", "4 a.m."),
        ("20 °C", "20 degrees", "20 °F"),
    ],
)
async def test_gold_is_parsed_whole(get_reward, gold, correct, incorrect):
    assert [await get_reward("number", gold, f"Answer: {answer}") for answer in (correct, incorrect)] == [1, 0]


@pytest.mark.parametrize("form", ["There are \\boxed{{10}}.\n\n{}", "There are $\\boxed{{10}}$. {}", "Answer: 10\n{}"])
async def test_second_method_is_no_hedge(get_reward, form):
    methods = [
        "Alternatively, note that every multiple of 6 is a multiple of 3.",
        "Alternatively, we can count the 4 corners and the 6 edges.",
        "Or, by symmetry, each of the 5 pairs counts twice.",
        "Alternatively, use 3 cases.",
        "Alternatively, 4 + 6 = 10.",
        "Alternatively, if we let x = 3, the same follows.",
        "Perhaps it helps to draw all 3 cases.",
        "OR\n\nCount the 4 corners first.",
    ]
    hedges = [
        *("Alternatively, 12.", "Or 12.", "Alternatively, it could be 12.", "Alternatively, the answer is 12."),
        *("Or maybe 12 apples.", "Alternatively, 12 if zero is counted as a multiple too.", "或者12。", "Oder 12."),
        *(
            "Alternatively, if zero counts, there are 12.",
            "Or it might well turn out to be 12.",
            "Alternatively: **12**",
        ),
        "Alternatively, 12 is also possible.",
    ]
    assert [ending for ending in methods + hedges if await get_reward("number", 10, form.format(ending))] == methods


@pytest.mark.parametrize(
    "blank",
    ["\\phantom{2}", "\\phantom{\\frac{1}{2}}", "?", "\\quad", "\\ \\ ", "\\square", "\\_\\_", "\\text{ ? }", "N"],
)
async def test_blank_box_is_no_candidate(get_accepted, blank):
    reply = f"The equation is $2x + \\boxed{{{blank}}} = 2x + 4$, so the box holds $\\boxed{{4}}$."
    assert await get_accepted("number", [2, 4], reply, prompt="Solve $2x + \\boxed{N} = 2x + 4$.") == [4]


async def test_answer_line_takes_precedence_over_a_boxed_formula(get_accepted):
    assert await get_accepted("number", [4, 16], "So \\boxed{\\sqrt{16}}.\nAnswer: 4") == [4]
    assert await get_accepted("number", [4, 16], "I thought the answer is 4.\nBut it is \\boxed{4\\pi}.") == []


@pytest.mark.parametrize(
    ("gold", "correct", "incorrect"),
    [
        ("106", ["１０６"], ["10⁶"]),
        ("10^6", ["10⁶"], ["106"]),
        ("H2O", ["H₂O"], ["H3O"]),
        ("2 1/3", ["2⅓"], ["21/3"]),
        ("北京", ["答案：北京。", "答案是「北京」。"], ["答案：北京或上海"]),
        ("café", ["cafe\u0301"], ["cafe"]),
        ('["NYC", "New York"]', ["Answer: NYC", "new york"], ["Boston", "NYC or New York"]),
        ("['NYC', 'New York']", ["Answer: NYC"], ["York"]),
        ("['NYC' 'New York']", ["Answer: New York"], ["NYCNew York"]),
        ("[0, 1]", ["Answer: [0, 1]"], ["0", "1"]),
    ],
)
async def test_exact_normalization_preserves_values(get_reward, gold, correct, incorrect):
    assert [reply for reply in correct + incorrect if await get_reward("exact", gold, reply)] == correct
