"""The journal of a served episode under `--state-dir`. A call or a turn is answered only after it is stored."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

from gym_host.concurrency.context import current_episode
from gym_host.concurrency.waiting import IdempotencyCache
from gym_host.episodes.history import Event
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.errors import EpisodeError, HostError, describe
from gym_host.failures import Stop
from gym_host.models.items import Item
from gym_host.models.usage_context import get_usage
from gym_host.runtime.episode_handle import EpisodeHandle
from gym_host.serialization import encode, encode_text
from gym_host.tools.records import RECORDED, ToolResponse, build_error_response
from gym_host.tools.runner import ToolClient, ToolRunner
from gym_host.tools.specs import EpisodeToolset
from gym_host_checkpoints.events import get_refusal_reason
from gym_host_checkpoints.journal_file import DamagedJournalError, JournalFile
from gym_host_checkpoints.recorder import Recorder
from gym_host_checkpoints.restorer import CallSender

log = logging.getLogger(__name__)

SHUTDOWN_REASON = "The worker is shutting down, and its replacement will restore the episode"


class DurableJournal(Recorder):
    """`stored` is the header of `file`, if an earlier worker has written that."""

    def __init__(
        self,
        events: Sequence[Event],
        random_seed: int | None,
        *,
        is_fork: bool = False,
        file: JournalFile | None = None,
        stored: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(events, random_seed, is_fork=is_fork)
        self.file = file
        """`None` until the episode is open, and again once it has ended or cannot be restored."""
        self.stored = stored
        self.suspension: HostError | None = None
        """The answer to every request, once the episode is left to be restored from its file."""
        self.turn_lock = asyncio.Lock()
        """Held from a turn's submission to its commit, so that no call commits a part of that turn."""
        self.turn_responses = {event["key"]: event["state"] for event in events if event["type"] == "turn_response"}
        self.call_responses: IdempotencyCache[ToolResponse] = IdempotencyCache()

    @property
    def is_shutting_down(self) -> bool:
        aborted = self.episode._aborted
        return aborted is not None and getattr(aborted[0], "kind", None) == "shutdown"

    def attach(self, episode: RunningEpisode) -> Self:
        if self.stored is not None:
            episode.id, episode._token = self.stored["internal_id"], self.stored["token"]
        return super().attach(episode)

    def create_runner(self, toolsets: Sequence[tuple[str, EpisodeToolset]]) -> ToolRunner:
        pool = self.episode.pool
        runner = _DurableRunner(toolsets, pool.limits, pool.call_deadlines, self.episode)
        runner.journal = self
        return runner

    async def create_file(self, file: JournalFile, header: dict[str, Any]) -> None:
        """Raises `HostError` if the file cannot be written."""
        self.file = file
        await self._store(lambda events: file.create(header, events))

    async def commit(self, *extra_events: Event) -> None:
        """Store what has happened since the last commit. Raises `HostError` if that fails."""
        if (file := self.file) is not None:
            await self._store(lambda events: file.append([*events, *extra_events]))

    def suspend(self, reason: str) -> HostError:
        """End the episode in this process, and keep its file."""
        self.suspension = self.suspension or HostError(503, f"{reason}; send the request again.")
        self.episode.abort(EpisodeError(reason, kind="shutdown"))
        return self.suspension

    async def _store(self, write: Callable[[list[Event]], None]) -> None:
        reason, events = get_refusal_reason(self.episode), []
        try:
            events = [] if reason else await self._read_with_snapshots(self.cursor.read_all)
        except EpisodeError as error:
            reason = error.reason
        if self.is_shutting_down:  # that also fails a snapshot, which must not mark the episode as not restorable
            raise self.suspend(SHUTDOWN_REASON)
        if self.file is None:
            return None
        try:
            if reason is None:
                return write(events)
            self.file.create({"refusal": reason}, [])  # the episode continues, but only in this worker
            self.file = None
        except (OSError, DamagedJournalError) as error:
            log.error("%s cannot be stored in --state-dir: %s", self.episode.label, describe(error))
            cause = error.strerror if isinstance(error, OSError) else error
            raise self.suspend(f"The host's --state-dir cannot be written ({cause}), so nothing was stored") from None

    async def _play_call(self, call: Event, send: CallSender) -> ToolResponse:
        response = await super()._play_call(call, send)
        if "key" in call:
            self.call_responses.put(call["key"], response)
        return response

    def _finish_restoring(self) -> None:
        super()._finish_restoring()
        if self.stored is not None:
            self.cursor.read_all()  # the file has these events already
            get_usage(self.episode.context).forked_at_step = self.stored["forked_at_step"]


class _DurableRunner(ToolRunner):
    __slots__ = ("journal",)

    journal: DurableJournal

    async def call_once(
        self, name: str, body: bytes, key: str | bytes, client: ToolClient | None = None
    ) -> ToolResponse:
        cache, stored_key = self.journal.call_responses, _to_stored_key(key)
        response = await cache.get(stored_key, lambda: self.call(name, body, client, stored_key))
        if response.status not in RECORDED:
            cache.forget(stored_key)
        return response

    async def call(
        self, name: str, body: bytes, client: ToolClient | None = None, key: str | None = None
    ) -> ToolResponse:
        journal = self.journal
        if current_episode.get() is journal.episode.context:  # a turn's call is committed with its turn
            return await super().call(name, body, client)
        try:
            response = await super().call(name, body, client)
            if response.status in RECORDED:
                if key is not None:
                    journal.cursor.call_fields[len(self.calls) - 1] = {"key": key}
                async with journal.turn_lock:
                    await journal.commit()
            elif journal.is_shutting_down:
                raise journal.suspend(SHUTDOWN_REASON)
        except HostError as error:
            return build_error_response(error.status, error.message)
        return response


class DurableHandle(EpisodeHandle):
    __slots__ = ("journal",)

    journal: DurableJournal

    async def get_state(self, *, full: bool = True, with_history: bool = False) -> JsonDocument:
        state = await super().get_state(full=full, with_history=with_history)
        if self.journal.suspension is not None:
            raise self.journal.suspension
        return state

    async def turn(self, output: list[Item], stop: Stop, key: str | None) -> JsonDocument:
        if key is not None and (state := self.journal.turn_responses.get(_to_stored_key(key))) is not None:
            return JsonDocument(encode(state))
        return await super().turn(output, stop, key)

    async def _run_step(self, output: list[Item], stop: Stop, key: str | None = None) -> JsonDocument:
        if self._is_stepping:
            return await super()._run_step(output, stop)  # it refuses the turn
        async with self.journal.turn_lock:
            state = await super()._run_step(output, stop)
            if self.episode is not None:
                await self.journal.commit(*_build_response_events(key, state))
        return state


def _build_response_events(key: str | None, state: JsonDocument) -> list[Event]:
    return [] if key is None else [{"type": "turn_response", "key": _to_stored_key(key), "state": state.to_dict()}]


def _to_stored_key(key: str | bytes) -> str:
    return hashlib.sha256(encode_text(key) if isinstance(key, str) else key).hexdigest()[:32]
