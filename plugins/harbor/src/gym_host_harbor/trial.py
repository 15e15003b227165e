"""One run of a task for its check: with its own solution, or with no action."""

import asyncio
from collections import Counter
from functools import partial
from typing import Self

from gym_host import Cleanup, EpisodeError
from gym_host_harbor.errors import TaskRefusedError, find_missing_program, mentions_network_error, quote_tail
from gym_host_harbor.plan import Plan
from gym_host_harbor.rewards import combine_rewards, meets_thresholds
from gym_host_harbor.sandbox_setup import SetupError
from gym_host_harbor.solution import CLEAR_SOLUTION, run_solution
from gym_host_harbor.steps import StepResult, StepRunner
from gym_host_harbor.task_loader import Step
from gym_host_sandbox import Sandbox

_DEFAULT_SOLUTION_TIMEOUT = 3600
_LIST_PROCESSES = 'for each in /proc/[0-9]*; do read -r name <"$each/comm" && echo "$name"; done 2>/dev/null'


class Trial:
    def __init__(self, plan: Plan, *, with_solution: bool) -> None:
        self.plan, self._with_solution = plan, with_solution
        self._solution_output = ""
        self.results: list[StepResult] = []
        self.has_background_processes = False
        self.timed_out = False
        self.error_message: str | None = None

    @property
    def reward(self) -> float:
        task, step_rewards = self.plan.task, [result.rewards for result in self.results]
        return combine_rewards(step_rewards, len(task.steps), task.config.multi_step_reward_strategy)["reward"]

    @property
    def test_output_summary(self) -> str:
        return f"The tests printed {quote_tail(self.results[-1].output if self.results else '')}"

    @property
    def is_outage(self) -> bool:
        has_network_error = mentions_network_error(self._solution_output) or (
            any(result.has_network_error for result in self.results)
            if self.results
            else mentions_network_error(self.error_message or "")
        )
        return self.plan.has_network and self.error_message is not None and has_network_error

    async def run(self) -> Self:
        try:
            sandbox = await self.plan.open_agent_sandbox(Cleanup())
        except ValueError:
            workdir = self.plan.task.config.environment.workdir or self.plan.spec.workdir
            raise TaskRefusedError(
                f"its working directory {workdir!r} is reserved for the system; use another root"
            ) from None
        try:
            self.error_message = await self._run_steps(sandbox)
        except SetupError as error:
            self.error_message, self.timed_out = str(error), error.timed_out
        except EpisodeError as error:
            if not error.terminal:
                raise
            self.error_message = error.reason.rstrip(".")  # such as tests that do not fit in its storage
        finally:
            await sandbox.close()
        return self

    async def _run_steps(self, sandbox: Sandbox) -> str | None:
        plan = self.plan
        await (runner := StepRunner(sandbox, plan, is_episode=False)).set_up()
        completed_steps: list[tuple[StepResult, str]] = []
        for step in plan.task.steps:
            self.results.append(result := await runner.run_step(step, partial(self._run_agent, sandbox)))
            self.timed_out |= result.timed_out
            completed_steps.append((result, self._solution_output))
            if result.problem or (self._with_solution and not meets_thresholds(result.rewards, step.min_rewards)):
                return self._describe_failure(*completed_steps[-1])
        if self._with_solution and self.reward < plan.settings.min_solution_reward:
            return self._describe_failure(*min(completed_steps, key=lambda entry: entry[0].rewards["reward"]))
        return None

    async def _run_agent(self, sandbox: Sandbox, step: Step) -> None:
        if step.solution is None or not self._with_solution:
            return
        plan, initial_processes = self.plan, await _list_processes(sandbox)
        bash = next(tool for tool in sandbox.tools() if tool.__name__ == "bash")
        try:
            async with asyncio.timeout(plan.get_agent_timeout(step) or _DEFAULT_SOLUTION_TIMEOUT):
                env = plan.resolve_env(plan.task.config.solution.env)
                self._solution_output = await run_solution(step.solution, env, bash)
        except TimeoutError:
            self._solution_output, self.timed_out = "(it ran out of time)", True
        await sandbox.run(CLEAR_SOLUTION, user="0")  # tests that read /solution would pass here, and fail every agent
        self.has_background_processes |= bool(await _list_processes(sandbox) - initial_processes)

    def _describe_failure(self, result: StepResult, solution_output: str) -> str:
        """Start with a missing program, which is the most likely cause."""
        outputs = {"solution needs": solution_output, "tests need": result.output}
        causes = (
            f"its {subject} the program {program!r}, which is not installed: "
            for subject, output in outputs.items()
            if (program := find_missing_program(output))
        )
        step_prefix = f"in step {result.name!r}, " if result.name else ""
        outcome = result.problem or f"the reward is {result.rewards['reward']:g}"
        scenario = "after its own solution" if self._with_solution else "with nothing done"
        solution = f", and the solution {quote_tail(solution_output)}" if self._with_solution else ""
        return (
            f"{next(causes, '')}{step_prefix}{scenario}, {outcome}. "
            f"The tests printed {quote_tail(result.output)}{solution}"
        )


async def _list_processes(sandbox: Sandbox) -> Counter[str]:
    return Counter((await sandbox.run(_LIST_PROCESSES)).stdout.splitlines())
