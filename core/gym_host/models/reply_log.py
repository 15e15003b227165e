"""An episode's model replies, which a restored episode gets again instead of calling the models."""

import hashlib
from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple

from gym_host.failures import get_stop_reason
from gym_host.models.errors import Diagnosis, ModelError
from gym_host.models.items import Item, extract_item_text
from gym_host.serialization import decode_trusted, encode, encode_text


class Reply(NamedTuple):
    key: str
    """The digest of the request's text, and the number of earlier requests with that text."""
    data: bytes
    """The JSON of `{"response": ...}` or `{"error": ...}`. It is encoded because the caller may modify a response."""
    role: str | None = None
    received_at: float = 0

    def to_event(self) -> dict[str, Any]:
        return {"type": "reply", "key": self.key, **decode_trusted(self.data)}


class ReplyLog:
    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self.recorded: dict[str, dict[str, Any]] = {}
        """The `reply` events that have not been played back yet, by key."""
        self.on_unrecorded: Callable[[], None] | None = None
        """Called before a request is sent to a model. It may raise."""
        self.on_response: Callable[[dict[str, Any]], None] | None = None
        """Receives the `reply` event of every new response, and of every new error that is a stop reason."""
        self._request_counts: Counter[str] = Counter()

    async def get_response(
        self,
        items: list[Item] | None,
        send: Callable[[], Awaitable[Item]],
        check: Callable[[Item], None] | None,
        *,
        role: str | None,
        retain: bool,
    ) -> Item:
        """Return the recorded response to `items`, or else call `send`. With `retain`, add it to `replies`.

        The agent's requests have no `items`: they are sequential, and a restore compares all that they are made of.
        """
        digest = "agent" if items is None else _hash_text(items)
        key = f"{digest}.{self._request_counts[digest]}"
        self._request_counts[digest] += 1
        event = self.recorded.pop(key, None)
        try:
            if event is not None:
                response = _play_back(event, check)
            else:
                if self.on_unrecorded is not None:
                    self.on_unrecorded()
                response = await send()
                if self.on_response is not None:
                    self.on_response({"type": "reply", "key": key, "response": response})
        except ModelError as error:  # the environment may catch it and continue
            fields = {"reason": error.reason, "kind": error.diagnosis.kind, "terminal": error.terminal}
            if event is None and self.on_response is not None and get_stop_reason(error):
                self.on_response({"type": "reply", "key": key, "error": fields})  # a new sample would be a second try
            if retain:
                self.replies.append(Reply(key, encode({"error": fields}), role, monotonic()))
            raise
        if retain:
            self.replies.append(Reply(key, encode({"response": response}), role, monotonic()))
        return response


def _play_back(event: dict[str, Any], check: Callable[[Item], None] | None) -> Item:
    if error := event.get("error"):
        raise ModelError(error["reason"], Diagnosis(error["kind"], error["terminal"]))
    response: Item = event["response"]
    if check is not None:  # it also counts a role's token usage
        check(response)
    return response


def _hash_text(items: list[Item]) -> str:
    return hashlib.sha256(encode_text("\0".join(map(extract_item_text, items)))).hexdigest()[:24]
