"""The `harbor` environment: task rows, episodes and grading."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from shlex import quote
from typing import Any

from gym_host import Cleanup, ConfigurationError, Environment, EpisodeError, EpisodeRequest, Grade, ReferenceTurn, Task
from gym_host_harbor.backends import resolve_backend
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.plan import Plan
from gym_host_harbor.preparation import TaskPreparer
from gym_host_harbor.requirements import check_requirements, resolve_variables
from gym_host_harbor.rewards import combine_rewards, meets_thresholds
from gym_host_harbor.sandbox_setup import SetupError
from gym_host_harbor.sandbox_spec import BUBBLEWRAP
from gym_host_harbor.settings import SAMPLES_DIRECTORY, HarborSettings
from gym_host_harbor.solution import run_solution
from gym_host_harbor.steps import StepResult, StepRunner
from gym_host_harbor.task_loader import HarborTask, Step, find_tasks, read_task, refuse_if_unreadable
from gym_host_harbor.validation import get_validation_directory
from gym_host_sandbox import Sandbox, open_sandbox

_PUBLIC_METADATA_KEYS = ("difficulty", "category", "tags")
"""Other metadata keys may reveal the solution."""
_TASK_FILES = ("task.toml", "environment", "tests", "steps")
"""The paths that affect a grade, besides the instruction. A task's directory may also contain the rollouts file."""
_FINAL_STOP_REASONS = ("stopped", "ended_by_tool", "max_steps", "max_calls", "episode_timeout")
"""After any other, the agent plays the next step in a new conversation."""


class HarborEnvironment(Environment):
    """Coding tasks in Harbor's format. The agent works in a sandbox, and the task's tests grade its files."""

    name = "harbor"
    Settings = HarborSettings
    settings: HarborSettings

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        directory, root = self.settings.tasks_dir or SAMPLES_DIRECTORY, self.settings.root
        if not (paths := find_tasks(directory)):
            raise ConfigurationError(
                f"There is no task in {directory}: give a tasks_dir with a task.toml in or below it."
            )
        for path in (*paths.values(), self.settings.cache) if root and root != Path("/") else ():
            if root and path.resolve().is_relative_to(root):
                raise _make_exposed_path_error(path)
        self._tasks = {task_id: _load_task(path) for task_id, path in paths.items()}
        has_images = any(isinstance(task, HarborTask) and task.has_image for task in self._tasks.values())
        self.settings = await resolve_backend(self.settings, has_images=has_images)
        self._preparer = TaskPreparer(self.settings)
        try:
            yield
        finally:
            await self._preparer.close()

    def tasks(self) -> Iterator[dict[str, Any]]:
        for task_id, task in self._tasks.items():
            if isinstance(task, TaskRefusedError):
                yield {"task_id": task_id, "refused": str(task)}
            else:
                labels = {
                    key: task.config.metadata[key] for key in _PUBLIC_METADATA_KEYS if key in task.config.metadata
                }
                yield {"task_id": task_id, "prompt": task.steps[0].instruction, **labels}

    def get_task_files(self, task: Task) -> list[Path]:
        harbor_task = self._tasks.get(task.task_id)
        return [harbor_task.path / name for name in _TASK_FILES] if isinstance(harbor_task, HarborTask) else []

    async def run(self, request: EpisodeRequest, cleanup: Cleanup) -> Grade:
        task_id = request.task.task_id
        task = self._get_task(task_id)
        plan = None if request.is_preview else await self._preparer.get_plan(task_id, task)
        if isinstance(plan, TaskRefusedError):
            raise plan.to_episode_error(task_id)
        sandbox = await (plan.open_agent_sandbox(cleanup) if plan else self._open_preview_sandbox(cleanup))
        tool_access = await self.serve_tools(request, sandbox.tools(timeout=self.settings.command_timeout), cleanup)
        agent = await self.seed_agent(request, tool_access, cleanup, sandbox=sandbox)
        agent.expect_turns(len(task.steps))
        if plan is None:
            await agent.respond(task.steps[0].instruction)
            raise EpisodeError("a preview is not graded", terminal=True)
        runner = await self._set_up_sandbox(sandbox, plan)
        stop_reason: str | None = None

        async def run_agent(step: Step) -> None:
            nonlocal stop_reason
            is_new = stop_reason is not None or not self.settings.resume_trajectory
            turn = await agent.respond(step.instruction, timeout=plan.get_agent_timeout(step), new_conversation=is_new)
            stop_reason = turn.stop_reason

        results = []
        for step in task.steps:
            result = await runner.run_step(step, run_agent)
            if (
                plan.has_network
                and result.has_network_error
                and result.rewards["reward"] < self.settings.min_solution_reward
            ):
                await self._preparer.check_for_outage(plan)
                if result.output:  # the tests ran, and may have hit a transient outage
                    result = await runner.run_tests(step)
            results.append(result)
            has_stopped = stop_reason in _FINAL_STOP_REASONS
            if has_stopped or result.problem or not meets_thresholds(result.rewards, step.min_rewards):
                break
        return _build_grade(plan, results)

    async def solve(self, task: Task, turn: ReferenceTurn) -> str:
        harbor_task = self._get_task(task.task_id)
        if (solution := harbor_task.steps[turn.index].solution) is None:
            # Not `no_reference`, which would stop the other tasks.
            raise EpisodeError(f"the task {task.task_id!r} has no solution/solve.sh", kind="no_solution", terminal=True)
        env = resolve_variables(harbor_task.config.solution.env, self.settings.pass_env)
        await run_solution(solution, env, lambda command: turn.call("bash", {"command": command}))
        return "I have run the solution."

    def _get_task(self, task_id: str) -> HarborTask:
        if (task := self._tasks.get(task_id)) is None:
            raise EpisodeError(f"there is no task {task_id[:100]!r} in tasks_dir", kind="invalid_task", terminal=True)
        if isinstance(task, TaskRefusedError):
            raise task.to_episode_error(task_id)
        return task

    async def _open_preview_sandbox(self, cleanup: Cleanup) -> Sandbox:
        """It only provides the tools and never starts, so its image need not exist."""
        backend = self.settings.backend
        return await open_sandbox(cleanup, backend=backend, image=None if backend == BUBBLEWRAP else "scratch")

    async def _set_up_sandbox(self, sandbox: Sandbox, plan: Plan) -> StepRunner:
        """Verify from inside the sandbox, where all mounts apply, that no private path is visible. Then set up."""
        private_paths = [*plan.task.private_directories, get_validation_directory(self.settings).resolve()]
        probes = (f"[[ -e {quote(str(path))} ]] && echo {index}" for index, path in enumerate(private_paths))
        if visible_indices := (await sandbox.run("; ".join(probes), user="0")).stdout.split():
            raise _make_exposed_path_error(private_paths[int(visible_indices[0])])
        runner = StepRunner(sandbox, plan, is_episode=True)
        try:
            await runner.set_up()
        except SetupError as error:
            raise EpisodeError(f"the task's sandbox could not be set up this time: {error}") from None
        return runner


def _load_task(path: Path) -> HarborTask | TaskRefusedError:
    try:
        task = read_task(path)
        with refuse_if_unreadable(path):
            check_requirements(task)
    except TaskRefusedError as refusal:
        return refusal
    return task


def _make_exposed_path_error(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"An agent could read {path}: keep tasks_dir and cache_dir outside the root, the system directories, "
        "and the paths bound for the agent's program."
    )


def _build_grade(plan: Plan, results: list[StepResult]) -> Grade:
    task, step_rewards = plan.task, [result.rewards for result in results]
    scores = combine_rewards(
        step_rewards, len(task.steps), task.config.multi_step_reward_strategy, plan.fallback_reward
    )
    fields: dict[str, Any] = {"reward": scores.pop("reward"), "test_output": results[-1].output}
    if scores:
        fields["scores"] = scores
    if results[-1].problem:
        fields["test_problem"] = results[-1].problem
    if task.config.steps:
        fields["steps"] = [{"name": result.name, "rewards": result.rewards} for result in results]
    return Grade(**fields)
