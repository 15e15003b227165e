"""A thread pool that replaces stuck threads, and whose threads never prevent the process from exiting.

No library's pool does either. With `concurrent.futures` and with anyio 4.16, a process whose tool is stuck for 6 s
takes those 6 s to exit, and with this 0.2 s. A call through anyio also costs 139 µs of CPU, against 79 µs.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from gym_host.concurrency import activity
from gym_host.concurrency.context import current_episode
from gym_host.concurrency.spans import Spans

_MIN_CPU_FRACTION = 0.01
"""A thread with a lower CPU fraction, and far less CPU than the others, is sleeping rather than starved."""
_MIN_RECORDED_SECONDS = 0.02
_MAX_SLOWDOWN_FACTOR = 5
"""On a busy machine, a thread holds the GIL for up to this multiple of its CPU time."""


class Job(Future[Any]):
    """Cancellation cannot stop a running job. It then counts as stuck until it returns."""

    def __init__(self, pool: ThreadPool, function: Callable[[], Any]) -> None:
        super().__init__()
        self.function = function
        self.episode = current_episode.get()
        self.end_wait: Callable[[], None] = lambda: None
        self.has_returned = False
        self._pool = pool
        self._cpu_clock_id: int | None = None
        self._start_times = (0.0, 0.0, 0.0)

    def cancel(self) -> bool:
        self.end_wait()
        if not (cancelled := super().cancel()):
            self._pool.abandon(self)
        return cancelled

    def record_start(self) -> None:
        """Call in the job's thread."""
        self.end_wait()
        self._start_times = (time.monotonic(), time.thread_time(), time.process_time())
        if hasattr(time, "pthread_getcpuclockid"):
            self._cpu_clock_id = time.pthread_getcpuclockid(threading.get_ident())

    def record_end(self) -> None:
        """Call in the job's thread. The episode stores the times, since its tool call may outlast the job."""
        now, episode = time.monotonic(), self.episode
        if episode is not None and now - self._start_times[0] > _MIN_RECORDED_SECONDS:
            episode.slowed, episode.computed = episode.slowed or Spans(), episode.computed or Spans()
            episode.slowed.add(now, self.get_lost_seconds())
            episode.computed.add(now, self.get_cpu_seconds())
        self._cpu_clock_id = None

    def get_cpu_seconds(self) -> float:
        """Return the job's CPU time, or 0 if the platform has no per-thread clock."""
        with contextlib.suppress(OSError):
            return 0 if self._cpu_clock_id is None else time.clock_gettime(self._cpu_clock_id) - self._start_times[1]
        return 0

    def get_lost_seconds(self) -> float:
        """Return the time in which the job was runnable but other threads held the GIL."""
        job_seconds, elapsed = self.get_cpu_seconds(), time.monotonic() - self._start_times[0]
        other_seconds = time.process_time() - self._start_times[2] - job_seconds
        fair_share = other_seconds / (self._pool.running_count or 1)
        is_computing = job_seconds > min(elapsed * _MIN_CPU_FRACTION, fair_share / 4) and self not in self._pool.stuck
        return max(min(elapsed - job_seconds, other_seconds * _MAX_SLOWDOWN_FACTOR), 0) if is_computing else 0


class ThreadPool(ThreadPoolExecutor):
    """Threads start on demand. An event loop requires this base class of its default executor."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.stuck: dict[Job, float] = {}
        """The CPU seconds that each stuck job had used when it was abandoned."""
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = 0
        self._pending_count = 0

    @property
    def running_count(self) -> int:
        return min(self._pending_count, self.size) + len(self.stuck)

    def submit[**P, T](self, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> Future[T]:
        job = Job(self, functools.partial(function, *arguments, **keywords))
        with self._lock:
            self._ensure_thread(self._pending_count + 1)
            self._pending_count += 1
            # Queueing behind the episode's own jobs counts towards its time limits.
            if self._pending_count > self.size and job.episode is not None and not job.episode.jobs:
                job.end_wait = job.episode.begin_wait()
            if job.episode is not None:
                job.episode.jobs = job.episode.jobs or set()
                job.episode.jobs.add(job)
        self._jobs.put(job)
        return job

    def abandon(self, job: Job) -> None:
        with self._lock:
            if not job.has_returned and job not in self.stuck:
                self.stuck[job] = job.get_cpu_seconds()
                self._thread_count -= 1
                self._pending_count -= 1
                self._ensure_thread(self._pending_count)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop the threads after the queued jobs. `wait` is ignored."""
        with self._lock:
            for _ in range(self._thread_count):
                self._jobs.put(None)
            self._thread_count = 0

    def _ensure_thread(self, job_count: int) -> None:
        if self._thread_count < min(job_count, self.size):
            threading.Thread(target=self._run_worker, name="gym-host-tool", daemon=True).start()
            self._thread_count += 1

    def _run_worker(self) -> None:
        while (job := self._jobs.get()) and self._run_job(job):
            del job  # an idle thread must not keep the last call's episode alive

    def _run_job(self, job: Job) -> bool:
        """Return false if this thread was replaced while the job ran."""
        resolve_future: Callable[[], object] | None = None
        if job.set_running_or_notify_cancel():
            job.record_start()
            try:
                with activity.track_thread(job.episode):
                    resolve_future = functools.partial(job.set_result, job.function())
            except BaseException as error:
                resolve_future = functools.partial(job.set_exception, error)
            job.record_end()
        with self._lock:  # first, so that the caller's next job finds this thread free
            job.has_returned, is_in_pool = True, self.stuck.pop(job, None) is None
            self._pending_count -= is_in_pool
            if job.episode is not None and job.episode.jobs:
                job.episode.jobs.discard(job)
        if resolve_future is not None:
            resolve_future()
        return is_in_pool
