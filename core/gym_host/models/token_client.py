"""A model client that requests token ids and records them in the calling episode."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gym_host.models.chat import Input, to_chat, to_items
from gym_host.models.endpoint import ResponseCheck
from gym_host.models.errors import UNKNOWN_REJECTION, Diagnosis, ModelError, strip_echo
from gym_host.models.items import Item, extract_text
from gym_host.models.policy_client import PolicyClient, current_policy
from gym_host.models.settings import ModelSettings
from gym_host.models.token_ids import NEMO_FIELDS, Versions, pop_token_ids
from gym_host.models.token_log import TokenLog
from gym_host.models.usage_context import UsageContext, get_current_usage
from gym_host.serialization import compute_digest, decode

_TOKEN_ID_PARAMETERS = {"return_token_ids": True, "return_weight_versions": True, "logprobs": True}
_OMITTED_PARAMETERS = ("n", "include_reasoning", "echo")
"""With these parameters, a server omits ids, or its usage counts more than one completion."""
_TOKEN_ID_PARAMETER_NAME = re.compile(r"\b(return_token_ids|return_weight_versions|logprobs)\b")


class TokenClient(PolicyClient):
    """Moves token ids from responses to the episode's log. Missing or inexact ids are a fatal `ModelError`."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self._requests_ids = settings.api == "chat"
        """NeMo Gym's server returns ids by default, over either API, and rejects unknown fields."""

    async def _send(self, input: Input, tools: Sequence[Item], parameters: Item, check: ResponseCheck | None) -> Item:
        usage, items = _get_episode_usage(), to_items(input, "user")
        log = usage.token_log = usage.token_log or TokenLog()
        # vLLM returns no log-probabilities if top_logprobs is null.
        parameters = {
            key: value for key, value in parameters.items() if key not in _OMITTED_PARAMETERS and value is not None
        }
        prompt_context = [list(tools), parameters.get("instructions")]
        request_items, rejection = _attach_nemo_ids(items, prompt_context, log), None
        try:
            response = await super()._send(
                request_items, tools, parameters | _TOKEN_ID_PARAMETERS if self._requests_ids else parameters, check
            )
        except ModelError as error:
            if not (
                error.diagnosis == UNKNOWN_REJECTION
                and _TOKEN_ID_PARAMETER_NAME.search(strip_echo(rejection := error.reason))
            ):
                raise
            response = await super()._send(request_items, tools, parameters, check)
        try:
            ids = pop_token_ids(response, keep_logprobs=any(map(parameters.get, ("logprobs", "top_logprobs"))))
        except ValueError as error:
            raise self._build_missing_ids_error(rejection or f"the model's answer {error}") from None
        if ids is not None:
            versions = ids.versions or self._get_model_version(response)
            index = log.add(
                ids.prompt, ids.output, ids.logprobs, versions, usage.get_next_step and usage.get_next_step()
            )
            if ids.is_nemo:
                self._requests_ids = self._requests_ids and rejection is None
                log.by_conversation[_hash_conversation(items + response["output"], prompt_context)] = index
        return response

    def _get_model_version(self, response: Item) -> Versions:
        """Return the model's name as the version, for a server that reports no weight version."""
        policy = current_policy.get()
        name = response.get("model") or (policy and policy.model) or self.settings.model
        return [(str(name), 0)] if name else []

    def _build_missing_ids_error(self, reason: str) -> ModelError:
        requirement = (
            "vLLM, SGLang or NeMo's server" if self.settings.api == "chat" else "--model-api chat, or NeMo's server"
        )
        return ModelError(f"--token-ids needs {requirement}: {reason}", Diagnosis("model_token_ids"))


def _get_episode_usage() -> UsageContext:
    if (usage := get_current_usage()) is None:
        raise RuntimeError("token ids cannot be recorded outside an episode")
    return usage


def _attach_nemo_ids(items: list[Item], prompt_context: Any, log: TokenLog) -> list[Item]:
    """Attach the recorded ids to the last model output, which NeMo RL's server uses instead of the messages up to it.

    They are sent only to a server that returned ids in that format, and only if those messages are unchanged.
    """
    if not log.by_conversation:
        return items
    last_index = max((item_index for item_index, item in enumerate(items) if _is_model_output(item)), default=-1)
    index = log.by_conversation.get(_hash_conversation(items[: last_index + 1], prompt_context))
    if index is None or (prompt := log.get_prompt(index)) is None:
        return items
    ids = zip(NEMO_FIELDS, (prompt, log.calls[index]["output"], log.calls[index]["logprobs"]), strict=True)
    return [*items[:last_index], {**items[last_index], **dict(ids)}, *items[last_index + 1 :]]


def _is_model_output(item: Item) -> bool:
    return item.get("type") == "function_call" or item.get("role") == "assistant"


def _hash_conversation(items: list[Item], prompt_context: Any) -> str:
    """Hash the conversation's content, ignoring the item ids and whitespace that an agent program may change."""
    return compute_digest([prompt_context, *map(_normalize_message, to_chat(items))])


def _normalize_message(chat: Item) -> list[Any]:
    content, calls = chat["content"], [call["function"] for call in chat.get("tool_calls", ())]
    parts = content if isinstance(content, list) and chat["role"] != "assistant" else ()
    non_text_parts = [part for part in parts if not (isinstance(part, dict) and part.get("type") == "text")]
    return [
        chat["role"],
        extract_text(content).strip(),
        non_text_parts,
        [[call["name"], _parse_arguments(call)] for call in calls],
    ]


def _parse_arguments(function: Item) -> Any:
    with suppress(ValueError):
        return decode(function["arguments"].encode())
    return function["arguments"]
