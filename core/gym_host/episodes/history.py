"""The order of an episode's inputs, outputs and calls, which its transcript does not fully determine.

It is all that the core records for checkpoints. A built-in plugin makes them from it, and restores them.
"""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from gym_host.concurrency.timeouts import TimeLimit
from gym_host.errors import describe
from gym_host.models.items import Item
from gym_host.serialization import decode_trusted, encode
from gym_host.tools.runner import ToolRunner
from gym_host.tools.specs import EpisodeToolset, ToolResult, ToolSpec
from gym_host.tools.typed import get_tool_object

type Event = dict[str, Any]
type SnapshotTaker = Callable[[StatefulToolset], Awaitable[Event]]


@dataclass(slots=True, eq=False)
class StatefulToolset:
    """An object with `snapshot()` and `restore()`, and the tools that it serves."""

    obj: Any
    tool_names: list[str]
    is_shared_with_run: bool
    """Whether `run()` or another tool may use its state, without that showing in an `access_count`."""
    access_count: int | None

    async def take_snapshot(self, timeout: float) -> Event:
        with TimeLimit(timeout):
            state = await self.obj.snapshot()
        if isinstance(state, bytes):
            return {"type": "snapshot", "tool": self.tool_names[0], "data": base64.b64encode(state).decode()}
        return {"type": "snapshot", "tool": self.tool_names[0], "state": decode_trusted(encode(state))}


class History:
    __slots__ = ("entries", "runner", "snapshot_error", "stateful")

    def __init__(self) -> None:
        self.entries: list[tuple[Event, int]] = []
        """Each event other than a call or a reply, with the number of calls that preceded it."""
        self.runner: ToolRunner | None = None
        self.stateful: tuple[StatefulToolset, ...] = ()
        self.snapshot_error: str | None = None

    def track_toolset(self, toolset: EpisodeToolset, *, is_environment_owned: bool) -> None:
        """Add `toolset` to `stateful` if it has snapshots."""
        if not (hasattr(obj := get_tool_object(toolset), "snapshot") and hasattr(obj, "restore")):
            return
        names = [spec.name for spec in toolset.specs()]
        if known := next((stateful for stateful in self.stateful if stateful.obj is obj), None):
            known.tool_names += names
        elif names and not {"snapshot", "restore"} & set(names):  # an agent's tools may have these names
            access_count = getattr(obj, "access_count", None)
            self.stateful += (StatefulToolset(obj, names, is_environment_owned and access_count is None, access_count),)

    def add(self, event: Event) -> None:
        self.entries.append((event, len(self.runner.calls) if self.runner else 0))

    def begin_turn(self, new_input: list[Item]) -> None:
        if self.stateful and self.runner is not None:
            self.record_accesses(len(self.runner.calls))
        self.add({"type": "input", "items": new_input})

    def record_accesses(self, call_count: int) -> None:
        """Add an `access` event after `call_count` calls, for each toolset whose state other code has since used."""
        for stateful in self.stateful:
            if stateful.access_count is not None and stateful.access_count != stateful.obj.access_count:
                stateful.access_count = stateful.obj.access_count
                self.entries.append(({"type": "access", "tool": stateful.tool_names[0]}, call_count))

    def cancel_turn(self, reason: str) -> None:
        """End a turn that has timed out. No snapshot can be awaited, so a restore runs its calls again."""
        self.add({"type": "stop", "reason": reason})
        for stateful in self.stateful:
            if stateful.is_shared_with_run:
                self.add({"type": "access", "tool": stateful.tool_names[0]})

    async def end_turn(self, take_snapshot: SnapshotTaker) -> None:
        """Take the snapshots that give a restored `run()` the state that it is about to read."""
        if self.runner is None or not (shared := [entry for entry in self.stateful if entry.is_shared_with_run]):
            return
        try:
            async with self.runner.pause_calls():
                for stateful in shared:
                    self.add(await take_snapshot(stateful))
        except Exception as error:  # it prevents a checkpoint, but the episode continues
            self.snapshot_error = describe(error)

    async def begin_call(self, name: str, take_snapshot: SnapshotTaker) -> None:
        """Take a snapshot of the previous call's toolset, if the tool `name` belongs to another and may use it."""
        if not (self.entries and self.runner and (calls := self.runner.calls)):  # without entries, nothing restores it
            return
        stateful = next((entry for entry in self.stateful if calls[-1].name in entry.tool_names), None)
        if stateful is None or not stateful.is_shared_with_run or name in stateful.tool_names:
            return
        access = {"type": "access", "tool": stateful.tool_names[0]}
        if (access, len(calls)) in takewhile(lambda entry: entry[1] == len(calls), reversed(self.entries)):
            return  # a restore has added it
        try:
            self.add(await take_snapshot(stateful))
        except Exception as error:
            self.snapshot_error = describe(error)
        finally:
            self.add(access)


class TrackedToolset(EpisodeToolset):
    """Calls `History.begin_call` before each call of the toolset that it wraps."""

    def __init__(self, toolset: EpisodeToolset, history: History, take_snapshot: SnapshotTaker) -> None:
        self.__wrapped__ = toolset
        self._history = history
        self._take_snapshot = take_snapshot

    def specs(self) -> list[ToolSpec]:
        return self.__wrapped__.specs()

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        await self._history.begin_call(name, self._take_snapshot)
        return await self.__wrapped__.call(name, arguments)
