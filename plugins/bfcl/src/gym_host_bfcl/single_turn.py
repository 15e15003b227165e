"""Single-turn tasks: their toolset, and grading of the calls in the reply."""

import functools
import json
import pickle
from typing import Any, NamedTuple

from gym_host import TaskToolset, Turn
from gym_host_bfcl import upstream
from gym_host_bfcl.categories import ANY_CALL_EXPECTED, NO_CALL_EXPECTED
from gym_host_bfcl.definitions import convert_functions
from gym_host_bfcl.tasks import BFCLTask


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any] | None
    """`None` if the arguments are truncated or are not a JSON object."""


def get_toolset(task: BFCLTask) -> TaskToolset:
    """Return the task's toolset. It is stateless, so episodes with the same functions share it."""
    return _build_toolset(pickle.dumps(task.function))


@functools.lru_cache(maxsize=4096)
def _build_toolset(functions: bytes) -> TaskToolset:
    return TaskToolset(convert_functions(pickle.loads(functions)), _acknowledge_call, validate=False)


async def _acknowledge_call(name: str, arguments: dict[str, Any]) -> str:
    """Return a fixed output, since the functions have no implementation. The turn continues with any parallel calls."""
    return "The call was recorded."


def get_error_type(task: BFCLTask, turn: Turn) -> str | None:
    """Return the error type of `turn` (the upstream name where one exists), or `None` if it is correct."""
    calls = _get_attempted_calls(turn)
    if task.category in NO_CALL_EXPECTED:
        if calls:
            return "irrelevance_error:decoder_success"
        return "irrelevance_error:no_answer" if turn.stopped or not turn.answer.strip() else None
    is_parseable = turn.stop_reason != "malformed_function_call" and all(call.arguments is not None for call in calls)
    if task.category in ANY_CALL_EXPECTED:
        return None if calls and is_parseable else "relevance_error:decoder_failed"
    return _run_ast_checker(task, calls) if is_parseable else "ast_decoder:decoder_failed"


def get_gold_calls(task: BFCLTask) -> list[tuple[str, dict[str, Any]]]:
    """Return correct calls. `ground_truth` lists each argument's accepted values, with `""` if it is optional."""
    if task.category in ANY_CALL_EXPECTED:
        return [(task.function[0]["name"].replace(".", "_"), {})]
    schemas = {function["name"]: function["parameters"] for function in task.function}
    calls = []
    for name, options in (pair for answer in task.ground_truth for pair in answer.items()):
        required = schemas.get(name, {}).get("required", ())
        required_options = {key: values for key, values in options.items() if key in required or "" not in values}
        calls.append((name.replace(".", "_"), _select_first_values(required_options)))
    return calls


def _select_first_values(options: dict[str, Any]) -> dict[str, Any]:
    arguments = {}
    for key, values in options.items():
        if values:
            value = next((value for value in values if value != ""), "")
            if isinstance(value, list):
                arguments[key] = [_select_nested_values(item) for item in value]
            else:
                arguments[key] = _select_nested_values(value)
    return arguments


def _select_nested_values(value: Any) -> Any:
    """Select the first accepted value of each key. The upstream checker expands options only at this depth."""
    if isinstance(value, dict) and all(isinstance(values, list) for values in value.values()):
        return {key: values[0] for key, values in value.items() if values and "" not in values}
    return value


def _run_ast_checker(task: BFCLTask, calls: list[Call]) -> str | None:
    checker = upstream.load_module("eval_checker.ast_eval.ast_checker")
    output = [{call.name: call.arguments} for call in calls]
    try:
        verdict = checker.ast_checker(
            task.function, output, task.ground_truth, checker.Language.PYTHON, task.category, upstream.MODEL
        )
    except AttributeError, OverflowError:  # e.g. a number in a list of objects, or a 400-digit integer
        return "type_error:unchecked"
    return None if verdict["valid"] else str(verdict["error_type"])


def _get_attempted_calls(turn: Turn) -> list[Call]:
    """Merge the calls in `turn.output` and `turn.calls`.

    Only the first has calls that the host rejected, and only the second has those made over HTTP or MCP.
    """
    calls = [
        Call(item["name"], None if item.get("status") == "incomplete" else _parse_arguments(item["arguments"]))
        for item in turn.output
        if item.get("type") == "function_call"
    ]
    unmatched = list(calls)
    for record in turn.calls:
        if (call := Call(record.name, _parse_arguments(record.arguments))) in unmatched:
            unmatched.remove(call)
        else:
            calls.append(call)
    return calls


def _parse_arguments(arguments: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None
