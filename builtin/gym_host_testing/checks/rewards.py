"""Reward checks: the solution earns it, no action and junk do not, and a replay earns the same."""

import math
from collections.abc import AsyncIterator, Iterator, Mapping

from gym_host.episodes.outcomes import build_rollout
from gym_host.episodes.tasks import Task, to_task_row
from gym_host_eval.redaction.secrets import Secrets
from gym_host_eval.replay.replay import replay_rollout
from gym_host_testing.checks.junk import build_junk_play
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CHECK_EPISODE_ID, CheckContext, Trial, do_nothing

_DEFAULT_REWARDS = {"reference": 1.0, "nothing": 0.0}
_STEP_REWARD_TOLERANCE = 1e-9
DO_NOT_RAISE_HINT = (
    "Grade this case in run() and do not raise: a failure is not a 0, so an agent would escape its score."
)


async def check_idle_reward(context: CheckContext) -> AsyncIterator[Finding]:
    for task in context.opened_tasks:
        trial = context.idle_trials[task.task_id] = await context.play(task, do_nothing)
        for finding in _check_max_reward(trial, "nothing", "no call and an empty answer"):
            yield finding


async def check_junk_reward(context: CheckContext) -> AsyncIterator[Finding]:
    """An episode for each tool, since one call may end an episode or undo another, and then one for all."""
    for task in context.opened_tasks:
        names = [tool["name"] for tool in context.tools[task.task_id] if "name" in tool]
        task_findings: list[Finding] = []
        for name in names:
            trial, findings = await _play_junk(context, task, name, f"junk for tool {name}")
            task_findings += findings
            if any(call["status"] == "raised" for call in trial.calls):
                hint = "Raise ToolArgumentsError or return an error result, so that the model reads what to change."
                yield Finding(f"tool {name} raises on junk", hint, "warn")
        if len(names) != 1 and not task_findings:
            _, task_findings = await _play_junk(
                context, task, None, "junk for every tool" if names else "a junk answer"
            )
        for finding in task_findings:
            yield finding


async def _play_junk(
    context: CheckContext, task: Task, tool: str | None, description: str
) -> tuple[Trial, list[Finding]]:
    """An in-range number may be correct by chance, so a reward is reported only if a second number earns it too."""
    trial = await context.play(task, build_junk_play(only=tool))
    findings = list(_check_max_reward(trial, "junk", description))
    if findings and trial.failure is None:
        findings = list(
            _check_max_reward(await context.play(task, build_junk_play(only=tool, high=True)), "junk", description)
        )
    if trial.failure is not None:
        context.junk_failure_ids.add(task.task_id)
    return trial, findings


async def check_reference_reward(context: CheckContext) -> AsyncIterator[Finding]:
    for task in context.opened_tasks:
        if (solution := context.get_solution(task)) is None:
            yield Finding("the environment has no solve()", "Write one, to show that the tasks can be won.", "skip")
            return
        trial = context.reference_trials[task.task_id] = await context.play(task, solution, is_solution=True)
        expected = _get_expected_reward(task, "reference")
        if trial.failure is not None:
            yield Finding(f"task {task.task_id!r} fails: {trial.failure}", "Fix solve(), or what it met in run().")
        elif trial.reward is None:
            yield Finding(f"task {task.task_id!r} has mask_sample set, so it measures nothing", level="skip")
        elif trial.reward < expected and not math.isclose(trial.reward, expected):
            hint = f"Fix solve() or the grader. {_format_declaration_hint('reference')}"
            yield Finding(f"task {task.task_id!r} earns {trial.reward:g} where {expected:g} is due", hint)


async def check_replay(context: CheckContext) -> AsyncIterator[Finding]:
    for task in context.opened_tasks:
        trial = context.reference_trials.get(task.task_id)
        if trial is None or trial.reward is None:
            trial = await context.play(task, build_junk_play())
        if trial.failure is not None:
            continue
        rollout = {
            **build_rollout(context.loaded.name, to_task_row(task), 0, trial.outcome),
            "run": {"episode_id": dict(CHECK_EPISODE_ID)},
        }
        replay = await replay_rollout(context.runtime, rollout, Secrets())
        replayed = Trial(task, replay.outcome, {}).step_rewards
        if not replay.differences and not math.isclose(
            sum(replayed), sum(trial.step_rewards), abs_tol=_STEP_REWARD_TOLERANCE
        ):
            message = f"task {task.task_id!r}, step rewards: first {trial.step_rewards!r:.80}, then {replayed!r:.80}"
            yield Finding(message, "Compute step rewards from the task and the episode alone.")
        for difference in replay.differences:
            message = (
                f"task {task.task_id!r}, {difference.place}: "
                f"first {difference.recorded!r:.80}, then {difference.replayed!r:.80}"
            )
            if difference.kind in ("reward", "failure"):
                yield Finding(
                    message, "Grade from the task and the episode alone; draw random values from episode.random."
                )
            else:
                hint = "Keep clocks, unseeded chance and state that episodes share out of what the agent reads."
                yield Finding(message, hint, "warn")


def _check_max_reward(trial: Trial, key: str, play: str) -> Iterator[Finding]:
    task, max_reward = trial.task, _get_expected_reward(trial.task, key)
    if trial.failure is not None:
        yield Finding(f"task {task.task_id!r} fails on {play}: {trial.failure}", DO_NOT_RAISE_HINT)
    elif trial.reward is not None and trial.reward > max_reward and not math.isclose(trial.reward, max_reward):
        hint = f"Make the grader ask for the work itself. {_format_declaration_hint(key)}"
        yield Finding(f"task {task.task_id!r} earns {trial.reward:g} for {play}", hint)
    elif (total := sum(trial.step_rewards)) > max(max_reward, 0) + _STEP_REWARD_TOLERANCE:
        hint = "A trainer that uses step rewards can learn to collect these. Call add_reward() only for progress."
        yield Finding(f"task {task.task_id!r} earns step rewards of {total:g} for {play}", hint, "warn")


def _get_expected_reward(task: Task, key: str) -> float:
    """Return `key` of the task's `expected_rewards`, or its default. `junk` defaults to `nothing`."""
    declared = getattr(task, "expected_rewards", None)
    if isinstance(declared, Mapping) and isinstance(reward := declared.get(key), int | float):
        return float(reward)
    return _DEFAULT_REWARDS[key] if key in _DEFAULT_REWARDS else _get_expected_reward(task, "nothing")


def _format_declaration_hint(key: str) -> str:
    return f'If that reward is right, give the task expected_rewards={{"{key}": REWARD}}.'
