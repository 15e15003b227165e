"""`--state-dir`: stores the episodes that callers drive, and restores one when its id or token is next used."""

import asyncio
import contextlib
import logging
from typing import Any, cast

from gym_host.episodes.credentials import Credentials
from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.lifecycle import RunningEpisode
from gym_host.episodes.outcomes import Outcome
from gym_host.episodes.tasks import Task
from gym_host.errors import HostError, describe
from gym_host.models.usage_context import get_usage
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host.runtime.episode_handle import EpisodeHandle
from gym_host.runtime.episode_service import EpisodeService
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import encode
from gym_host.server.asgi import App, Receive, Scope, Send, send_error
from gym_host.server.gateway import GatewayConfig
from gym_host.server.middleware import Layer, Middleware
from gym_host.server.routing import Router
from gym_host.tools.records import ToolResponse, build_error_response
from gym_host_checkpoints.durable_journal import SHUTDOWN_REASON, DurableHandle, DurableJournal
from gym_host_checkpoints.format import Header
from gym_host_checkpoints.journal_file import DamagedJournalError, JournalFile
from gym_host_checkpoints.service import CheckpointService
from gym_host_checkpoints.state_directory import StateDirectory

log = logging.getLogger(__name__)

_EXPIRY_INTERVAL = 600


def install_durable_service(config: GatewayConfig) -> None:
    runtime, address, stack = config.runtime, config.router.address, config.exit_stack
    directory = StateDirectory(address.options.state_dir)
    with runtime.pool.scheduler.monitor.paused():
        stack.enter_context(directory.lock_slot(address.slot))
    service = runtime.service = DurableService(runtime, config.router, directory)
    stack.callback(service.close)
    runtime.pool.restore_by_token = service.restore_by_token
    config.middleware.append(Middleware(Layer.OWNING_WORKER, service.restore_by_path))

    async def remove_expired_files() -> None:
        while True:
            await asyncio.to_thread(directory.remove_expired, runtime.setup.limits)
            await asyncio.sleep(_EXPIRY_INTERVAL)

    if address.slot == 0:
        stack.callback(asyncio.create_task(remove_expired_files()).cancel)


class DurableService(EpisodeService):
    """Files are named by an episode's internal id, which both its handle and its token hold."""

    def __init__(self, runtime: Runtime, router: Router, directory: StateDirectory) -> None:
        self._checkpoints = CheckpointService(runtime, DurableJournal)
        super().__init__(runtime.catalog, runtime.pool, lambda: self._checkpoints)
        self._router = router
        self._directory = directory
        self._by_internal_id: dict[str, EpisodeHandle] = {}
        self._restores: dict[str, asyncio.Future[None]] = {}

    async def restore_by_path(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            match scope["path"].split("/"):
                case ["", "v1", "episodes", id, *_]:
                    await self._ensure_loaded(self.handles, id)
        except HostError as error:
            return await send_error(send, error)
        return await app(scope, receive, send)

    async def restore_by_token(self, token: bytes) -> ToolResponse | None:
        try:
            await self._ensure_loaded(self._pool.tokens, token.decode("latin-1"))
        except HostError as error:
            return build_error_response(error.status, error.message)
        return None

    async def start(self, loaded: LoadedEnvironment, task: Task, key: str | None, **options: Any) -> JsonDocument:
        journal = options.setdefault("journal", DurableJournal((), None))
        state = await super().start(loaded, task, key, **options)
        if (episode := journal.episode).outcome is None:
            header = {
                "checkpoint": self._checkpoints.build_header(episode).model_dump(),
                "id": self._by_internal_id[episode.id].id,
                "internal_id": episode.id,
                "token": episode.token,
                "base_url": episode.base_url,
                "forked_at_step": get_usage(episode.context).forked_at_step,
            }
            await journal.create_file(JournalFile(self._directory.get_journal_path(episode.id)), header)
        return state

    async def _ensure_loaded(self, credentials: Credentials, credential: str) -> None:
        """Restore the episode of `credential` if it is stored, belongs to this worker, and is not in memory."""
        claim = credentials.read(credential)
        if claim is None or self._router.get_owner(credentials, credential) is not None:
            return
        if (restore := self._restores.get(internal_id := claim.episode)) is None:
            handle = self._by_internal_id.get(internal_id)
            if handle is not None and not (isinstance(handle, DurableHandle) and handle.journal.is_shutting_down):
                return
            restore = self._restores[internal_id] = asyncio.ensure_future(self._restore(internal_id))
            restore.add_done_callback(lambda _: self._restores.pop(internal_id))
        await asyncio.shield(restore)

    async def _restore(self, internal_id: str) -> None:
        if (suspended := self._pool.episodes.get(internal_id)) is not None:
            await suspended.wait()
        if internal_id in self._by_internal_id:
            return
        final_path = self._directory.get_final_state_path(internal_id)
        try:
            file, stored, events = JournalFile.load(
                final_path if final_path.exists() else self._directory.get_journal_path(internal_id)
            )
        except FileNotFoundError:
            return
        except OSError as error:
            raise HostError(503, f"The host's --state-dir cannot be read: {error.strerror}.") from None
        except DamagedJournalError as error:
            log.error("An episode in --state-dir cannot be restored: %s", error)
            raise HostError(410, f"The episode's file in --state-dir is damaged: {error}.") from None
        if "refusal" in stored:
            raise HostError(410, f"The episode ended with its worker, and cannot be restored: {stored['refusal']}.")
        if "final_state" in stored:
            self._load_final_state(internal_id, stored["final_state"])
        else:
            await self._restart(
                DurableJournal(events, stored["checkpoint"]["random_seed"], file=file, stored=stored), stored
            )

    async def _restart(self, journal: DurableJournal, stored: dict[str, Any]) -> None:
        header = Header.model_validate(stored["checkpoint"])
        try:
            loaded, task = self._checkpoints.resolve_header(header)
        except HostError as error:
            raise HostError(410, f"The episode cannot be restored. {error.message}") from None
        options = self._checkpoints.get_start_options(header)
        await super().start(loaded, task, None, base_url=stored["base_url"], journal=journal, **options)
        episode = journal.episode
        if not journal.is_restored and episode.outcome is not None and (failure := episode.outcome.failure):
            raise HostError(410, f"The episode cannot be restored: {failure['failure_reason']}.")
        if episode.outcome is None and episode.runner is not None:
            self._pool.runners[stored["token"].encode()] = episode.runner

    def _load_final_state(self, internal_id: str, state: dict[str, Any]) -> None:
        handle = self._by_id[state["id"]] = self._by_internal_id[internal_id] = EpisodeHandle(state["id"], None, None)
        handle._final_state = JsonDocument(encode(state))
        self._ended.retain(handle.id, handle._final_state.size)

    def _create_handle(self, episode: RunningEpisode, key: str | None) -> EpisodeHandle:
        journal = cast(DurableJournal, episode.journal)
        id = journal.stored["id"] if journal.stored else self.handles.issue(episode.id, self._pool.owner)
        handle = self._by_internal_id[episode.id] = DurableHandle(id, episode, key)
        handle.journal = journal
        return handle

    def _retain_outcome(self, handle: EpisodeHandle, outcome: Outcome) -> None:
        journal, failure = cast(DurableHandle, handle).journal, outcome.get_failure()
        internal_id = journal.episode.id
        if journal.is_shutting_down or (failure is not None and failure.is_retryable and not journal.is_restored):
            reason = f"The episode is not restored yet: {failure.failure_reason}" if failure else ""
            journal.suspend(SHUTDOWN_REASON if journal.is_shutting_down else reason)
            handle.store_outcome(outcome)
            del self._by_internal_id[internal_id]
            return super()._evict_handle(handle.id)
        super()._retain_outcome(handle, outcome)
        journal.file = None
        try:
            final_file = JournalFile(self._directory.get_final_state_path(internal_id).with_suffix(".new"))
            final_file.create({"final_state": handle._final_state.to_dict()}, [])
            final_file.path.replace(self._directory.get_final_state_path(internal_id))
        except OSError as error:
            log.error("The result of %s cannot be stored in --state-dir: %s", journal.episode.label, describe(error))
        with contextlib.suppress(OSError):  # in any case, so that the episode is never served as open again
            self._directory.get_journal_path(internal_id).unlink()
        return None

    def _evict_handle(self, id: str) -> None:
        super()._evict_handle(id)
        if (claim := self.handles.read(id)) is not None:
            del self._by_internal_id[claim.episode]
            with contextlib.suppress(OSError):
                self._directory.get_final_state_path(claim.episode).unlink()
