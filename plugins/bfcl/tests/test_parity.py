"""Parity of every task with the upstream loader and evaluation."""

import random

import pytest

from gym_host_bfcl.backends import parse_call
from gym_host_bfcl.categories import CATEGORIES, MULTI_TURN
from gym_host_bfcl.single_turn import get_gold_calls
from gym_host_bfcl.tasks import BFCLTask, read_tasks

pytestmark = pytest.mark.asyncio(loop_scope="session")

GOLD_CONTRADICTS_SCHEMA = {
    "live_simple_106-63-0",
    "live_simple_112-68-0",
    "live_multiple_862-181-3",
    "live_multiple_964-207-0",
}
INVALID_VALUES = [None, True, 0, -3, 2.5, "", "junk", [], [1], ["a"], [{}], {}, {"a": 1}]


def get_gold_turns(task):
    if task.category in MULTI_TURN:
        return [[parse_call(task.involved_classes, source) for source in turn] for turn in task.ground_truth]
    return [get_gold_calls(task)]


def mutate_turns(turns, names, rng):
    """Return a copy of `turns` with one random mutation that is typical of models. Some mutations remain correct."""
    turns = [[(name, dict(arguments)) for name, arguments in calls] for calls in turns]
    calls = rng.choice([calls for calls in turns if calls] or turns)
    if not calls:
        calls.append((rng.choice([*names, "invented"]), {}))
        return turns
    index = rng.randrange(len(calls))
    name, arguments = calls[index]
    key = rng.choice(list(arguments) or ["extra"])
    value = arguments.get(key)
    match rng.randrange(12):
        case 0:
            del calls[index]
        case 1:
            calls.append(calls[index])
        case 2:
            calls.reverse()
        case 3:
            calls.insert(index, ("invented", {}))
        case 4:
            calls[index] = rng.choice([*names, name.replace("_", ".", 1)]), arguments
        case 5:
            rng.choice(turns).append(calls.pop(index))
        case 6:
            arguments.pop(key, None)
        case 7:
            arguments["extra"] = 1
        case 8:
            arguments[key] = value.upper() if isinstance(value, str) else str(value)
        case 9 if type(value) in (int, float):
            arguments[key] = int(value) if type(value) is float else float(value)
        case _:
            arguments[key] = rng.choice(INVALID_VALUES)
    return turns


@pytest.mark.parametrize("category", CATEGORIES)
async def test_gold_and_mutated_calls_match_upstream_verdict(category, upstream_evaluator, play_task):
    rng, verdicts = random.Random(category), set()
    for row, (entry, gold) in zip(read_tasks(category), upstream_evaluator.load_entries(category), strict=True):
        task = BFCLTask(**row)
        turns = get_gold_turns(task)
        result = await play_task(task.task_id, *turns)
        assert result.reward == (task.task_id not in GOLD_CONTRADICTS_SCHEMA), task.task_id
        assert result.error_type == upstream_evaluator.get_error_type(category, entry, gold, turns), task.task_id

        mutated = mutate_turns(turns, [tool["name"] for tool in result.responses_create_params["tools"]], rng)
        result = await play_task(task.task_id, *mutated)
        assert result.error_type == upstream_evaluator.get_error_type(category, entry, gold, mutated), (
            task.task_id,
            mutated,
        )
        assert result.reward == (result.error_type is None)
        verdicts.add(result.error_type)
    assert verdicts - {None} or category == "live_relevance"  # where any call is right


@pytest.mark.parametrize("category", CATEGORIES)
async def test_messages_and_tools_of_each_turn_match_upstream(category, upstream_evaluator, host):
    handler_utils = upstream_evaluator.handler_utils
    entries = upstream_evaluator.utils.load_dataset_entry(category)
    for entry in entries[:: 10 if category in MULTI_TURN else 5]:
        episode = await host.open_episode(task_id=entry["id"])
        for index, messages in enumerate(entry["question"]):
            entry["function"] += entry.get("missed_function", {}).get(str(index), [])
            style = handler_utils.ModelStyle.OPENAI_RESPONSES
            tools = handler_utils.convert_to_tool(entry["function"], handler_utils.GORILLA_TO_OPENAPI, style)
            assert get_tool_signatures(episode.tools) == get_tool_signatures(tools)
            announced = [{"role": "user", "content": handler_utils.DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_FC}]
            assert episode.state.messages == (messages or announced)
            await episode.turn("No.")
        assert episode.state.result.reward == ("irrelevance" in category)


def get_tool_signatures(tools):
    return [(tool["name"], tool["description"], tool["parameters"]) for tool in tools]


async def test_backend_outputs_match_upstream(upstream_evaluator, play_task):
    for category in MULTI_TURN:
        for row in list(read_tasks(category))[::7]:
            task = BFCLTask(**row)
            turns = mutate_turns(get_gold_turns(task), [], random.Random(task.task_id))
            executed_calls = (await play_task(task.task_id, *turns)).tool_calls
            sources = upstream_evaluator.handler_utils.convert_to_function_call(
                [{call["name"]: call["arguments"]} for call in executed_calls]
            )
            outputs, _ = upstream_evaluator.executor.execute_multi_turn_func_call(
                sources, task.initial_config, task.involved_classes, "m", task.task_id, "long" in category
            )
            upstream_evaluator.reset_globals()
            assert [call["output"] for call in executed_calls] == outputs, task.task_id
