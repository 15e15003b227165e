"""Grading for `AsyncGRPOTrainer`, which never passes a rollout's environment and its answer to the same function.

It calls an environment's `get_reward()` with no arguments and resets it for another rollout. Later it gives the reward
functions a group's messages, without the environments. So `get_reward()` marks the episode as pending, and the
reward function matches it by its row, prompt and calls. Episodes that are equal in those are interchangeable.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gym_host.errors import ConfigurationError
from gym_host.models.items import Item, extract_text
from gym_host_trl.rollout import Rollout, ToolAttempt
from gym_host_trl.source import EpisodeSource

_CallKey = tuple[str, str, str]
"""The name, the arguments' values and the output."""


class PendingRollout:
    """A rollout that TRL has finished, and whose episode still waits for the answer."""

    def __init__(self, attempt: ToolAttempt, prompt: str, calls: list[_CallKey]) -> None:
        self.attempt = attempt
        self.match_key = (prompt, calls)


class AsyncRollout(Rollout):
    def __init__(self, source: EpisodeSource, tools: list[Item], ungraded: list[PendingRollout]) -> None:
        super().__init__(source, tools)
        self._ungraded = ungraded
        self._prompt = ""
        self._calls: list[_CallKey] = []
        self._is_pending = False

    def reset(self, /, **row: Any) -> str | None:
        if self._is_pending:
            self._attempt, self._is_pending = ToolAttempt(self._source, {}), False
        prompt_suffix = super().reset(**row)
        self._prompt, self._calls = _join_text(row.get("prompt") or []) + (prompt_suffix or ""), []
        return prompt_suffix

    async def _call(self, name: str, arguments: dict[str, Any]) -> str | list[Item]:
        try:
            output = await super()._call(name, arguments)
        except Exception as error:
            output = str({"error": str(error)})  # as TRL would show it
        self._calls.append(_build_call_key(name, arguments, str(output)))
        return output

    async def get_reward(self) -> None:
        # A `GRPOTrainer` calls this too, but has its episodes graded by `episode_reward`.
        self._ungraded[:] = [pending for pending in self._ungraded if not pending.attempt.is_finished]
        self._ungraded.append(PendingRollout(self._attempt, self._prompt, self._calls))
        self._is_pending = True


def pop_matching_attempt(
    ungraded: list[PendingRollout],
    tools: list[Item],
    prompt: Sequence[Item],
    completion: Sequence[Item],
    row: Mapping[str, Any],
) -> ToolAttempt:
    """Remove from `ungraded` and return the attempt that matches `prompt`, `completion` and `row`."""
    names = [tool["name"] for tool in tools]
    requested_calls = [call["function"] for message in completion for call in message.get("tool_calls") or ()]
    outputs = [message["content"] for message in completion if message["role"] == "tool"]
    calls = [
        _build_call_key(call["name"], call.get("arguments", {}), output)
        for call, output in zip(requested_calls, outputs, strict=False)  # the last message's calls may not have run
        if call["name"] in names and isinstance(call.get("arguments", {}), dict)  # TRL rejects the others itself
    ]
    match_key = (_join_text(prompt), calls)
    for pending in ungraded:
        attempt_row = pending.attempt.row
        if pending.match_key == match_key and all(
            repr(attempt_row[key]) == repr(row[key]) for key in attempt_row.keys() & row.keys()
        ):
            ungraded.remove(pending)
            return pending.attempt
    raise ConfigurationError(
        "group_reward found no episode for a rollout; it needs an AsyncGRPOTrainer with this factory as its only "
        "environment_factory. GRPOTrainer takes episode_reward."
    )


def _build_call_key(name: str, arguments: dict[str, Any], output: str) -> _CallKey:
    return name, repr(list(arguments.values())), output  # keys may have been renamed, and NaN equals nothing


def _join_text(prompt: Sequence[Item]) -> str:
    return "\n".join(extract_text(message.get("content")) for message in prompt)
