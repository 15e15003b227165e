"""Parsing of a model server's 200 response, which may hold an error or an aborted generation."""

import json
from typing import Any

from gym_host.models.chat import normalize_item
from gym_host.models.chat_api import to_response
from gym_host.models.items import Item, extract_text
from gym_host.serialization import decode_lenient, is_object

_STOP_REASONS = {
    "malformed_function_call": ("malformed_", "unexpected_tool_call", "too_many_tool_calls"),
    "context_length_exceeded": ("context_window", "context_length", "context_limit", "model_length"),
    "content_filter": (
        *("content_filter", "safety", "recitation", "prohibited_content", "blocklist", "spii"),
        *("sensitive", "refusal", "guardrail"),
    ),
    "max_output_tokens": (
        *("length", "max_tokens", "max_output_tokens", "token_limit", "time_limit", "indentation_limit"),
        *("repetition", "truncat"),
    ),
}
"""For each `stop_reason`, the keywords that indicate it in `finish_reason` or `incomplete_details`."""
_ABORT_KEYWORDS = (
    *("abort", "error", "fail", "cancel", "interrupt", "timeout", "insufficient_system_resource", "overload"),
    *("unavailable", "queued", "in_progress", "unload", "rate_limit", "pause", "preempt"),
)


class ReportedError(ValueError):
    """The body reports an error. The message is that error as JSON, and `status` is its HTTP code, if any."""

    def __init__(self, error: Any) -> None:
        super().__init__(json.dumps(error, ensure_ascii=False))
        codes = [str(error.get(key)) for key in ("code", "status", "status_code")] if isinstance(error, dict) else []
        self.status = next((int(code) for code in codes if len(code) == 3 and code.isdecimal() and code >= "4"), None)


class UnprocessedError(ValueError):
    """The response is truncated and empty, and has no usage. NeMo Gym's model server sends this instead of a 400."""


def parse_response(body: bytes, *, is_chat: bool, token_limit: int | None) -> Item:
    """Parse `body` into a Responses object. If it is incomplete, `incomplete_details.reason` is a `stop_reason`.

    Raises `ValueError` for a malformed body, and for a generation that the server aborted.
    """
    payload = decode_lenient(body)
    if isinstance(payload, list) and len(payload) == 1:  # Gemini wraps errors in a list
        payload = payload[0]
    if not isinstance(payload, dict):
        raise ValueError("it is not a JSON object")
    if payload.get("error") or payload.get("object") == "error":
        raise ReportedError(payload.get("error") or payload)
    response, finish_reasons = _parse_chat(payload) if is_chat else _parse_responses(payload)
    reason = _get_stop_reason(" ".join(str(finish_reason) for finish_reason in finish_reasons if finish_reason))
    output, usage = response["output"], response.get("usage")
    output_tokens = usage.get("output_tokens") if isinstance(usage, dict) else None
    if reason is None and (output_tokens == 0 or (not output and not output_tokens)) and all(map(_is_blank, output)):
        raise ValueError("it is empty, and no token was generated")
    at_limit = isinstance(output_tokens, int) and token_limit is not None and output_tokens >= token_limit
    if reason == "max_output_tokens" and not (output or is_chat):
        if isinstance(output_tokens, int) and not at_limit:  # how vLLM reports an abort for Harmony models
            raise ValueError(f"the server aborted it after {output_tokens} tokens")
    elif reason == "max_output_tokens" and not usage and all(map(_is_blank, output)):
        raise UnprocessedError("it is empty, since the prompt or the token limit exceeds the context")
    if output and output[-1].get("type") == "function_call":
        # llama.cpp and vLLM report a call that `token_limit` truncated as completed.
        if reason is None and at_limit and not is_object(output[-1]["arguments"]):
            reason = "max_output_tokens"
    elif output_tokens and output_tokens == token_limit and not (is_chat or "incomplete_details" in response):
        reason = reason or "max_output_tokens"  # some servers report every response as completed
    if reason is not None:
        response.update(status="incomplete", incomplete_details={"reason": reason})
        if output:
            output[-1]["status"] = "incomplete"
    return response


def _parse_chat(completion: Item) -> tuple[Item, list[Any]]:
    match completion.get("choices"):
        case [dict(choice), *_]:
            finish_reasons = [choice.get("finish_reason"), choice.get("native_finish_reason")]
        case _:
            raise ValueError("it has no choices")
    if choice.get("error") and _match_stop_reason(str(finish_reasons[1])) is None:
        raise ReportedError(choice["error"])
    chat_message = choice.get("message")
    if not isinstance(chat_message, dict):
        if chat_message is not None or _match_stop_reason(str(finish_reasons)) is None:
            raise ValueError("it has no choices with a message")
        chat_message = {}
    _check_content(chat_message.get("content"))
    if isinstance(calls := chat_message.get("tool_calls"), list):
        for call in calls:
            if isinstance(call, dict) and call.get("function") is None:
                call["function"] = {}
    response = to_response(completion, choice, chat_message)
    if chat_message.get("content") is None and "usage" not in response and all(map(_is_blank, response["output"])):
        response["output"] = []
    return response, finish_reasons


def _parse_responses(response: Item) -> tuple[Item, list[Any]]:
    output, details = response.get("output"), response.get("incomplete_details")
    if not isinstance(output, list) or not all(isinstance(item, dict) for item in output):
        raise ValueError("it has no list of output items")
    for item in output:
        if item.get("type") == "message":
            _check_content(item.get("content"))
        elif item.get("type") == "function_call":
            item.setdefault("name", None)
    response["output"] = [normalize_item(item) for item in output]
    reason = details.get("reason") if isinstance(details, dict) else None
    return response, [response.get("status"), reason]


def _check_content(content: Any) -> None:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str | None) for part in content):
            raise ValueError("its message has a content part that is no object with text")
    elif not isinstance(content, str | None):
        raise ValueError("its message's content is neither text nor a list of parts")


def _get_stop_reason(finish_reason: str) -> str | None:
    if finish_reason in ("completed", "stop", "tool_calls"):
        return None
    reason = _match_stop_reason(finish_reason)
    if reason is None and any(keyword in finish_reason.lower() for keyword in _ABORT_KEYWORDS):
        raise ValueError(f"the server aborted it: {finish_reason}")
    if reason is None and any(keyword in finish_reason.lower() for keyword in ("incomplete", "limit")):
        return "max_output_tokens"
    return reason


def _match_stop_reason(finish_reason: str) -> str | None:
    lowercase = finish_reason.lower()
    matches = (
        reason for reason, keywords in _STOP_REASONS.items() if any(keyword in lowercase for keyword in keywords)
    )
    return next(matches, None)


def _is_blank(item: Item) -> bool:
    content = item.get("content")
    has_other_fields = any(item.get(key) for key in ("reasoning_content", "reasoning", "refusal", "chat_content"))
    has_parts = isinstance(content, list) and any(part.get("type") != "output_text" for part in content)
    return item.get("type") == "message" and not (has_other_fields or has_parts or extract_text(content))
