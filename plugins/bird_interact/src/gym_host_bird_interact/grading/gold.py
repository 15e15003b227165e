"""Execution of gold SQL, always on a state that no submission has modified."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import NamedTuple

from gym_host_bird_interact.databases.base import Result, SqlError
from gym_host_bird_interact.databases.states import Databases, State
from gym_host_bird_interact.grading.contents import Contents, read_contents
from gym_host_bird_interact.grading.official import get_row_limit

_CACHE_BYTES = 128 << 20
_BYTES_PER_ENTRY = 4096
_BYTES_PER_CELL = 200
_NONDETERMINISTIC_SQL = re.compile(
    r"\b(now|today|tomorrow|yesterday|current_(date|time)\w*|localtime\w*|timeofday|unixepoch|\w*random\w*"
    r"|(clock|statement|transaction)_timestamp)\b|\bage\s*\(|\b(date|time|datetime|julianday)\s*\(\s*\)",
    re.IGNORECASE,
)
# Matches column defaults, and trigger and routine bodies, from which whitespace has been removed.
_NONDETERMINISTIC_DEFINITION = re.compile(
    r"now\(|'now'|'today'|current_(date|time)|localtime|_timestamp\(|unixepoch\(|random|(date|time)\(\)", re.IGNORECASE
)


class GoldError(Exception):
    """The gold SQL failed. The database's message may quote it, and is therefore omitted."""


@contextmanager
def wrap_gold_errors() -> Iterator[None]:
    try:
        yield
    except SqlError:
        raise GoldError from None


class GoldRun(NamedTuple):
    result: Result
    wrote: bool
    contents: Contents | None = None

    @property
    def size_bytes(self) -> int:
        """The approximate memory use, including the values that grading derives from the result."""
        cell_count = len(self.result.rows or ()) * (len(self.result.columns) + 1)
        definition_bytes = sum(len(text) + _BYTES_PER_CELL for text in _list_definitions(self.contents))
        return _BYTES_PER_ENTRY + self.result.size + cell_count * _BYTES_PER_CELL + definition_bytes


class GoldRunner:
    """Runs gold SQL with an LRU cache, since all rollouts of a task need the same results."""

    def __init__(self, databases: Databases) -> None:
        self._databases = databases
        self._cache: OrderedDict[Hashable, tuple[GoldRun, int]] = OrderedDict()
        self._cache_bytes = 0
        self._tasks: dict[Hashable, asyncio.Task[GoldRun]] = {}

    def start(self, state: State, scripts: Sequence[str], *, truncated: bool) -> asyncio.Task[GoldRun] | None:
        """Start a `run` shared by all episodes. Return None if the result is already cached or is not cacheable."""
        key = ("result", state, tuple(scripts), truncated)
        if key not in self._tasks and key not in self._cache and not _is_nondeterministic(state, scripts):
            # A new context isolates the task from the timeouts of the episode that starts it.
            task = asyncio.create_task(self.run(state, scripts, truncated=truncated), context=Context())
            task.add_done_callback(partial(self._on_task_done, key))
            self._tasks[key] = task
        return self._tasks.get(key)

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def run(self, state: State, scripts: Sequence[str], *, truncated: bool = False) -> GoldRun:
        """Return the last script's result. If `truncated` is true, apply the official service's row limit."""
        key = ("result", state, tuple(scripts), truncated)
        if (run := self._get_cached(key)) is None:
            result = Result()
            with wrap_gold_errors():
                async with self._databases.session(state, gold=True) as session:
                    for script in scripts:
                        result = await session.run(script, get_row_limit(script) if truncated else None)
            self._store(key, run := GoldRun(result, session.wrote), state, scripts)
        return run

    async def get_contents(self, state: State, scripts: Sequence[str], view_decimals: int) -> tuple[Result, Contents]:
        """Return the result of `scripts` and the database contents after them."""
        key = ("contents", state, tuple(scripts), view_decimals)
        if (run := self._get_cached(key)) is None:
            with wrap_gold_errors():
                async with self._databases.copy(state, gold=True) as copy:
                    initial = await read_contents(copy, view_decimals)
                    for script in scripts:
                        result = await copy.run(script)
                    expected = await read_contents(copy, view_decimals)
            if result.rows is None and expected == initial:  # a no-op submission would pass
                raise GoldError
            self._store(key, run := GoldRun(result, True, expected), state, scripts)
        assert run.contents is not None
        return run.result, run.contents

    def _on_task_done(self, key: Hashable, task: asyncio.Task[GoldRun]) -> None:
        del self._tasks[key]
        if not task.cancelled():
            task.exception()  # mark it as retrieved, since the task may have no waiter

    def _get_cached(self, key: Hashable) -> GoldRun | None:
        if key not in self._cache:
            return None
        self._cache.move_to_end(key)
        return self._cache[key][0]

    def _store(self, key: Hashable, run: GoldRun, state: State, scripts: Sequence[str]) -> None:
        if key in self._cache or _is_nondeterministic(state, scripts):
            return
        if any(map(_NONDETERMINISTIC_DEFINITION.search, _list_definitions(run.contents))):
            return
        if (size_bytes := run.size_bytes + sum(map(len, scripts))) <= _CACHE_BYTES:
            self._cache[key] = run, size_bytes
            self._cache_bytes += size_bytes
            while self._cache_bytes > _CACHE_BYTES:
                self._cache_bytes -= self._cache.popitem(last=False)[1][1]


def _is_nondeterministic(state: State, scripts: Sequence[str]) -> bool:
    return any(map(_NONDETERMINISTIC_SQL.search, (*scripts, *(step.sql for step in state.steps))))


def _list_definitions(contents: Contents | None) -> list[str]:
    return [*(text for _, text in contents.objects), *contents.code] if contents else []
