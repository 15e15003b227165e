"""Resources sessions: the caller seeds an episode, has an agent call its tools, and submits one turn."""

import functools
import os
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from gym_host.episodes.cleanup import run_cleanups
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.sampling import NO_SAMPLING
from gym_host.episodes.tasks import EpisodeId, Task, TaskId
from gym_host.errors import EpisodeError, HostError, parse_request
from gym_host.failures import Failure
from gym_host.models.chat import to_items
from gym_host.models.items import Item
from gym_host.runtime.catalog import Catalog, LoadedEnvironment
from gym_host.runtime.rows import parse_row_episode_id, parse_row_rollout_index, parse_row_task
from gym_host.serialization import compute_digest
from gym_host.tools.records import ToolResponse, build_error_response
from gym_host.tools.runner import EPISODE_GONE, ToolRunner
from gym_host_nemo_gym.sessions import SessionEntry, SessionFailedError, SessionStore
from gym_host_nemo_gym.single_turn_player import SingleTurnPlayer, TurnLimit

_NO_TOOLS = build_error_response(404, "This host serves no tools for the session.")


class CloseRequest(BaseModel):
    model_config = ConfigDict(defer_build=True)

    resources_session_id: str = Field(min_length=1)
    episode_id: EpisodeId


class SeedRequest(CloseRequest):
    """With empty `task_data`, the host's own task of that id is seeded. A flat dataset row is accepted too."""

    task_id: TaskId
    task_data: dict[str, Any] = Field(default_factory=dict)


class _Response(BaseModel):
    model_config = ConfigDict(defer_build=True)

    output: list[Any]


class VerifyRequest(BaseModel):
    """The row's fields may come too. They are sent back, but the task that is graded is the seeded one."""

    model_config = ConfigDict(defer_build=True)

    responses_create_params: dict[str, Any] = Field(default_factory=dict)
    response: _Response


class ResourcesSession:
    __slots__ = ("episode", "failure", "output_digest", "player", "result")

    def __init__(self, episode: RunningEpisode) -> None:
        assert isinstance(episode.player, SingleTurnPlayer)
        self.player: SingleTurnPlayer | None = episode.player
        """`None` once the episode has ended."""
        self.episode: RunningEpisode | None = episode
        """`None` once it has ended and its cleanups have succeeded."""
        self.result = JsonDocument(b"")
        self.output_digest: str | None = None
        """A digest of the submitted output."""
        self.failure: Failure | None = None

    def record_outcome(self, outcome: Outcome) -> None:
        self.player = None
        self.failure = outcome.get_failure()
        if self.episode is not None and not self.episode.cleanup_errors:
            self.episode = None
        if outcome.result is not None:
            echoed_fields = ("responses_create_params", "response")  # echoed from the request, with token ids
            self.result = outcome.to_document(
                {key: value for key, value in outcome.result.items() if key not in echoed_fields}
            )

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise SessionFailedError("episode", self.failure)

    async def release(self) -> bytes:
        if (episode := self.episode) is None:
            return b""
        if episode.outcome is None:
            episode.abort(EpisodeError("the session was closed before it was verified", kind="cancelled"))
            await episode.wait()
            errors = episode.cleanup_errors
        else:
            errors = await run_cleanups(episode.cleanup, episode.pool.limits.cleanup_timeout, episode.label)
        if errors:
            raise EpisodeError("; ".join(f"cleanup {name!r} failed: {reason}" for name, reason in errors.items()))
        return b""


class ResourcesSessions:
    """One worker's Resources sessions. `cookie` is the one that a request carries, or empty."""

    def __init__(self, catalog: Catalog, pool: EpisodePool, turn_limit: TurnLimit, *, has_mcp: bool) -> None:
        self._turn_limit = turn_limit
        self._has_mcp = has_mcp
        self.sessions: SessionStore[ResourcesSession] = SessionStore(pool, "ghs_")
        self._catalog = catalog
        self._pool = pool
        self._create_player = functools.partial(SingleTurnPlayer, turn_limit=turn_limit)

    async def seed(self, body: dict[str, Any], cookie: str) -> tuple[dict[str, Any], str]:
        """Return the response body and the session's cookie."""
        if "resources_session_id" not in body:
            return {}, (await self._seed(os.urandom(16).hex(), None, body, cookie))[0]
        seed_request = parse_request(SeedRequest, body)
        cookie, token = await self._seed(
            seed_request.resources_session_id, seed_request, seed_request.task_data, cookie
        )
        response_body: dict[str, Any] = {"resources_session_id": seed_request.resources_session_id}
        if token is not None and self._has_mcp:
            headers = {"Authorization": f"Bearer {token}"}
            tools = {"server_name": "episode_mcp", "url_path": "/mcp", "transport": "http", "headers": headers}
            response_body["resources_tools"] = tools
        return response_body, cookie

    def get_runner(self, cookie: str) -> ToolRunner | ToolResponse:
        entry = self.sessions.by_cookie.get(cookie)
        session = entry.session if entry else None
        if session is None or session.player is None or session.episode is None:
            return EPISODE_GONE
        conversation = session.episode.conversation
        return (conversation and conversation.runner) or _NO_TOOLS

    async def verify(self, body: dict[str, Any], cookie: str) -> JsonDocument:
        """Return the fields of `body` merged with the session's first result, as JSON."""
        entry = self.sessions.find(cookie)
        if (session := entry.session) is None:
            raise HostError(410, "This session has been closed.")
        input_items, output = _parse_transcript(parse_request(VerifyRequest, body))
        digest = compute_digest(body["response"]["output"])
        if (player := session.player) is not None and (episode := session.episode) is not None:
            await player.wait_until_ready()
            if player.waiting:
                session.output_digest = digest
                player.submit_response(input_items, output, body["response"])
            await episode.wait()
        session.raise_if_failed()

        def build_response(result: dict[str, Any]) -> dict[str, Any]:
            if session.output_digest not in (None, digest):
                # The model called verify as a tool, and so chose what was graded. A positive reward is masked.
                result["stop_reason"] = "verified_early"
                result["mask_sample"] = result["mask_sample"] or result["reward"] > 0
            return {**body, **result}

        return session.result.map_fields(build_response)

    async def close(self, body: dict[str, Any], cookie: str) -> dict[str, Any]:
        request = parse_request(CloseRequest, body)
        await self.sessions.close(request.resources_session_id, request.episode_id, cookie)
        return {"resources_session_id": request.resources_session_id}

    async def _seed(
        self, session_id: str, seed_request: SeedRequest | None, row: dict[str, Any], cookie: str
    ) -> tuple[str, str | None]:
        async def start(entry: SessionEntry[ResourcesSession]) -> ResourcesSession:
            loaded, task = self._resolve_task(seed_request, row)
            self._turn_limit.check_environment(loaded.name)
            episode = await self._pool.start(
                loaded.environment,
                task,
                self._create_player,
                episode_id=seed_request.episode_id if seed_request else parse_row_episode_id(row),
                taskset=seed_request.task_id.taskset if seed_request else None,
                rollout_index=parse_row_rollout_index(row),
                sampling=NO_SAMPLING,  # the session's agent is never sent its input, so it would get none of it
                on_end=lambda _, outcome: self._on_episode_end(entry, session, outcome),
            )
            session = ResourcesSession(episode)
            return session

        seed = seed_request and [seed_request.task_id.taskset, seed_request.task_id.task_id, row]
        entry, session = await self.sessions.seed(
            session_id, seed_request.episode_id if seed_request else None, seed, cookie, start
        )
        # Set-up is awaited outside the bookkeeping, so that a close can interrupt it.
        if (player := session.player) is not None:
            await player.wait_until_ready()
            if entry.is_closing:
                raise HostError(409, "This session was closed while it was being seeded.")
            if session.failure is not None and session.episode is None:
                self.sessions.remove(entry)  # it holds no resources, so a retry can start again
        session.raise_if_failed()
        return entry.cookie, session.episode.token if session.episode else None

    def _on_episode_end(
        self, entry: SessionEntry[ResourcesSession], session: ResourcesSession, outcome: Outcome
    ) -> None:
        session.record_outcome(outcome)
        self.sessions.retain(entry, session.result.size)

    def _resolve_task(self, seed_request: SeedRequest | None, row: dict[str, Any]) -> tuple[LoadedEnvironment, Task]:
        if seed_request is None:
            loaded = self._catalog.select_environment_for_row(None, row)
            return loaded, parse_row_task(loaded, row)
        loaded, task_id = (
            self._catalog.select_environment_for_row(None, row, seed_request.task_id.taskset),
            seed_request.task_id.task_id,
        )
        return loaded, loaded.get_task(task_id, row if row or task_id not in loaded.tasks else None)


def _parse_transcript(request: VerifyRequest) -> tuple[list[Item], list[Item]]:
    try:
        input_items = to_items(request.responses_create_params.get("input") or [], "user")
    except ValueError as error:
        raise HostError(422, f"The request is wrong: responses_create_params.input: {error}.") from None
    try:
        return input_items, to_items(request.response.output, "assistant")
    except ValueError as error:
        raise HostError(422, f"The request is wrong: response.output: {error}.") from None
