"""The `openenv_remote` environment: resets the server, relays the agent's actions, and grades by its rewards."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from gym_host import (
    Agent,
    Cleanup,
    Environment,
    EpisodeError,
    EpisodeRequest,
    Grade,
    Task,
    TaskToolset,
    ToolResult,
    Turn,
)
from gym_host_openenv.remote.actions import ActionSchema, make_valid_tool_names
from gym_host_openenv.remote.admission import AdmissionQueue
from gym_host_openenv.remote.client import CapacityError, Json, ServerClient
from gym_host_openenv.remote.observations import ObservationRenderer, get_field
from gym_host_openenv.remote.prompts import make_default_opening, make_user_message, render_opening_template
from gym_host_openenv.remote.session import RequestRejectedError, Session
from gym_host_openenv.remote.settings import RemoteSettings
from gym_host_openenv.remote.steps import StepRunner

_NON_RESET_FIELDS = ("id", "task_source", "agent_ref", "expected_rewards")
_TRUNCATION_STOP_REASONS = ("max_output_tokens", "content_filter")


class RemoteTask(Task):
    seed: int | None = None
    reset: dict[str, Any] | None = None
    """Reset arguments whose names have another meaning in a task row, such as `task_id`."""

    def get_reset_arguments(self) -> Json:
        """Return the keyword arguments of `reset`. `None` values, such as empty table cells, are omitted."""
        fields = {"seed": self.seed, **(self.model_extra or {})}
        arguments = {
            key: value for key, value in fields.items() if key not in _NON_RESET_FIELDS and not key.startswith("_ng_")
        }
        return {key: value for key, value in (arguments | (self.reset or {})).items() if value is not None}

    def get_own_messages(self) -> list[Json]:
        """Return the task's opening messages.

        A `prompt` of Responses items is ignored: `gym-host tasks` recorded it from another episode.
        """
        is_recorded = isinstance(self.prompt, list) and all("type" in item for item in self.prompt)
        return self.prompt if isinstance(self.prompt, list) and not is_recorded else self.messages or []


class RemoteEnvironment(Environment[RemoteTask]):
    """Play an OpenEnv server. Its tools or actions are the agent's tools, and its rewards are the grade."""

    name = "openenv_remote"
    restorable = False
    Settings = RemoteSettings
    settings: RemoteSettings

    @property
    def lowest_reward(self) -> float:  # type: ignore[override]
        lowest, unfinished = self.settings.lowest_reward, self.settings.unfinished_reward
        return lowest if unfinished is None else min(lowest, unfinished)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        client = self._client = ServerClient(self.settings)
        async with client.connect():
            self._schema = await client.fetch_schema()
            self._actions = ActionSchema(self._schema["action"], self.settings.reply_field)
            self._description = await client.fetch_description()
            self._admission = AdmissionQueue(client, self.settings.sessions, self.settings.wait)
            yield

    def tasks(self) -> Iterator[Json]:
        for seed in range(self.settings.seed, self.settings.seed + self.settings.size):
            yield {"task_id": f"seed-{seed}", "seed": seed}

    async def run(self, request: EpisodeRequest[RemoteTask], cleanup: Cleanup) -> Grade:
        session = await self._admission.open(cleanup)
        try:
            reset_result = await self._reset(session, request.task)
            listed_tools = await self._list_tools(session)
        except CapacityError as error:
            raise EpisodeError(f"{self._client.label} is full: {error}", kind="unavailable") from None
        tools = listed_tools or self._actions.to_tool_definitions()
        if not tools and not self._actions.reply_field:
            raise EpisodeError(f"{self._client.label} lists no tools, and takes no other action", kind="openenv_error")

        is_gym_host = self._actions.is_gym_host
        renderer = ObservationRenderer(self.settings.show, self.settings.hide, repeats_history=not is_gym_host)
        declared_fields = get_field(self._schema, "observation.properties")
        renderer.check_names(
            {*reset_result["observation"], *(declared_fields if isinstance(declared_fields, dict) else ())}
        )
        opening = self._make_opening(request.task, bool(tools), reset_result, renderer)
        runner = StepRunner(self._client, session, renderer, self.settings, is_gym_host=is_gym_host)
        cleanup.register_cleanup("OpenEnv step", runner.cancel_step)

        served = (
            await self.serve_tools(request, _make_toolset(tools, bool(listed_tools), runner), cleanup)
            if tools
            else None
        )
        agent = await self.seed_agent(request, served, cleanup)
        if is_gym_host:
            await _converse_with_gym_host(agent, opening, runner, has_turns=bool(self._actions.reply_field))
        else:
            await self._converse(agent, opening, runner, bool(tools))
        await runner.wait_for_step()
        return runner.compute_grade()

    def metrics(self, rollouts: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Return the fractions of episodes that the server ended, and that got any reward."""
        count = done_count = rewarded_count = 0
        for rollout in rollouts:
            count += 1
            done_count += rollout.get("ending") == "done"
            rewarded_count += any(reward is not None for reward in rollout.get("step_rewards", ()))
        return {"done": done_count / count, "rewarded": rewarded_count / count} if count else {}

    async def _reset(self, session: Session, task: RemoteTask) -> Json:
        label = self._client.label
        try:
            reset_result = await session.request("reset", self.settings.reset | task.get_reset_arguments())
        except RequestRejectedError as rejection:
            raise EpisodeError(f"{label} refused the reset: {rejection}", kind="openenv_error") from None
        if reset_result.get("done") is True:
            observation_text = self._client.format_for_error(reset_result["observation"])
            raise EpisodeError(
                f"{label} ended the episode at its reset: {observation_text}", kind="invalid_task", terminal=True
            )
        return reset_result

    async def _list_tools(self, session: Session) -> list[Json]:
        if not self._actions.may_have_tools:
            return []
        try:
            result = await session.request("step", {"type": "list_tools"})
        except RequestRejectedError as rejection:
            if not rejection.is_final and self._actions.to_tool_definitions():
                return []
            detail = str(rejection)
        else:
            tools = result["observation"].get("tools")
            error = get_field(result, "observation.metadata.error") or get_field(result, "observation.error")
            if isinstance(tools, list) and (tools or not error):
                return [tool for tool in tools if isinstance(get_field(tool, "name"), str)]
            detail = self._client.format_for_error(error or result["observation"])
        raise EpisodeError(f"{self._client.label} could not list its tools: {detail}", kind="openenv_error")

    def _make_opening(
        self, task: RemoteTask, has_tools: bool, reset_result: Json, renderer: ObservationRenderer
    ) -> list[Json]:
        template = task.prompt if isinstance(task.prompt, str) else self.settings.prompt
        task_messages = task.get_own_messages()
        if template is None and not task_messages:
            return make_default_opening(self._description, has_tools, reset_result, renderer)
        opening = render_opening_template(template or "", self._description, reset_result, renderer)
        return task_messages + [message for message in opening if message["content"] or not task_messages]

    async def _converse(self, agent: Agent, opening: list[Json], runner: StepRunner, has_tools: bool) -> None:
        field = self._actions.reply_field
        turn = await agent.respond(opening)
        while field:
            reply = _get_reply_text(turn)
            if turn.stopped and not reply and not has_tools:
                return
            # A server with tools grades their work at the reply, so it gets one however the turn has ended.
            result = await runner.step({field: reply}, past_limit=has_tools)
            if turn.stopped or runner.ending:
                return
            turn = await agent.respond(_make_agent_input(result))


async def _converse_with_gym_host(agent: Agent, opening: list[Json], runner: StepRunner, *, has_turns: bool) -> None:
    """Converse with a gym-host. It rewards only at the end, so it is sent `stop` when the agent stops."""
    turn = await agent.respond(opening)
    while True:
        result = await runner.step({"message": _get_reply_text(turn), "stop": turn.stopped}, past_limit=True)
        if turn.stopped or runner.ending or not has_turns:
            break
        turn = await agent.respond(_make_agent_input(result))
    await runner.step({"message": "", "stop": True}, past_limit=True)  # not sent if the episode is over


def _get_reply_text(turn: Turn) -> str:
    """Return the reply, or `""` if it is truncated: it may be reasoning whose opening tag was in the chat template."""
    return "" if turn.stop_reason in _TRUNCATION_STOP_REASONS else turn.answer


def _make_agent_input(result: ToolResult) -> list[Json]:
    return [make_user_message(result.output if isinstance(result.output, list) else [result.text])]


def _make_toolset(tools: list[Json], are_listed: bool, runner: StepRunner) -> TaskToolset:
    by_name = dict(zip(make_valid_tool_names(tool["name"] for tool in tools), tools, strict=True))

    async def call_tool(name: str, arguments: Json) -> ToolResult:
        if are_listed:
            return await runner.step({"type": "call_tool", "tool_name": by_name[name]["name"], "arguments": arguments})
        return await runner.step({key: value for key, value in arguments.items() if key != "metadata"})

    return TaskToolset([{**tool, "name": name} for name, tool in by_name.items()], call_tool)
