"""Classification of model server errors, whose wording differs between servers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gym_host.errors import EpisodeError
from gym_host.failures import Cause
from gym_host.http_client.retries import is_retryable


def _compile_alternatives(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives))


_ECHO = _compile_alternatives(
    r"""['"](input|flagged_input|failed_generation)\\*['"]: """, "raw='|input_value=|last read: "
)
"""Marks the start of an echoed request or model output, which must not affect the diagnosis."""
_QUOTED = re.compile(r"""(?<=\w)(?<!error)(?<!message):? ('|\\")(?!max_\w+\1).*?\1(?!\w)""")
"""An echo quoted within a sentence. It excludes token limit field names and errors that a proxy relays."""
_MAX_ERROR_LENGTH = 4000

_CONTEXT_OVERFLOW = _compile_alternatives(
    "context_length_exceeded|exceed_context_size|context_window_exceeded|contextwindowexceeded",
    r"string with maximum length \d{6}|maximum input length is|prompt token count\b[^.]{0,30}exceeds",
    r"maximum (context|model|prompt|sequence) length|max_model_len|max_seq_len|maximum allowed (input )?length",
    r"(exceed\w*|(longer|larger|greater) than|too (long|large) for|overflows)\b[^.]{0,60}\bcontext(?! dead| cancel)",
    r"context[ _](length|window|size|limit)\b[^.]{0,40}\b(exceeded|is only|is full|reached)",
    r"(prompt|input|conversation|request)( is| was)? too long|reduce the length of the (messages|prompt|input)",
    r"input token count\b[^.]{0,30}exceeds|input tokens exceed|range of input length|exceeded model token limit",
    r"`inputs` (tokens \+|must have less than)|prompt exceeds max length|request_too_large",
    "max_tokens must be at least 1, got [-0]",
)
_SHARED_CACHE_FULL = "context size has been exceeded"
"""llama.cpp's 500 to every request in progress, when together they fill the KV cache that its slots share."""
_CONTEXT_SIZE = re.compile(
    r"(?:context (?:length|window|limit|size)|max_model_len|max_total_tokens)(?: is only| is| of|=| \()? ?(\d+)"
    r"|must be <= (\d+)|\d+ \+ \d+ > (\d+)"
)
_STATED_LIMIT = _compile_alternatives(
    r"too large: (\d+)|=(\d+) cannot be|(\d+) (?:tokens )?(?:(?:in|for) the (?:completion|output)|output tokens)",
    r"\d+ \+ (\d+) > \d+|(\d+) `max_new_tokens`",
)
"""A server that counts the token limit against the context states it. Others clamp it, as vLLM and llama.cpp do."""
_STATED_TOTAL = _compile_alternatives(r"requested (?:a total of |about )?(\d+) tokens")
_STATED_PROMPT = _compile_alternatives(r"(?:has|contains) (\d+) input tokens|(\d+) \+ \d+ > \d+|(\d+) `inputs` tokens")
_LIMIT = r"(max_?(completion_|output_?|new_)?tokens)"
_INVALID_LIMIT = _compile_alternatives(
    rf"{_LIMIT}\b.{{0,60}}(too large|must be|should be|cannot be|valid range|exceed|maximum|minimum|not supported)",
    rf"(invalid|unsupported parameter|unrecognized request argument( supplied)?|range of):? \W?{_LIMIT}",
)
_MODERATED = _compile_alternatives(
    r"content[_ ](filter|policy|management policy|moderation)|responsibleaipolicyviolation|prohibited_content",
    r"\bflagged\b|moderation_blocked|requires moderation|usage (policy|policies|guidelines)|safety (system|reasons)",
    r"content exists risk|data_?inspection_?failed|(inappropriate|sensitive|unsafe) content|considered high risk",
    r"\b(prompt|request|input|response)\b[^.]{0,30}\bblocked\b[^.]{0,40}(safety|guardrail|moderation|polic)",
)
_MALFORMED_CALL = _compile_alternatives(
    "malformed_function_call|tool_use_failed|error parsing tool call|failed to parse input at pos|xml syntax error",
    r"(malformed|incomplete)[_ ](\w+ )?tool[_ ]call",
    r"output that does not match the expected|tokens remaining in message header",
    # The server rejects a history because of arguments that the model generated earlier.
    r"failed to parse tool call|invalid tool call arguments|function\.arguments must be",
)
_NO_CREDIT = _compile_alternatives(
    r"insufficient[_ ](quota|credits?|balance|funds)|credit balance is too low|billing_(hard_limit|not_active)",
    r"exceeded_current_quota|perday|per.day|arrearage|key limit exceeded|api usage limits|spending limit",
    r"\blimit: 0(?![.\d]*\d)",
)
_INVALID_KEY = _compile_alternatives(
    r"api[_ ]key[_ ](invalid|not valid|expired)|(incorrect|invalid)[_ ]api[_ ]key|pass a valid api key",
    r"missing (or invalid )?authorization header|access_terminated",
    r"\b(account|organization|key) (is|was|has been) (suspended|deactivated|disabled|flagged|reported)",
)
_UNKNOWN_MODEL = _compile_alternatives(
    r"model_not_found|model not exist|is not a valid model id|invalid model\b|unknown_model"
)
_OTHER_API = _compile_alternatives(
    r"\bmodel\b[^,]{0,40} (only supported|not supported|not accessible) (in|via|with) (the )?(/?v1)?/?(responses|chat)",
    r"does not support (the )?(responses|chat completions) api|unsupported_api_for_model",
    r"responses api is (not supported|enabled only)|unexpected endpoint or method",
)
_NOT_SERVING = _compile_alternatives(
    "loading model|model is loading|no healthy upstream|generation is paused|engine_paused"
)
_RETRY_DELAY = re.compile(r'"retrydelay": ?"([\d.]+)s"')

_ADVICE = {
    "model_auth": "Check the key, which comes from OPENAI_API_KEY unless --model-key-variable is given.",
    "model_not_found": "Check the model's name and its address (most end in /v1).",
    "model_quota": "The account has no credit or quota left.",
    "model_settings": "Check the token limit, and the field that carries it (--model-token-limit-field).",
}


@dataclass(frozen=True, slots=True)
class Diagnosis:
    kind: str
    terminal: bool = True
    cause: Cause | None = None
    """Set if `kind` does not determine the cause."""
    rate_limited: bool = False
    is_down: bool = False
    """The server accepts no requests."""
    may_be_down: bool = False
    is_unavailable: bool = False
    """The status is 503."""
    may_be_other_api: bool = False
    """The server may support only the other API (Chat or Responses)."""
    retry_after: float | None = None
    counts_token_limit: bool = False
    """For a context overflow: the prompt may fit with a lower token limit."""
    remaining_tokens: int | None = None
    """That lower limit, if it can be computed from the error message."""
    may_be_invalid_limit: bool = False
    """For a context overflow: the server reports an invalid token limit with the same error."""

    @property
    def advice(self) -> str:
        return _ADVICE.get(self.kind, "")


OUTAGE = Diagnosis("model_error", terminal=False)
UNKNOWN_REJECTION = Diagnosis("model_error")
"""A rejected request whose error matches no known pattern."""


class ModelError(EpisodeError):
    status: int | None = None
    """The HTTP status of the server's reply, if it was not 200."""

    def __init__(self, reason: str, diagnosis: Diagnosis) -> None:
        super().__init__(reason, kind=diagnosis.kind, terminal=diagnosis.terminal)
        self.diagnosis = diagnosis
        self._known_cause, self._unsent = diagnosis.cause, diagnosis.is_down


def diagnose(
    status: int | None, text: str, token_limit: int | None = None, *, is_in_success_body: bool = False
) -> Diagnosis:
    """Classify the error body `text` with HTTP `status`, if any. `is_in_success_body` is for an error in a 200."""
    message = _QUOTED.sub("", strip_echo(text).lower())
    if status == 401:
        return Diagnosis("model_auth")
    if status == 402:
        return Diagnosis("model_quota")
    if status != 429 and (diagnosis := _diagnose_agent_error(status, message, token_limit)):
        return diagnosis
    if _NO_CREDIT.search(message):
        return Diagnosis("model_quota")
    if status in (405, 501) or _OTHER_API.search(message):
        return Diagnosis("model_not_found", cause="unknown", may_be_other_api=True)
    if status == 429 or (status is None and "rate_limit" in message):
        delay = _RETRY_DELAY.search(message)
        return Diagnosis("model_error", False, rate_limited=True, retry_after=float(delay[1]) if delay else None)
    if status is not None and is_retryable(status):
        is_down = status == 503 and bool(_NOT_SERVING.search(message))
        return Diagnosis("model_error", False, is_down=is_down, is_unavailable=status == 503)
    for kind, pattern in (("model_auth", _INVALID_KEY), ("model_not_found", _UNKNOWN_MODEL)):
        if pattern.search(message):
            return Diagnosis(kind)
    if _INVALID_LIMIT.search(message):
        return Diagnosis("model_settings")
    if status in (403, 404):  # usually a wrong key or URL, but a firewall or a router may reject one request
        kind = "model_auth" if status == 403 else "model_not_found"
        return Diagnosis(kind, cause="unknown", may_be_other_api=status == 404)
    return OUTAGE if status is None or is_in_success_body else UNKNOWN_REJECTION


def strip_echo(text: str) -> str:
    """Return `text` up to where it echoes the request or the model's output."""
    return _ECHO.split(text[:_MAX_ERROR_LENGTH], maxsplit=1)[0]


def get_relayed_kind(text: str, sampling: Mapping[str, Any]) -> str | None:
    """Return the failure kind of a model error that an agent program relays as `text`, or `None` if unknown."""
    limit = sampling.get("max_output_tokens")
    diagnosis = diagnose(None, text, limit if isinstance(limit, int) else None)
    return None if diagnosis.kind == "model_error" else diagnosis.kind


def _diagnose_agent_error(status: int | None, message: str, token_limit: int | None) -> Diagnosis | None:
    if _MALFORMED_CALL.search(message):
        return Diagnosis("malformed_function_call")
    if "rate_limit" in message or _SHARED_CACHE_FULL in message:
        return None
    if status == 413 or _CONTEXT_OVERFLOW.search(message):
        return _diagnose_overflow(message, token_limit)
    if (status is None or status < 500) and _MODERATED.search(message) and not _INVALID_KEY.search(message):
        return Diagnosis("content_filter")
    return None


def _diagnose_overflow(message: str, token_limit: int | None) -> Diagnosis:
    """Distinguish a prompt that is too long, one that fits with a lower token limit, and an invalid limit."""
    limit, context_size = _extract_number(_STATED_LIMIT, message), _extract_number(_CONTEXT_SIZE, message)
    if (token_limit is not None and token_limit < 1) or (limit and context_size and limit > context_size):
        return Diagnosis("model_settings")
    if not limit:
        return Diagnosis("context_length_exceeded")
    total = _extract_number(_STATED_TOTAL, message)
    prompt_size = total - limit if total else _extract_number(_STATED_PROMPT, message)
    if context_size is None or prompt_size is None:
        return Diagnosis("context_length_exceeded", counts_token_limit=True)
    return Diagnosis(
        "context_length_exceeded",
        counts_token_limit=prompt_size < context_size,
        remaining_tokens=context_size - prompt_size,
    )


def _extract_number(pattern: re.Pattern[str], message: str) -> int | None:
    match = pattern.search(message)
    return int(match[match.lastindex or 0]) if match else None
