"""The retry and backoff policy that all retries in the host use."""

import asyncio
import random

_INITIAL_BACKOFF = 0.25
_MAX_RETRY_AFTER = 120
_QUOTA_WINDOW = 62
"""Seconds after which a per-minute quota has certainly reset."""
_QUOTA_STEPS = (1, 4, 16)


def is_retryable(status: int) -> bool:
    return status in (408, 425, 429) or status >= 500


class Retries:
    """The retries of one operation: `while has_failed(await work()) and await retries.wait(): ...`."""

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        self._retry_count = 0

    def allow(self, retry_after: float | None = None) -> bool:
        """Return whether a retry remains and `retry_after` is at most `_MAX_RETRY_AFTER`."""
        return self._retry_count < self._max_retries and (retry_after or 0) <= _MAX_RETRY_AFTER

    def take(self, retry_after: float | None = None, *, rate_limited: bool = False) -> float:
        """Consume a retry, and return its backoff in seconds."""
        retry_index, self._retry_count = self._retry_count, self._retry_count + 1
        if rate_limited and retry_after is None:
            steps = _QUOTA_STEPS[
                : self._max_retries
            ]  # the first three delays, or all if there are fewer, fill the window
            return _QUOTA_WINDOW * steps[min(retry_index, len(steps) - 1)] / sum(steps) * random.uniform(1, 1.1)
        return max(_INITIAL_BACKOFF * 2.0 ** min(retry_index, 6) * random.uniform(1, 1.5), retry_after or 0)

    async def wait(self, retry_after: float | None = None) -> bool:
        """Sleep until the next retry. Return false immediately if none is allowed."""
        if allowed := self.allow(retry_after):
            await asyncio.sleep(self.take(retry_after))
        return allowed
