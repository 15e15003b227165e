"""Runs a task's steps in a sandbox: setup, the agent's turn, and the tests."""

import asyncio
import signal
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath

from gym_host import Cleanup, EpisodeError
from gym_host_harbor.artifacts import CollectedArtifact, attach_work, collect_artifacts
from gym_host_harbor.config import NetworkMode
from gym_host_harbor.errors import mentions_network_error
from gym_host_harbor.plan import Plan, VerifierAccess
from gym_host_harbor.rewards import REWARD_FILES, Rewards, read_bounded_rewards
from gym_host_harbor.sandbox_setup import SetupError, set_up_environment, set_up_step
from gym_host_harbor.task_loader import Step, read_script
from gym_host_sandbox import CommandResult, Sandbox

AgentTurn = Callable[[Step], Awaitable[None]]

_MAX_OUTPUT_CHARACTERS = 4000
_SIGNAL_EXIT_CODES = range(129, 193)
_UNREPORTED_SIGNAL_EXIT_CODES = (128 + signal.SIGINT, 128 + signal.SIGPIPE)
_RESULTS_DIRECTORY = "/logs/verifier"
# pytest loads these from the parent of /tests, and one line in any of them could make every test pass.
_PYTEST_CONFIG_FILES = "/{,.}pytest.{ini,toml} /pyproject.toml /tox.ini /setup.{cfg,py} /conftest.py"
_EXIT_MARKER = "test.sh has ended"
# bash reports on stderr when a signal kills the script, but not when it exits with 128+N, as it can after `wait`.
_TEST_COMMAND = f"/tests/test.sh 2>&1; status=$?; echo {_EXIT_MARKER} >&2; exit $status"


@dataclass(frozen=True, slots=True)
class StepResult:
    name: str
    rewards: Rewards
    output: str = ""
    problem: str | None = None
    """Why the tests produced no reward, in which case the reward is `Plan.fallback_reward`."""
    has_network_error: bool = False
    """Whether the output mentions a network error."""
    timed_out: bool = False
    reward_files: list[str] = field(default_factory=list)


class StepRunner:
    """One attempt at a task, in the agent's `sandbox`. An episode also keeps the work, unlike the check."""

    def __init__(self, sandbox: Sandbox, plan: Plan, *, is_episode: bool) -> None:
        self._sandbox = sandbox
        self._plan = plan
        self._is_episode = is_episode
        self._config = plan.task.config.environment
        self._has_network = plan.starts_with_network

    async def set_up(self) -> None:
        """Set up the environment and the first step."""
        await self._set_network(self._config.network)
        await set_up_environment(self._sandbox, self._config, self._plan.spec)
        await set_up_step(self._sandbox, self._plan.task.steps[0], self._config.build_timeout_sec)

    async def run_step(self, step: Step, run_agent: AgentTurn) -> StepResult:
        """Run one step. The task is validated, so a later step's setup error is attributed to the agent."""
        if step is not self._plan.task.steps[0]:
            await self._set_network(self._config.network)
            try:
                await set_up_step(self._sandbox, step, self._config.build_timeout_sec)
            except SetupError as error:
                rewards, message = {"reward": self._plan.fallback_reward}, str(error)
                return StepResult(step.name, rewards, "", message, mentions_network_error(message), error.timed_out)
        await self._set_network(step.agent_network)
        await run_agent(step)
        for command in step.collect_commands:  # as in Harbor, a failure is ignored
            user = command.user or self._plan.spec.user
            await self._sandbox.run(command.command, timeout=command.timeout_sec, user=user)
        return await self.run_tests(step)

    async def run_tests(self, step: Step) -> StepResult:
        timeout = step.verifier_timeout * self._plan.settings.verifier_timeout_multiplier
        async with self._collect_artifacts(step) as artifacts:
            if step.verifier_environment is not None:
                result = await self._verify_separately(step, artifacts, timeout)
            else:
                await self._set_network(step.verifier_network)
                command = f"rm -rf {_PYTEST_CONFIG_FILES} &>/dev/null; {_TEST_COMMAND}"
                files, access = _get_test_files(step), self._plan.verifier_access
                result = await self._verify(self._sandbox, step, command, files, timeout, access)
        return self._read_result(step, result, timeout)

    async def _set_network(self, mode: NetworkMode) -> None:
        if (is_enabled := self._plan.is_network_enabled(mode)) != self._has_network:
            await self._sandbox.set_network(is_enabled)
            self._has_network = is_enabled

    @asynccontextmanager
    async def _collect_artifacts(self, step: Step) -> AsyncIterator[list[CollectedArtifact]]:
        directory = tempfile.TemporaryDirectory(prefix="gym-host-artifacts-")
        try:
            artifacts = await collect_artifacts(self._sandbox, step, Path(directory.name))
            if self._is_episode:
                await attach_work(self._sandbox, step, artifacts)
            yield artifacts
        finally:
            await asyncio.to_thread(directory.cleanup)

    async def _verify_separately(self, step: Step, artifacts: list[CollectedArtifact], timeout: float) -> CommandResult:
        """The tests trust every file that is not an artifact, so they run in a sandbox that the agent never had."""
        assert step.verifier_environment is not None
        files: dict[str, Path | bytes] = {
            artifact.source: artifact.path
            for artifact in artifacts
            if not (artifact.error or PurePosixPath(artifact.source).is_relative_to(_RESULTS_DIRECTORY))
        }
        sandbox = await self._plan.open_verifier_sandbox(Cleanup(), step)
        try:
            await set_up_environment(sandbox, step.verifier_environment.config, self._plan.verifier_specs[step.name])
            if step.verifier_environment.has_tests:
                await sandbox.run("chmod +x /tests/test.sh", user="0")
            else:
                files |= _get_test_files(step)
            return await self._verify(sandbox, step, _TEST_COMMAND, files, timeout, VerifierAccess(in_place=True))
        except SetupError as error:
            if not self._is_episode:  # the check refuses the task
                raise
            raise EpisodeError(f"the verifier's sandbox could not be set up this time: {error}") from None
        finally:
            await sandbox.close()

    async def _verify(
        self,
        sandbox: Sandbox,
        step: Step,
        command: str,
        files: dict[str, Path | bytes],
        timeout: float,
        access: VerifierAccess,
    ) -> CommandResult:
        return await sandbox.verify(
            command,
            files=files,
            timeout=timeout,
            env=self._plan.resolve_env(step.verifier_env),
            results=_RESULTS_DIRECTORY,
            user=step.verifier_user or self._plan.verifier_specs.get(step.name, self._plan.spec).user,
            **asdict(access),
        )

    def _read_result(self, step: Step, result: CommandResult, timeout: float) -> StepResult:
        plan, problem = self._plan, None
        has_exited = result.stderr == f"{_EXIT_MARKER}\n" and result.exit_code not in _UNREPORTED_SIGNAL_EXIT_CODES
        try:
            # Otherwise the code under test could write a reward, and then stop the tests from overwriting it.
            if result.timed_out:
                raise ValueError(f"did not end in {timeout:g} s")
            if result.exit_code in _SIGNAL_EXIT_CODES and not has_exited:
                raise ValueError(f"were ended by signal {result.exit_code - 128}")
            solution = plan.solution_results.get(step.name)
            rewards = read_bounded_rewards(result.files, solution, plan.settings.max_reward)
        except ValueError as error:
            rewards, problem = {"reward": plan.fallback_reward}, f"the tests {error}"
        output = (result.stdout + result.stderr.removesuffix(f"{_EXIT_MARKER}\n"))[-_MAX_OUTPUT_CHARACTERS:]
        reward_files = [name for name in REWARD_FILES if name in result.files]
        has_network_error = mentions_network_error(result.stdout)
        return StepResult(step.name, rewards, output, problem, has_network_error, result.timed_out, reward_files)


def _get_test_files(step: Step) -> dict[str, Path | bytes]:
    base_directory, *overrides = step.tests
    files: dict[str, Path | bytes] = {
        f"/tests/{path.name}": path for directory in overrides for path in directory.iterdir()
    }
    return files | {"/tests": base_directory, "/tests/test.sh": read_script(step.test_script)}
