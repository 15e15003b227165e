"""One episode as one growing sequence of token ids."""

import json
from typing import Any

from gym_host.failures import Stop
from gym_host.models.items import Item
from gym_host_trl.attempt import Attempt
from gym_host_trl.chat_tokens import ChatTokens
from gym_host_trl.sampler import Sample, Sampler
from gym_host_trl.source import EpisodeSource


class TokenAttempt(Attempt):
    """The sequence is the prompt, followed by alternating sampled tokens and environment tokens."""

    def __init__(self, source: EpisodeSource, row: dict[str, Any], sampler: Sampler, chat: ChatTokens) -> None:
        super().__init__(source, row)
        self._sampler = sampler
        self._chat = chat
        self._initial_messages: list[Item] = []
        self._tools: list[Item] = []
        self._added_tools: list[Item] = []
        self._tool_round_count = 0
        self._message_start = 0
        self.prompt: list[int] = []
        self.completion: list[int] = []
        self.logprobs: list[float | None] = []
        self.mask: list[int] = []
        self.messages: list[Item] = []
        """The conversation after the initial messages."""

    @property
    def remaining_context(self) -> int:
        return self._sampler.context_length - len(self.prompt) - len(self.completion)

    @property
    def remaining_tokens(self) -> int:
        """The number of tokens that the current message may still have."""
        sampler, length = self._sampler, len(self.completion)
        message_remaining = sampler.message_limit - (length - self._message_start)
        return min(self.remaining_context, sampler.completion_limit - length, message_remaining)

    async def start(self) -> None:
        if (episode := await self.open()) is None or not self.is_waiting:
            return
        self._initial_messages, self._tools = episode.messages, episode.chat_tools
        prompt = self._chat.encode_prompt(self._initial_messages, self._tools)
        if len(prompt) < self._sampler.context_length:
            self.prompt = prompt
        else:
            self.source.warn_once("A task's prompt fills the model's context, so it is graded with no answer.")
            await self._stop("context_length_exceeded", [])

    async def add_sample(self, sample: Sample, max_tokens: int) -> None:
        """Append `sample`, generated with a limit of `max_tokens`, and submit the message if it is complete."""
        ids, logprobs = sample[0][: self.remaining_tokens], sample[1][: self.remaining_tokens]
        self._append(ids, logprobs, sampled=True)
        stopped_early = len(ids) == len(sample[0]) < max_tokens  # as at one of vLLM's stop strings
        if stopped_early or ids[-1] in self._sampler.stop_ids:
            await self._submit_message()
        elif not self.remaining_tokens:
            message = {"role": "assistant", "content": self._parse_message()[0]["content"]}
            await self._stop(self._get_limit_stop_reason(0), [message])

    def _parse_message(self) -> tuple[Item, bool]:
        """Return the current message, and whether it is well formed."""
        before, ids = self.completion[: self._message_start], self.completion[self._message_start :]
        message = self._chat.parse_message(ids, self.prompt + before, self._tools + self._added_tools)
        return (message, True) if message else ({"role": "assistant", "content": self._chat.decode_text(ids)}, False)

    async def _submit_message(self) -> None:
        message, is_well_formed = self._parse_message()
        calls = message.get("tool_calls", [])
        self._tool_round_count += bool(calls)
        if not is_well_formed or self._tool_round_count > self._sampler.max_tool_rounds:
            await self._stop("max_steps" if is_well_formed else "malformed_function_call", [message])
            return
        self.messages.append(message)
        new_messages = await self.submit_turn(message)
        if not self.is_waiting:
            return
        new_messages = self._announce_new_tools(new_messages)
        names = {call["id"]: call["function"]["name"] for call in calls}
        new_messages = [
            {**item, "name": names.get(item["tool_call_id"], "")} if item["role"] == "tool" else item
            for item in new_messages
        ]
        ids = self._chat.encode_continuation(
            self._initial_messages, self._tools, (self.prompt + self.completion)[-1], new_messages
        )
        if len(ids) >= min(self.remaining_context, self._sampler.completion_limit - len(self.completion)):
            await self._stop(self._get_limit_stop_reason(len(ids)), [])
            return
        self.messages += new_messages
        self._append(ids, [0.0] * len(ids), sampled=False)
        self._message_start = len(self.completion)

    def _announce_new_tools(self, messages: list[Item]) -> list[Item]:
        """Return `messages` with the definitions of the tools that this turn adds, since the prompt cannot change."""
        assert self.episode is not None
        known_tools = self._tools + self._added_tools
        if not (new_tools := [tool for tool in self.episode.chat_tools if tool not in known_tools]):
            return messages
        self._chat.require_tool_parser()
        self._added_tools += new_tools
        definitions = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in new_tools)
        notice = f"You can now also call these tools:\n{definitions}"
        match messages:
            case [*earlier, {"role": "user", "content": str(text)}]:  # some templates reject two user messages in a row
                return [*earlier, {"role": "user", "content": f"{text}\n\n{notice}"}]
        return [*messages, {"role": "user", "content": notice}]

    def _get_limit_stop_reason(self, token_count: int) -> Stop:
        return "context_length_exceeded" if token_count >= self.remaining_context else "max_output_tokens"

    def _append(self, ids: list[int], logprobs: list[float | None], *, sampled: bool) -> None:
        self.completion += ids
        self.logprobs += logprobs
        self.mask += [int(sampled)] * len(ids)

    async def _stop(self, reason: Stop, output: list[Item]) -> None:
        """Stop the agent with `reason`, so that the episode is graded. Tool calls in `output` are not run."""
        self.messages += output
        await self.submit_turn(output, stop=reason)
