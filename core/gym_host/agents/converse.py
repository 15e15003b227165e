"""User simulation: an agent and a simulated user take turns."""

from collections.abc import Iterable
from operator import length_hint
from typing import Protocol

from gym_host.episodes.conversation import Agent, Turn
from gym_host.models.chat import Input
from gym_host.models.usage_context import simulating


class SimulatedUser(Protocol):
    """The other side of a conversation."""

    async def reply(self, turn: Turn) -> Input | None:
        """Answer the agent's turn with text or items, or end the conversation with `None`."""


class ScriptedUser:
    """A user that sends `replies` in order, regardless of the agent's output, and then stops."""

    def __init__(self, replies: Iterable[Input]) -> None:
        self._replies = iter([replies] if isinstance(replies, str) else replies)

    async def reply(self, turn: Turn) -> Input | None:
        return next(self._replies, None)

    def __length_hint__(self) -> int:
        """The number of replies that are known to remain. It is 0 for a generator."""
        return length_hint(self._replies)


async def converse(agent: Agent, user: SimulatedUser, *, max_turns: int, opening: Input | None = None) -> list[Turn]:
    """Let agent and user alternate until either stops, or the agent has had `max_turns` turns."""
    if max_turns < 1:
        raise ValueError("max_turns must be 1 or more")
    if isinstance(user, ScriptedUser) and type(user).reply is ScriptedUser.reply:  # an override may end earlier
        agent.expect_turns(min(max_turns, length_hint(user) + 1))
    turns = [await agent.respond(opening)]
    while len(turns) < max_turns and not turns[-1].stopped:
        with simulating():
            reply = await user.reply(turns[-1])
        if reply is None:
            break
        turn = await agent.respond(reply)
        if turn.stopped and not turn.output and not turn.calls:
            break  # the agent had already stopped, so the empty turn is omitted
        turns.append(turn)
    return turns
