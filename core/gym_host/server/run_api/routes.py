"""`POST /run`."""

import asyncio
from typing import Any

from fastapi import Request, Response

from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import build_failure_outcome
from gym_host.errors import ConfigurationError, EpisodeError, HostError
from gym_host.serialization import encode
from gym_host.server.app import Routes
from gym_host.server.json_io import build_json_response, get_tools_base_url, wait_for_disconnect
from gym_host.server.run_api.requests import RunRequest, TypedRunRequest, read_run_request


def add_routes(routes: Routes) -> None:
    routes.references.append("gym_host.server.run_api.reference")

    @routes.post("/run", TypedRunRequest)
    async def run(request: Request, body: dict[str, Any]) -> Response:
        """Have the host's own agent play one episode, and get its grade. A client disconnect cancels it."""
        run_request = read_run_request(body, routes.runtime.catalog, routes.runtime.setup.agent)
        return build_json_response(await _run_episode(routes, run_request, request))


async def _run_episode(routes: Routes, run_request: RunRequest, request: Request) -> JsonDocument | bytes:
    runtime = routes.runtime
    try:
        episode = await runtime.start_run(
            run_request.loaded,
            run_request.task,
            episode_id=run_request.episode_id,
            taskset=run_request.task_id.taskset if run_request.task_id else None,
            base_url=get_tools_base_url(request, runtime.pool),
            rollout_index=run_request.rollout_index,
        )
    except HostError as error:
        return encode(
            run_request.build_response(
                build_failure_outcome(EpisodeError(error.message, kind="unavailable"), "admission")
            )
        )
    except ConfigurationError as error:
        return encode(
            run_request.build_response(
                build_failure_outcome(EpisodeError(str(error), kind="no_agent", terminal=True), "admission")
            )
        )
    watcher = asyncio.create_task(_abort_on_disconnect(request, episode))
    try:
        outcome = await episode.wait()
        if run_request.body.get("redact_secrets") is True:
            for redact_outcome in routes.outcome_redactors:
                outcome = redact_outcome(outcome)
        return outcome.to_document(run_request.build_response(outcome))
    finally:
        watcher.cancel()


async def _abort_on_disconnect(request: Request, episode: RunningEpisode) -> None:
    await wait_for_disconnect(request)
    episode.abort(EpisodeError("the client disconnected", kind="cancelled"))
