"""The scheduling state of an episode: its label, and the time that is excluded from its time limits."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from gym_host.concurrency.spans import Spans


class OwnTimeoutError(TimeoutError):
    """A timeout that already excludes scheduling delay, so no other episode caused it."""


class Scheduling(Protocol):
    """The `Scheduler` of the episode's host."""

    @property
    def threads(self) -> Executor: ...

    def delay(self, episode: EpisodeContext, seconds: float) -> float: ...

    def was_recently_blocked(self, episode: EpisodeContext) -> bool: ...


class ThreadJob(Protocol):
    def get_cpu_seconds(self) -> float: ...

    def get_lost_seconds(self) -> float: ...


@dataclass(slots=True, eq=False)
class EpisodeContext:
    label: str
    """The episode's name in log lines."""
    scheduler: Scheduling | None = None
    holds: Spans | None = None
    """The spans in which the episode blocked the event loop."""
    waits: Spans | None = None
    """The spans in which it was queued for a thread or a process."""
    slowed: Spans | None = None
    """The spans in which its finished thread jobs waited for the GIL."""
    computed: Spans | None = None
    """The CPU time of its finished thread jobs."""
    process_calls: int = 0
    jobs: set[ThreadJob] | None = None
    """Its unfinished thread jobs."""
    activity_entry: bytes = b""
    outage_seconds: float = 0
    """Time spent on model calls that were retried, excluding `outage_waits`."""
    outage_timeout: float = 0
    """Seconds that a model call waits for a server that is down."""
    outage_waits: Spans | None = None
    """The spans in which a model call waited for a server that was down."""
    model_call_cancelled: bool = False
    usage: Any = None
    """The `UsageContext`, once `models.usage_context.get_usage` has created it. This package does not read it."""
    attachments: dict[str, bytes | int] | None = None
    """By name, the content that `attach()` got, or its size if it did not fit in `max_attachment_bytes`."""
    max_attachment_bytes: int = 0

    def has_excessive_outages(self, time_limit: float, baseline: float = 0) -> bool:
        """Return whether outages since `baseline` took over a tenth of `time_limit`, which excuses a timeout."""
        return self.outage_seconds - baseline > time_limit / 10

    def delay(self, seconds: float) -> float:
        """Return the part of the last `seconds` that was lost to other episodes or to outages."""
        delay = self.scheduler.delay(self, seconds) if self.scheduler else 0
        return min(delay + self.get_outage_wait(seconds), seconds) if self.outage_waits else delay

    def get_outage_wait(self, seconds: float = math.inf) -> float:
        """Return the part of the last `seconds` that was spent waiting for a model server that was down."""
        return min(self.outage_waits.get_seconds_since(monotonic() - seconds), seconds) if self.outage_waits else 0

    @contextmanager
    def wait_for_outage(self, *, since: float) -> Iterator[None]:
        """Exclude the time from `since` to the end of the block from all time limits."""
        self.outage_waits = self.outage_waits or Spans()
        self.outage_waits.add(now := monotonic(), now - since)
        end_span = self.outage_waits.begin()
        try:
            yield
        finally:
            end_span()

    def was_starved(self, error: BaseException) -> bool:
        """Return whether `error` is a plugin's timeout that expired because another episode blocked the loop."""
        is_timeout = any("Timeout" in base.__name__ for base in type(error).__mro__)
        is_timeout &= not isinstance(error, OwnTimeoutError)
        return is_timeout and self.scheduler is not None and self.scheduler.was_recently_blocked(self)

    def begin_wait(self) -> Callable[[], None]:
        """Start a span of `waits`, and return the function that ends it."""
        self.waits = self.waits or Spans()
        return self.waits.begin()


current_episode: ContextVar[EpisodeContext | None] = ContextVar("current_episode", default=None)
"""Set while an episode's `run()`, cleanups or tools are running."""


@contextmanager
def waiting() -> Iterator[None]:
    """Exclude the block, which waits for a shared resource, from the current episode's time limits."""
    episode = current_episode.get()
    end_span = episode.begin_wait() if episode else None
    try:
        yield
    finally:
        if end_span is not None:
            end_span()
