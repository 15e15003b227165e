"""Runs a `BaseAgent` as the player of an episode in this process."""

import functools
from typing import Any

from gym_host.agents.base import AgentInput, BaseAgent, LocalSession
from gym_host.agents.remote_tools import RemoteTools
from gym_host.agents.seeded import SeededAgent
from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.http_client.pool import HttpPool
from gym_host.models.items import Item
from gym_host.models.usage_context import get_usage
from gym_host.tools.records import Arguments
from gym_host.tools.specs import ToolResult


class AgentPlayer:
    """The `Player` of an episode that the host drives."""

    def __init__(self, agent: BaseAgent[Any], http: HttpPool, episode: RunningEpisode) -> None:
        self._agent = agent
        self._http = http
        self._episode = episode
        self._seeded: SeededAgent

    async def seed(self, conversation: Conversation, cleanup: Cleanup) -> None:
        episode = self._episode

        async def call_local_tool(name: str, arguments: Arguments) -> ToolResult:
            return (await conversation.call(name, arguments)).result()

        async def close() -> None:
            conversation.observations = await self._seeded.close()

        if self._agent.options.token_ids:
            get_usage(episode.context).get_next_step = conversation.get_next_step
        remote_accesses = conversation.tool_accesses if conversation.runner is None else []
        session = LocalSession(
            episode.episode_id,
            episode.task_id,
            lambda: conversation.tool_accesses,
            RemoteTools(self._http, remote_accesses).call if remote_accesses else call_local_tool,
            solve=functools.partial(episode.environment.solve, conversation.task),
            sandbox=conversation.sandbox,
            runner=conversation.runner,
        )
        self._seeded = SeededAgent(self._agent, await self._agent.seed_agent_session(session))
        cleanup.register_cleanup("agent session", close)

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        turn = AgentInput(
            conversation.history,
            new_input,
            conversation.tools,
            conversation.sampling,
            conversation.steps_left,
        )
        output = turn.progress
        conversation.in_progress, conversation.responses_in_progress = output.items, output.responses
        conversation.pending_items = output.items
        try:
            output = await self._seeded.respond(turn)
        finally:
            conversation.pending_items = ()
            conversation.items += output.items
            conversation.count_steps(len(output.responses))
            for response in output.responses:
                conversation.record_response(response)
        if output.stop_reason is not None:
            conversation.stop(output.stop_reason)


def release_player(episode: RunningEpisode, outcome: Outcome) -> None:
    """Break the reference cycles of an ended episode, so that its memory is freed without garbage collection."""
    episode.conversation = None
    vars(episode.player).clear()
