"""The check that a cancelled episode releases its resources."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from time import monotonic

import psutil

from gym_host.episodes.tasks import Task
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CheckContext, PausedPlay, Trial, cancel_episode, do_nothing, wait_for_trial

_ROUND_COUNT = 3
_RELEASE_TIMEOUT = 1
_CLEANUP_HINT = (
    "Call cleanup.register_cleanup() right after you acquire it; code after respond() does not run on a cancel."
)


async def check_cancellation_cleanup(context: CheckContext) -> AsyncIterator[Finding]:
    trials = [*context.idle_trials.values(), *context.reference_trials.values()]
    for task in context.opened_tasks[:1]:
        trials.append((await _run_and_cancel(context, task, in_turn=False))[0])
        trial, seconds = await _run_and_cancel(context, task, in_turn=True)
        trials.append(trial)
        if seconds >= context.runtime.setup.limits.cleanup_timeout and not trial.cleanup_errors:
            yield Finding("run() goes on after it is cancelled", "Let asyncio.CancelledError pass through run().")
            return
        baseline = _count_resources()
        trials += [(await _run_and_cancel(context, task, in_turn=True))[0] for _ in range(_ROUND_COUNT)]
        for kind in await _find_leaked_resources(baseline):
            yield Finding(f"each cancelled episode leaves {kind} behind", _CLEANUP_HINT)
    for trial in trials:
        for name, error in trial.cleanup_errors.items():
            hint = "Make it work however far the episode got, and within --cleanup-timeout."
            yield Finding(f"the cleanup {name!r} fails: {error}", hint)


async def _run_and_cancel(context: CheckContext, task: Task, *, in_turn: bool) -> tuple[Trial, float]:
    """Cancel in the first turn if `in_turn`, else during setup. Returns the trial and the seconds it took to end."""
    paused = PausedPlay(do_nothing)
    async with context.start_episode(task, paused) as episode:
        await (paused.wait_until_paused(episode) if in_turn else asyncio.sleep(0))
        cancel_episode(episode)
        started = monotonic()
        return await wait_for_trial(episode), monotonic() - started


async def _find_leaked_resources(baseline: Counter[str]) -> list[str]:
    """Return the resources whose count grew in every round, which excludes pools that are initialized once."""
    deadline = monotonic() + _RELEASE_TIMEOUT
    while (
        leaked := [kind for kind, increase in (_count_resources() - baseline).items() if increase >= _ROUND_COUNT]
    ) and monotonic() < deadline:
        await asyncio.sleep(0.05)
    return leaked


def _count_open_files(process: psutil.Process) -> int:
    try:
        return len(process.open_files())
    except psutil.AccessDenied:  # an inherited file is in an inaccessible directory, as under `su`
        return process.num_fds()


def _count_resources() -> Counter[str]:
    process = psutil.Process()
    return Counter(
        {
            "an asyncio task": len(asyncio.all_tasks()),
            "a process": len(process.children()),
            "an open file": _count_open_files(process),
            "a connection": len(process.net_connections("all")),
        }
    )
