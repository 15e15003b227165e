"""Checks that run before a grader, since some graders evaluate the answer as Python and some reward junk."""

import ast
import json
import re
from collections.abc import Callable
from fractions import Fraction

from reasoning_gym.logic.propositional_logic import Expression, Operator, parse_expr

from gym_host_reasoning_gym.generation import DatasetSpec, Entry, get_dataset

_LIST_OF_LITERALS = re.compile(r"""(?>[\[\](),\s]|-?[0-9]++|'[\w ]*+'|"[\w ]*+")++""", re.ASCII)
_FORMULA = re.compile(r"[\w\s+\-*/().,]+", re.ASCII)
_NUMBER_OR_NAME = re.compile(r"[0-9.]+(?:[eE][-+]?[0-9]+)?|([A-Za-z_]\w*)")
_SYMBOL = re.compile(r"pi|[Cc](?:_?[0-9]|onst|onstant)|(?![NOQS])[A-Za-z]")  # SymPy has other uses for those four
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc")
_FUNCTIONS = {
    *(f"{inverse}{name}{hyperbolic}" for name in _TRIGONOMETRY for inverse in ("", "a") for hyperbolic in ("", "h")),
    *("exp", "log", "ln", "sqrt", "cbrt", "abs", "Abs", "Rational"),
}
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UAdd, ast.USub)
_PROBABILITY = re.compile(r"\+?[0-9.,]+(?:/[0-9,]+|[eE][-+]?[0-9]{1,3})?")


def _is_gold_or_literal(answer: str, entry: Entry) -> bool:
    """These graders accept an exact match, and pass any other answer to `eval` in case it is a list."""
    if answer in entry["metadata"].get("valid_answers", [entry["answer"]]):
        return True
    return bool(_LIST_OF_LITERALS.fullmatch(answer)) and isinstance(ast.literal_eval(answer), list | tuple | str)


def _is_formula(answer: str, entry: Entry) -> bool:
    """Allow only numbers, symbols, operators and elementary functions, since SymPy's parser calls `eval`."""
    names = filter(None, _NUMBER_OR_NAME.findall(answer))
    if not _FORMULA.fullmatch(answer) or not all(name in _FUNCTIONS or _SYMBOL.fullmatch(name) for name in names):
        return False
    return all(map(_is_part_of_formula, ast.walk(ast.parse(answer, mode="eval").body)))


def _is_part_of_formula(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in _FUNCTIONS
        case ast.Name(id=name):
            return name in _FUNCTIONS or bool(_SYMBOL.fullmatch(name))
        case ast.Constant(value=value):
            return isinstance(value, int | float)
    return isinstance(node, (*_OPERATIONS, ast.Load))


def _is_arithmetic(answer: str, entry: Entry) -> bool:
    """Allow only the puzzle's numbers and the four arithmetic operations."""
    used_numbers = sorted(map(int, re.findall(r"[0-9]+", answer)))
    return used_numbers == sorted(entry["metadata"]["numbers"]) and _evaluate_arithmetic(answer) is not None


def _equals_24(answer: str, entry: Entry) -> bool:
    """The grader takes any four numbers, and rounds the result down."""
    return _is_arithmetic(answer, entry) and _evaluate_arithmetic(answer) == 24


def _evaluate_arithmetic(answer: str) -> Fraction | None:
    def evaluate_node(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(value=int(number)):
                return Fraction(number)
            case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign, operand=operand):
                return -evaluate_node(operand) if isinstance(sign, ast.USub) else evaluate_node(operand)
            case ast.BinOp(left=left, op=ast.Add()):
                return evaluate_node(left) + evaluate_node(node.right)
            case ast.BinOp(left=left, op=ast.Sub()):
                return evaluate_node(left) - evaluate_node(node.right)
            case ast.BinOp(left=left, op=ast.Mult()):
                return evaluate_node(left) * evaluate_node(node.right)
            case ast.BinOp(left=left, op=ast.Div()):
                return evaluate_node(left) / evaluate_node(node.right)
        raise ValueError("not one of the four operations")

    answer = answer.removesuffix(".")  # the graders read a full stop as a decimal point
    return (
        evaluate_node(ast.parse(answer, mode="eval").body)
        if re.fullmatch(r"[0-9\s+\-*/()]+", answer, re.ASCII)
        else None
    )


def _is_near_probability(answer: str, entry: Entry) -> bool:
    """Outside its tolerance the grader rewards a common prefix, so `0` would score 1 on every task."""
    if not _PROBABILITY.fullmatch(answer):
        return False
    actual, expected = float(Fraction(answer.replace(",", ""))), float(Fraction(entry["answer"]))
    return abs(actual - expected) <= 1e-4 or _get_leading_digits(actual) == _get_leading_digits(expected)


def _get_leading_digits(number: float) -> tuple[str, str]:
    """Return the first two significant digits and the exponent."""
    digits, exponent = f"{number:.10e}".split("e")
    return digits[:3], exponent


def _is_conclusion(answer: str, entry: Entry) -> bool:
    """The grader rewards a copied or weakened premise, a tautology, and any text if the premises are contradictory."""
    if not re.fullmatch(r"[A-Z¬∧∨→↔()\s]+", answer):  # noqa: RUF001
        return False
    metadata, formula = entry["metadata"], parse_expr(answer)
    if str(formula) == metadata["example_answer"]:  # which may be a premise
        return True
    if not set(re.findall("[A-Z]", answer)) <= set(metadata["variables"]):  # each doubles the truth table
        return False
    premises = [parse_expr(premise) for premise in metadata["premises"]]
    if _entails([], formula):
        return False
    if any(all(_entails([premise], other) for other in premises) for premise in premises):
        # One premise entails every valid conclusion, so only a literal copy can be rejected.
        return not _is_restatement(formula, lambda part: str(part) in metadata["premises"])
    return not _is_restatement(formula, lambda part: any(_entails([premise], part) for premise in premises))


def _entails(premises: list[Expression], conclusion: Expression) -> bool:
    return bool(get_dataset(DatasetSpec("propositional_logic"))._is_valid_conclusion(premises, conclusion))


def _is_restatement(formula: Expression, is_given: Callable[[Expression], bool]) -> bool:
    """Return whether `formula` only joins or weakens formulas for which `is_given` is true."""
    if is_given(formula):
        return True
    match formula.operator:
        case Operator.AND | Operator.IFF:
            return _is_restatement(formula.left, is_given) and _is_restatement(formula.right, is_given)
        case Operator.OR:
            return _is_restatement(formula.left, is_given) or _is_restatement(formula.right, is_given)
        case Operator.IMPLIES:
            return _is_restatement(formula.right, is_given)
        case Operator.NOT if formula.left.operator == Operator.NOT:
            return _is_restatement(formula.left.left, is_given)
    return False


def _has_gold_as_word(answer: str, entry: Entry) -> bool:
    """The grader matches substrings, such as `on` in "I don't know" and `No` in "Not sure"."""
    return entry["answer"] in re.findall(r"\w+", answer)


def _has_no_nan(answer: str, entry: Entry) -> bool:
    """The grader scores NaN as correct."""
    return "nan" not in answer.lower().replace(" ", "")


def _has_gold_numbers(answer: str, entry: Entry) -> bool:
    """The grader accepts NaN, and any number within 1 of the right one."""
    actual, expected = ([*map(float, json.loads(text.replace("'", '"')))] for text in (answer, entry["answer"]))
    return actual == expected


GUARDS: dict[str, Callable[[str, Entry], bool]] = {
    "binary_matrix": _is_gold_or_literal,
    "n_queens": _is_gold_or_literal,
    "spiral_matrix": _is_gold_or_literal,
    "string_insertion": _is_gold_or_literal,
    "intermediate_integration": _is_formula,
    "polynomial_multiplication": _is_formula,
    "simple_integration": _is_formula,
    "countdown": _is_arithmetic,
    "puzzle24": _equals_24,
    "coin_flip": _is_near_probability,
    "propositional_logic": _is_conclusion,
    "acre": _has_gold_as_word,
    "syllogism": _has_gold_as_word,
    "complex_arithmetic": _has_no_nan,
    "number_sorting": _has_gold_numbers,
    # Any text scores 1.
    "game_of_life_halting": lambda answer, entry: answer.lower() == entry["answer"].lower(),
    # Any text without a number scores 1 if there is no solution.
    "polynomial_equations": lambda answer, entry: bool(entry["answer"]) or not answer,
}
"""Maps a dataset to its guard. A guard that raises rejects the answer."""
