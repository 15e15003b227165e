"""Token ids that a caller or a remote agent put on a transcript's items, converted to the host's own record."""

from collections.abc import Iterator, Mapping
from typing import Any

from gym_host.models.items import Item
from gym_host.models.token_ids import read_item_token_ids
from gym_host.models.token_log import TokenLog


def collect_item_token_ids(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the `response.token_ids` of the items that have ids. Raises `ValueError` if any are inexact."""
    log = TokenLog()
    for item, step in _iter_items_with_steps(result):
        try:
            ids = read_item_token_ids(item)
        except ValueError as error:
            raise ValueError(f"model call {len(log.calls)} {error}") from None
        if ids is not None:
            log.add(ids.prompt, ids.output, ids.logprobs, ids.versions, step)
    return log.calls


def _iter_items_with_steps(result: Mapping[str, Any]) -> Iterator[tuple[Item, int | None]]:
    """Yield each output item with the index of its step, which is `None` if the result has no step rewards."""
    items, turns = result["response"].get("output") or [], result.get("turns") or []
    if not any("steps" in turn for turn in turns):
        yield from ((item, None) for item in items)
        return
    start, first_step = -turns[0]["input_items"], 0  # the opening input is not in the output
    for turn in turns:
        start += turn["input_items"]
        step, follows_tool_output = first_step, False
        for item in items[start : start + turn["output_items"]]:
            is_tool_output = item.get("type") == "function_call_output"
            if follows_tool_output and not is_tool_output:  # one submission may hold several model calls
                step = min(step + 1, first_step + turn["steps"] - 1)
            follows_tool_output = is_tool_output
            yield item, step
        start, first_step = start + turn["output_items"], first_step + turn["steps"]
