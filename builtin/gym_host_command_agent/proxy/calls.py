"""The API-independent form of a model call, and helpers shared by the API adapters."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gym_host.models.items import Item, extract_text, message
from gym_host.serialization import encode

_SYSTEM_ROLES = ("system", "developer")
_JSON_TYPE_NAMES: dict[type, str] = {list: "a list", dict: "an object", str: "text"}


@dataclass(slots=True)
class ModelCall:
    """A model call, normalized to the Responses API."""

    items: list[Item]
    tools: list[Item]
    parameters: Item
    instructions: str = ""
    previous_response_id: str | None = None
    client_tools: dict[str, Item] = field(default_factory=dict)
    """The agent's original form of each tool that it did not declare as a plain function, by function name."""


class HistoryReader:
    """Converts one episode's messages to items, reusing the prefix that a call shares with the previous one."""

    def __init__(self) -> None:
        self._convert: Callable[[Item], Iterable[Item]] | None = None
        self._messages: list[Item] = []
        self._items: list[Item] = []
        self._ends = [0]
        """The number of items before each message, and after the last."""

    def read(self, messages: list[Item], convert: Callable[[Item], Iterable[Item]]) -> list[Item]:
        previous = self._messages if convert is self._convert else []
        shared_count = [*map(operator.eq, previous, messages, strict=False), False].index(False)
        items, ends = self._items[: self._ends[shared_count]], self._ends[: shared_count + 1]
        for index in range(shared_count, len(messages)):
            try:
                items += convert(messages[index])
            except ValueError as error:
                raise ValueError(f"message {index}: {error}") from None
            ends.append(len(items))
        self._convert, self._messages, self._items, self._ends = (
            convert,
            previous[:shared_count] + messages[shared_count:],
            items,
            ends,
        )
        return list(items)


@dataclass(slots=True)
class Stream:
    """The state of one streamed answer."""

    body: Item
    """The request."""
    response_id: str | None = None
    """Set if a keep-alive event has announced the id before the model answered."""
    event_count: int = 0


class Api(NamedTuple):
    """An API adapter. `read` parses a request or raises `ValueError`, `write` builds the answer, `events` streams it.

    `keep_alive` builds the events for a call in progress, and `error_events` ends a stream that those have started.
    """

    name: str
    read: Callable[[Item, HistoryReader], ModelCall]
    write: Callable[[Item, ModelCall], Item]
    events: Callable[[Item, Stream], Iterable[bytes]]
    error: Callable[[ProxyError], Item]
    keep_alive: Callable[[Stream], bytes]
    error_events: Callable[[ProxyError, Stream], bytes]


class ProxyError(Exception):
    """The error response for a call that the model did not answer."""

    def __init__(self, status: int, code: str, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.code = code
        self.text = text


def build_openai_error(proxy_error: ProxyError) -> Item:
    kind = "invalid_request_error" if proxy_error.status < 500 else "server_error"
    return {"error": {"message": proxy_error.text, "type": kind, "param": None, "code": proxy_error.code}}


def get_field[T](parent: Item, name: str, expected_type: type[T], default: T | None = None) -> T:
    """Return `parent[name]`, which must be an `expected_type`. With a `default`, it may be missing or null."""
    value = parent.get(name)
    if value is None and default is not None:
        return default
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} must be {_JSON_TYPE_NAMES[expected_type]}")
    return value


def get_object_list(parent: Item, name: str) -> list[Item]:
    """Return `parent[name]`, which must be a list of objects, or `[]` if it is missing."""
    values = get_field(parent, name, list, [])
    if set(map(type, values)) - {dict}:
        raise ValueError(f"{name} must be a list of objects")
    return values


def check_single_completion(body: Item) -> None:
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1; make a call for each sample")


def merge_system_messages(items: list[Item]) -> list[Item]:
    """Merge the leading system and developer messages into one, and give later ones the user role.

    Many chat templates accept only one system message, at the start, and no `developer` role.
    """
    count = next((index for index, item in enumerate(items) if item.get("role") not in _SYSTEM_ROLES), len(items))
    system_text = "\n\n".join(filter(None, (_join_paragraphs(item.get("content")) for item in items[:count])))
    remaining = [{**item, "role": "user"} if item.get("role") in _SYSTEM_ROLES else item for item in items[count:]]
    return [message("system", system_text), *remaining] if system_text else remaining


def _join_paragraphs(content: Any) -> str:
    return "\n\n".join(extract_text([part]) for part in content) if isinstance(content, list) else extract_text(content)


def build_reasoning_item(text: str) -> Item:
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


def prepend_reasoning(output: list[Item]) -> Iterator[Item]:
    """Yield `output`, preceded by a reasoning item if a Chat server put reasoning in a field of the last item."""
    last = output[-1] if output else {}
    text = extract_text(last.get("reasoning_content")) or extract_text(last.get("reasoning"))
    if text and last.get("type") != "reasoning":
        yield build_reasoning_item(text)
    yield from output


def get_stop_sequence(response: Item, call: ModelCall) -> str | None:
    """Return the agent's stop sequence that ended the answer, which vLLM and SGLang report in the Chat choice."""
    requested = call.parameters.get("stop")
    sequences = requested if isinstance(requested, list) else [requested]
    choice = response["output"][-1].get("chat_completion", {}) if response["output"] else {}
    matches = (choice.get(name) for name in ("stop_reason", "matched_stop"))
    return next((match for match in matches if isinstance(match, str) and match in sequences), None)


def get_token_counts(response: Item) -> tuple[int, int, int, int]:
    """Return the input, cached, output and reasoning token counts. A missing count is 0."""

    def count(*path: str) -> int:
        value: Any = response.get("usage")
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        return value if type(value) is int else 0

    cached, reasoning = ("input_tokens_details", "cached_tokens"), ("output_tokens_details", "reasoning_tokens")
    return count("input_tokens"), count(*cached), count("output_tokens"), count(*reasoning)


def encode_event(kind: str, **fields: Any) -> bytes:
    """Encode a server-sent event in the format of the Responses and Messages APIs."""
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))
