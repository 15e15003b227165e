"""The calls of math-verify, for `run_in_process`. Its own timeouts use signals, so they are disabled."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import math_verify
import sympy
from math_verify import grader
from sympy.parsing import sympy_parser

_NUMERAL_OR_NAME = re.compile(r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?|[A-Za-z]+")
# math-verify's removal of units would also remove the variables of `4ab` and `2t`.
_NORMALIZATION = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
_EXTRACTION = [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=_NORMALIZATION)]
_compare_with_absolute_tolerance = grader.sympy_numeric_eq


def is_parsable(latex: str) -> bool:
    with _patch_libraries():
        return bool(_parse_latex(latex))


def are_equivalent(comparisons: list[tuple[str, list[str]]]) -> bool:
    """Return whether each answer equals one of its gold answers, or all of them together equal a gold list."""
    with _patch_libraries():
        if all(any(_is_equivalent(gold, answer) for gold in golds) for answer, golds in comparisons):
            return True
        answer_list = ", ".join(answer for answer, _ in comparisons)
        shared_golds = set.intersection(*(set(golds) for _, golds in comparisons)) if len(comparisons) > 1 else set()
        return any(_is_unordered_list(gold) and _is_equivalent(gold, answer_list) for gold in shared_golds)


def _is_unordered_list(latex: str) -> bool:
    return any(isinstance(parsed, sympy.FiniteSet) and len(parsed) > 1 for parsed in _parse_latex(latex))


def _is_equivalent(gold: str, answer: str) -> bool:
    return bool(math_verify.verify(_parse_latex(gold), _parse_latex(answer), timeout_seconds=None))


def _parse_latex(latex: str) -> list[Any]:
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": None}
    return list(math_verify.parse(f"\\boxed{{{latex}}}", _EXTRACTION, **options))


def _compare_numerically(gold: Any, answer: Any, float_rounding: int, numeric_precision: int) -> bool:
    """Replaces math-verify's comparison of two values, whose absolute tolerance makes all small values equal.

    Decimals are rounded to `float_rounding` places, and to more for a small `gold`. Exact values have no tolerance.
    """
    if isinstance(gold, sympy.Expr) and isinstance(answer, sympy.Expr) and not (gold.is_Matrix or answer.is_Matrix):
        with suppress(TypeError, ValueError, ArithmeticError):
            if gold.has(sympy.Float) or answer.has(sympy.Float):
                extra_digits = max(0, -int(sympy.floor(sympy.log(abs(gold.doit().evalf()), 10).evalf())) - 2)
                float_rounding, numeric_precision = float_rounding + extra_digits, numeric_precision + extra_digits
            elif not (gold.has(sympy.UnevaluatedExpr) or answer.has(sympy.UnevaluatedExpr)):  # a percentage
                # strict raises PrecisionExhausted, an ArithmeticError, if the difference may be 0.
                difference = (gold - answer).doit()
                if not difference.is_number or difference.evalf(strict=True, maxn=1000) != 0:
                    return False  # math-verify then tries symbolic equality
    return bool(_compare_with_absolute_tolerance(gold, answer, float_rounding, numeric_precision))


@contextmanager
def _patch_libraries() -> Iterator[None]:
    """Install `_compare_numerically`, and restrict SymPy's `eval` of strings to one numeral or one name."""
    stringify_expr = sympy_parser.stringify_expr

    def stringify_safe_expr(text: str, *arguments: Any) -> Any:
        if not _NUMERAL_OR_NAME.fullmatch(text):
            raise ValueError("only numerals and names are evaluated")
        return stringify_expr(text, *arguments)

    sympy_parser.stringify_expr, grader.sympy_numeric_eq = stringify_safe_expr, _compare_numerically
    try:
        yield
    finally:
        sympy_parser.stringify_expr, grader.sympy_numeric_eq = stringify_expr, _compare_with_absolute_tolerance


logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its timeouts are disabled
# The first comparison takes seconds. At import time, it does not count against any reply's math_timeout.
are_equivalent([(r"\frac{x^2 - 1}{x - 1}", [r"x + \sqrt{1}"])])
