"""Reconstruction of an agent's conversations from its model calls.

Every call repeats its whole history, so the calls are stored as a tree in which each node holds only the new items.
"""

from dataclasses import dataclass, field
from typing import Any

from gym_host.models.items import Item, add_usage, get_incomplete_reason
from gym_host.serialization import encode

_OMITTED_FIELDS = ("chat_completion", "prompt_token_ids", "generation_token_ids", "generation_log_probs")
"""Fields that a server adds to an output item, which can be as large as the prompt."""
_TOOL_LIST_CACHE_SIZE = 8


@dataclass(slots=True, eq=False)
class Node:
    """What one call added to a conversation: the new suffix of its prompt, or its answer."""

    parent: Node | None
    items: list[Item]
    tools: list[Item]
    digest: int
    """The hash of the whole history, up to and including this node."""
    rewritten: list[Item] | None = None
    """The items that the agent inserted, if it changed the history before this prompt."""
    history: list[int | list[int]] | None = None
    """That history: each entry is an index in `rewritten`, or a `[start, stop]` slice of the previous history."""
    hashes: list[int | None] = field(default_factory=list)
    """The hashes of `items`, preceded by those of `history` if it is set."""
    latest_answer: Node | None = None
    is_answer: bool = False
    usage: Any = None
    is_truncated: bool = False


class Conversations:
    def __init__(self) -> None:
        self.size = 0
        """The size of the stored data as JSON, in bytes."""
        self._nodes: list[Node] = []
        self._by_history: dict[int, Node] = {}
        self._by_last_item: dict[int | None, Node] = {}
        self._tool_lists: list[list[Item]] = []

    def add_prompt(self, items: list[Item], tools: list[Item]) -> Node:
        tools, hashes = self._intern_tools(tools), list(map(_hash_item, items))
        digests = _compute_digests(0, hashes)
        if (existing := self._by_history.get(digests[-1])) and not existing.is_answer:
            existing.tools = existing.tools or tools
            return existing
        parent, end, is_exact = self._find_parent(items, hashes, digests, tools)
        start = end if is_exact else 0
        keys = list(map(_add_arguments, hashes[start:], items[start:], strict=True))
        node = Node(parent, items[end:], tools, digests[-1], hashes=keys[end - start :])
        if not is_exact:
            node.rewritten, node.history, history_hashes = _diff_history(_collect_hashes(parent), items[:end], keys)
            node.hashes = history_hashes + node.hashes
        return self._add(node)

    def add_answer(self, prompt: Node, response: Item) -> Node:
        items = [
            {key: value for key, value in item.items() if key not in _OMITTED_FIELDS} for item in response["output"]
        ]
        all_hashes = list(map(_hash_item, items))
        hashes = [item_hash for item_hash in all_hashes if item_hash is not None]
        digest = _compute_digests(prompt.digest, [*hashes] or [0])[-1]
        answer = prompt.latest_answer = Node(prompt, items, prompt.tools, digest, is_answer=True)
        answer.hashes = list(map(_add_arguments, all_hashes, items, strict=True))
        answer.usage, answer.is_truncated = response.get("usage"), get_incomplete_reason(response) is not None
        if hashes:
            self._by_last_item[hashes[-1]] = answer
        return self._add(answer)

    def to_records(self) -> list[Item]:
        """Return the conversations in start order. At a fork, all but the longest branch start new conversations."""
        lengths, successors = dict.fromkeys(self._nodes, 0), dict[Node, Node]()
        for node in reversed(self._nodes):
            if node.parent is not None and (length := lengths[node] + 1) > lengths[node.parent]:
                lengths[node.parent], successors[node.parent] = length, node
        conversations: list[Item] = []
        ends: dict[Node, Item] = {}
        for first in self._nodes:
            if first in ends:
                continue
            nodes = [first]
            while nodes[-1] in successors:
                nodes.append(successors[nodes[-1]])
            count = 0
            for node in nodes:
                ends[node] = {"conversation": len(conversations), "items": (count := count + len(node.items))}
            conversations.append(
                {**({"continues": ends[first.parent]} if first.parent else {}), **_build_record(nodes)}
            )
        return conversations

    def _find_parent(
        self, items: list[Item], hashes: list[int | None], digests: list[int], tools: list[Item]
    ) -> tuple[Node | None, int, bool]:
        """Return a prompt's parent node, the number of its items that are not new, and whether those are unchanged."""
        for end in range(len(items), 0, -1):
            if node := self._by_history.get(digests[end]):
                after = next(
                    (index for index in range(end, len(items)) if not _is_assistant_item(items[index])), len(items)
                )
                if node.latest_answer and after > end:  # the agent modified that answer
                    return node.latest_answer, after, False
                return node, end, True
            # If both the history and the tools differ, the answer was passed to another agent.
            if (node := self._by_last_item.get(hashes[end - 1])) and node.tools is tools:
                return node, end, False
        return None, 0, True

    def _add(self, node: Node) -> Node:
        self.size += len(encode([node.items, node.rewritten, node.history]))
        self._nodes.append(node)
        self._by_history[node.digest] = node
        return node

    def _intern_tools(self, tools: list[Item]) -> list[Item]:
        for cached in reversed(self._tool_lists):
            if cached == tools:
                return cached
        self.size += len(encode(tools))
        self._tool_lists = [*self._tool_lists[-_TOOL_LIST_CACHE_SIZE:], tools]
        return tools


def collect_history(node: Node | None) -> list[Item]:
    """Return the conversation up to the end of `node`."""
    nodes = []
    while node is not None:
        nodes.append(node)
        node = node.parent
    return [item for ancestor in reversed(nodes) for item in ancestor.items]


def _add_arguments(item_hash: int | None, item: Item) -> int | None:
    """Return a hash that also distinguishes two calls with the same `call_id`."""
    return hash((item_hash, str(item.get("arguments")))) if item.get("type") == "function_call" else item_hash


def _collect_hashes(node: Node | None) -> list[int | None]:
    """Return the hashes of the history that the model had seen at the end of `node`, with every rewrite applied."""
    nodes = []
    while node is not None:
        nodes.append(node)
        node = node.parent if node.history is None else None
    return [item_hash for ancestor in reversed(nodes) for item_hash in ancestor.hashes]


def _diff_history(
    previous: list[int | None], items: list[Item], hashes: list[int | None]
) -> tuple[list[Item], list[int | list[int]], list[int | None]]:
    """Return `Node.rewritten`, `Node.history` and that history's hashes, for `items` after the hashes `previous`."""
    spans, start = dict[int | None, tuple[int, int]](), 0
    for stop, item_hash in enumerate(previous, start=1):
        if item_hash is not None:  # an item without a hash, such as reasoning, belongs to the next one
            spans[item_hash], start = (start, stop), stop
    new_items: list[Item] = []
    history: list[int | list[int]] = []
    history_hashes: list[int | None] = []
    for item, item_hash in zip(items, hashes, strict=False):
        if item_hash in spans:
            start, stop = spans[item_hash]
            if history and isinstance(last := history[-1], list) and last[1] == start:
                last[1] = stop
            else:
                history.append([start, stop])
            history_hashes += previous[start:stop]
        elif item_hash is not None:
            history.append(len(new_items))
            new_items.append(item)
            history_hashes.append(item_hash)
    return new_items, history, history_hashes


def _build_record(nodes: list[Node]) -> Item:
    items: list[Item] = []
    rewrites, usage = [], None
    for node in nodes:
        if node.rewritten is not None:
            rewrites.append({"after_items": len(items), "new_items": node.rewritten, "history": node.history})
        items += node.items
        usage = add_usage(usage, node.usage)
    tool_lists = {id(node.tools): node.tools for node in nodes}.values()
    tools = {repr(tool.get("name") or tool): tool for tool_list in tool_lists for tool in tool_list}
    conversation = {"items": items, "tools": list(tools.values()), "usage": usage}
    optional_fields = {"rewrites": rewrites, "cut_off": any(node.is_truncated for node in nodes)}
    call_count = sum(node.is_answer for node in nodes)
    return {
        "model_calls": call_count,
        **conversation,
        **{name: value for name, value in optional_fields.items() if value},
    }


def _compute_digests(start: int, hashes: list[int | None]) -> list[int]:
    """Return the hash of the history before each item, and after the last."""
    return [start, *[start := start if item_hash is None else hash((start, item_hash)) for item_hash in hashes]]


def _hash_item(item: Item) -> int | None:
    """Hash `item`, whichever form an agent sends it back in. Return `None` for an item that agents may omit."""
    item_type = item.get("type")
    if item_type == "function_call":
        return hash((item["call_id"], item["name"]))
    if item_type == "function_call_output":
        return hash((item_type, item.get("call_id"), _flatten_content(item.get("output"))))
    if item_type != "message":
        return None
    role, text = item.get("role"), _flatten_content(item.get("content"))
    if role == "assistant" and not (text := text.strip()):
        return None
    return hash((role, text))


def _flatten_content(content: Any) -> str:
    if type(content) is not list:
        return str(content or "")
    return "".join([str(block.get("text", block) if type(block) is dict else block) for block in content])


def _is_assistant_item(item: Item) -> bool:
    return item.get("type") in ("function_call", "reasoning") or item.get("role") == "assistant"
