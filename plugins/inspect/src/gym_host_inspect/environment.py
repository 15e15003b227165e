"""The `inspect` environment: each sample of an Inspect task is a task, and its solver runs the episode."""

import asyncio
import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from gym_host import Cleanup, ConfigurationError, Environment, EpisodeError, EpisodeRequest, Grade, Task
from gym_host_inspect.bridge import AgentBridge
from gym_host_inspect.dry_run import Requirements, find_requirements
from gym_host_inspect.errors import UnsupportedTaskError, to_refusal
from gym_host_inspect.grading import grade_sample
from gym_host_inspect.loading import LoadedTask, compute_input_digest, load_task
from gym_host_inspect.roles import call_role, get_role_client
from gym_host_inspect.session import SampleSession
from gym_host_inspect.settings import InspectSettings

_MAX_METADATA_LENGTH = 200


class SampleTask(Task):
    sample_id: str | int
    digest: str | None = None


class InspectEnvironment(Environment[SampleTask]):
    """Play an Inspect task with its own dataset, solver, tools and scorers."""

    name = "inspect"
    Settings = InspectSettings
    settings: InspectSettings
    _loaded: LoadedTask
    _requirements: Requirements

    @property
    def lowest_reward(self) -> float:  # type: ignore[override]
        return self.settings.lowest_reward

    @property
    def restorable(self) -> bool:  # type: ignore[override]
        """With the network, a task's tools may act on an outside system."""
        return not self.settings.allow_network

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._loaded = await asyncio.to_thread(load_task, self.settings)
        with self._convert_refusals():
            self._requirements = await find_requirements(self._loaded)
        yield

    def tasks(self) -> Iterator[dict[str, Any]]:
        """A row has short metadata values for `--where`, and a digest by which a resume detects a changed input."""
        for task_id, sample in self._loaded.samples.items():
            metadata = {
                key: value
                for key, value in (sample.metadata or {}).items()
                if isinstance(value, str | int) and len(str(value)) <= _MAX_METADATA_LENGTH
            }
            yield {
                "task_id": task_id,
                "sample_id": sample.id,
                "digest": compute_input_digest(sample),
                "metadata": metadata,
            }

    def get_task_files(self, task: SampleTask) -> list[Path]:
        return self._loaded.files

    async def run(self, request: EpisodeRequest[SampleTask], cleanup: Cleanup) -> Grade:
        sample = self._loaded.samples.get(str(request.task.sample_id))
        if sample is None or request.task.digest not in (None, compute_input_digest(sample)):
            reason = f"the Inspect task {self.settings.task!r} has no sample {request.task.sample_id!r}"
            if sample is not None:
                reason += " with this row's digest: its input or choices have changed"
            raise EpisodeError(reason, kind="invalid_task", terminal=True)
        if not request.is_preview:
            for roles in self._requirements.roles:
                get_role_client(request, roles)
        session = SampleSession(self._loaded, sample, functools.partial(call_role, request))
        cleanup.register_cleanup("Inspect's sample", session.close)
        with self._convert_refusals():
            bridge = await self._play_solver(request, session, cleanup)
            grade = grade_sample(self._loaded, await session.wait_for_result())
        return Grade(reward=self.lowest_reward, limit="host") if bridge.has_unrecorded_calls else grade

    async def _play_solver(
        self, request: EpisodeRequest[SampleTask], session: SampleSession, cleanup: Cleanup
    ) -> AgentBridge:
        if (call := await session.wait_for_call()) is None:
            await session.wait_for_result()  # raises the solver's error, if there is one
            raise EpisodeError("the solver ended before it called the agent", kind="simulation_failed")
        bridge = AgentBridge(session, call, self._requirements.later_tools.values())
        served = await self.serve_tools(request, bridge.toolset, cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        task = self._loaded.task
        timeout = min(filter(None, (task.time_limit, task.working_limit)), default=None)
        while call is not None:
            turn = await bridge.play_turn(agent, served, call, timeout)
            if (call := await session.wait_for_call()) and turn.stopped:
                session.stop_solver()
                break
        return bridge

    @contextmanager
    def _convert_refusals(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedTaskError as error:
            raise to_refusal(self.settings.task, error) or ConfigurationError(str(error)) from None
