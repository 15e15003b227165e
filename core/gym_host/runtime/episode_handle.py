"""The states and turns of an episode that its caller drives."""

import json
from time import monotonic
from typing import Any

from gym_host.concurrency.waiting import IdempotencyCache, shorten_key
from gym_host.episodes.caller import CallerPlayer
from gym_host.episodes.cleanup import run_cleanups
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.large_json import STREAMING_MIN_BYTES, JsonDocument, LazyList, snapshot_items
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.errors import EpisodeError, HostError
from gym_host.failures import Stop
from gym_host.models.items import Item
from gym_host.serialization import encode
from gym_host.tools.records import serialize_record

_NO_STATE = JsonDocument(b"")


class EpisodeHandle:
    """States are `JsonDocument`s, so that a retained response is compact and immutable."""

    __slots__ = (
        "_failed_state",
        "_final_state",
        "_is_stepping",
        "_responses",
        "_uncleaned_episode",
        "episode",
        "id",
        "key",
        "size",
    )

    def __init__(self, id: str, episode: RunningEpisode | None, key: str | None) -> None:
        self.id = id
        self.key = key
        self.episode = episode
        """`None` once it has ended."""
        self.size = 0
        """The total size of the retained responses, in bytes."""
        self._responses: IdempotencyCache[JsonDocument] | None = None
        self._final_state = _NO_STATE
        self._failed_state: JsonDocument | None = None
        """The final state with the transcript, which the state of a failed episode omits."""
        self._is_stepping = False
        self._uncleaned_episode: RunningEpisode | None = None

    def store_outcome(self, outcome: Outcome) -> None:
        if outcome.failure is None:
            state: dict[str, Any] = {"id": self.id, "status": "finished", "result": outcome.result}
            conversation = self.episode and self.episode.conversation
            if conversation and (step_reward := conversation.step_rewards.pop_unreported()) is not None:
                state["step_reward"] = step_reward
            self._final_state = outcome.to_document(state)
        else:
            state = {"id": self.id, "status": "failed", "failure": {**outcome.failure, "cause": outcome.cause}}
            self._final_state = JsonDocument(encode(state))
            if outcome.partial:
                self._failed_state = outcome.to_document({**state, "transcript": outcome.partial})
                self.size += self._failed_state.size
        self.size += self._final_state.size
        if self.episode is not None and self.episode.cleanup_errors:
            self._uncleaned_episode = self.episode
        self.episode = None

    async def get_state(self, *, full: bool = True, with_history: bool = False) -> JsonDocument:
        """Return the state, once the episode waits for its caller or has ended.

        `with_history` adds the whole conversation, if there is more of it than `input`.
        """
        if self.episode is not None:
            await get_caller_player(self.episode).wait_until_ready()
        if self.episode is None:
            return self._final_state
        caller = get_caller_player(self.episode)
        items = caller.input
        state: dict[str, Any] = {
            "id": self.id,
            "status": "waiting",
            "input": items,
            **(get_opening_fields(self.episode) if full else {}),
        }
        if caller.step_reward is not None:
            state["step_reward"] = caller.step_reward
        if (conversation := self.episode.conversation) is not None and conversation.has_new_tools:
            state["tools"] = conversation.tools
        if get_caller_player(self.episode).is_new_conversation:
            state["new_conversation"] = True
        if with_history and conversation is not None and len(history := conversation.history) > len(items):
            state["history"] = history
        try:
            if sum(len(text) for item in items if type(text := item.get("output")) is str) < STREAMING_MIN_BYTES:
                return JsonDocument(encode(state))
            snapshot = snapshot_items(items)
            return JsonDocument({**json.loads(encode({**state, "input": []})), "input": snapshot}, snapshot.size)
        except ValueError as error:
            reason = f"the agent's input or tools are not JSON: {error}"
            self.episode.abort(EpisodeError(reason, kind="environment_error", terminal=True))
            return await self.get_state()

    def get_progress(self, known_revision: str | None = None) -> JsonDocument:
        """Return the transcript so far, without waiting. If the revision equals `known_revision`, only the status."""
        if (episode := self.episode) is None:
            return self._final_state if self._failed_state is None else self._failed_state
        conversation, runner = episode.conversation, episode.runner
        status = "waiting" if get_caller_player(episode).waiting and not (runner and runner.busy) else "working"
        revision = f"{len(conversation.items) if conversation else 0}.{len(runner.calls) if runner else 0}.{status}"
        head = {"id": self.id, "status": status, "revision": revision}
        if revision == known_revision or conversation is None:
            return JsonDocument(encode(head))
        fields = {
            **get_opening_fields(episode),
            "turn_seconds_left": _get_seconds_until(conversation.turn_deadline),
            "episode_seconds_left": _get_seconds_until(episode.started + episode.pool.limits.episode_timeout),
            "tool_ended": runner and runner.ended,
            "transcript": _build_partial_transcript(conversation),
        }
        return JsonDocument({**head, **fields}, conversation.recorded_bytes)

    async def turn(self, output: list[Item], stop: Stop, key: str | None) -> JsonDocument:
        """Submit one step's output. An episode that has ended returns its final state."""
        if key is None:
            return await self._run_step(output, stop)
        responses = self._responses = self._responses or IdempotencyCache()
        cache_key = shorten_key(key)
        response = await responses.get(cache_key, lambda: self._run_cached_step(output, stop, key))
        if response is self._final_state:  # every later turn returns it, with or without the key
            responses.forget(cache_key)
        return response

    async def end(self) -> JsonDocument:
        """End the episode ungraded. A repeated call retries the cleanups that failed."""
        if (episode := self.episode) is not None:
            episode.abort(EpisodeError("the caller ended the episode", kind="cancelled", terminal=True))
            await episode.wait()
        elif (episode := self._uncleaned_episode) is not None:
            errors = await run_cleanups(episode.cleanup, episode.pool.limits.cleanup_timeout, episode.label)
            if not errors:
                self._uncleaned_episode = None
        return self._final_state

    async def _run_cached_step(self, output: list[Item], stop: Stop, key: str) -> JsonDocument:
        response = await self._run_step(output, stop, key)
        if response is not self._final_state:
            self.size += response.size
            if self.episode is not None and self.episode.conversation is not None:
                self.episode.conversation.count_bytes(response.size)
        return response

    async def _run_step(self, output: list[Item], stop: Stop, key: str | None = None) -> JsonDocument:
        """`key` is the turn's idempotency key, for a subclass that stores the response."""
        if self._is_stepping:
            raise HostError(409, "The episode is still working on the previous turn; wait for its answer.")
        self._is_stepping = True
        try:
            if self.episode is not None:
                caller = get_caller_player(self.episode)
                await caller.wait_until_ready()
                if caller.waiting:
                    caller.submit(output, stop=stop)
            return await self.get_state(full=False)
        finally:
            self._is_stepping = False


def _get_seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else round(max(deadline - monotonic(), 0), 3)


def _build_partial_transcript(conversation: Conversation) -> dict[str, Any]:
    """Return the transcript so far in the layout of a result. `turns` excludes the current turn."""
    transcript = conversation.build_transcript()
    try:
        output = snapshot_items(transcript["response"]["output"])
    except ValueError:  # the same error is about to fail the episode
        return {}
    return {
        "responses_create_params": transcript["responses_create_params"],
        "response": {**transcript["response"], "output": output},
        "turns": transcript["turns"],
        "tool_calls": LazyList(conversation.runner.calls if conversation.runner else (), serialize_record),
    }


def get_caller_player(episode: RunningEpisode) -> CallerPlayer:
    player = episode.player
    if not isinstance(player, CallerPlayer):
        raise TypeError("this episode is not driven by its caller")
    return player


def get_opening_fields(episode: RunningEpisode) -> dict[str, Any]:
    """Return the fields of a waiting episode's state, other than `input`."""
    conversation = episode.conversation
    return {
        "environment": episode.environment.name,
        "task_id": episode.task_id.task_id,
        "tools": conversation.tools if conversation else [],
        "sampling": conversation.sampling if conversation else {},
        "tool_accesses": conversation.tool_accesses if conversation else [],
    }
