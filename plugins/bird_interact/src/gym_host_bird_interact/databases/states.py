"""Database states, stored as lists of scripts and materialized on demand.

An episode holds only a `State`, which is a few strings, so an open episode uses no connection and no disk space.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple

from gym_host_bird_interact.databases.base import Copy, Engine, ReadOnlyError, Result, Snapshot, SqlError
from gym_host_bird_interact.databases.slots import SHORT_SECONDS, SlotPool
from gym_host_bird_interact.databases.time_accounting import acquire_tracked, track_wait
from gym_host_bird_interact.sql.statements import get_single_query

_MAX_CACHED_SNAPSHOTS = 64
_MAX_SUBMISSION_COPIES = 16
_RESERVED_COPIES = {SHORT_SECONDS: 4}
_MAX_GOLD_COPIES = 2
_MAX_CONCURRENT_BUILDS = 4


class Step(NamedTuple):
    """One script of a state. Its errors are ignored unless `required` is true."""

    sql: str
    required: bool = True


@dataclass(frozen=True)
class State:
    """A database of the dataset and the scripts applied to it."""

    database: str
    steps: tuple[Step, ...] = ()
    episode: str | None = None
    """A unique id, set when the steps include an agent's SQL so that no other episode shares the state."""

    def append_scripts(self, scripts: Iterable[str], *, required: bool = True) -> State:
        """Return this state with `scripts` appended to its steps."""
        steps = tuple(Step(sql, required) for sql in scripts)
        return State(self.database, self.steps + steps, self.episode)


class StateBuildError(SqlError):
    """A state could not be built. The message omits the cause, which may quote the task's SQL."""

    def __init__(self) -> None:
        super().__init__("The SQL that leads to this state of the database failed when it was run again.")


@dataclass
class _CacheEntry:
    build_task: asyncio.Task[Snapshot]
    reader_count: int = 0
    is_evicted: bool = False

    def discard_if_unused(self) -> None:
        if self.is_evicted and not self.reader_count:
            self.build_task.add_done_callback(_discard_snapshot)
            self.build_task.cancel()


def _discard_snapshot(build_task: asyncio.Task[Snapshot]) -> None:
    if not build_task.cancelled() and build_task.exception() is None:
        build_task.result().discard()


class Databases:
    """Runs SQL on any state of one engine's databases."""

    def __init__(self, engine: Engine) -> None:
        self.dialect = engine.dialect
        self._engine = engine
        self._generation = 0
        self._snapshots: OrderedDict[State, _CacheEntry] = OrderedDict()
        self._builds: set[asyncio.Task[Snapshot]] = set()
        # A submission may wait for gold SQL, and both may wait for a snapshot. Separate limits prevent deadlock.
        self._submission_slots = SlotPool(_MAX_SUBMISSION_COPIES, _RESERVED_COPIES)
        self._gold_semaphore = asyncio.Semaphore(_MAX_GOLD_COPIES)
        self._build_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_BUILDS)

    async def read(self, state: State, statement: str, row_limit: int | None = None) -> Result:
        """Run one read-only statement on the snapshot of `state`."""
        await self._recover()
        entry = self._snapshots.get(state) or self._start_build(state)
        self._snapshots.move_to_end(state)
        entry.reader_count += 1
        try:
            return await (await self._wait_for_snapshot(state, entry)).read(statement, row_limit)
        finally:
            entry.reader_count -= 1
            entry.discard_if_unused()

    @asynccontextmanager
    async def copy(self, state: State, *, gold: bool = False) -> AsyncIterator[Copy]:
        """Yield a private copy in `state`, and discard it on exit."""
        slot = acquire_tracked(self._gold_semaphore) if gold else self._submission_slots.hold()
        async with slot, self._open_copy(state) as copy:
            yield copy

    async def run_preemptible[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation`, which may use a reserved slot and is restarted if it is preempted."""
        return await self._submission_slots.run(operation)

    @asynccontextmanager
    async def session(self, state: State, *, gold: bool = False) -> AsyncIterator[Session]:
        """Like `copy`, but the copy is created only when a script requires one."""
        async with AsyncExitStack() as stack:
            yield Session(self, state, gold, stack)

    def evict(self, state: State) -> None:
        """Discard the snapshot of `state`, if there is one. A later read rebuilds it."""
        if entry := self._snapshots.pop(state, None):
            entry.is_evicted = True
            entry.discard_if_unused()

    async def close(self) -> None:
        """Cancel pending builds and discard every snapshot."""
        for state in list(self._snapshots):
            self.evict(state)
        for build_task in self._builds:
            build_task.cancel()
        await asyncio.gather(*self._builds, return_exceptions=True)
        await asyncio.sleep(0)  # let the discard callbacks run

    async def _recover(self) -> None:
        with track_wait():
            generation = await self._engine.refresh_generation()
        if generation != self._generation:
            self._generation = generation
            for state in list(self._snapshots):
                self.evict(state)

    def _start_build(self, state: State) -> _CacheEntry:
        if len(self._snapshots) >= _MAX_CACHED_SNAPSHOTS:
            self.evict(next(iter(self._snapshots)))
        entry = self._snapshots[state] = _CacheEntry(asyncio.create_task(self._build(state)))
        self._builds.add(entry.build_task)
        entry.build_task.add_done_callback(self._builds.discard)
        return entry

    async def _wait_for_snapshot(self, state: State, entry: _CacheEntry) -> Snapshot:
        try:
            if entry.build_task.done():
                return entry.build_task.result()
            with track_wait() if state.episode is None else nullcontext():
                # Shielded because other episodes may be waiting for the same snapshot.
                return await asyncio.shield(entry.build_task)
        except Exception:
            if not entry.is_evicted:
                self.evict(state)
            raise

    async def _build(self, state: State) -> Snapshot:
        async with acquire_tracked(self._build_semaphore):
            if not state.steps:
                return await self._engine.open_original(state.database)
            async with self._open_copy(state) as copy:
                return await copy.freeze()

    @asynccontextmanager
    async def _open_copy(self, state: State) -> AsyncIterator[Copy]:
        await self._recover()
        with track_wait():
            copy = await self._engine.copy(state.database)
        try:
            try:
                await _replay_steps(state.steps, copy)
            except SqlError as error:
                raise StateBuildError from error
            yield copy
        finally:
            copy.discard()


async def _replay_steps(steps: tuple[Step, ...], copy: Copy) -> None:
    for step in steps:
        with suppress(*(() if step.required else (SqlError,))):
            await copy.run(step.sql, row_limit=0)
    if steps:
        await copy.reset_session()


class Session:
    """Runs scripts sequentially on one state. Each script sees the changes of the earlier ones."""

    def __init__(self, databases: Databases, state: State, gold: bool, stack: AsyncExitStack) -> None:
        self._databases = databases
        self._state = state
        self._gold = gold
        self._stack = stack
        self._copy: Copy | None = None

    @property
    def wrote(self) -> bool:
        """Whether any script may have modified the database."""
        return self._copy is not None

    async def run(self, script: str, row_limit: int | None = None) -> Result:
        """Run `script` on the shared snapshot if it only reads, and otherwise on this session's copy."""
        if self._copy is None:
            if (query := get_single_query(script, self._databases.dialect)) is not None:
                with suppress(ReadOnlyError):
                    return await self._databases.read(self._state, query, row_limit)
            self._copy = await self._stack.enter_async_context(self._databases.copy(self._state, gold=self._gold))
        return await self._copy.run(script, row_limit)
