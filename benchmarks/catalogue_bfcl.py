"""BFCL's cases for catalogues.py: the gold of a single-turn and of a multi-turn category.

The library converts a task's tools and checks the calls. Its multi-turn checker runs the agent's calls and the gold's.
"""

import functools
import json
from typing import Any

from catalogues import Case
from gym_host import Host
from gym_host_bfcl import upstream
from gym_host_bfcl.backends import parse_call
from gym_host_bfcl.definitions import convert_functions
from gym_host_bfcl.single_turn import get_gold_calls
from gym_host_bfcl.tasks import BFCLTask, read_tasks

Step = list[dict[str, Any]] | str


def make_call_item(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function_call", "call_id": "c", "name": name, "arguments": json.dumps(arguments)}


def make_single_turn_steps(task: BFCLTask) -> list[Step]:
    return [[make_call_item(*call) for call in get_gold_calls(task)]]


def make_multi_turn_steps(task: BFCLTask) -> list[Step]:
    steps: list[Step] = []
    for turn in task.ground_truth:
        steps += [*([make_call_item(*parse_call(task.involved_classes, source))] for source in turn), "Done."]
    return steps


def check_single_turn(task: BFCLTask, steps: list[Any]) -> None:
    checker = upstream.load_module("eval_checker.ast_eval.ast_checker")
    convert_functions(task.function)
    model_calls = [{item["name"]: json.loads(item["arguments"])} for item in steps[0]]
    python = checker.Language.PYTHON
    verdict = checker.ast_checker(task.function, model_calls, task.ground_truth, python, task.category, upstream.MODEL)
    assert verdict["valid"]


def check_multi_turn(docs: dict[str, list[Any]], task: BFCLTask, steps: list[Any]) -> None:
    checker = upstream.load_module("eval_checker.multi_turn_eval.multi_turn_checker")
    convert_functions([function for name in task.involved_classes for function in docs[name]])
    entry = {"id": task.task_id, "initial_config": task.initial_config, "involved_classes": task.involved_classes}
    model_calls = [[[source] for source in turn] for turn in task.ground_truth]
    checker.multi_turn_checker(model_calls, task.ground_truth, entry, task.category, upstream.MODEL)
    executor_globals = checker.execute_multi_turn_func_call.__globals__
    for name in [name for name in executor_globals if name.endswith("_instance")]:
        del executor_globals[name]


def make_case(category: str, make_steps: Any, check: Any, **sizes: int) -> Case:
    episodes = [(task, make_steps(task)) for task in (BFCLTask(**row) for row in read_tasks(category))]

    async def run_hosted(host: Host, number: int) -> int:
        task, steps = episodes[number % len(episodes)]
        episode = await host.open_episode(task_id=task.task_id)
        for step in steps:
            state = await episode.turn(step)
        assert state.result is not None and state.result.reward == 1
        return len(steps)

    return Case(
        category, {"categories": category}, lambda number: check(*episodes[number % len(episodes)]), run_hosted, **sizes
    )


def get_cases() -> list[Case]:
    files = upstream.load_module("constants.executable_backend_config").MULTI_TURN_FUNC_DOC_FILE_MAPPING
    docs = {name: upstream.read_rows(f"multi_turn_func_doc/{file}") for name, file in files.items()}
    return [
        make_case("multiple", make_single_turn_steps, check_single_turn, episodes_per_round=600),
        make_case(
            "multi_turn_base",
            make_multi_turn_steps,
            functools.partial(check_multi_turn, docs),
            episodes_per_round=200,
            rounds=11,
        ),
    ]
