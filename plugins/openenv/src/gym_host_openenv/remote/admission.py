"""A queue for a server that limits concurrent sessions. Most allow one."""

import asyncio
import functools
import logging
from contextlib import suppress
from time import monotonic

from gym_host import Cleanup, EpisodeError
from gym_host_openenv.remote.client import CapacityError, ServerClient
from gym_host_openenv.remote.session import RequestRejectedError, Session

log = logging.getLogger(__name__)

_MAX_IDLE_WAIT_SECONDS = 10
"""The wait limit while this worker has no open session, since other clients may never release theirs."""
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 2.0


class AdmissionQueue:
    """Opens one worker's sessions. When the server is at capacity, requests wait in FIFO order."""

    def __init__(self, client: ServerClient, max_sessions: int | None, wait_timeout: float) -> None:
        self._client = client
        self._max_sessions = max_sessions
        self._wait_timeout = wait_timeout
        self._session_count = 0
        self._queue_lock = asyncio.Lock()
        self._session_closed = asyncio.Event()
        self._last_progress = 0.0
        self._has_warned = False

    async def open(self, cleanup: Cleanup) -> Session:
        """Open a session, and register its closing with `cleanup`."""
        session = await self._open_in_order()
        cleanup.register_cleanup("OpenEnv session", functools.partial(self._close_session, session))
        return session

    async def _open_in_order(self) -> Session:
        started, backoff = monotonic(), _INITIAL_BACKOFF_SECONDS
        if not self._queue_lock.locked():
            with suppress(CapacityError):
                return await self._try_open()
        async with self._queue_lock:
            while True:
                self._session_closed.clear()
                try:
                    return await self._try_open()
                except CapacityError as error:
                    timeout = self._wait_timeout
                    if not self._session_count:
                        timeout = min(timeout, _MAX_IDLE_WAIT_SECONDS)
                    if (remaining := max(started, self._last_progress) + timeout - monotonic()) <= 0:
                        reason = (
                            f"{self._client.label} is full, and no session became available in {timeout:g} s: {error}"
                        )
                        raise EpisodeError(reason, kind="unavailable") from None
                    self._warn_once(error)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._session_closed.wait(), min(backoff, remaining))
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    async def _try_open(self) -> Session:
        if self._session_count == self._max_sessions:
            raise CapacityError(f"--set sessions allows {self._max_sessions}")
        self._session_count += 1
        session = None
        try:
            session = Session(self._client, await self._client.open_socket(), self._record_progress)
            with suppress(RequestRejectedError):  # a full server accepts the socket, and reports it afterwards
                await session.request("state")
        except BaseException:
            try:
                if session is not None:
                    await session.close()
            finally:
                self._session_count -= 1
            raise
        return session

    async def _close_session(self, session: Session) -> None:
        try:
            await session.close()
        finally:
            self._session_count -= 1
            self._record_progress()
            self._session_closed.set()

    def _record_progress(self) -> None:
        self._last_progress = monotonic()

    def _warn_once(self, error: CapacityError) -> None:
        if not self._has_warned and self._session_count != self._max_sessions:
            self._has_warned = True
            log.warning("%s is full, so episodes are queued: %s", self._client.label, error)
