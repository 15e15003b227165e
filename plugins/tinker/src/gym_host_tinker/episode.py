"""Plays one episode with a token-level policy."""

import asyncio
import uuid
import warnings
from typing import Any, Literal

import tinker
from tinker_cookbook.completers import TokenCompleter, TokensWithLogprobs
from tinker_cookbook.renderers import Message, Renderer, ToolCall, ToolSpec, get_text_content
from tinker_cookbook.rl.types import STOP_METRIC_PREFIX, Trajectory, Transition

import gym_host as gh

type ChatMessage = dict[str, Any]
type Stop = Literal[False, "context_length_exceeded", "max_output_tokens", "malformed_function_call"]

_PROMPT_SUFFIX_TOKENS = 16


async def play_episode(
    episode: gh.OpenEpisode, policy: TokenCompleter, renderer: Renderer, context_length: int, step_reward_weight: float
) -> tuple[Trajectory, gh.Result] | gh.Failure:
    """Return one transition per model call. The host grades the episode however the model stops."""
    state, step_reward = episode.state, episode.state.step_reward
    if not all(_is_text(part) for message in state.messages for part in _get_parts(message)):
        raise gh.ConfigurationError("the task's input has an image or a file, but gym-host-tinker renders only text.")
    history: list[Message] = []
    transitions: list[Transition] = []
    while state.status == "waiting":
        if state.new_conversation:
            history = []
        for chat_message in state.messages:
            history.append(_from_chat(chat_message, history))
        prompt = await asyncio.to_thread(renderer.build_generation_prompt, _add_prefix(history, episode, renderer))
        if (max_tokens := context_length - prompt.length) <= 0:
            state = await episode.turn(stop="context_length_exceeded")
        else:
            action = await policy(prompt, renderer.get_stop_sequences(), max_tokens=max_tokens)
            message, stop = _parse_action(action, renderer, max_tokens)
            if "tool_calls" not in message and _has_open_thinking(prompt, action, renderer):
                message["content"] = [{"type": "thinking", "thinking": get_text_content(message)}]
            history.append(message)
            transitions.append(Transition(prompt, action, reward=0.0, episode_done=False, metrics={"step_reward": 0.0}))
            state = await episode.turn(_to_chat(message), stop=stop)
        step_reward += state.step_reward
        if transitions:
            transitions[-1].metrics["step_reward"] += step_reward
            transitions[-1].reward += step_reward * step_reward_weight
            step_reward = 0.0
    if state.result is None:
        assert state.failure is not None
        return state.failure
    empty = tinker.ModelInput.empty()
    if not transitions:  # The trainer expects one, and makes no datum from an empty one.
        transitions.append(Transition(empty, TokensWithLogprobs([], []), step_reward * step_reward_weight, True))
    transitions[-1].episode_done = True
    transitions[-1].metrics[STOP_METRIC_PREFIX + state.result.stop_reason] = 1.0
    return Trajectory(transitions, empty, state.result.stop_reason), state.result


def _parse_action(action: TokensWithLogprobs, renderer: Renderer, max_tokens: int) -> tuple[Message, Stop]:
    message, termination = renderer.parse_response(action.tokens)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [ToolCall(id=call.id or uuid.uuid4().hex[:9], function=call.function) for call in calls]
    if action.stop_reason == "length":
        return message, "context_length_exceeded" if len(action.tokens) >= max_tokens else "max_output_tokens"
    if message.get("unparsed_tool_calls") or not termination.is_clean:
        return message, "malformed_function_call"
    return message, False


def _has_open_thinking(prompt: tinker.ModelInput, action: TokensWithLogprobs, renderer: Renderer) -> bool:
    """Return whether `prompt` opens a `<think>` that `action` does not close. Renderers parse that as the answer."""
    prompt_suffix = str(renderer.tokenizer.decode(prompt.to_ints()[-_PROMPT_SUFFIX_TOKENS:]))
    return prompt_suffix.rstrip().endswith("<think>") and "</think>" not in renderer.tokenizer.decode(action.tokens)


def _add_prefix(history: list[Message], episode: gh.OpenEpisode, renderer: Renderer) -> list[Message]:
    """Return `history` after the system prompt and the current tools."""
    system_texts = [text] if (text := episode.sampling.get("instructions")) else []
    while history and history[0]["role"] == "system":
        system_texts.append(get_text_content(history[0]))
        history = history[1:]
    system_prompt = "\n\n".join(system_texts)
    tools = [
        ToolSpec(name=tool["name"], description=tool.get("description") or "", parameters=tool.get("parameters") or {})
        for tool in episode.tools
        if tool["type"] == "function"
    ]
    if tools:
        return renderer.create_conversation_prefix_with_tools(tools, system_prompt) + history
    return [Message(role="system", content=system_prompt), *history] if system_prompt else history


def _from_chat(chat_message: ChatMessage, history: list[Message]) -> Message:
    parts = _get_parts(chat_message)
    if not all(map(_is_text, parts)):
        warnings.warn("gym-host-tinker renders only text, so the model does not see images or files.", stacklevel=1)
    message = Message(
        role="system" if chat_message["role"] == "developer" else chat_message["role"],
        content="\n".join(part["text"] if _is_text(part) else "[not shown]" for part in parts),
    )
    if calls := chat_message.get("tool_calls"):
        message["tool_calls"] = [ToolCall(id=call["id"], function=call["function"]) for call in calls]
    if call_id := chat_message.get("tool_call_id"):
        earlier_calls = (call for earlier in reversed(history) for call in earlier.get("tool_calls", ()))
        message["tool_call_id"] = call_id
        message["name"] = next((call.function.name for call in earlier_calls if call.id == call_id), "")
    return message


def _to_chat(message: Message) -> ChatMessage:
    chat_message: ChatMessage = {"role": "assistant", "content": get_text_content(message)}
    parts = [] if isinstance(message["content"], str) else message["content"]
    if reasoning := "".join(part["thinking"] for part in parts if part["type"] == "thinking"):
        chat_message["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        chat_message["tool_calls"] = [call.model_dump() for call in calls]
    return chat_message


def _get_parts(chat_message: ChatMessage) -> list[dict[str, Any]]:
    content = chat_message["content"]
    return content if isinstance(content, list) else [{"text": content or ""}]


def _is_text(part: dict[str, Any]) -> bool:
    return "text" in part
