"""The ids by which `MCPToolClient` reaches its socket's episode over HTTP."""

import secrets
from collections import OrderedDict
from time import monotonic
from typing import Any

from gym_host_openenv.session import Session
from gym_host_openenv.wire import ProtocolError

_MAX_DETACHED_IDS = 100_000
_SINGLE_WORKER_MESSAGE = "MCPToolClient spreads an episode over a socket and HTTP, so it needs a host of one worker"


class SessionRegistry:
    """An id is valid while a socket is attached. Without one, it expires after `idle_timeout` seconds."""

    def __init__(self, idle_timeout: float, worker_count: int) -> None:
        self._idle_timeout = idle_timeout
        self._worker_count = worker_count
        self._attached: dict[str, Session] = {}
        self._expiry_times: OrderedDict[str, float] = OrderedDict()

    def create(self) -> str:
        if self._worker_count > 1:
            advice = "Start it with --workers 1, or use GenericEnvClient."
            raise ProtocolError(
                "SESSION_ERROR", f"{_SINGLE_WORKER_MESSAGE}, and this has {self._worker_count}. {advice}"
            )
        self._remove_expired()
        self._schedule_expiry(session_id := secrets.token_urlsafe(24))
        return session_id

    def attach(self, session_id: str, session: Session) -> None:
        """Attach `session`, replacing any other: a client may reconnect before its disconnect is detected."""
        self._validate_id(session_id)
        self._expiry_times.pop(session_id, None)
        self._attached[session_id] = session

    def detach(self, session_id: str, session: Session) -> None:
        if self._attached.get(session_id) is session:
            del self._attached[session_id]
            self._schedule_expiry(session_id)

    def find(self, session_id: Any) -> Session:
        self._validate_id(session_id)
        if (session := self._attached.get(session_id)) is None:
            raise ProtocolError("EXECUTION_ERROR", "The session has no episode; send a reset on /ws?session_id=ID.")
        return session

    async def close(self, session_id: Any) -> None:
        self._validate_id(session_id)
        self._expiry_times.pop(session_id, None)
        if (session := self._attached.pop(session_id, None)) is not None:
            await session.close()

    def _validate_id(self, session_id: Any) -> None:
        if not isinstance(session_id, str):
            raise ProtocolError("VALIDATION_ERROR", "params.session_id must be an id from openenv/session/create.")
        self._remove_expired()
        if session_id not in self._attached and session_id not in self._expiry_times:
            reason = "This session id is unknown here: it was closed, has expired, or is another replica's."
            raise ProtocolError("SESSION_ERROR", f"{reason} {_SINGLE_WORKER_MESSAGE}.")

    def _schedule_expiry(self, session_id: str) -> None:
        self._expiry_times[session_id] = monotonic() + self._idle_timeout
        if len(self._expiry_times) > _MAX_DETACHED_IDS:
            self._expiry_times.popitem(last=False)

    def _remove_expired(self) -> None:
        while self._expiry_times and next(iter(self._expiry_times.values())) <= monotonic():
            self._expiry_times.popitem(last=False)
