"""One episode's WebSocket. It never reconnects, since a new socket would get a new environment instance."""

import asyncio
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gym_host import EpisodeError, Failure
from gym_host_openenv.remote.client import CapacityError, Json, ServerClient

if TYPE_CHECKING:
    from aiohttp import ClientWebSocketResponse

_MESSAGE_TOO_BIG = 1009
_CLOSE_TIMEOUT_SECONDS = 3
_REJECTION_CODES = ("VALIDATION_ERROR", "EXECUTION_ERROR", "INVALID_JSON", "UNKNOWN_TYPE")
# If an action's validator raises, OpenEnv cannot serialize the error, and ends the session with this message.
_SERIALIZATION_ERROR = re.compile(r"Unable to serialize|Error serializing")
_MAX_PROBLEMS_SHOWN = 5


class RequestRejectedError(Exception):
    """The server rejected a message. If `is_final`, it also ended the session."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final


class Session:
    def __init__(
        self, client: ServerClient, socket: ClientWebSocketResponse[Any], on_reply: Callable[[], None]
    ) -> None:
        self._client = client
        self._socket = socket
        self._on_reply = on_reply
        self._replies: asyncio.Queue[str | bytes | None] = asyncio.Queue(maxsize=1)
        self._is_too_big = False
        self._reader = asyncio.create_task(self._read_messages())

    async def request(self, kind: str, data: Json | None = None) -> Json:
        """Send a message and return the reply's `data`.

        Raises `RequestRejectedError`, `CapacityError`, or `EpisodeError` for an outage.
        """
        client = self._client
        try:
            async with asyncio.timeout(client.timeout):
                await self._send({"type": kind} if data is None else {"type": kind, "data": data})
                text = None if self._reader.done() and self._replies.empty() else await self._replies.get()
        except TimeoutError:
            reason = f"{client.label} did not answer a {kind} message within {client.timeout:g} s (--set timeout)"
            raise EpisodeError(reason, kind="openenv_timeout") from None
        if text is None:
            if self._is_too_big:
                raise RequestRejectedError("The action or its result is too large.", is_final=True)
            reason = f"the connection to {client.label} broke (close code {self._socket.close_code})"
            raise EpisodeError(reason, kind="resources_unreachable")
        match client.parse_reply(text):
            case {"type": "error", "data": dict(error)}:
                raise self._convert_error(error)
            case {"type": "state", "data": dict(state)} if kind == "state":
                return state
            case {"type": "observation", "data": {"observation": dict()} as result} if kind != "state":
                self._on_reply()
                return dict(result)
        raise EpisodeError(
            f"{client.label} sent what is no reply to {kind}: {client.format_for_error(text)}", kind="openenv_error"
        )

    async def close(self) -> None:
        """Close the session, and wait briefly for the server's close, which signals that the session is released."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                    await self._send({"type": "close"})
                    while not self._reader.done() and await self._replies.get() is not None:
                        pass
        finally:
            self._reader.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._socket.close()

    async def _send(self, message: Json) -> None:
        with suppress(OSError):  # the server may have sent an error before closing
            await self._socket.send_str(json.dumps(message))

    async def _read_messages(self) -> None:
        """Read continuously: aiohttp answers pings only during a read, and servers drop clients that miss them."""
        from aiohttp import WSMsgType

        while (message := await self._socket.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            await self._replies.put(message.data)
        self._is_too_big = getattr(message.data, "code", message.data) == _MESSAGE_TOO_BIG
        await self._replies.put(None)

    def _convert_error(self, error: Json) -> Exception:
        code, message = error.get("code"), self._client.format_for_error(_format_error_message(error))
        if code == "CAPACITY_REACHED":
            return CapacityError(message)
        if isinstance(failure := error.get("failure"), dict):  # from a gym-host, whose own episode has failed
            reason = f"{self._client.label} says: {message}"
            fields: Json = {"terminal": failure.get("terminal") is True, "cause": failure.get("cause")}
            return Failure(failure_reason=reason, failure_kind="openenv_error", **fields).to_error()
        if code in _REJECTION_CODES:
            return RequestRejectedError(message)
        if code == "SESSION_ERROR" and _SERIALIZATION_ERROR.match(message):
            return RequestRejectedError(
                "The action is invalid, and the server ended the session over it.", is_final=True
            )
        return EpisodeError(
            f"{self._client.label} failed with {self._client.format_for_error(code)}: {message}", kind="openenv_error"
        )


def _format_error_message(error: Json) -> str:
    """Format `error`. A validation error's message is only "Invalid message", with the causes in `errors`."""
    problems = []
    for problem in errors[:_MAX_PROBLEMS_SHOWN] if isinstance(errors := error.get("errors"), list) else ():
        match problem:
            case {"loc": list(location), "msg": str(detail)}:
                problems.append(f"{'.'.join(map(str, location))}: {detail}" if location else detail)
    return "; ".join(problems) or str(error.get("message") or "no reason was given")
