"""Records which episode's code a worker is running, in shared memory that its supervisor reads.

The record stays readable after the worker crashes, or while it is blocked in C code that holds the GIL.
"""

import asyncio
import hashlib
import mmap
import struct
import threading
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gym_host.concurrency.context import EpisodeContext, current_episode

_ENTRY = struct.Struct("QQ16s224s")
_ENTRY_COUNT = 8192
_COUNTERS_SIZE = 16
SIZE = _COUNTERS_SIZE + _ENTRY_COUNT * _ENTRY.size
_LOOP_ENTRY = slice(_COUNTERS_SIZE, _COUNTERS_SIZE + _ENTRY.size)


class ActivityEntry(NamedTuple):
    native_id: int
    key: bytes
    """The hash of the full label, since `label` may be truncated."""
    label: str


def hash_label(label: str) -> bytes:
    return hashlib.blake2b(label.encode(errors="replace"), digest_size=16).digest()


class Activity:
    """Two counters, and an entry for the event loop and for each busy thread, in a file of `SIZE` bytes."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)
        self.counters = memoryview(self._memory)[:_COUNTERS_SIZE].cast("Q")
        """The heartbeat counts of the event loop and of its monitor thread. 0 while the monitor is stopped."""
        self._free_indices = list(range(_ENTRY_COUNT - 1, 0, -1))

    def close(self) -> None:
        self.counters.release()
        self._memory.close()

    @property
    def loop_thread(self) -> int:
        return int(_ENTRY.unpack_from(self._memory, _COUNTERS_SIZE)[0])

    def running(self) -> dict[int, ActivityEntry]:
        """Return the active entries by thread ident."""
        entries = _ENTRY.iter_unpack(self._memory[_COUNTERS_SIZE:])
        return {
            ident: ActivityEntry(native_id, key, label.rstrip(b"\0").decode(errors="ignore"))
            for ident, native_id, key, label in entries
            if any(label[:1])
        }


_activity: Activity | None = None
_idle_entry = b""


def start_recording(descriptor: int) -> None:
    """Start recording this process's activity in the file `descriptor`. Call it in the event loop's thread."""
    global _activity, _idle_entry
    _activity, _idle_entry = Activity(descriptor), _pack_entry("")
    _activity._memory[_LOOP_ENTRY] = _idle_entry


def set_counter(counter: int, value: int) -> None:
    if _activity is not None:
        _activity.counters[counter] = value


def track_coroutine[T](coroutine: Coroutine[Any, Any, T], episode: EpisodeContext) -> Coroutine[Any, Any, T]:
    """Wrap `coroutine` so that each of its steps is attributed to `episode`."""
    if _activity is None:
        return coroutine
    episode.activity_entry = episode.activity_entry or _pack_entry(episode.label)
    return _TrackedCoroutine(coroutine, _activity._memory, episode.activity_entry)


def track_all_tasks() -> None:
    """Also track the tasks that episodes create. This adds a microsecond to every task of the loop."""

    def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        episode = current_episode.get()
        return asyncio.Task(coroutine if episode is None else track_coroutine(coroutine, episode), loop=loop, **options)

    asyncio.get_running_loop().set_task_factory(create_task)


@contextmanager
def track_thread(episode: EpisodeContext | None) -> Iterator[None]:
    if _activity is None or episode is None or not _activity._free_indices:
        yield
        return
    index = _activity._free_indices.pop()
    entry = slice(start := _COUNTERS_SIZE + index * _ENTRY.size, start + _ENTRY.size)
    _activity._memory[entry] = _pack_entry(episode.label)
    try:
        yield
    finally:
        _activity._memory[entry] = _idle_entry
        _activity._free_indices.append(index)


def _pack_entry(label: str) -> bytes:
    return _ENTRY.pack(
        threading.get_ident(), threading.get_native_id(), hash_label(label), label.encode(errors="replace")
    )


class _TrackedCoroutine[T](Coroutine[Any, Any, T]):
    __slots__ = ("_coroutine", "_entry_bytes", "_memory")

    def __init__(self, coroutine: Coroutine[Any, Any, T], memory: mmap.mmap, entry: bytes) -> None:
        self._coroutine, self._memory, self._entry_bytes = coroutine, memory, entry

    def send(self, value: Any = None) -> Any:
        memory = self._memory
        outer_entry, memory[_LOOP_ENTRY] = memory[_LOOP_ENTRY], self._entry_bytes
        try:
            return self._coroutine.send(value)
        finally:
            memory[_LOOP_ENTRY] = outer_entry

    __next__ = send

    def throw(self, *error: Any) -> Any:
        memory = self._memory
        outer_entry, memory[_LOOP_ENTRY] = memory[_LOOP_ENTRY], self._entry_bytes
        try:
            return self._coroutine.throw(*error)
        finally:
            memory[_LOOP_ENTRY] = outer_entry

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self

    def __getattr__(self, name: str) -> Any:
        """anyio and debuggers read attributes such as `cr_frame`."""
        return getattr(self._coroutine, name)
