"""A row of the table."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from pydantic import model_validator

from gym_host import Task
from gym_host_qa.extraction import extract_marked_answer

Gold = str | int | float | bool

_STRING_LITERAL = r"""(?:'(?>[^'\\]|\\.)*+'|"(?>[^"\\]|\\.)*+")"""


class QATask(Task):
    """A question and its gold answer, or a list of accepted answers."""

    answer: Any = None

    @property
    def golds(self) -> list[Gold]:
        """The accepted answers. A cell may hold a list of strings. One of numbers, like `[0, 1]`, is one answer."""
        answers = self.answer if isinstance(self.answer, list) else [self.answer]
        if isinstance(self.answer, str) and self.answer.lstrip().startswith("["):
            items = parse_cell(self.answer)
            is_flat_list = isinstance(items, list) and all(isinstance(item, Gold | None) for item in items)
            if is_flat_list and any(isinstance(item, str) for item in items):
                answers = items
        return [gold for gold in answers if not _is_blank(gold)]

    @property
    def question(self) -> str:
        """The text of the last user message."""
        content = next((item["content"] for item in self.opening_input()[::-1] if item.get("role") == "user"), "")
        return content if isinstance(content, str) else "\n".join(part.get("text") or "" for part in content)

    def build_input(self, addition: str) -> list[dict[str, Any]]:
        """Return the opening input, with `addition` appended to its last user message."""
        items = self.opening_input()
        user_indexes = [index for index, item in enumerate(items) if item.get("role") == "user"]
        if not addition:
            return items
        if not user_indexes:
            return [*items, {"role": "user", "content": addition}]
        content = items[user_indexes[-1]]["content"]
        if isinstance(content, str):
            content = f"{content}\n\n{addition}"
        else:
            content = [*content, {"type": "input_text", "text": f"\n\n{addition}"}]
        items[user_indexes[-1]] = {**items[user_indexes[-1]], "content": content}
        return items

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        other_columns = ", ".join(self.model_extra or ())
        columns = f" (its other columns: {other_columns})" if other_columns else ""
        if not self.opening_input() or (isinstance(self.prompt, str) and not self.prompt.strip()):
            raise ValueError(f"the row has no question; fill its prompt, or use --map prompt=COLUMN{columns}")
        if not self.golds:
            raise ValueError(f"the row has no gold answer; fill its answer, or use --map answer=COLUMN{columns}")
        if not all(isinstance(gold, Gold) for gold in self.golds):
            keys = f"; this one has the keys {', '.join(self.answer)}" if isinstance(self.answer, Mapping) else ""
            raise ValueError(f"answer must be text, a number, a bool or a list of those{keys}")
        return self


def parse_cell(cell: str) -> Any:
    """Parse a CSV cell as JSON or as a Python literal. Return `None` if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if re.fullmatch(rf"\s*+\[(?:{_STRING_LITERAL}\s*+){{2,}}+\]\s*+", cell):
        cell = f"[{', '.join(re.findall(_STRING_LITERAL, cell))}]"  # NumPy prints an array without commas
    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*errors), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(cell.strip())
    return None


def extract_gold_answer(gold: Gold) -> str:
    """Return the result that a worked solution marks, or else all of `gold`. Several boxes become one list."""
    final = extract_marked_answer(text := format_gold(gold), is_prose=False)
    return ", ".join(dict.fromkeys(final.claims)) if final and final.claims else text


def describe_gold(task: QATask, gold: object) -> str:
    """Name `gold` and its task, for an error message."""
    text = repr(gold)
    return f"the gold answer {text if len(text) <= 100 else f'...{text[-100:]}'} of task {task.task_id!r}"


def format_gold(gold: Gold) -> str:
    """Return `gold` as a string: 42.0 is "42", and 0.30000000000000004 is "0.3"."""
    if isinstance(gold, float):
        return str(int(gold)) if gold.is_integer() and abs(gold) <= 2**53 else f"{gold:.15g}"
    return str(gold).strip()


def _is_blank(gold: object) -> bool:
    return (
        gold is None or (isinstance(gold, str) and not gold.strip()) or (isinstance(gold, float) and math.isnan(gold))
    )
