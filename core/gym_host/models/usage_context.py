"""An episode's model usage: what its model calls add to the result, and what a replay returns in their place."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.models.reply_log import ReplyLog
from gym_host.models.token_log import TokenLog


@dataclass(frozen=True, slots=True)
class Playback:
    """The recorded simulator side of a conversation that is being replayed."""

    simulator_outputs: deque[Any] | None
    """The outputs not yet replayed. `None` if the rollout recorded none."""
    next_input: Callable[[], list[dict[str, Any]] | None]
    """Returns the recorded input of the next turn, or `None` after the last turn."""
    build_divergence_error: Callable[[str], Exception]


@dataclass(slots=True, eq=False)
class UsageContext:
    simulator_outputs: list[Any] = field(default_factory=list)
    """The output items of each model call that simulated a user or a tool."""
    role_usage: dict[str, Any] = field(default_factory=dict)
    """The token usage by role name."""
    token_log: TokenLog | None = None
    """With `--token-ids`, the token ids of the agent's model calls."""
    get_next_step: Callable[[], int] | None = None
    """Returns the index in `step_rewards` of the model call that is being answered."""
    routing_key: str | None = None
    """The value of the routers' affinity headers."""
    playback: Playback | None = None
    recorded_events: Iterable[dict[str, Any]] = ()
    """The events that a restored episode has yet to replay."""
    reply_log: ReplyLog | None = None
    random_seed: int | None = None
    """The seed of `episode.random`, once the environment has used it."""
    forked_at_step: int = 0
    """The number of steps that the episode took over from a checkpoint."""
    agent_fields: Callable[[], dict[str, Any]] | None = None
    """Returns the fields that the agent adds to the result's `response`."""

    def get_reply_log(self) -> ReplyLog:
        self.reply_log = self.reply_log or ReplyLog()
        return self.reply_log

    def to_response_fields(self, last_turn_ended_at: float) -> dict[str, Any]:
        """Return the fields to add to the result's `response`. No checkpoint needs a reply after the last turn."""
        fields = dict(self.agent_fields()) if self.agent_fields else {}
        if self.simulator_outputs:
            fields["simulator_outputs"] = list(self.simulator_outputs)
        replies = self.reply_log.replies if self.reply_log else ()
        if events := [reply.to_event() for reply in replies if reply.role and reply.received_at < last_turn_ended_at]:
            fields["role_replies"] = events
        if self.random_seed is not None:
            fields["random_seed"] = self.random_seed
        if self.forked_at_step:
            fields["forked_at_step"] = self.forked_at_step
        if self.role_usage:
            fields["role_usage"] = dict(self.role_usage)
        if self.token_log:
            fields["token_ids"] = list(self.token_log.calls)
        return fields


def get_usage(episode: EpisodeContext) -> UsageContext:
    """Return the usage context of `episode`. It is created on first use, since many episodes call no model."""
    if episode.usage is None:
        episode.usage = UsageContext()
    usage: UsageContext = episode.usage
    return usage


def get_current_usage() -> UsageContext | None:
    """Return the usage context of the current episode, or `None` outside an episode."""
    episode = current_episode.get()
    return None if episode is None else get_usage(episode)


is_simulating: ContextVar[bool] = ContextVar("is_simulating", default=False)

on_model_call: ContextVar[Callable[[], None] | None] = ContextVar("on_model_call", default=None)
"""Called before each model call. Set by commands that are not expected to call a model."""


@contextmanager
def simulating() -> Iterator[None]:
    """Mark the model calls in the block as simulating a user or a tool, so that they are recorded for replay."""
    token = is_simulating.set(True)
    try:
        yield
    finally:
        is_simulating.reset(token)
