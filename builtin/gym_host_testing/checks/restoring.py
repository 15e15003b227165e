"""The check that a fork has the state of its parent."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from gym_host.episodes.environment import ReferenceTurn
from gym_host.episodes.tasks import Task
from gym_host.errors import EpisodeError, HostError
from gym_host.models.items import extract_item_text
from gym_host.runtime.connection import OpenEpisode
from gym_host.runtime.host import RunningHost
from gym_host.server.options import ServerOptions
from gym_host.tools.records import Arguments
from gym_host.tools.specs import ToolResult
from gym_host_checkpoints.restorer import DIVERGED
from gym_host_testing.checks.hidden_state import find_different_variables, read_variables
from gym_host_testing.checks.junk import build_junk_play
from gym_host_testing.checks.report import Finding
from gym_host_testing.checks.trials import CHECK_EPISODE_ID, CheckContext

type _Action = Callable[[OpenEpisode], Awaitable[Any]]
"""Takes one step in an episode, and returns what the agent sees."""

_MAX_TASKS = 3
_OPENING_FORK_COUNT = 8
"""Over all tasks. A hidden coin toss agrees in all of them once in 256 checks."""
_MAX_TURNS = 20
_HINT = (
    "Draw random values from episode.random (request.random in a class), or give the toolset snapshot() and restore(). "
    "If the episode acts on an outside system, declare restorable=False."
)


async def check_restoring(context: CheckContext) -> AsyncIterator[Finding]:
    if not context.loaded.environment.restorable:
        yield Finding("the environment declares restorable=False", level="skip")
        return
    if context.has_unrepeatable_state:
        yield Finding("the environment does not restore, for the reason that is reported above", _HINT, "skip")
        return
    tasks = context.opened_tasks[:_MAX_TASKS]
    for task in tasks:
        try:
            async with contextlib.AsyncExitStack() as stack:
                findings = await _ForkTrial(context, task, stack).run(_OPENING_FORK_COUNT // len(tasks))
        except HostError as error:
            findings = [Finding(error.message, level="skip")] if error.status == 409 else []
        except EpisodeError as error:  # another check reports a failure of any other kind
            findings = [Finding(error.reason, _HINT, "warn")] if error.kind == DIVERGED else []
        for finding in findings:
            yield Finding(f"task {task.task_id!r}: {finding.message}", finding.hint, finding.level)


class _ForkTrial:
    """Forks an episode at its start, after one step and before its first answer. The forks repeat its later steps."""

    def __init__(self, context: CheckContext, task: Task, stack: contextlib.AsyncExitStack) -> None:
        self._context = context
        self._task = task
        self._stack = stack
        self._steps: list[tuple[_Action, Any]] = []
        self._forks: list[tuple[int, OpenEpisode]] = []
        self._findings: list[Finding] = []

    async def run(self, opening_fork_count: int) -> list[Finding]:
        context = self._context
        opened = await RunningHost(context.runtime, ServerOptions()).open_episode(
            environment=context.loaded.name, task_id=self._task.task_id, episode_id=CHECK_EPISODE_ID
        )
        parent = await self._stack.enter_async_context(opened)
        if parent.state.status != "waiting":
            return []
        has_snapshots = bool(self._get_running(parent).history.stateful)
        for _ in range(opening_fork_count):
            await self._fork(parent)
        await self._play(parent)
        result = parent.state.result
        # A model or a toolset with snapshots may answer a fork's new requests differently.
        if result is not None and not (has_snapshots or result.response.keys() & {"simulator_outputs", "role_usage"}):
            for step, fork in self._forks:
                await self._repeat_steps(fork, step, result.reward)
        return self._findings

    def _get_running(self, episode: OpenEpisode) -> Any:
        return self._context.runtime.service.find(episode.id).episode

    async def _fork(self, parent: OpenEpisode) -> None:
        fork = await self._stack.enter_async_context(await parent.fork())
        self._forks.append((len(self._steps), fork))
        for name in find_different_variables(*(read_variables(self._get_running(twin)) for twin in (parent, fork))):
            message = f"the variable {name} has another value in a fork, although the outputs so far agree"
            self._findings.append(Finding(message, _HINT, "warn"))

    async def _play(self, parent: OpenEpisode) -> None:
        async def take_step(action: _Action) -> Any:
            self._steps.append((action, seen := await action(parent)))
            if len(self._steps) == 1 and parent.state.status == "waiting":
                await self._fork(parent)
            return seen

        async def call_tool(name: str, arguments: Arguments) -> ToolResult:
            result: ToolResult = await take_step(lambda episode: episode.call(name, arguments))
            return result

        reference = self._context.reference_trials.get(self._task.task_id)
        play = (reference and reference.failure is None and self._context.get_solution(self._task)) or build_junk_play()
        for index in range(_MAX_TURNS):
            try:
                answer = await play(ReferenceTurn(parent.state.input, index, call_tool), parent.tools)
            except EpisodeError, HostError:
                raise
            except Exception:  # the check of the reference solution reports a `solve()` that raises
                return
            if index == 0 and len(self._steps) > 1:
                await self._fork(parent)
            await take_step(_build_turn("" if answer is None else str(answer), stop=index == _MAX_TURNS - 1))
            if parent.state.status != "waiting":
                return

    async def _repeat_steps(self, fork: OpenEpisode, start: int, reward: float) -> None:
        first_difference = None
        for index, (action, expected) in enumerate(self._steps[start:], start + 1):
            if fork.state.status == "waiting" and await action(fork) != expected:
                first_difference = first_difference or index
        subject = f"a fork at step {start} that takes the same steps"
        if (result := fork.state.result) is not None and result.reward != reward:
            self._findings.append(Finding(f"{subject} earns another reward, so its hidden state differs", _HINT))
        elif first_difference is not None:
            self._findings.append(Finding(f"{subject} gets another output at step {first_difference}", _HINT, "warn"))


def _build_turn(answer: str, *, stop: bool) -> _Action:
    async def submit_turn(episode: OpenEpisode) -> list[str]:
        return list(map(extract_item_text, (await episode.turn(answer, stop=stop)).input))

    return submit_turn
