"""The warm processes, each with a monitor thread. Every event loop of the host's process shares them.

The pools that we compared do not fit: `anyio.to_process` and pebble run a user's `__main__` again, and one killed
process breaks all the calls of a loky or `concurrent.futures` executor.
"""

import asyncio
import atexit
import os
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

from gym_host.concurrency.subprocesses.warm_process import WarmProcess

_IDLE_SECONDS = 300


class Call:
    """`started` resolves when the function starts or fails to start."""

    def __init__(
        self, name: str, request: bytes, timeout: float | None, memory: int | None, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.name, self.request, self.timeout, self.memory = name, request, timeout, memory
        self.started: asyncio.Future[None] = loop.create_future()
        self.reply: asyncio.Future[bytes] = loop.create_future()
        self.is_cancelled = False
        self.process: WarmProcess | None = None
        """The process that is running the call."""
        self._loop = loop

    def report(self, outcome: bytes | Exception | None = None) -> None:
        """Tell the caller, from any thread, that the function has started or how it has ended."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._resolve_futures, outcome)

    def _resolve_futures(self, outcome: bytes | Exception | None) -> None:
        if not self.started.done():
            self.started.set_result(None)
        if outcome is None or self.reply.done():
            return
        if isinstance(outcome, bytes):
            self.reply.set_result(outcome)
        else:
            self.reply.set_exception(outcome)


class _Worker:
    def __init__(self) -> None:
        self.calls: SimpleQueue[Call | None] = SimpleQueue()
        self.process: WarmProcess | None = None

    def close_process(self) -> None:
        if (process := self.process) is not None:
            process.close()
            self.process = None


class ProcessPool:
    """Processes start on demand. Once all are busy, calls wait in FIFO order."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._queue: dict[Call, None] = {}
        self._is_closed = False

    def submit(self, call: Call) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().calls.put(call)
            elif len(self._workers) < self.size:
                worker = _Worker()
                threading.Thread(target=self._run_worker, args=(worker,), name="run_in_process", daemon=True).start()
                self._workers.add(worker)
                worker.calls.put(call)
            else:
                self._queue[call] = None

    def cancel(self, call: Call) -> None:
        if not call.reply.cancel() and not call.reply.cancelled():
            call.reply.exception()  # so that asyncio does not log it as never retrieved
        with self._lock:
            call.is_cancelled = True
            self._queue.pop(call, None)
            if call.process is not None:
                call.process.kill()

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
            self._workers.difference_update(idle)
        for worker in idle:
            worker.close_process()
            worker.calls.put(None)

    def close(self) -> None:
        """Kill every process, as the host exits."""
        self._is_closed = True
        self.close_idle()
        for worker in list(self._workers):
            if (process := worker.process) is not None:
                process.kill()

    def reset_after_fork(self) -> None:
        """A fork of the host has none of its threads, and must not keep its processes alive."""
        for worker in self._workers:
            if worker.process is not None:
                worker.process.disconnect()
        self._lock, self._workers, self._idle, self._queue = threading.Lock(), set(), [], {}

    def _run_worker(self, worker: _Worker) -> None:
        while (call := self._wait_for_call(worker)) is not None:
            outcome = self._run_call(worker, call)
            with self._lock:  # first, so that the caller's next call finds this process
                if self._queue:
                    queued = next(iter(self._queue))
                    del self._queue[queued]
                    worker.calls.put(queued)
                else:
                    self._idle.insert(len(self._idle) if worker.process else 0, worker)  # warm ones are taken first
            call.report(outcome)
            del call, outcome
        worker.close_process()

    def _wait_for_call(self, worker: _Worker) -> Call | None:
        with suppress(Empty):
            return worker.calls.get(timeout=_IDLE_SECONDS)
        with self._lock:
            if worker in self._idle:
                self._idle.remove(worker)
                self._workers.remove(worker)
                return None
        return worker.calls.get()

    def _run_call(self, worker: _Worker, call: Call) -> bytes | Exception:
        outcome: bytes | Exception
        try:
            if worker.process is not None and not worker.process.is_alive:
                worker.close_process()
            if self._is_closed:
                return RuntimeError("the host is exiting")
            process = worker.process = worker.process or WarmProcess()
            with self._lock:
                if call.is_cancelled:
                    return b""
                call.process = process
            outcome = process.run(call.name, call.request, call.timeout, call.memory, call.report)
        except Exception as error:
            outcome = error.with_traceback(None)
        with self._lock:
            call.process = None
            must_close = call.is_cancelled or isinstance(outcome, Exception)
        if must_close:
            worker.close_process()
        return outcome


shared = ProcessPool(min(32, (os.process_cpu_count() or 1) + 4))
atexit.register(shared.close)
os.register_at_fork(after_in_child=shared.reset_after_fork)
