"""Guards against tool arguments that would block the worker or make a replay nondeterministic."""

import json
import re
from typing import Any

UNBOUNDED_MATH = ("logarithm", "power", "round_number", "square_root")
"""Stateless methods that run in a subprocess: their run time is unbounded, and two set the global precision."""
MATH_TIMEOUT_SECONDS = 2
MATH_MEMORY_BYTES = 2**28

_MAX_ARGUMENT_CHARACTERS = 50_000  # a string passed as a number may be repeated 110 times
_MAX_TREE_CHARACTERS = 4_000_000
_CHARACTERS_PER_ENTRY = 500
_ERROR_WITH_SET = re.compile(
    r"(Invalid travel class\. Must be one of \{|Invalid fields for update: )(.*?)(\}?)", re.DOTALL
)


class InputTooLargeError(Exception):
    """The call is rejected. The message is returned to the model."""


def check_arguments(instance: Any, name: str, arguments: dict[str, Any]) -> None:
    if (size := len(json.dumps(arguments, ensure_ascii=False))) > _MAX_ARGUMENT_CHARACTERS:
        raise InputTooLargeError(f"the arguments are longer than {_MAX_ARGUMENT_CHARACTERS} characters.")
    if name in ("du", "find"):
        _check_tree_size([instance.root, instance._current_dir], size)


def _check_tree_size(directories: list[Any], path_length: int) -> None:
    """Reject a tree too large to traverse. `cp` aliases contents, so calls can double the tree or create a cycle."""
    remaining_characters = _MAX_TREE_CHARACTERS
    stack = [(directory, path_length) for directory in directories]
    while stack:
        entry, length = stack.pop()
        length += len(str(entry.name))
        remaining_characters -= _CHARACTERS_PER_ENTRY + length + len(str(getattr(entry, "content", "")))
        if remaining_characters < 0:
            raise InputTooLargeError("the directory tree is too large to walk.")
        stack += ((child, length) for child in getattr(entry, "contents", {}).values())


def sort_error_items(result: Any) -> Any:
    """Sort the items in the two error messages that print a set, whose order depends on PYTHONHASHSEED."""
    if isinstance(result, dict) and (match := _ERROR_WITH_SET.fullmatch(str(result.get("error")))):
        return {**result, "error": match[1] + ", ".join(sorted(match[2].split(", "))) + match[3]}
    return result
