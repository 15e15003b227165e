"""The `Source` protocol, which runs an evaluation's episodes, and its in-process implementation."""

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from gym_host.episodes.environment import get_lowest_reward, has_reference
from gym_host.episodes.outcomes import Outcome, build_failure_outcome
from gym_host.episodes.tasks import EpisodeId, to_task_row
from gym_host.errors import ConfigurationError, EpisodeError, HostError
from gym_host.runtime.runtime import Runtime, Setup
from gym_host.server.listener import serve_runtime_tools
from gym_host.tools.records import serialize_record_with_exception
from gym_host_checkpoints.rollout_journal import JournalTarget, RolloutJournal
from gym_host_eval.redaction.secrets import is_redacted_form
from gym_host_eval.rollouts.fingerprints import TaskFiles, collect_task_files
from gym_host_eval.rollouts.provenance import collect_secrets, describe_setup
from gym_host_eval.runner.finished_hook import call_finished_hook
from gym_host_eval.statistics.summary import GradedRollouts, compute_environment_metrics


@dataclass(frozen=True, slots=True)
class EnvironmentInfo:
    """One environment: the setup that its episodes run with, and the ids of its tasks in order."""

    setup: dict[str, Any]
    task_ids: Collection[str]
    lowest_reward: float = 0
    task_digests: Mapping[str, str] = field(default_factory=dict)
    """By task id, for the tasks that have files of their own."""
    task_files: Mapping[str, TaskFiles] = field(default_factory=dict)
    """The files behind `task_digests`. Empty if they are on another host."""


class Source(Protocol):
    """Runs episodes. The rows and outcomes that it returns are redacted."""

    @property
    def info(self) -> Mapping[str, EnvironmentInfo]:
        """By environment."""

    def get_row(self, environment: str, task_id: str) -> dict[str, Any]:
        """Return the task's row, as a rollout stores it."""

    async def is_same_task(self, environment: str, task_id: str, row: dict[str, Any]) -> bool:
        """Return whether the recorded `row` equals the current task `task_id`."""

    async def play(
        self, environment: str, task_id: str, index: int, episode_id: EpisodeId, journal: JournalTarget | None = None
    ) -> Outcome:
        """Run one episode, or continue it from `journal`. If that is impossible, it fails with `replay_diverged`."""

    async def compute_metrics(self, environment: str, graded: GradedRollouts) -> dict[str, Any]:
        """Return the environment's `metrics()` over `graded`."""

    async def notify_finished(self, summary: dict[str, Any]) -> None:
        """Call the plugins' `gym_evaluation_finished`. Their errors are logged."""


class LocalSource:
    """Runs episodes on a started runtime. Closing the runtime ends the open episodes."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._secrets = collect_secrets(runtime)
        self._loaded = {loaded.name: loaded for loaded in runtime.catalog}
        plays_reference = runtime.agent.name == "reference"
        for loaded in runtime.catalog:
            if plays_reference and loaded.tasks and not has_reference(loaded.environment):
                raise ConfigurationError(
                    f"environment {loaded.name!r} has no reference solution; "
                    "give it a solve(task, turn) method, or choose another --agent."
                )
        task_files = {loaded.name: collect_task_files(loaded) for loaded in runtime.catalog}
        self.info = {
            loaded.name: EnvironmentInfo(
                describe_setup(runtime, loaded),
                loaded.tasks,
                get_lowest_reward(loaded.environment),
                {task_id: files.digest for task_id, files in task_files[loaded.name].items()},
                task_files[loaded.name],
            )
            for loaded in runtime.catalog
        }

    def get_row(self, environment: str, task_id: str) -> dict[str, Any]:
        return dict(self._secrets.redact(to_task_row(self._loaded[environment].tasks[task_id])))

    async def is_same_task(self, environment: str, task_id: str, row: dict[str, Any]) -> bool:
        loaded = self._loaded[environment]
        return loaded.is_same_task(task_id, row) or is_redacted_form(row, to_task_row(loaded.tasks[task_id]))

    async def play(
        self, environment: str, task_id: str, index: int, episode_id: EpisodeId, journal: JournalTarget | None = None
    ) -> Outcome:
        loaded, has_token_ids = self._loaded[environment], self.runtime.setup.agent.token_ids
        try:
            recorder = RolloutJournal(journal, self._secrets, has_token_ids=has_token_ids) if journal else None
            episode = await self.runtime.start_run(
                loaded,
                loaded.get_task(task_id),
                episode_id=episode_id,
                rollout_index=index,
                serialize_call=serialize_record_with_exception,  # `Secrets` redacts the outcome
                journal=recorder,
            )
        except HostError as error:  # a worker whose tasks() gave other ids lacks the task
            return build_failure_outcome(EpisodeError(error.message, kind="unavailable"), "admission")
        except EpisodeError as error:
            return build_failure_outcome(error, "admission")
        outcome = await episode.wait()
        if recorder is not None:
            recorder.close(outcome)
        return self._secrets.redact_outcome(outcome)

    async def compute_metrics(self, environment: str, graded: GradedRollouts) -> dict[str, Any]:
        metrics = compute_environment_metrics(self._loaded[environment].environment, graded)
        return dict(self._secrets.redact(metrics))

    async def notify_finished(self, summary: dict[str, Any]) -> None:
        timeout = self.runtime.setup.limits.cleanup_timeout
        await call_finished_hook(self.runtime.plugins, self._secrets.redact(summary), timeout)


@asynccontextmanager
async def open_local_source(setup: Setup) -> AsyncIterator[LocalSource]:
    runtime = Runtime(setup)
    _ = runtime.agent  # reports a missing agent before the expensive start-up
    async with serve_runtime_tools(runtime):
        yield LocalSource(runtime)
