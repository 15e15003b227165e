"""The `single_agent_turn` environment: one agent turn on the tools and the grader of an outside Resources Server."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from gym_host.agents.remote_tools import find_direct_access
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.environment import BaseEnvironmentServer, EpisodeRequest
from gym_host.episodes.outcomes import HOST_FIELDS, Grade
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import EpisodeError, describe_invalid
from gym_host.failures import set_cause
from gym_host.http_client.pool import HttpAddress
from gym_host.models.chat import to_items
from gym_host.models.items import Item, message, new_id
from gym_host.plugins.hookspecs import hookimpl
from gym_host.tools.served import DirectHTTPToolAccess, MCPConnection, MCPToolAccess, ToolAccess
from gym_host_nemo_gym.peers import Peer, to_wire_episode_id

Row = dict[str, Any]

_SEED_PATH = "/seed_session"
_FLAT_SEED_HINT = "(for a server that takes only flat seeds, give --set resources_seed=flat)"
_SANDBOX_FIELDS = ("sandbox_access", "sandbox_group", "verifier_group")
_NOT_TASK_DATA = ("responses_create_params", "task_source", "agent_ref")


class ResourcesTask(Task):
    def opening_input(self) -> list[Item]:
        """In NeMo Gym's rows the parameters hold what the model reads, and a `prompt` is only a column."""
        input_value = (self.responses_create_params or {}).get("input")
        return super().opening_input() if input_value is None else to_items(input_value, "user")


class _McpTools(BaseModel):
    server_name: str
    url_path: str = "/mcp"
    transport: Literal["http"] = "http"
    headers: dict[str, str]


class _AgentCleanup(Cleanup):
    """Closes the agent ahead of the episode's end, since its receipt holds the cookies that `/verify` needs."""

    def __init__(self) -> None:
        super().__init__()
        self._pending_callbacks: list[Callable[[], object]] = []

    def register_cleanup(self, name: str, callback: Callable[[], object]) -> None:
        self._pending_callbacks.append(callback)

    async def run(self) -> None:
        while self._pending_callbacks:
            if inspect.isawaitable(pending := self._pending_callbacks[-1]()):
                await pending
            self._pending_callbacks.pop()


class SingleAgentTurn(BaseEnvironmentServer[ResourcesTask]):
    """One agent turn on an outside Resources Server, which serves the tools and grades."""

    name = "single_agent_turn"

    class Settings(BaseModel):
        resources_url: HttpAddress = Field(description="The Resources Server.")
        resources_name: str | None = Field(None, description="Its name, which a row's task_source may be.")
        agent_name: str | None = Field(None, description="The agent's name, which a row's task_source may be.")
        resources_tool_transports: list[Literal["direct_http", "mcp"]] = Field(
            ["direct_http"], description="How the agent reaches the tools. The first is required of it."
        )
        resources_seed: Literal["typed", "flat"] = Field("typed", description="Older servers take only flat seeds.")
        seed_observation: Literal["append_to_input", "replace_input"] = Field(
            "append_to_input", description="Whether a seed's observation follows the row's input or replaces it."
        )
        resources_timeout: float = Field(600, gt=0, description="Seconds for a seed, a verify or a close.")

        @field_validator("resources_tool_transports", mode="before")
        @classmethod
        def _split_transports(cls, value: Any) -> Any:
            is_delimited = isinstance(value, str) and not value.startswith("[")
            return value.replace(",", " ").split() if is_delimited else value

    settings: Settings

    def lifespan(self) -> AbstractAsyncContextManager[Any]:
        self._server = Peer("resources", self.settings.resources_url)
        return self._server

    async def run(self, request: EpisodeRequest[ResourcesTask], cleanup: Cleanup) -> Grade:
        row = to_task_row(request.task)
        self._check_source(row.get("task_source"))
        cookies: dict[str, str] = {}
        if self.settings.resources_seed == "typed":
            taskset = row.get("task_source") or self.settings.resources_name
            row = {key: value for key, value in row.items() if key not in _NOT_TASK_DATA and key[:4] != "_ng_"}
            seed_response = await self._seed_typed(request, taskset, row, cookies, cleanup)
        else:
            seed_response = await self._post(_SEED_PATH, row, cookies)
        self._reject_sandbox(seed_response)
        observation = self._read_observation(seed_response)
        row_input = request.task.opening_input()
        replaces_input = bool(observation) and self.settings.seed_observation == "replace_input"

        accesses = self._build_tool_accesses(seed_response, cookies)
        agent_cleanup = _AgentCleanup()
        cleanup.register_cleanup("agent session", agent_cleanup.run)
        agent = await self.seed_agent(request, accesses, agent_cleanup)
        assert isinstance(agent, Conversation)
        await agent.respond(observation if replaces_input else row_input + observation)
        agent.stage = "cleanup"
        await agent_cleanup.run()
        agent.stage = "verification"
        if access := find_direct_access(accesses):
            cookies.clear()
            cookies.update(access.cookies)

        transcript = agent.build_transcript()
        parameters = transcript["responses_create_params"]
        if observation:  # `/verify` gets the row's input, as it does from NeMo Gym
            parameters["input"][-1:] = row_input if replaces_input else []
        verify_request = {**row, "responses_create_params": parameters, "response": transcript["response"]}
        return self._build_grade(verify_request, await self._post("/verify", verify_request, cookies))

    async def aggregate_metrics(self, body: Row) -> Row:
        """Forward the request to the Resources Server."""
        return await self._post("/aggregate_metrics", body, {})

    def _check_source(self, source: object) -> None:
        names = [name for name in (self.settings.resources_name, self.settings.agent_name, self.name) if name]
        if source is not None and source not in names:
            raise EpisodeError(
                f"the row's task_source {source!r:.100} is none of {', '.join(names)}; "
                "if the row is meant for this server, give that name with --set resources_name=NAME",
                kind="invalid_task",
                terminal=True,
            )

    def _reject_sandbox(self, seed_response: Row) -> None:
        """Without the sandbox that a seed's reply lends or requests, every reward would be wrong."""
        names = [name for name in _SANDBOX_FIELDS if seed_response.get(name) is not None]
        if seed_response.get("verifier_mode") not in (None, "none"):
            names.append("verifier_mode")
        if names:
            reason = f"with {names[0]}, but gym-host cannot use its sandbox; use NeMo Gym's own Environment Server"
            raise set_cause(self._server.build_error(_SEED_PATH, reason), "operator")

    def _read_observation(self, seed_response: Row) -> list[Item]:
        """Return the `observation` of a seed's reply as one user message, or no items if it has none."""
        observation = seed_response.get("observation")
        if not isinstance(observation, str | None):
            raise self._server.build_error(
                _SEED_PATH, f"with an observation of type {type(observation).__name__}, not text"
            )
        return [message("user", observation)] if observation else []

    async def _seed_typed(
        self,
        request: EpisodeRequest[ResourcesTask],
        source: str | None,
        data: Row,
        cookies: dict[str, str],
        cleanup: Cleanup,
    ) -> Row:
        names = {
            "resources_session_id": new_id("resources_session"),
            "episode_id": to_wire_episode_id(request.episode_id),
        }
        taskset = request.task_id.taskset  # this environment's name, unless the request gave one
        task_id = {"taskset": source if source and taskset == self.name else taskset, "task_id": request.task.task_id}
        # Before the seed, whose reply can be lost.
        cleanup.register_cleanup(
            "resources session", lambda: self._post("/close_session", names, cookies, retry_on_status=True)
        )
        try:
            seed_response = await self._post(_SEED_PATH, {**names, "task_id": task_id, "task_data": data}, cookies)
        except EpisodeError as error:
            if error.terminal and error.kind == "resources_error":
                raise EpisodeError(f"{error} {_FLAT_SEED_HINT}", kind=error.kind, terminal=True) from None
            raise
        if seed_response.get("resources_session_id") != names["resources_session_id"]:
            raise self._server.build_error(_SEED_PATH, f"without the session's id {_FLAT_SEED_HINT}")
        if not cookies:
            raise self._server.build_error(_SEED_PATH, "without a session cookie")
        return seed_response

    async def _post(self, path: str, body: Row, cookies: dict[str, str], *, retry_on_status: bool = False) -> Row:
        timeout = self.settings.resources_timeout
        fields, reply = await self._server.post(path, body, cookies, timeout=timeout, retry_on_status=retry_on_status)
        cookies.update(reply.cookies)
        return fields

    def _build_tool_accesses(self, seed_response: Row, cookies: dict[str, str]) -> list[ToolAccess]:
        accesses: list[ToolAccess] = []
        for transport in dict.fromkeys(self.settings.resources_tool_transports):
            url, required = self._server.url, not accesses
            if transport == "direct_http":
                accesses.append(
                    DirectHTTPToolAccess(name="resources", required=required, base_url=url, cookies=cookies)
                )
                continue
            try:
                tools = _McpTools.model_validate(seed_response.get("resources_tools") or seed_response.get("mcp"))
            except ValidationError as error:
                raise self._server.build_error(
                    _SEED_PATH, f"without usable MCP metadata: {describe_invalid(error)}"
                ) from None
            connection = MCPConnection(url=f"{url}/{tools.url_path.lstrip('/')}", headers=tools.headers)
            accesses.append(MCPToolAccess(name=tools.server_name, required=required, connection=connection))
        return accesses

    def _build_grade(self, verify_request: Row, verify_response: Row) -> Grade:
        """Build a grade from `verify_response`. A key in `HOST_FIELDS` is renamed to `resources_<name>`."""
        fields = {
            f"resources_{key}" if key in HOST_FIELDS else key: value
            for key, value in verify_response.items()
            if not (key in HOST_FIELDS and key in verify_request)
        }
        try:
            return Grade.model_validate(fields)
        except ValidationError as error:
            raise self._server.build_error("/verify", f"without a usable verdict: {describe_invalid(error)}") from None


@hookimpl
def gym_environments() -> list[type[SingleAgentTurn]]:
    return [SingleAgentTurn]
