"""Splits an agent program's conversation where its history changed, so that each answer follows its own prompt."""

from collections.abc import Iterator
from typing import NamedTuple

from gym_host.models.items import Item
from gym_host_eval.export.files import RolloutSkippedError

_BRANCHED = "that branched off another"


class Segment(NamedTuple):
    context: list[Item]
    """The history that precedes `items`. Its answers are exported by another segment."""
    items: list[Item]
    is_rewritten: bool


def split_conversation(conversations: list[Item], index: int) -> Iterator[Segment]:
    """Yield the segments of `conversations[index]`. Raises `RolloutSkippedError` at one that is not exportable."""
    conversation = conversations[index]
    context: list[Item] = []
    ancestors = [conversation]
    while branch_point := ancestors[-1].get("continues"):
        if not branch_point["conversation"] < index:
            raise RolloutSkippedError(_BRANCHED)
        ancestors.append(conversations[index := branch_point["conversation"]])
    for parent, child in zip(ancestors[:0:-1], ancestors[-2::-1], strict=True):
        for segment in _iter_segments(parent, context, child["continues"]["items"]):
            context = segment.context + segment.items
    segments = _iter_segments(conversation, context, len(conversation["items"]))
    first = next(segments)
    if len(ancestors) > 1 and _is_second_sample(conversation, ancestors[1]):
        raise RolloutSkippedError(_BRANCHED)
    # A branch that keeps earlier answers, such as a request for a summary, would repeat them.
    is_repeating = any(map(is_assistant_item, context))
    if (first.items or not conversation.get("rewrites")) and not is_repeating:
        yield first
    yield from (segment for segment in segments if segment.items)
    if is_repeating and first.items:
        raise RolloutSkippedError(_BRANCHED)


def is_assistant_item(item: Item) -> bool:
    return item.get("type") in ("function_call", "reasoning") or item.get("role") == "assistant"


def _is_second_sample(branch: Item, parent: Item) -> bool:
    """Return whether both answer the same prompt, in which case the program continued with the parent's answer."""
    next_items = [*branch["items"][:1], *parent["items"][branch["continues"]["items"] :][:1]]
    return all(map(is_assistant_item, next_items))


def _iter_segments(conversation: Item, context: list[Item], item_count: int) -> Iterator[Segment]:
    """Yield at least one segment, and together the first `item_count` items of `conversation`."""
    items, start, is_rewritten = conversation["items"], 0, False
    for rewrite in conversation.get("rewrites", ()):
        if (stop := rewrite["after_items"]) >= item_count:
            break
        yield Segment(context, items[start:stop], is_rewritten)
        context, start, is_rewritten = _apply_rewrite(context + items[start:stop], rewrite), stop, True
    yield Segment(context, items[start:item_count], is_rewritten)


def _apply_rewrite(previous: list[Item], rewrite: Item) -> list[Item]:
    entries, new_items = rewrite.get("history"), rewrite["new_items"]
    if entries is None or any(isinstance(entry, int) and entry >= len(new_items) for entry in entries):
        raise RolloutSkippedError("after a change of history that is not recorded in full")
    return [
        item
        for entry in entries
        for item in ([new_items[entry]] if isinstance(entry, int) else previous[entry[0] : entry[1]])
    ]
