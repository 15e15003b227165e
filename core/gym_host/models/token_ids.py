"""Extraction and validation of the token ids in a response of vLLM, SGLang or NeMo."""

import sys
from typing import Any, NamedTuple, cast

from gym_host.models.items import Item

NEMO_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
"""The fields in which NeMo's servers put token ids, on the last output item."""

_CHOICE_FIELDS = ("prompt_token_ids", "token_ids", "response_token_ids", "weight_versions")
_UNSET_VERSIONS = ("", "default")
"""vLLM and SGLang report `default` until a trainer sets a version."""
_NO_LOGPROB = -9999
"""vLLM's placeholder for a missing or non-finite log-probability."""

type Versions = list[tuple[str, int]]
"""Each version of the weights that sampled an output, with the index of its first token."""


class TokenIds(NamedTuple):
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    is_nemo: bool
    versions: Versions


def pop_token_ids(response: Item, *, keep_logprobs: bool) -> TokenIds | None:
    """Remove the token ids from `response` and return them, or `None` if nothing was sampled.

    Raises `ValueError` unless they are exact. Its message completes the phrase "the model's answer".
    """
    nemo_ids: list[list[Any]] = []
    choice: Item = {}
    for item in response["output"]:
        if "generation_token_ids" in item:
            nemo_ids.append([item.pop(field, None) for field in NEMO_FIELDS])
            item.pop("routed_experts", None)  # it has a row for each token of the prompt too
        if isinstance(choice_fields := item.get("chat_completion"), dict):
            choice = dict(choice_fields)
            for field in _CHOICE_FIELDS if keep_logprobs else (*_CHOICE_FIELDS, "logprobs"):
                choice_fields.pop(field, None)
            if not choice_fields:
                del item["chat_completion"]
    response.pop("prompt_token_ids", None)
    usage = response["usage"] if isinstance(response.get("usage"), dict) else {}
    if len(nemo_ids) > 1:
        raise ValueError("has the token ids of several model calls")
    prompt, output, logprobs = nemo_ids[0] if nemo_ids else _extract_choice_ids(choice)
    if usage.get("output_tokens") == 0 and not output:
        return None
    _check_ids(prompt, "prompt", usage.get("input_tokens"))
    _check_ids(output, "output", usage.get("output_tokens"))
    _check_logprobs(logprobs, len(output))
    metadata = response.get("metadata")  # SGLang's versions are here, and vLLM's are in the choice
    versions = _read_versions(choice, len(output)) or _read_versions(metadata, len(output))
    return TokenIds(prompt, output, logprobs, bool(nemo_ids), versions)


def read_item_token_ids(item: Item) -> TokenIds | None:
    """Return the ids that a caller left on a transcript's item, in any server's fields, or `None` if it has none.

    Raises `ValueError` like `pop_token_ids`.
    """
    fields = {**item, **item["chat_completion"]} if isinstance(item.get("chat_completion"), dict) else item
    is_nemo = "generation_token_ids" in fields
    prompt, output, logprobs = map(fields.get, NEMO_FIELDS) if is_nemo else _extract_choice_ids(fields)
    if not output:
        return None
    for part, ids in (("prompt", prompt), ("output", output)):
        _check_ids(ids, part, len(ids) if isinstance(ids, list) else None)
    _check_logprobs(logprobs, len(output))
    return TokenIds(
        cast(list[int], prompt), output, cast(list[float], logprobs), is_nemo, _read_versions(fields, len(output))
    )


def _read_versions(fields: object, token_count: int) -> Versions:
    """Read `weight_versions`, or else `weight_version`. Malformed ranges are ignored, since the ids are still exact."""
    if not isinstance(fields, dict):
        return []
    versions: Versions = []
    for entry in ranges if isinstance(ranges := fields.get("weight_versions"), list) else ():
        match entry:
            case {"version": str() | int() as version, "start": int(start)} if start < token_count:
                if start > versions[-1][1] if versions else start == 0:
                    versions.append((str(version), start))
    if not versions and fields.get("weight_version") is not None:
        versions = [(str(fields["weight_version"]), 0)]
    return [] if all(version in _UNSET_VERSIONS for version, _ in versions) else versions


def _extract_choice_ids(choice: Item) -> list[Any]:
    ids = [choice.get("prompt_token_ids"), choice.get("token_ids") or choice.get("response_token_ids")]
    match choice:
        case {"logprobs": {"content": list(entries)}}:
            return [*ids, [entry.get("logprob") if isinstance(entry, dict) else None for entry in entries]]
    return [*ids, choice.get("logprobs")]


def _check_ids(ids: Any, part: str, usage_count: Any) -> None:
    if not ids:
        raise ValueError(f"has no token ids for its {part}")
    if not (isinstance(ids, list) and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= sys.maxunicode):
        raise ValueError(f"has something other than token ids for its {part}")
    if usage_count is None:
        raise ValueError("has no usage to check its token ids against")
    if usage_count != len(ids):
        raise ValueError(f"has {len(ids)} token ids for its {part}, but its usage counts {usage_count!r:.20}")


def _check_logprobs(logprobs: Any, token_count: int) -> None:
    if not (logprobs and isinstance(logprobs, list)):
        raise ValueError("has no log-probabilities")
    if len(logprobs) != token_count:
        raise ValueError(f"has {len(logprobs)} log-probabilities for {token_count} sampled tokens")
    if not all(type(logprob) in (int, float) and _NO_LOGPROB < logprob < 1 for logprob in logprobs):
        raise ValueError("lacks the log-probability of a sampled token")
