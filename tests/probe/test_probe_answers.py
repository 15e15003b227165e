"""An expected answer counts only as a whole word or number."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host.probe.answers import _find_occurrences, contains_at_token_boundaries

# Each has the expected answer, texts that contain it, and texts that do not.
CASES = [
    (
        "17",
        "17|17.|(17)|$17|**17**|__17__|17%|170 or 17|16-17|5%-17%|- 17|16,17,18|16, 17|...17|x=17|\\boxed{17}|17's",
        "170|117|17.5|-17|\u221217|-$17|1,017|17,000|17,5|0.17|.17|1.2.17|1/17|17:30|1e-17|17 000|17{,}000|A17|17²",
    ),
    (
        "17",
        "答案是17个|17千克|17一共|16\uff0c17|17개|มี17คน",
        "答案是170个|是-17|负17|17万|1万17|17\uff0e5|17만|17\uff10",
    ),
    ("017", "017", "1,017|1,00,017|1'017|1\u202f017"),
    ("-17", "x = -17.|(-17)", "17|-170|16-17|-17.5"),
    ("1.5", "1.5.|[1.5,2.5]", "11.5|1.55|1.5.2|-1.5"),
    ("1,017", "$1,017.", "21,017|1,017,000|1,017.5"),
    ("valid", "It is valid.|invalid, no: valid|_valid_|'valid'|结果是valid的", "invalid|validé|is_valid|valid2|Valid"),
    ("can", "I can.", "I can't|I can\u2019t|scan"),
    ("Oslo", "Oslo's|Oslo-based", "Osloer"),
    ("New York", "in New York.", "New Yorker"),
    ("C++", "C++|Use C++.|(C++)", "ObjC++|C+"),
    ("C", "C.|C/C++", "C++|C#"),
    ("$5", "It costs $5.|US$5", "$50|$5.50|-$5"),
    ("5%", "5%.", "15%|0.5%"),
    (".NET", "Use .NET.", ".NETWORK"),
    ("да", "да, конечно", "правда"),
    ("cafe", "cafe", "cafe\u0301|café"),
    ("café", "café|cafe\u0301", "cafe|cafés"),
    ("कम", "यह कम है", "कमी|कमल"),
    ("✔", "✔\ufe0f", "✘"),
    ("北京", "首都是北京市", "南京"),
    ("唯一", "唯一一个", "唯有"),
    ("東京", "首都は東京です", "京都"),
    ("서울", "서울입니다", "부산입니다"),
    ("กรุงเทพ", "เมืองหลวงคือกรุงเทพมหานคร", "เชียงใหม่"),
    ("ป", "ปลา", "ปี"),
    ("十七", "答案是十七个|二十七还是十七|十七点", "二十七|十七万|一百十七|十七点五|负十七"),
    ("第三", "是第三名", "第三十名"),
    ("십칠", "십칠입니다", "이십칠"),
    ("๑๗", "มี๑๗คน", "มี๑๗๐คน"),
    ("สิบเจ็ด", "มีสิบเจ็ดคน", "มียี่สิบเจ็ดคน"),
]


@pytest.mark.parametrize(("expected", "matching_texts", "other_texts"), CASES)
def test_only_a_whole_word_or_number_matches(expected, matching_texts, other_texts):
    assert [text for text in matching_texts.split("|") if not contains_at_token_boundaries(text, expected)] == []
    assert [text for text in other_texts.split("|") if contains_at_token_boundaries(text, expected)] == []


@given(st.text("abé я(", max_size=12), st.text("abéя", min_size=1, max_size=2))
def test_word_matching_agrees_with_regex_word_boundaries(text, word):
    assert contains_at_token_boundaries(text, word) == bool(re.search(rf"\b{word}\b", text))


@given(st.integers(-200, 200), st.integers(-200, 200), st.sampled_from(["{}", "It is {}.", "是{}个", "**{}**"]))
def test_number_matches_only_itself(expected, actual, template):
    assert contains_at_token_boundaries(template.format(expected), str(expected))
    assert contains_at_token_boundaries(template.format(actual), str(expected)) == (actual == expected)
    assert not contains_at_token_boundaries(template.format(f"{expected}.5"), str(expected))


@given(st.text(min_size=1), st.text())
def test_answer_on_its_own_line_matches(expected, other):
    assert contains_at_token_boundaries(expected, expected)
    assert contains_at_token_boundaries(f"{other}\n{expected}\n{other}", expected)


@given(st.text("ab", max_size=30), st.text("ab", min_size=1, max_size=5))
def test_find_occurrences_includes_overlapping_matches(text, substring):
    assert list(_find_occurrences(text, substring)) == [
        start for start in range(len(text)) if text.startswith(substring, start)
    ]
