"""The journal of an episode that the host's agent plays, from which another process continues it.

The agent runs again too, and gets the recorded model replies. So its own state, its token usage and its token ids are
those of an episode that was never interrupted.
"""

import asyncio
import base64
import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from gym_host.concurrency.context import waiting
from gym_host.episodes.conversation import Conversation
from gym_host.episodes.history import Event
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.errors import EpisodeError, describe
from gym_host.limits import MIB
from gym_host.models.items import Item
from gym_host.models.usage_context import get_usage
from gym_host.serialization import decode_trusted, encode
from gym_host.tools.records import ToolResponse
from gym_host.tools.runner import ToolClient, ToolRunner
from gym_host.tools.specs import EpisodeToolset
from gym_host_checkpoints.events import get_refusal_reason
from gym_host_checkpoints.journal_file import DamagedJournalError, JournalFile
from gym_host_checkpoints.recorder import Recorder
from gym_host_checkpoints.restorer import DIVERGED, CallSender, DifferenceKind

log = logging.getLogger(__name__)

_MAX_SNAPSHOT_BYTES = 32 * MIB
"""A snapshot is written after every call, so a larger one would cost more than the rare restart that it saves."""


class Redactor(Protocol):
    def occur_in(self, data: bytes, /) -> bool:
        """Return whether the JSON `data` holds a credential."""

    def redact(self, value: Any, /) -> Any:
        """Return a JSON value without its credentials, or the same object if it has none."""


@dataclass(frozen=True, slots=True)
class JournalTarget:
    """Where an attempt's journal is, and the `metadata` for the header of a new one."""

    path: Path
    metadata: dict[str, Any]


class RolloutJournal(Recorder):
    """The file is created at the agent's first model reply. An empty one marks an episode that cannot be continued."""

    def __init__(self, target: JournalTarget, redactor: Redactor, *, has_token_ids: bool) -> None:
        """Raises `EpisodeError` if `target` has a file that cannot be continued."""
        try:
            self._file, header, events = JournalFile.load(target.path)
        except FileNotFoundError:
            self._file, header, events = JournalFile(target.path), {}, []
        except (OSError, DamagedJournalError) as error:
            with contextlib.suppress(OSError):
                target.path.unlink()
            raise EpisodeError(f"the journal is unusable: {describe(error)}", kind=DIVERGED, terminal=True) from None
        super().__init__(events, header.get("random_seed"))
        self._metadata = target.metadata
        self._redactor = redactor
        self._has_token_ids = has_token_ids
        self._is_abandoned = self._is_in_stateful_call = False
        self._early_events: list[Event] = []
        """The events before the agent's first model reply."""

    def attach(self, episode: RunningEpisode) -> Self:
        get_usage(episode.context).get_reply_log().on_response = self._record_reply
        return super().attach(episode)

    def create_runner(self, toolsets: Sequence[tuple[str, EpisodeToolset]]) -> ToolRunner:
        pool = self.episode.pool
        runner = _JournalRunner(toolsets, pool.limits, pool.call_deadlines, self.episode)
        runner.journal = self
        return runner

    def check_completed(self) -> None:
        if self._events or self._replies:  # otherwise a model was asked again, which is a second try
            raise self.build_divergence_error("run() returned, but the record continues")

    async def play(self, conversation: Conversation, new_input: list[Item]) -> None:
        if self._events:
            await self._begin_turn(new_input)
            await self._finish_event()
        else:
            self.episode.history.begin_turn(new_input)
        try:
            await self.episode.player.play(conversation, new_input)
        finally:
            if conversation._timeout_reason is not None:  # a continued turn would get its time again
                self._abandon()

    def close(self, outcome: Outcome) -> None:
        """Remove the file if `outcome` is a failure after which the next attempt starts again."""
        get_usage(self.episode.context).reply_log = None
        del self.episode, self.cursor  # without these reference cycles, the episode's memory is freed at once
        if (failure := outcome.get_failure()) is None or failure.failure_kind == "shutdown":
            return
        may_be_provoked = not (failure.is_fatal or failure.is_unreachable)
        if may_be_provoked or failure.is_unusable_reply:
            with contextlib.suppress(OSError):
                self._file.path.unlink()

    async def run_call(self, name: str, body: bytes, send: CallSender) -> ToolResponse:
        """Run a call that the runner accepts, as the record says or else by `send`."""
        if not self._events:
            return await self._run_new_call(name, body, send)
        call = self._events.popleft()
        requested = {"type": "call", "name": name, "arguments": body.decode(errors="backslashreplace")}
        self._compare("output", "the agent's next action", {key: call.get(key) for key in requested}, requested)
        response = await self._play_call(
            {**call, **requested} if id(call) not in self._skipped_call_ids else call, send
        )
        await self._finish_event()
        return response

    def _attach_replies(self) -> None:
        get_usage(self.episode.context).get_reply_log().recorded = self._replies

    def _compare(self, kind: DifferenceKind, location: str, recorded: Any, replayed: Any) -> None:
        super()._compare(kind, location, recorded, self._redactor.redact(replayed))

    async def _finish_event(self) -> None:
        await self._restore_toolsets()
        self.cursor.read_steps()  # the file has these events already

    async def _restore_toolset(self, event: Event) -> None:
        try:
            await super()._restore_toolset(event)
        except Exception as error:  # the rollout starts again, which does not need `restore()`
            raise self.build_divergence_error(f"a snapshot cannot be restored: {describe(error)}") from error

    async def _run_new_call(self, name: str, body: bytes, send: CallSender) -> ToolResponse:
        stateful = next((entry for entry in self.episode.history.stateful if name in entry.tool_names), None)
        if stateful is None:
            return await send(name, body)
        self._is_in_stateful_call = True
        try:
            response = await send(name, body)
        finally:
            self._is_in_stateful_call = False
        if self._file.is_created and self._is_recording:
            await self._record_snapshots(stateful.obj)
        return response

    async def _record_snapshots(self, toolset: Any) -> None:
        try:
            # `waiting()` pauses all the episode's time limits, including the snapshot's own.
            async with asyncio.timeout(self.episode.pool.limits.tool_timeout):
                with waiting():
                    if hasattr(toolset, "has_unsaved_state") and await toolset.has_unsaved_state():
                        return self._abandon()
                    events = await self._read_with_snapshots(self.cursor.read_steps)
        except Exception:
            return self._abandon()
        if any(len(event.get("data", "")) * 3 // 4 > _MAX_SNAPSHOT_BYTES for event in events):
            return self._abandon()
        return self._write(events)

    @property
    def _is_recording(self) -> bool:
        """A call that has failed the episode is not recorded, so that a continued episode makes it again."""
        return not self._is_abandoned and self.episode._aborted is None

    def _record_reply(self, reply: Event) -> None:
        if self._is_in_stateful_call:  # a restore skips the call, so the result would lack this reply
            self._abandon()
        events = [reply] if self._events else [*self.cursor.read_steps(), reply]
        conversation, runner = self.episode.conversation, self.episode.runner
        is_for_agent = conversation is not None and conversation.stage == "agent" and not (runner and runner.busy)
        if self._file.is_created or is_for_agent:
            self._write(events)
        else:
            self._early_events += decode_trusted(encode(events))

    def _write(self, events: list[Event]) -> None:
        if not self._is_recording:
            return
        try:
            encoded = encode(events := self._early_events + events)
            if self.episode.history.stateful or self._redactor.occur_in(encoded):
                encoded = encode(events := self._remove_credentials(events))
            if self._file.is_created:
                self._file.append(events, encoded)
            elif get_refusal_reason(self.episode) is None:
                self._file.create({**self._metadata, "random_seed": self.episode.random_seed}, events, encoded)
                self._early_events = []
            else:
                self._abandon()
        except ValueError:
            self._abandon()
        except (OSError, DamagedJournalError) as error:
            _warn_of_write_error(self._file.path.parent, getattr(error, "strerror", None) or "a journal is damaged")
            self._abandon()

    def _remove_credentials(self, events: list[Event]) -> list[Event]:
        """Raises `ValueError` if a continued episode would need one, as opposed to only comparing with it."""
        redacted: list[Event] = self._redactor.redact(events)
        changed = (event for event, other in zip(events, redacted, strict=True) if event != other)
        for event in changed if redacted is not events else ():
            is_played_back = event["type"] == "reply" or (event["type"] != "input" and self.episode.history.stateful)
            if is_played_back or self._has_token_ids:  # the ids of later prompts encode it
                raise ValueError("an event holds a credential")
        for event in events:
            if "data" in event and (
                text := base64.b64decode(event["data"]).decode(errors="replace")
            ) != self._redactor.redact(text):
                raise ValueError("a snapshot holds a credential")
        return redacted

    def _abandon(self) -> None:
        if not self._is_abandoned:
            self._is_abandoned = True
            with contextlib.suppress(OSError):
                self._file.path.write_bytes(b"")


class _JournalRunner(ToolRunner):
    __slots__ = ("journal",)

    journal: RolloutJournal

    async def call(self, name: str, body: bytes, client: ToolClient | None = None) -> ToolResponse:
        rejection = self._check_call(name, len(body))
        return rejection or await self.journal.run_call(name, body, functools.partial(super().call, client=client))


@functools.cache
def _warn_of_write_error(directory: Path, reason: str) -> None:
    log.warning("A journal cannot be written to %s (%s), so an interrupted rollout starts again.", directory, reason)
