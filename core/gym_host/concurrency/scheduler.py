"""The event loop and threads that a host's episodes share, and each episode's scheduling delay."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gym_host.concurrency.context import EpisodeContext
from gym_host.concurrency.default_executor import use_episode_threads
from gym_host.concurrency.loop_monitor import LoopMonitor
from gym_host.concurrency.thread_pool import ThreadPool
from gym_host.limits import Limits

_MAX_STUCK_PER_THREAD = 4
_MIN_STUCK_LIMIT = 16
_SPINNING_SECONDS = 2


class Scheduler:
    def __init__(self, limits: Limits, on_stuck_count: Callable[[int], None]) -> None:
        self.threads = ThreadPool(limits.tool_threads)
        self.monitor = LoopMonitor(limits.stall_timeout, self._check_threads)
        self.has_too_many_stuck = False
        self.on_too_many_stuck: Callable[[], object] = lambda: None
        self.max_spinning: int | None = None
        """The limit on stuck threads that still use CPU, since each of them slows the whole process."""
        self._on_stuck_count = on_stuck_count
        self._max_stuck = max(_MAX_STUCK_PER_THREAD * limits.tool_threads, _MIN_STUCK_LIMIT)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.monitor.start()
        try:
            with use_episode_threads(asyncio.get_running_loop()):
                yield
        finally:
            self.monitor.stop()
            self.threads.shutdown()

    def delay(self, episode: EpisodeContext, seconds: float) -> float:
        """Return the part of the last `seconds` that `episode` lost to other episodes."""
        since = time.monotonic() - seconds
        jobs = list(episode.jobs or ())
        slowed = max((job.get_lost_seconds() for job in jobs), default=0)
        slowed += episode.slowed.get_seconds_since(since) if episode.slowed else 0
        waited = episode.waits.get_seconds_since(since) if episode.waits else 0
        # The episode's own threads may have held the GIL.
        computed = sum(job.get_cpu_seconds() for job in jobs) + (
            episode.computed.get_seconds_since(since) if episode.computed else 0
        )
        return min(max(self.monitor.get_blocked_seconds(episode, since), slowed) + waited, max(seconds - computed, 0))

    def was_recently_blocked(self, episode: EpisodeContext) -> bool:
        return self.monitor.get_blocked_seconds(episode, time.monotonic() - 1, attributed_only=True) >= 0.5

    def _check_threads(self) -> None:
        stuck = list(self.threads.stuck.items())
        self._on_stuck_count(len(stuck))
        too_many = len(stuck) >= self._max_stuck
        if self.max_spinning is not None:
            too_many |= (
                sum(job.get_cpu_seconds() - baseline > _SPINNING_SECONDS for job, baseline in stuck)
                >= self.max_spinning
            )
        is_new, self.has_too_many_stuck = too_many and not self.has_too_many_stuck, too_many
        if is_new:
            self.on_too_many_stuck()
