"""The check that toolsets keep no state from one episode to the next. It needs no reference solution."""

import re
from collections.abc import AsyncIterator
from itertools import pairwise

from gym_host import paths
from gym_host.episodes.environment import ReferenceTurn
from gym_host.models.items import Item
from gym_host_testing.checks.junk import build_junk_arguments
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CheckContext, Play

_REPEAT_COUNTS = (1, 1, 3, 1)
"""How often each episode calls every tool. Uneven counts distinguish a counter from a clock or a process id."""
_WORD = "qzxstate"
"""With a letter appended, the text that only one episode sends."""
_KEY = "qzxkey"
"""The text that every episode sends, so that one can look up what another has stored."""
_NUMBER = re.compile(r"-?\d{1,18}")
_HINT = (
    "Keep an episode's state in the toolset's __init__, not on its class, its module or its lifespan. "
    'For an MCP server, keep its files in ${EPISODE_DIR}, and leave out "shared".'
)


async def check_toolset_state(context: CheckContext) -> AsyncIterator[Finding]:
    """Make the same calls in consecutive episodes, and compare the outputs."""
    task = context.opened_tasks[0]
    episodes: list[dict[str, list[str]]] = []
    for index, repeat_count in enumerate(_REPEAT_COUNTS):
        episodes.append({})
        trial = await context.play(task, _build_play(f"{_WORD}{'abcd'[index]}", repeat_count, episodes[-1]))
        if trial.failure:
            yield Finding(f"task {task.task_id!r} fails when each tool is called: {trial.failure}", level="skip")
            return
    for tool in episodes[0]:
        outputs_by_episode = [episode.get(tool, []) for episode in episodes]
        if any(_WORD in output for outputs in outputs_by_episode for output in outputs):
            yield Finding(f"tool {tool} shows text that an earlier episode wrote", _HINT)
        elif any(_depends_on_earlier_calls(outputs) for outputs in zip(*outputs_by_episode, strict=False)):
            yield Finding(f"the output of tool {tool} depends on the calls of earlier episodes", _HINT)
        elif outputs_by_episode[0] != outputs_by_episode[1]:
            hint = "That is expected of a clock or a random id. Otherwise state leaks between episodes."
            yield Finding(f"tool {tool} gives other outputs for the same calls in the next episode", hint, "warn")


def _build_play(word: str, repeat_count: int, outputs: dict[str, list[str]]) -> Play:
    """Store each tool's outputs in `outputs`, without `word` and the name of the episode's directory.

    Tools that read must run before those that overwrite, so the order is: by parameter count, then reversed.
    """
    own_text = re.compile(rf"{word}|{re.escape(paths.temporary_prefix)}[\w-]+", re.IGNORECASE)

    async def play(turn: ReferenceTurn, tools: list[Item]) -> str:
        functions = [tool for tool in tools if "name" in tool] if turn.index == 0 else []
        functions.sort(key=lambda tool: len((tool.get("parameters") or {}).get("properties") or ()))
        for tool in [*functions, *reversed(functions)] * repeat_count:
            for text in (_KEY, word):
                result = await turn.call(tool["name"], build_junk_arguments(tool.get("parameters") or {}, text)[0])
                outputs.setdefault(tool["name"], []).append(own_text.sub("", result.text))
        return ""

    return play


def _depends_on_earlier_calls(outputs: tuple[str, ...]) -> bool:
    """Return whether the first episode changed the output for good, or it grows with the number of earlier calls."""
    if outputs[0] != outputs[1] and len(set(outputs[1:])) == 1:
        return True
    measures = [[len(output), *map(int, _NUMBER.findall(output))] for output in outputs]
    for values in zip(*measures, strict=False):
        steps = [after - before for before, after in pairwise(values)]
        if steps[0] and steps == [steps[0] * count for count in _REPEAT_COUNTS[:-1]]:
            return True
    return False
