"""A client for any OpenAI-compatible endpoint. It takes and returns Responses items with either API."""

import copy
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gym_host.models.chat import Input, to_items
from gym_host.models.chat_api import to_chat_request
from gym_host.models.endpoint import ModelEndpoint, ResponseCheck
from gym_host.models.errors import UNKNOWN_REJECTION, Diagnosis, ModelError
from gym_host.models.items import (
    Item,
    build_response_object,
    extract_text,
    get_incomplete_reason,
    get_last_message,
    get_last_text,
    message,
)
from gym_host.models.settings import API_ROUTES, ModelSettings, is_openai_url
from gym_host.models.thinking import get_last_answer
from gym_host.models.type_names import normalize_tool_types
from gym_host.models.usage_context import get_current_usage, is_simulating, simulating
from gym_host.serialization import is_object

_EMPTY_REPLY_PLACEHOLDER = "(no reply)"
_OLLAMA_FINGERPRINT = "fp_ollama"


class ModelClient:
    """Calls one model. Its failures are `EpisodeError`s: an outage is retryable, a refusal is terminal."""

    _role: str | None = None
    _is_agent_model = False

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        # OpenAI's newer models reject max_tokens, and some other servers support only that field.
        default_field = "max_completion_tokens" if is_openai_url(settings.url) else "max_tokens"
        self._token_limit_field = settings.token_limit_field or default_field
        self._endpoint = ModelEndpoint(settings, self._token_limit_field)
        self._responses_client: ModelClient | None = None
        self._checks_truncation = settings.api == "chat"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._endpoint.close()
        if self._responses_client is not None:
            await self._responses_client.__aexit__()

    async def create(self, input: Input, *, tools: Sequence[Item] = (), **parameters: Any) -> Item:
        """Call the model once and return a Responses object. `parameters` are those of the Responses API."""
        return await self._call(input, tools, parameters, None)

    async def text(self, input: Input, **parameters: Any) -> str:
        """Return the model's message as text. Raises `EpisodeError` if it was filtered, or truncated to nothing."""
        return get_last_text((await self._call(input, parameters.pop("tools", ()), parameters, _check_text))["output"])

    async def simulate(self, input: Input, **parameters: Any) -> str:
        """Return a simulated user's or tool's reply, without thinking. An empty or truncated one is an outage.

        The rollout records it, and a replay plays it back. Parameters that are `None` are not sent.
        """
        non_null = {key: value for key, value in parameters.items() if value is not None}
        with simulating():
            return get_last_answer(
                (await self._call(input, non_null.pop("tools", ()), non_null, _check_reply))["output"]
            )

    async def get_context_length(self) -> int | None:
        """Return the model's context length in tokens, if the server's `/models` reports it."""
        return await self._endpoint.get_context_length()

    async def _call(self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None) -> Item:
        if not is_simulating.get() or (usage := get_current_usage()) is None:
            return await self._send(input, tools, parameters, check)
        if usage.playback is not None and (recorded := usage.playback.simulator_outputs) is not None:
            if not recorded:
                reason = "the simulated user or tool is asked for more replies than were recorded"
                raise usage.playback.build_divergence_error(reason)
            response = build_response_object(recorded.popleft(), list(tools), {})
        else:
            response = await self._send(input, tools, parameters, check)
        usage.simulator_outputs.append(copy.deepcopy(response["output"]))
        return response

    async def _send(self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None) -> Item:
        response = await self._send_logged(input, tools, parameters, check)
        if response.get("system_fingerprint") == _OLLAMA_FINGERPRINT and self._checks_truncation:
            await self._check_ollama_context(input, tools, parameters)
        return response

    async def _send_logged(
        self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None
    ) -> Item:
        """Use the episode's `ReplyLog`. The transcript and `simulator_outputs` hold the replies that it omits."""
        usage, retain = get_current_usage(), not (self._is_agent_model or is_simulating.get())
        if usage is None or not (retain or (usage.reply_log and usage.reply_log.on_response)):
            return await self._send_with_repair(input, tools, parameters, check)
        send = functools.partial(self._send_with_repair, input, tools, parameters, check)
        items = None if self._is_agent_model else to_items(input, "user")
        return await usage.get_reply_log().get_response(items, send, check, role=self._role, retain=retain)

    async def _check_ollama_context(self, input: Input, tools: Sequence[Item], parameters: Item) -> None:
        """Detect an overflow: Ollama's Chat API silently drops excess messages, but its Responses API rejects them."""
        if self._responses_client is None:
            changes = {"api": "responses", "url": str(self.settings.url).replace(API_ROUTES["chat"], ""), "retries": 0}
            self._responses_client = ModelClient(self.settings.model_copy(update=changes))
        prompt_parameters = {name: value for name, value in parameters.items() if name in ("instructions", "reasoning")}
        try:
            await self._responses_client._send(input, tools, {**prompt_parameters, "max_output_tokens": 1}, None)
        except ModelError as error:
            if error.kind == "context_length_exceeded":
                raise
            if error.diagnosis.may_be_other_api:  # a gateway relays Ollama's fingerprint, and has no Responses API
                self._checks_truncation = False

    async def _send_with_repair(
        self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None
    ) -> Item:
        try:
            return await self._endpoint.call(
                self._build_request(input, tools, parameters), check, self._build_headers()
            )
        except ModelError as error:
            # Some servers reject a history with an empty assistant message, so retry with a placeholder.
            items = to_items(input, "user")
            if not (error.diagnosis == UNKNOWN_REJECTION and any(map(_is_empty_reply, items))):
                raise
        items = [message("assistant", _EMPTY_REPLY_PLACEHOLDER) if _is_empty_reply(item) else item for item in items]
        return await self._endpoint.call(self._build_request(items, tools, parameters), check, self._build_headers())

    def _build_headers(self) -> Mapping[str, str]:
        """Return the headers to add to the current call."""
        return {}

    def _build_request(self, input: Input, tools: Sequence[Item], parameters: Item) -> Item:
        settings = self.settings
        request = {**parameters, "input": to_items(input, "user")}
        for item in request["input"]:
            if item.get("type") == "function_call":
                _repair_call(item, tools)
            elif settings.api == "responses":
                item.pop("chat_content", None)
        if settings.model:
            request["model"] = settings.model
        if tools:
            request["tools"] = [normalize_tool_types(tool) for tool in tools]
        else:
            request.pop("tool_choice", None)
            request.pop("parallel_tool_calls", None)
        if settings.api == "responses":
            return request
        return to_chat_request(request, token_limit_field=self._token_limit_field)


def _repair_call(call: Item, tools: Sequence[Item]) -> None:
    """Repair `call` in place, since servers reject a malformed one. Its output already reports the error."""
    if not is_object(call["arguments"]):
        call["arguments"] = "{}"
    name = call["name"]
    if all(tool.get("name") != name for tool in tools):
        call["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "_"


def _is_empty_reply(item: Item) -> bool:
    return item.get("role") == "assistant" and not extract_text(item.get("content")).strip()


def _check_text(response: Item) -> None:
    reason = get_incomplete_reason(response)
    if reason is None and _is_refusal(get_last_message(response["output"]) or {}):
        reason = "content_filter"
    if reason is not None and not (reason == "max_output_tokens" and get_last_answer(response["output"])):
        raise ModelError(f"the model gave no answer: {reason}", Diagnosis(reason, reason != "max_output_tokens"))


def _check_reply(response: Item) -> None:
    if get_incomplete_reason(response) == "max_output_tokens":
        raise ValueError("the simulator's reply was cut off; raise its token limit")
    _check_text(response)
    if not get_last_answer(response["output"]).strip():
        raise ValueError("the simulator's model gave an empty reply")


def _is_refusal(reply: Item) -> bool:
    parts = reply.get("chat_content") or reply.get("content") or ()
    return not extract_text(parts) and any(part.get("refusal") for part in (reply, *parts))
