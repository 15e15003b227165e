"""The agent loop: verl samples the tokens, and the host runs the tools and grades."""

import asyncio
import copy
import logging
import re
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput
from verl.experimental.agent_loop.tool_parser import ToolParser

from gym_host_verl.client import EpisodeFailedError, HostClient, Json
from gym_host_verl.messages import append_items, has_only_text, to_chat_tools, to_parser_schema

log = logging.getLogger(__name__)

RETRY_DELAY_SECONDS = 2.0
_THINKING = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_PROMPT_SUFFIX_TOKENS = 16


@dataclass
class _Sequence:
    """A prompt and its continuation. It ends with a sampled token, so context is merged only if a call follows."""

    token_ids: list[int]
    mask: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    message_count: int = 0
    """How many of the conversation's messages `token_ids` contains."""


@dataclass
class _Rollout:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """verl's load balancer keeps the requests with this id on one replica."""
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    sequences: list[_Sequence] = field(default_factory=list)
    is_sequence_open: bool = False
    step_rewards: list[float] = field(default_factory=list)
    """One per model call."""
    global_steps: list[int] = field(default_factory=list)
    metrics: Any = field(default_factory=AgentLoopMetrics)


class GymHostAgentLoop(AgentLoopBase):
    """Plays the task that a row's `extra_info` names, on the host at `url`."""

    merges_context_messages = True

    def __init__(self, *args: Any, url: str, retries: int = 3, step_reward_weight: float = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.config.trainer.get("use_v1", True):
            raise ValueError(
                "gym-host-verl requires trainer.use_v1=true: the older trainer cannot omit a failed episode."
            )
        for option in ("enable_rollout_routing_replay", "topk_log_probs"):
            if getattr(self.rollout_config, option):
                raise ValueError(f"gym-host-verl does not support rollout.{option}: its outputs lack that data.")
        self._url, self._retries, self._step_reward_weight = url, retries, step_reward_weight
        self._parser = ToolParser.get_tool_parser(self.rollout_config.multi_turn.format, self.tokenizer)

    async def run(self, sampling_params: Json, **row: Any) -> list[Any]:
        """Return one `AgentLoopOutput` per token sequence, or none for a masked episode. A failed episode raises."""
        task = {key: row.get("extra_info", {}).get(key) for key in ("environment", "task_id")}
        if task["task_id"] is None:
            raise ValueError("the row has no extra_info.task_id: write the dataset with `python -m gym_host_verl`.")
        retry_count = 0
        async with HostClient(self._url) as client:
            while True:
                try:
                    return await self._play_episode(client, task, sampling_params)
                except EpisodeFailedError as error:
                    if not error.is_retryable or retry_count >= self._retries:
                        raise
                    log.warning("Retrying task %s: %s", task["task_id"], error)
                await asyncio.sleep(RETRY_DELAY_SECONDS * 2**retry_count)
                retry_count += 1

    async def _play_episode(self, client: HostClient, task: Json, sampling_params: Json) -> list[Any]:
        state = await client.request("POST", "/v1/episodes", task)
        path, rollout = f"/v1/episodes/{state['id']}", _Rollout()
        instructions = state.get("sampling", {}).get("instructions")
        step_reward = state.get("step_reward", 0)
        try:
            if not has_only_text(state.get("input", [])):
                raise ValueError(f"task {task['task_id']} has an image or a file, but gym-host-verl renders only text.")
            while state["status"] == "waiting":
                _add_input(rollout, state, instructions)
                turn = await self._sample_turn(rollout, sampling_params)
                start_time = time.perf_counter()
                state = await client.request("POST", f"{path}/turns", turn)
                rollout.metrics.tool_calls += time.perf_counter() - start_time
                step_reward += state.get("step_reward", 0)
                if rollout.step_rewards:
                    rollout.step_rewards[-1] += step_reward
                    step_reward = 0
        finally:
            if state["status"] == "waiting":
                with suppress(EpisodeFailedError):
                    await client.request("DELETE", path)
        if failure := state.get("failure"):
            reason = f"{failure.get('failure_kind')} ({failure['cause']}): {failure['failure_reason']}"
            raise EpisodeFailedError(reason, is_retryable=not failure["terminal"] and failure["cause"] != "operator")
        return [] if state["result"]["mask_sample"] else self._build_outputs(rollout, state["result"])

    async def _sample_turn(self, rollout: _Rollout, sampling_params: Json) -> Json:
        """Call the model, unless a limit has been reached. Return the body to submit to the host."""
        config = self.rollout_config
        if (max_steps := config.multi_turn.max_assistant_turns) and len(rollout.step_rewards) >= max_steps:
            return {"output": [], "stop": "max_steps"}
        if (sequence := await self._build_prompt(rollout, sampling_params)) is None:
            return {"output": [], "stop": "context_length_exceeded"}
        max_tokens, limit_reason = config.response_length - len(sequence.mask), "max_output_tokens"
        if config.max_model_len and config.max_model_len - len(sequence.token_ids) < max_tokens:
            max_tokens, limit_reason = config.max_model_len - len(sequence.token_ids), "context_length_exceeded"
        if max_tokens <= 0:
            return {"output": [], "stop": limit_reason}

        output = await self._generate(rollout, sequence.token_ids, {**sampling_params, "max_tokens": max_tokens})
        merged, mask, logprobs = await self.ct_merge_assistant_token(
            sequence.token_ids, output.token_ids, sequence.mask, sequence.logprobs, output.log_probs or None
        )
        items, is_malformed = await self._parse_output(sequence.token_ids, output.token_ids, rollout.tools)
        append_items(rollout.messages, items)
        if rollout.is_sequence_open:
            rollout.sequences.pop()
        rollout.sequences.append(_Sequence(merged.token_ids, mask, logprobs, len(rollout.messages)))
        rollout.is_sequence_open = True
        rollout.step_rewards.append(0.0)
        if output.stop_reason == "length":
            # With the default max_model_len, only the server knows the context's length.
            stop = limit_reason if len(output.token_ids) >= max_tokens else "context_length_exceeded"
            return {"output": items, "stop": stop}
        return {"output": items, "stop": is_malformed and "malformed_function_call"}

    async def _build_prompt(self, rollout: _Rollout, sampling_params: Json) -> _Sequence | None:
        """Return the sequence to continue, or `None` if a later sequence's prompt exceeds `prompt_length`."""
        messages, tools = rollout.messages, rollout.tools or None
        if rollout.is_sequence_open:
            last = rollout.sequences[-1]
            merged, mask, logprobs = await self.ct_merge_context_msg(
                messages[: last.message_count], messages, last.token_ids, last.mask, last.logprobs, tools=tools
            )
            return _Sequence(merged.token_ids, mask, logprobs)
        # `ct_build_initial_tokens` would truncate a long prompt or raise, and the episode would get no grade.
        token_ids = await asyncio.to_thread(self.continuous_token_builder.build_initial_tokens, messages, tools=tools)
        if len(token_ids) <= (limit := self.rollout_config.prompt_length):
            return _Sequence(token_ids, logprobs=[] if sampling_params.get("logprobs") else None)
        if not rollout.sequences:
            raise ValueError(f"the task's prompt has {len(token_ids)} tokens, but data.max_prompt_length is {limit}.")
        return None

    async def _generate(self, rollout: _Rollout, prompt_ids: list[int], sampling_params: Json) -> Any:
        if stop_token_ids := self._parser.stop_token_ids:
            sampling_params["stop_token_ids"] = [*(sampling_params.get("stop_token_ids") or []), *stop_token_ids]
        start_time = time.perf_counter()
        output = await self.server_manager.generate(
            request_id=rollout.id, prompt_ids=prompt_ids, sampling_params=sampling_params
        )
        rollout.metrics.generate_sequences += time.perf_counter() - start_time
        if output.stop_reason in ("abort", "aborted") or not output.token_ids:
            raise EpisodeFailedError("the model server aborted a generation or returned no tokens", is_retryable=True)
        versions = (output.extra_fields.get(key) for key in ("min_global_steps", "max_global_steps"))
        rollout.global_steps += [version for version in versions if version is not None]
        return output

    async def _parse_output(
        self, prompt_ids: list[int], token_ids: list[int], tools: list[Json]
    ) -> tuple[list[Json], bool]:
        """Return the message's Responses items, and whether it has a call that the parser dropped."""
        text, calls, is_malformed = self.tokenizer.decode(token_ids), [], False
        # Without the tag that the template has opened, the host would grade truncated thinking as the answer.
        is_thinking = self.tokenizer.decode(prompt_ids[-_PROMPT_SUFFIX_TOKENS:]).rstrip().endswith("<think>")
        prefix, answer_ids = "<think>\n" if is_thinking else "", token_ids
        if thinking := _THINKING.match(prefix + text):  # verl's parsers would also return the calls drafted in it
            prefix, text = thinking[0], thinking.string[thinking.end() :]
            answer_ids = self.tokenizer.encode(text, add_special_tokens=False)
        if tools:
            start_token = getattr(self._parser, "tool_call_start_token", None)
            call_count = text.count(start_token) if start_token else 0
            text, calls = await self._parser.extract_tool_calls(answer_ids, [to_parser_schema(tool) for tool in tools])
            is_malformed = len(calls) < call_count
        if not self.tokenizer.decode(token_ids[-1:], skip_special_tokens=True):
            text = text.removesuffix(self.tokenizer.decode(token_ids[-1:]))
        items = [{"type": "message", "role": "assistant", "content": prefix + text}]
        for call in calls:
            call_id = call.tool_call_id or uuid.uuid4().hex[:9]
            items.append({"type": "function_call", "call_id": call_id, "name": call.name, "arguments": call.arguments})
        return items, is_malformed

    def _build_outputs(self, rollout: _Rollout, result: Json) -> list[Any]:
        step_reward = sum(rollout.step_rewards)
        scores = {f"grade/{name}": float(value) for name, value in result.items() if isinstance(value, int | float)}
        del scores["grade/mask_sample"]
        extra_fields = {
            "reward_extra_info": {**scores, "step_reward": step_reward, "stop_reason": result["stop_reason"]},
            "turn_scores": rollout.step_rewards,
            "tool_rewards": [],
            "min_global_steps": min(rollout.global_steps, default=None),
            "max_global_steps": max(rollout.global_steps, default=None),
        }
        return [
            AgentLoopOutput(
                prompt_ids=sequence.token_ids[: -len(sequence.mask)],
                response_ids=sequence.token_ids[-len(sequence.mask) :],
                response_mask=sequence.mask,
                response_logprobs=sequence.logprobs,
                reward_score=result["reward"] + self._step_reward_weight * step_reward,
                num_turns=2 * len(rollout.step_rewards),
                metrics=rollout.metrics,
                extra_fields=copy.deepcopy(extra_fields),
            )
            for sequence in rollout.sequences
        ]


def _add_input(rollout: _Rollout, state: Json, instructions: str | None) -> None:
    """Add the state's input. Close the open sequence if the new context cannot be appended to it."""
    if state.get("new_conversation") or not rollout.messages:
        rollout.messages = [{"role": "system", "content": instructions}] if instructions else []
        rollout.is_sequence_open = False
    if "tools" in state and (tools := to_chat_tools(state["tools"])) != rollout.tools:
        rollout.tools, rollout.is_sequence_open = tools, False
    append_items(rollout.messages, state["input"])
    if rollout.messages and rollout.messages[-1]["role"] == "assistant":
        rollout.is_sequence_open = False
