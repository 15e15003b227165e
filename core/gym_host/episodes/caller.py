"""The caller as the agent: `respond()` waits until the caller submits a turn."""

import asyncio

from gym_host.episodes.cleanup import Cleanup
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.history import History
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.failures import Stop
from gym_host.models.items import Item, function_output, get_runnable_calls
from gym_host.serialization import encode

_FINAL_TURN_MAX_BYTES = 64 * 1024
"""Bytes of turns that are accepted after tool calls have reached `max_record_bytes`, so that the agent can answer."""


class CallerPlayer:
    """The `Player` of an episode that a trainer, a person or a Resources session drives."""

    __slots__ = ("_episode", "_is_turn_interrupted", "_submission", "input", "is_new_conversation", "step_reward")

    def __init__(self, episode: RunningEpisode) -> None:
        self.input: list[Item] = []
        """The items added since the caller last submitted output."""
        self.step_reward: float | None = None
        """The rewards added between the previous state and this one. `None` until the episode has any."""
        self.is_new_conversation = False
        """Whether `input` starts a new conversation."""
        self._is_turn_interrupted = False
        """Whether a turn timed out while the caller was producing its output."""
        self._episode = episode
        self._submission: asyncio.Future[tuple[list[Item], Stop]] | None = None

    @property
    def waiting(self) -> bool:
        """Whether the episode waits for the caller's output."""
        return self._submission is not None and not self._submission.done()

    async def wait_until_ready(self) -> None:
        """Wait until the episode waits for the caller, or has ended."""
        while not self.waiting and self._episode.outcome is None:
            await self._episode.changed.wait()

    def submit(self, output: list[Item], *, stop: Stop) -> None:
        """Submit one step's output, while `waiting`. With `stop`, no call runs and the agent takes no more turns."""
        is_late, self._is_turn_interrupted = self._is_turn_interrupted and not stop, False
        if self._submission is not None and not is_late:  # late output is dropped, and the caller gets the new input
            self.input, self.is_new_conversation = [], False
            self._submission.set_result((output, stop))

    async def seed(self, conversation: Conversation, cleanup: Cleanup) -> None:
        """Do nothing: a caller needs no setup."""

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        self.is_new_conversation = conversation.is_new_conversation
        self.input = new_input[:] if self.is_new_conversation else self.input + new_input
        self.step_reward = conversation.step_rewards.pop_unreported()
        self._episode.history.begin_turn(new_input)
        await self.continue_turn(conversation)

    async def continue_turn(self, conversation: Conversation) -> None:
        """Play the rest of a turn whose `input` and `step_reward` are set."""
        history = self._episode.history
        try:
            await self._play_steps(conversation, history)
        except asyncio.CancelledError:
            history.cancel_turn(conversation._timeout_reason or "stopped")
            raise
        if conversation.stop_reason is not None:
            history.add({"type": "stop", "reason": conversation.stop_reason})
        if history.stateful:
            await history.end_turn(self._episode.take_snapshot)

    async def _play_steps(self, conversation: Conversation, history: History) -> None:
        while True:
            output, stop = await self._wait_for_caller()
            conversation.items += output
            history.add({"type": "output", "items": output})
            conversation.in_progress = conversation.in_progress or output
            conversation.count_steps(1)
            calls, stop_reason = ([], "stopped" if stop is True else stop) if stop else get_runnable_calls(output)
            conversation.count_bytes(get_size_without_arguments(output, calls))
            for call in calls:
                if self._is_record_full(conversation):
                    break
                self.input.append(await _run_call(conversation, call))
            stop_reason = stop_reason or ("max_calls" if self._is_record_full(conversation) else None)
            conversation.items += self.input
            if self.input:
                history.add({"type": "results", "items": self.input})
            if stop_reason is not None:
                conversation.stop(stop_reason)
            if stop_reason or not calls or (conversation.runner is not None and conversation.runner.ended):
                return
            if conversation.out_of_steps:
                conversation.stop("max_steps")
                return
            self.step_reward = conversation.step_rewards.pop_unreported()

    def _is_record_full(self, conversation: Conversation) -> bool:
        limit = self._episode.pool.limits.max_record_bytes
        return conversation.recorded_bytes > limit and conversation.turn_bytes > min(limit, _FINAL_TURN_MAX_BYTES)

    async def _wait_for_caller(self) -> tuple[list[Item], Stop]:
        episode = self._episode
        self._submission = asyncio.get_running_loop().create_future()
        episode.pool.idle_deadlines.start(episode)
        episode.changed.fire()
        try:
            return await self._submission
        except asyncio.CancelledError:
            self._is_turn_interrupted = True
            raise
        finally:
            episode.pool.idle_deadlines.stop(episode)
            self._submission = None


async def _run_call(conversation: Conversation, call: Item) -> Item:
    """Run `call` and return its output item. Bytes that only the transcript holds count toward the record too."""
    previous_size = conversation.recorded_bytes
    output = (await conversation.call(call["name"], call["arguments"])).content
    recorded = conversation.recorded_bytes - previous_size
    if isinstance(output, str):  # images are always in the record
        conversation.count_bytes(max(len(call["arguments"]) + len(output) - recorded, 0))
    return function_output(call["call_id"], output)


def get_size_without_arguments(output: list[Item], calls: list[Item]) -> int:
    call_ids = set(map(id, calls))
    return len(encode([{**item, "arguments": ""} if id(item) in call_ids else item for item in output]))
