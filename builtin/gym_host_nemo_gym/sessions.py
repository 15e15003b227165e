"""The seed and close state that Resources sessions and agent sessions share.

Callers choose a session's id and retry any request whose response is lost, so every operation is idempotent.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from gym_host.episodes.credentials import Credentials
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.tasks import EpisodeId
from gym_host.errors import DetailedError, HostError, describe
from gym_host.failures import Failure
from gym_host.runtime.retention import RetentionCache
from gym_host.serialization import compute_digest


class SessionFailedError(DetailedError):
    """A failure as an HTTP error: 422 if it is terminal, and 503 if a retry may succeed."""

    def __init__(self, subject: str, failure: Failure) -> None:
        super().__init__(422 if failure.terminal else 503, f"The {subject} failed: {failure.failure_reason}")
        self.fields = {"failure_kind": failure.failure_kind}
        if failure.cause != failure.default_cause:  # the caller cannot derive it from the kind
            self.fields["cause"] = failure.cause


class Releasable(Protocol):
    async def release(self) -> bytes:
        """Free what the session holds and return its receipt. After an exception it may be called again."""


class SessionEntry[SessionT: Releasable]:
    """The state of one session id."""

    __slots__ = (
        "cookie",
        "episode_id",
        "is_closing",
        "key",
        "lock",
        "receipt",
        "retention_key",
        "seed_digest",
        "session",
    )

    def __init__(self, key: str) -> None:
        self.key = key
        self.lock = asyncio.Lock()
        self.session: SessionT | None = None
        """`None` before the seed and after the close."""
        self.cookie = ""
        self.episode_id: EpisodeId | None = None
        self.seed_digest = ""
        self.is_closing = False
        self.receipt: bytes | None = None
        self.retention_key = ""


class SessionStore[SessionT: Releasable]:
    """One worker's sessions of one kind. Every error is a `HostError`, and none contains a session id."""

    def __init__(self, pool: EpisodePool, cookie_prefix: str) -> None:
        self.credentials = Credentials(pool.secret, cookie_prefix)
        self.by_cookie: dict[str, SessionEntry[SessionT]] = {}
        self._pool = pool
        self._prefix = cookie_prefix
        self._entries: dict[str, SessionEntry[SessionT]] = {}
        self._retention = RetentionCache(pool.limits, self._expire)
        self._retained_count = 0

    async def seed(
        self,
        session_id: str,
        episode_id: EpisodeId | None,
        seed: Any,
        cookie: str,
        start: Callable[[SessionEntry[SessionT]], Awaitable[SessionT]],
    ) -> tuple[SessionEntry[SessionT], SessionT]:
        """Return the session of `session_id`, created by `start` if it is new. A retry must have the same `seed`."""
        digest = compute_digest(seed)
        async with self._lock_entry(session_id, cookie) as entry:
            if entry.is_closing:
                raise HostError(409, "This session has been closed; seed one with a new id.")
            if entry.session is None:
                if cookie:
                    raise HostError(409, "The session of this cookie is gone; seed one with a new id and no cookie.")
                entry.session = await start(entry)
                entry.episode_id, entry.seed_digest = episode_id, digest
                entry.cookie = self.credentials.issue(entry.key, self._pool.owner)
                self.by_cookie[entry.cookie] = entry
            elif (entry.episode_id, entry.seed_digest) != (episode_id, digest):
                raise HostError(409, "This id belongs to a session that was seeded for another episode or task.")
            return entry, entry.session

    async def close(self, session_id: str, episode_id: EpisodeId | None, cookie: str = "") -> bytes:
        """Close the session and return its receipt, which is empty if it was never seeded. The id cannot be reused."""
        async with self._lock_entry(session_id, cookie) as entry:
            if episode_id is not None and entry.episode_id not in (None, episode_id):
                raise HostError(409, "This id belongs to a session that was seeded for another episode.")
            if entry.receipt is None:
                entry.is_closing = True
                try:
                    entry.receipt = await entry.session.release() if entry.session else b""
                except Exception as error:
                    reason = f"The session could not be released, so close it again: {describe(error)}"
                    raise HostError(500, reason) from error
                entry.session = None
                self.retain(entry, len(entry.receipt))
            return entry.receipt

    def find(self, cookie: str) -> SessionEntry[SessionT]:
        if entry := self.by_cookie.get(cookie):
            return entry
        if not cookie.startswith(self._prefix):
            raise HostError(401, "This needs the cookie that this server set when it seeded the session.")
        claim = self.credentials.read(cookie)  # a server that has been restarted may have another secret
        if claim is None or claim.owner != self._pool.owner:
            raise HostError(503, "The worker that held this session is gone; start a new attempt.")
        raise HostError(410, "This session ended some time ago, and is no longer kept.")

    def retain(self, entry: SessionEntry[SessionT], size: int) -> None:
        """Keep `entry` only for the retention period, to answer retries. `size` is its stored responses in bytes."""
        self._retained_count += 1
        entry.retention_key = f"{entry.key}.{self._retained_count}"
        self._retention.retain(entry.retention_key, size)

    def remove(self, entry: SessionEntry[SessionT]) -> None:
        """Free the entry's id for another seed."""
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]
            self.by_cookie.pop(entry.cookie, None)

    def _expire(self, retention_key: str) -> None:
        entry = self._entries.get(retention_key.partition(".")[0])
        if entry is not None and entry.retention_key == retention_key:
            self.remove(entry)

    @asynccontextmanager
    async def _lock_entry(self, session_id: str, cookie: str) -> AsyncIterator[SessionEntry[SessionT]]:
        key = compute_digest(session_id)
        # The agent has the cookie, so its model must not be able to use it to reach another session.
        if cookie and not cookie.startswith(f"{self._prefix}{key}."):
            raise HostError(409, "This request carries the cookie of another session.")
        while True:
            entry = self._entries.get(key) or self._entries.setdefault(key, SessionEntry(key))
            async with entry.lock:
                if self._entries.get(key) is entry:  # otherwise it was removed while waiting for the lock
                    try:
                        yield entry
                    finally:
                        if entry.session is None and entry.receipt is None:
                            self.remove(entry)
                    return
