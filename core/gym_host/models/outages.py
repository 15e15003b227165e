"""Deciding whether a failed model call waits for its server, for up to `--outage-timeout`."""

import logging
import math
from collections.abc import Awaitable, Callable
from time import monotonic

from gym_host.models.errors import Diagnosis, ModelError

log = logging.getLogger(__name__)

_STALE_SECONDS = 60
"""If no call has found the server down for this long, the next such call starts a new outage."""
_UNVERIFIED_URL_SECONDS = 5
"""Seconds to tolerate a plain 503 from a URL that has never worked. An HTTP proxy returns 503 for a wrong host."""


class OutageTracker:
    """One server's current outage, shared by all calls to it.

    `probe(error)` returns whether the server also fails a request that contains no agent input.
    """

    def __init__(self, probe: Callable[[ModelError], Awaitable[bool]]) -> None:
        self.has_responded = False
        self._probe = probe
        self._down_since: float | None = None
        self._unverified_deadline: float | None = None
        self._last_down_at = self._recovered_at = -math.inf

    def mark_up(self) -> None:
        if self._down_since is not None:
            self._down_since, self._recovered_at = None, monotonic()

    def get_last_retry_delay(self, diagnosis: Diagnosis, timeout: float) -> float:
        """Return the seconds to delay the last retry, to outlast a brief 503 from a URL that has never worked."""
        if self.has_responded or not diagnosis.is_unavailable:
            return 0
        if self._unverified_deadline is None:
            self._unverified_deadline = monotonic() + _UNVERIFIED_URL_SECONDS
        return min(max(self._unverified_deadline - monotonic(), 0), timeout)

    async def should_wait(self, error: ModelError, started: float, timeout: float, *, is_last_attempt: bool) -> bool:
        """Return whether the whole server is down, in which case the call waits without using a retry.

        Raises `ModelError` once the server has been down for `timeout` seconds.
        """
        diagnosis = error.diagnosis
        if not (self.has_responded or diagnosis.is_unavailable):  # the URL may be wrong
            return False
        if not diagnosis.is_down:
            if not (is_last_attempt and diagnosis.may_be_down):
                return False
            if not await self._probe(error):
                self.mark_up()
                return self._recovered_at > started  # the server recovered during this attempt
        now, is_verified = monotonic(), self.has_responded or diagnosis.is_down
        timeout = timeout if is_verified else min(timeout, _UNVERIFIED_URL_SECONDS)
        if self._down_since is None or now - self._last_down_at > _STALE_SECONDS:
            self._down_since = now
            log.warning("The model's server is down, so its calls are waiting for it, up to %g s: %s", timeout, error)
        self._last_down_at = now
        if now - self._down_since > timeout:
            reason = f"the model's server has been down for {timeout:g} s (--outage-timeout): {error}"
            if not is_verified:
                reason = f"the model's server is down, or its URL is wrong, since it has never worked: {error}"
            raise ModelError(reason, Diagnosis("model_down", terminal=False)) from None
        return True
