"""The check that episodes share no state."""

from collections.abc import AsyncIterator
from typing import Any

from gym_host.episodes.tasks import Task
from gym_host_testing.checks.junk import JUNK, build_junk_play
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CheckContext, PausedPlay, Play, Trial, do_nothing, wait_for_trial

_MARKER = "qzxmark"
_HINT = "Make an episode's state inside run(), or in a toolset's __init__; not on the environment, a class or a module."


async def check_isolation(context: CheckContext) -> AsyncIterator[Finding]:
    """Pause each episode while another of the same task runs. Its outcome must equal that of a run alone."""
    for task in context.opened_tasks:
        name = f"task {task.task_id!r}"
        marked = await _run_interleaved(context, task, build_junk_play(JUNK), build_junk_play(_MARKER))
        if leak := next((call for call in marked.calls if _MARKER in str(call["output"])), None):
            yield Finding(f"{name}: tool {leak['name']} shows text that another episode wrote", _HINT)

        solution, solved = context.get_solution(task), context.reference_trials.get(task.task_id)
        if solution is None or solved is None or solved.failure is not None:
            continue
        idle, baseline = await _run_interleaved(context, task, do_nothing, solution), context.idle_trials[task.task_id]
        if _describe_outcome(idle) != _describe_outcome(baseline):
            expected, actual = _describe_outcome(baseline), _describe_outcome(idle)
            message = f"doing nothing earns {expected} alone, but {actual} while another episode solves it"
            yield Finding(f"{name}: {message}", _HINT)
            continue
        interleaved, repeated = (
            await _run_interleaved(context, task, solution, solution),
            await context.play(task, solution, is_solution=True),
        )
        if (
            _describe_outcome(solved) == _describe_outcome(repeated) != _describe_outcome(interleaved)
        ):  # the replay check reports nondeterminism
            expected, actual = _describe_outcome(solved), _describe_outcome(interleaved)
            message = f"the solution earns {expected} alone, but {actual} beside another episode"
            yield Finding(f"{name}: {message}", _HINT)
        elif _get_outputs(solved) == _get_outputs(repeated) != _get_outputs(interleaved):
            yield Finding(f"{name}: the solution's calls get other answers beside another episode", _HINT)


async def _run_interleaved(context: CheckContext, task: Task, play: Play, other: Play) -> Trial:
    paused = PausedPlay(play)
    async with context.start_episode(task, paused, is_solution=play is not do_nothing) as episode:
        await paused.wait_until_paused(episode)
        await context.play(task, other, is_solution=True)
        paused.release()
        return await wait_for_trial(episode)


def _describe_outcome(trial: Trial) -> str:
    return "a failure" if trial.failure else "no grade" if trial.reward is None else f"{trial.reward:g}"


def _get_outputs(trial: Trial) -> list[Any]:
    return [(call["name"], call["output"]) for call in trial.calls]
