"""Detects when the event loop is blocked, for how long, and by which episode.

A heartbeat timer measures the loop's lag. While the heartbeat is overdue, a thread samples the running task.
"""

import asyncio
import faulthandler
import itertools
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gym_host.concurrency import activity
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.concurrency.spans import Spans
from gym_host.concurrency.stacks import find_plugin_line

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.05
_MIN_BLOCK_SECONDS = 0.02
_LOGGED_BLOCK_SECONDS = 0.5
_BUSY_CPU_FRACTION = 0.1
_LOG_INTERVAL_SECONDS = 60
_ADVICE = "Move slow work to a plain def tool, asyncio.to_thread() or run_in_process()."


def _read_cpu_seconds() -> tuple[float, float]:
    """Return the CPU time of this thread and that of all other threads."""
    thread_seconds = time.thread_time()
    return thread_seconds, time.process_time() - thread_seconds


class LoopMonitor:
    def __init__(self, stall_timeout: float, on_heartbeat: Callable[[], None]) -> None:
        self.exits_on_stall = False
        self._hard_timeout: float | None = None
        self._stall_timeout = stall_timeout
        self._on_heartbeat = on_heartbeat
        self._blocked_spans = Spans()
        self._attributed_spans = Spans()
        """The blocked spans that are attributed to an episode."""
        self._samples: list[tuple[EpisodeContext | None, float]] = []
        self._next_log_times: dict[str, float] = {}
        self._heartbeat_counter = itertools.count(1)
        self._next_heartbeat = float("inf")
        self._cpu_baseline = (0.0, 0.0)
        self._stopped = threading.Event()

    def start(self) -> None:
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        activity.set_counter(1, 1)
        self._run_heartbeat()
        self._stopped = threading.Event()
        threading.Thread(target=self._sample_loop, args=(self._stopped,), name="gym-host-monitor", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._timer.cancel()
        self._next_heartbeat = float("inf")
        activity.set_counter(0, 0)
        if self._hard_timeout is not None:
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop monitoring within the block, for start-up work that may block the loop indefinitely."""
        self.stop()
        yield
        self.start()

    def set_hard_timeout(self, seconds: float) -> None:
        """Make faulthandler dump the stacks and exit after a stall of `seconds`, even if Python cannot run."""
        self._hard_timeout = seconds
        faulthandler.dump_traceback_later(seconds, exit=True, file=2)

    def get_blocked_seconds(self, episode: EpisodeContext, since: float, *, attributed_only: bool = False) -> float:
        """Return the seconds after `since` in which something other than `episode` blocked the loop.

        With `attributed_only`, count only the time that is attributed to another episode.
        """
        self._record_lag()
        holds = self._attributed_spans if attributed_only else self._blocked_spans
        return max(holds.get_seconds_since(since) - (episode.holds.get_seconds_since(since) if episode.holds else 0), 0)

    def _run_heartbeat(self) -> None:
        self._record_lag()
        self._next_heartbeat, self._cpu_baseline = time.monotonic() + _HEARTBEAT_SECONDS, _read_cpu_seconds()
        self._timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._run_heartbeat)
        activity.set_counter(0, heartbeat := next(self._heartbeat_counter))
        if self._hard_timeout is not None and heartbeat % 10 == 0:  # not each time, since it starts a thread
            self.set_hard_timeout(self._hard_timeout)
        self._on_heartbeat()

    def _record_lag(self) -> None:
        now = time.monotonic()
        if (lag := now - self._next_heartbeat) < _MIN_BLOCK_SECONDS:
            return
        self._next_heartbeat, samples, self._samples = now, self._samples, []
        self._blocked_spans.add(now, lag)
        before, self._cpu_baseline = self._cpu_baseline, _read_cpu_seconds()
        thread_seconds, other_seconds = (
            after - earlier for earlier, after in zip(before, self._cpu_baseline, strict=True)
        )
        if other_seconds > lag * _BUSY_CPU_FRACTION:  # the loop may only have waited for the GIL
            lag = min(lag, thread_seconds)
        sampled = sum(seconds for _, seconds in samples)
        if attributed := sum(seconds for episode, seconds in samples if episode is not None):
            self._attributed_spans.add(now, lag * attributed / sampled)
        for episode in {episode for episode, _ in samples if episode is not None}:
            episode.holds = episode.holds or Spans()
            episode.holds.add(
                now, lag * sum(seconds for sampled_episode, seconds in samples if sampled_episode is episode) / sampled
            )

    def _sample_loop(self, stopped: threading.Event) -> None:
        last, blocker, blocked_seconds, stalled = time.monotonic(), None, 0.0, 0.0
        for tick in itertools.count(2):
            if stopped.wait(_HEARTBEAT_SECONDS):
                return
            activity.set_counter(1, tick)
            now = time.monotonic()
            seconds, last, lag = now - last, now, now - self._next_heartbeat
            if lag < _MIN_BLOCK_SECONDS or not self._loop.is_running():
                blocker, stalled = None, 0
                continue
            episode, seconds = self._get_running_episode(), min(seconds, lag)
            self._samples.append((episode, seconds))
            before = blocked_seconds if episode is blocker else 0
            blocker, blocked_seconds = episode, before + seconds
            if episode is not None and before < _LOGGED_BLOCK_SECONDS <= blocked_seconds:
                self._log_blocking(episode, now)
            # One long gap is not an ongoing stall: the process was suspended, or the C code has returned.
            before, stalled = min(stalled, lag), min(stalled + min(seconds, 1), lag)
            if before < self._stall_timeout <= stalled:
                self._log_stall(episode)

    def _get_running_episode(self) -> EpisodeContext | None:
        task = asyncio.current_task(self._loop)
        return None if task is None else task.get_context().get(current_episode)

    def _get_loop_stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames().get(self._thread_id))

    def _log_blocking(self, episode: EpisodeContext, now: float) -> None:
        line = find_plugin_line((frame.filename, frame.lineno) for frame in reversed(self._get_loop_stack()))
        if line is not None and now > self._next_log_times.get(line, 0):
            self._next_log_times[line] = now + _LOG_INTERVAL_SECONDS
            log.warning("%s is holding the event loop, and so every episode, at %s. %s", episode.label, line, _ADVICE)

    def _log_stall(self, episode: EpisodeContext | None) -> None:
        attribution, stack = (
            f" by {episode.label}" if episode else "",
            "".join(self._get_loop_stack().format()).rstrip(),
        )
        log.error(
            "the event loop has been held for %g s (--stall-timeout)%s:\n%s", self._stall_timeout, attribution, stack
        )
        if self.exits_on_stall:
            os._exit(1)
