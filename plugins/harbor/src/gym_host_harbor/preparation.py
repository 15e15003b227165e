"""Builds and validates each task once, for all of a worker's episodes."""

import asyncio
import contextvars
import os
from pathlib import Path

from gym_host import EpisodeError, waiting
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.plan import Plan, make_plan
from gym_host_harbor.settings import HarborSettings
from gym_host_harbor.task_loader import HarborTask, check_symlinks, refuse_if_unreadable
from gym_host_harbor.validation import detect_outage, validate_task


class TaskPreparer:
    def __init__(self, settings: HarborSettings) -> None:
        self._settings = settings
        self._plans: dict[str, asyncio.Task[Plan | TaskRefusedError]] = {}
        self._outage_checks: dict[Path, asyncio.Task[str | None]] = {}
        self._semaphore = asyncio.Semaphore(os.process_cpu_count() or 1)  # more concurrent checks could time out

    async def get_plan(self, task_id: str, task: HarborTask) -> Plan | TaskRefusedError:
        """Preparation continues if the calling episode is cancelled. The next call repeats one that may differ."""
        job = self._plans.get(task_id)
        if job is None or (job.done() and not _is_final(job)):
            job = self._plans[task_id] = asyncio.create_task(self._prepare(task), context=contextvars.Context())
        with waiting():
            return await asyncio.shield(job)

    async def check_for_outage(self, plan: Plan) -> None:
        """Rerun the solution in a separate sandbox, and raise `EpisodeError` if it fails with a network error."""
        job = self._outage_checks.get(plan.task.path)
        if job is None or job.done():
            job = asyncio.create_task(self._detect_outage(plan), context=contextvars.Context())
            self._outage_checks[plan.task.path] = job
        with waiting():
            if error_message := await asyncio.shield(job):
                raise EpisodeError(
                    f"the task's solution also fails with a network error: {error_message}", kind="network_error"
                )

    async def close(self) -> None:
        jobs = [*self._plans.values(), *self._outage_checks.values()]
        for job in jobs:
            job.cancel()
        await asyncio.gather(*jobs, return_exceptions=True)

    async def _detect_outage(self, plan: Plan) -> str | None:
        async with self._semaphore:
            return await detect_outage(plan)

    async def _prepare(self, task: HarborTask) -> Plan | TaskRefusedError:
        try:
            async with self._semaphore:
                with refuse_if_unreadable(task.path):
                    await asyncio.to_thread(check_symlinks, task)
                    return await validate_task(await make_plan(task, self._settings))
        except TaskRefusedError as refusal:
            return refusal


def _is_final(job: asyncio.Task[Plan | TaskRefusedError]) -> bool:
    if job.exception():
        return False
    return not isinstance(result := job.result(), TaskRefusedError) or result.is_cacheable
