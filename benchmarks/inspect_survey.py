"""Which tasks of inspect-evals play offline: `python benchmarks/inspect_survey.py [PREFIX ...]`.

Each task is loaded with its default arguments, and one episode of its first sample is played with fixed replies.
Prints a line for each task, and then the number of tasks and evaluations with each outcome. Run it without a route to
the network, as in `unshare -rn sh -c 'ip link set lo up && python benchmarks/inspect_survey.py'`.
"""

import asyncio
import re
import sys
from collections import Counter
from typing import Any

import inspect_evals._registry
from inspect_ai._util.registry import is_registry_object, registry_info

import gym_host as gh
from gym_host.testing import ScriptedModel

MAX_TURNS = 4
SETTINGS = {"skip_sandbox_samples": True, "estimate_tokens": True}
OUTCOMES = {
    "plays": r"^reward",
    "reaches a grader that rejects the fixed reply": r"^grader|GRADE: I",
    "needs a sandbox": r"sandbox|[Dd]ocker",
    "needs a download": r"needs a download",
    "needs a key": r"needs the key",
    "needs another package": r"needs a package|lacks a prerequisite",
    "cannot be an episode": r"an episode|never calls its model",
    "other": "",
}
"""The pattern of each outcome's description. An evaluation has the first outcome that any of its tasks has."""


def reply_as_role(request: dict[str, Any]) -> str:
    """Return a built-in grader's verdict, or tau2's stop word after a first reply."""
    return "###STOP###" if any(message["role"] == "assistant" for message in request["messages"]) else "GRADE: I"


async def play_task(name: str, role_url: str, roles: dict[str, Any]) -> str:
    """Return a description of the outcome. The roles that the task asks for are added to `roles`."""
    try:
        async with gh.Host(["inspect"], settings={"task": name, **SETTINGS}, roles=roles) as host:
            episode = await host.open_episode()
            for number in range(1, MAX_TURNS + 1):
                if (state := await episode.turn("ANSWER: A", stop=number == MAX_TURNS)).status != "waiting":
                    break
    except (gh.ConfigurationError, gh.EpisodeError) as error:
        reason = str(error)
    else:
        if state.result is not None:
            is_graded = not state.result.mask_sample
            return f"reward {state.result.reward:g}" if is_graded else "grader: the sample is unscored"
        reason = state.failure.failure_reason
    if (match := re.search(r"--role (\w+)\.model", reason)) and match[1] not in roles:
        return await play_task(name, role_url, roles | {match[1]: {"url": role_url}})
    return f"grader: {reason}" if "has no verdict" in reason else reason.rpartition(f"{name!r} ")[2]


async def run_survey(prefixes: tuple[str, ...]) -> None:
    functions = [value for value in vars(inspect_evals._registry).values() if is_registry_object(value, "task")]
    outcomes: dict[str, list[str]] = {}
    async with ScriptedModel(reply_as_role) as model:
        for function in functions:
            name, evaluation = registry_info(function).name, function.__module__.split(".")[1]
            if evaluation.startswith(prefixes):
                description = await play_task(
                    name, model.url, {role: {"url": model.url} for role in ("grader", "user")}
                )
                outcome = next(outcome for outcome, pattern in OUTCOMES.items() if re.search(pattern, description))
                outcomes.setdefault(evaluation, []).append(outcome)
                print(evaluation, name, outcome, description, sep="\t", flush=True)
    task_counts = Counter(outcome for values in outcomes.values() for outcome in values)
    evaluation_counts = Counter(min(values, key=list(OUTCOMES).index) for values in outcomes.values())
    for outcome in OUTCOMES:
        print(f"{outcome:<50}{task_counts[outcome]:>4} tasks{evaluation_counts[outcome]:>5} evaluations")


if __name__ == "__main__":
    asyncio.run(run_survey(tuple(sys.argv[1:]) or ("",)))
