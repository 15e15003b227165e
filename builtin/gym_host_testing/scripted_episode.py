"""One episode with a scripted model: the implementation of the `gym_play` fixture."""

from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from gym_host.episodes.tasks import Task, to_task_row
from gym_host.plugins.loading import PluginSource
from gym_host.runtime.connection import Result
from gym_host.runtime.host import Tasks, build_setup
from gym_host.runtime.runtime import Runtime
from gym_host.server.listener import serve_runtime_tools
from gym_host_testing.scripted_model import Script, ScriptedModel


async def play_episode(
    plugins: Iterable[PluginSource],
    script: Script | None = None,
    *,
    task_id: str | None = None,
    task: Task | Mapping[str, Any] | None = None,
    environment: str | None = None,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    **options: Any,
) -> Result:
    """Without a script the reference solution plays. Raises `EpisodeError` if the episode fails."""
    async with AsyncExitStack() as stack:
        agent: dict[str, Any] = {"agent": "reference"}
        if script is not None:
            model = await stack.enter_async_context(ScriptedModel(script))
            agent = {"model": "scripted", "model_url": model.url, "model_api": "responses", "model_retries": 0}
        runtime = Runtime(build_setup(plugins, settings, tasks, {"outage_timeout": 0, **agent, **options}))
        await stack.enter_async_context(serve_runtime_tools(runtime))
        row = to_task_row(task) if isinstance(task, Task) else task
        loaded = runtime.catalog.select_environment_for_row(environment, row)
        episode = await runtime.start_run(loaded, loaded.get_task(task_id, row))
        outcome = await episode.wait()
    if (failure := outcome.get_failure()) is not None:
        raise failure.to_error()
    return Result.model_validate(outcome.to_dict()["result"])
