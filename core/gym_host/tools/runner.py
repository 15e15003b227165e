"""The one way a tool call runs, whatever its protocol: lock, validate, run, record."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, Protocol

from gym_host.concurrency.activity import track_coroutine
from gym_host.concurrency.context import EpisodeContext, current_episode
from gym_host.concurrency.timeouts import Deadlines
from gym_host.concurrency.waiting import IdempotencyCache, shorten_key
from gym_host.errors import ConfigurationError, EpisodeError, describe, get_message, is_interrupt, unwrap_error
from gym_host.failures import classify_tool_error
from gym_host.limits import Limits
from gym_host.serialization import decode, encode_text
from gym_host.tools.lock import CallLock
from gym_host.tools.names import check_names
from gym_host.tools.records import (
    RECORDED,
    ExceptionResponse,
    ToolCallRecord,
    ToolResponse,
    build_error_response,
    build_tool_response,
    build_unknown_tool_response,
)
from gym_host.tools.specs import Ends, EpisodeToolset, ToolArgumentsError, ToolResult, ToolSpec
from gym_host.tools.threads import ThreadStillRunning
from gym_host.tools.unknown import UnknownTools

log = logging.getLogger(__name__)

EPISODE_GONE = build_error_response(410, "This episode is not running here; it has ended or expired.")
_TURN_OVER = build_error_response(409, "This turn has ended, so no more tools can be called in it.")
_OUT_OF_TIME = build_error_response(409, "The episode has passed its time limit, so no more tools can be called in it.")
_STUCK = build_error_response(504, "An earlier call passed its time limit and is still running; this one was not run.")
_MAX_EXCEPTION_LENGTH = 400
_MAX_TRACEBACK_LENGTH = 4000
_MAX_DELAY_FACTOR = 10
_MIN_DELAY_LIMIT = 60
"""A call may lose `_MAX_DELAY_FACTOR * tool_timeout` to other episodes, or this many seconds if that is more."""


class CallListener(Protocol):
    """The episode, as its tools see it."""

    @property
    def label(self) -> str: ...

    @property
    def context(self) -> EpisodeContext: ...

    def call_recorded(self, record: ToolCallRecord) -> None: ...

    def abort(self, error: Exception) -> None: ...


class ToolClient(Protocol):
    """The sender of a call."""

    @property
    def disconnected(self) -> bool:
        """Whether it has stopped waiting for the answer."""


class ToolRunner:
    """Runs and records the calls of one episode."""

    __slots__ = (
        "_deadlines",
        "_idempotency_cache",
        "_interrupted_at",
        "_is_interrupted",
        "_is_stuck",
        "_limits",
        "_listener",
        "_lock",
        "_outage",
        "_rejection",
        "_served_specs",
        "_task",
        "_toolsets",
        "_traced_exceptions",
        "calls",
        "ended",
        "is_full",
        "recorded_bytes",
        "specs",
        "unknown_tools",
    )

    def __init__(
        self,
        toolsets: Sequence[tuple[str, EpisodeToolset]],
        limits: Limits,
        deadlines: Deadlines[ToolRunner],
        listener: CallListener,
    ) -> None:
        """`toolsets` pairs each toolset with its owner's name. `deadlines` calls `interrupt` at the limit."""
        offered = [(spec, owner, toolset) for owner, toolset in toolsets for spec in toolset.specs()]
        check_names((spec.name, owner) for spec, owner, _ in offered)
        self._served_specs = [spec for spec, _, _ in offered]
        self.specs: list[ToolSpec] = self._served_specs
        """The tools that the agent is shown. The list is replaced, never changed."""
        self.calls: list[ToolCallRecord] = []
        self.unknown_tools = UnknownTools()
        self.ended: Ends | None = None
        self.is_full = False
        """Whether a call was refused because the episode has used up its calls, or `max_record_bytes`."""
        self.recorded_bytes = 0
        """What counts against `max_record_bytes`: the calls, and the caller's other stored items."""
        self._toolsets = {spec.name: toolset for spec, _, toolset in offered}
        self._limits = limits
        self._deadlines = deadlines
        self._listener = listener
        self._lock = CallLock()
        self._idempotency_cache: IdempotencyCache[ToolResponse] | None = None
        self._traced_exceptions: tuple[tuple[str, str], ...] = ()
        """The tool names and exception types whose traceback is already recorded."""
        self._rejection: ToolResponse | None = None
        self._outage: EpisodeError | None = None
        self._task: asyncio.Task[Any] | None = None
        self._interrupted_at = 0.0
        self._is_interrupted = False
        self._is_stuck = False

    @property
    def busy(self) -> bool:
        return self._lock.held

    def has_tool(self, name: str) -> bool:
        return name in self._toolsets

    def hide(self, names: Iterable[str]) -> None:
        hidden = {names} if isinstance(names, str) else set(names)
        if unknown := hidden - self._toolsets.keys():
            raise ConfigurationError(f"hide() was given {min(unknown)!r}, but no tool is served under that name.")
        self.specs = [spec for spec in self._served_specs if spec.name not in hidden]

    async def call_once(
        self, name: str, body: bytes, key: str | bytes, client: ToolClient | None = None
    ) -> ToolResponse:
        """Like `call`, but a repeated `key` gets the first answer and runs nothing."""
        if self._idempotency_cache is None:
            self._idempotency_cache = IdempotencyCache()
        key = shorten_key(key)
        response = await self._idempotency_cache.get(key, lambda: self.call(name, body, client))
        if response.status not in RECORDED:  # the call did not run, so the key can be reused
            self._idempotency_cache.forget(key)
        return response

    async def call(self, name: str, body: bytes, client: ToolClient | None = None) -> ToolResponse:
        """Run a call in the caller's task, with `body` as its JSON arguments."""
        if rejection := self._check_call(name, len(body)):
            return rejection
        lock = self._lock
        if not lock.try_acquire():
            if self._is_stuck or not await lock.acquire():
                return self._rejection or self._record_call(name, body, _STUCK, 0, client)
            if rejection := self._rejection or self._check_capacity(len(body)):
                lock.release()
                return rejection

        task = self._task = asyncio.current_task()
        started = monotonic()
        failure: Exception | None = None
        cancellation = None
        outer_episode = current_episode.set(context := self._listener.context)
        self._deadlines.start(self)
        try:
            result = await track_coroutine(self._toolsets[name].call(name, self._parse_arguments(body)), context)
            response = self._build_response(name, result)
        except ToolArgumentsError as error:
            response = build_error_response(422, f"The arguments for {name} were rejected: {get_message(error)}")
        except asyncio.CancelledError as error:
            cancellation = error
            response = build_error_response(500, f"The tool {name} was interrupted.")
        except BaseException as error:
            if is_interrupt(error):
                raise
            response, failure = self._handle_error(name, body, unwrap_error(error))
        self._deadlines.stop(self)
        current_episode.reset(outer_episode)
        self._task = None

        if self._is_interrupted:
            response, failure = self._handle_interruption(name, task, failure)
        if response is not EPISODE_GONE:
            self._record_call(name, body, response, monotonic() - started, client)
        if isinstance(cancellation, ThreadStillRunning):
            self._hold_lock_until(cancellation.finished)
        else:
            lock.release()
        if failure is not None:
            self._listener.abort(failure)
        elif cancellation is not None and task is not None and task.cancelling():
            raise asyncio.CancelledError  # the caller's own cancellation, not this call's limit
        return response

    def add_recorded_call(self, name: str, body: bytes, response: ToolResponse) -> ToolResponse:
        """Record a call without running it, because a snapshot restores its effect."""
        if response.ends is not None:
            self.ended = response.ends
            self.end_turn()
        return self._record_call(name, body, response, 0, None)

    @asynccontextmanager
    async def pause_calls(self) -> AsyncIterator[None]:
        """Wait for the call in flight, and let no other start until the block exits."""
        if not self._lock.try_acquire() and (self._is_stuck or not await self._lock.acquire()):
            raise EpisodeError("a tool call is stuck, or the episode has ended", kind="tool_timeout")
        try:
            yield
        finally:
            self._lock.release()

    def interrupt(self) -> None:
        """Cancel the call in flight."""
        if self._task is not None and not self._is_interrupted:
            self._is_interrupted, self._interrupted_at = True, monotonic()
            self._listener.context.model_call_cancelled = False
            self._task.cancel()

    def delay(self, seconds: float) -> float:
        """Return the scheduling delay in the call's last `seconds`. Fail the episode if the delay exceeds its limit."""
        context = self._listener.context
        delay = context.delay(seconds)
        if delay - context.get_outage_wait(seconds) > max(
            _MAX_DELAY_FACTOR * self._limits.tool_timeout, _MIN_DELAY_LIMIT
        ):
            # A CPU-bound call contributes to the contention, so it is not starved.
            kind = "tool_timeout" if any(job.get_lost_seconds() for job in list(context.jobs or ())) else "starved"
            self._listener.abort(EpisodeError(f"a tool call lost {delay:.0f} s to other episodes", kind=kind))
        return delay

    def stop_on_episode_timeout(self) -> None:
        """Cancel the call in flight, and let no other start, since the episode's time is up."""
        if self._rejection is not EPISODE_GONE:
            self._rejection = _OUT_OF_TIME
            self.interrupt()

    def begin_turn(self) -> None:
        if self._rejection is not EPISODE_GONE and self.ended != "episode":
            self._rejection = self.ended = None

    def end_turn(self) -> None:
        """Let no further call start."""
        self._rejection = self._rejection or _TURN_OVER

    async def drain_calls(self) -> None:
        """End the turn and wait for the call in flight, so that a grader sees stable state."""
        self.end_turn()
        limit = self._limits.tool_timeout
        while not await self._lock.wait_until_free(self._get_stop_timeout()):
            if self._get_stop_timeout() <= 0:
                reason = f"a tool call was still running at twice its time limit of {limit:g} s"
                raise EpisodeError(f"{reason}, so the episode cannot be graded", kind="tool_timeout")
        if self._outage is not None:
            raise self._outage

    async def close(self) -> None:
        """Reject all further calls, and wait briefly for the one in flight to stop before the cleanups."""
        self._rejection = EPISODE_GONE
        if self._lock.held:
            self._lock.reject_waiters()
            self.interrupt()
            await self._lock.wait_until_free(min(self._limits.cleanup_timeout, self._get_stop_timeout()))
        if not self._lock.held:
            del self._listener  # no call needs it now, and this breaks a reference cycle

    def _get_stop_timeout(self) -> float:
        """Return the seconds left for an interrupted call to stop. It gets one more `tool_timeout`."""
        used = monotonic() - self._interrupted_at if self._is_interrupted or self._is_stuck else 0
        return self._limits.tool_timeout - used + (self._listener.context.delay(used) if used else 0)

    def build_unknown_tool_error(self, name: str) -> ToolResponse:
        known = ", ".join(spec.name for spec in self.specs) or "none"
        return build_unknown_tool_response(name, f"The tools are: {known}.")

    def build_too_large_error(self) -> ToolResponse:
        limit = self._limits.max_tool_body_bytes
        return build_error_response(413, f"The arguments are longer than the limit of {limit} bytes.")

    def _check_call(self, name: str, size: int) -> ToolResponse | None:
        if name not in self._toolsets:
            self.unknown_tools.add(name)
            return self.build_unknown_tool_error(name)
        if size > self._limits.max_tool_body_bytes:
            return self.build_too_large_error()
        return self._rejection or self._check_capacity(size)

    def _check_capacity(self, size: int) -> ToolResponse | None:
        limits = self._limits
        if len(self.calls) >= limits.max_calls:
            reason = f"This episode has made its limit of {limits.max_calls} tool calls."
        elif self.recorded_bytes + size > limits.max_record_bytes:
            reason = f"This episode has recorded its limit of {limits.max_record_bytes} bytes."
        else:
            return None
        self.is_full = True
        return build_error_response(429, reason)

    def _parse_arguments(self, body: bytes) -> dict[str, Any]:
        try:
            arguments = decode(body, self._limits.max_json_depth) if body else {}
        except ValueError as error:
            raise ToolArgumentsError(f"they must be one valid JSON object, but: {error}") from None
        if type(arguments) is not dict:
            raise ToolArgumentsError('they must be a JSON object, such as {"name": "value"}.')
        return arguments

    def _build_response(self, name: str, result: ToolResult) -> ToolResponse:
        try:
            if not isinstance(result, ToolResult):
                raise ValueError(f"call() must return a ToolResult, not {type(result).__name__}")
            response = build_tool_response(result)
        except ValueError as error:
            log.error("%s: the result of tool %s cannot be sent: %s", self._listener.label, name, error)
            return self._build_exception_response(name, error, f"ran, but its result is not JSON: {describe(error)}")
        if response.ends is not None:
            self.ended = response.ends
            self.end_turn()
        return response

    def _handle_error(self, name: str, body: bytes, error: BaseException) -> tuple[ToolResponse, Exception | None]:
        failure = classify_tool_error(error, name, self._parse_arguments(body))
        if failure is not error:
            if self._listener.context.was_starved(error):
                reason = f"another episode held the event loop during a call of {name}: {type(error).__name__}"
                failure = EpisodeError(reason, kind="starved")
            else:
                log.error("%s: tool %s raised", self._listener.label, name, exc_info=error)
                if self._is_interrupted:  # the cancellation at the timeout may have closed the tool's connection
                    failure = None
        if failure is not None:
            return build_error_response(500, f"The tool {name} failed, and the episode with it."), failure
        return self._build_exception_response(name, error, "failed with an internal error."), None

    def _build_exception_response(self, name: str, error: BaseException, message: str) -> ToolResponse:
        type_name = type(error).__name__
        response = ExceptionResponse(500, encode_text(f"The tool {name} {message}"))
        response.exception = _truncate_middle(f"{type_name}: {get_message(error)}", _MAX_EXCEPTION_LENGTH)
        if (name, type_name) not in self._traced_exceptions:
            self._traced_exceptions += ((name, type_name),)
            response.traceback = _truncate_middle("".join(traceback.format_exception(error)), _MAX_TRACEBACK_LENGTH)
            response.redacted_traceback = _truncate_middle(_format_redacted_traceback(error), _MAX_TRACEBACK_LENGTH)
        return response

    def _handle_interruption(
        self, name: str, task: asyncio.Task[Any] | None, failure: Exception | None
    ) -> tuple[ToolResponse, Exception | None]:
        self._is_interrupted = False
        if task is not None:
            task.uncancel()
        if self._rejection is EPISODE_GONE:
            return EPISODE_GONE, failure
        if self._rejection is _OUT_OF_TIME:
            return build_error_response(504, f"The tool {name} was stopped at the episode's time limit."), failure
        description = f"tool {name} passed its time limit of {self._limits.tool_timeout:g} s"
        if self._listener.context.model_call_cancelled:  # a simulator's or a judge's delay is not caused by the agent
            self._outage = EpisodeError(f"the {description} while it waited for a model", kind="model_timeout")
        return build_error_response(504, f"The {description}."), failure

    def _record_call(
        self, name: str, body: bytes, response: ToolResponse, seconds: float, client: ToolClient | None
    ) -> ToolResponse:
        record = ToolCallRecord(name, body, response, seconds * 1000, client is not None and client.disconnected)
        self.calls.append(record)
        self.recorded_bytes += len(body) + len(response.body)
        self._listener.call_recorded(record)
        return response

    def _hold_lock_until(self, thread: asyncio.Future[Any]) -> None:
        def release_lock(_: object) -> None:
            self._is_stuck = False
            self._lock.release()

        self._is_stuck, self._interrupted_at = True, monotonic()
        self._lock.reject_waiters()
        thread.add_done_callback(release_lock)


def _format_redacted_traceback(error: BaseException) -> str:
    """Omit the message and the source lines, since either may hold a secret."""
    frames = "".join(
        f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
        for frame, line in traceback.walk_tb(error.__traceback__)
    )
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__} (see the host's log)\n"


def _truncate_middle(text: str, max_length: int) -> str:
    """Return `text` as valid Unicode, with its middle removed if it is longer than `max_length`."""
    if len(text) > max_length:
        # Cut at spaces, since redaction does not recognize a part of a secret.
        head, tail = text[: max_length // 2].rpartition(" ")[0], text[-max_length // 2 :].partition(" ")[2]
        text = f"{head} ... {tail}"
    return encode_text(text.rstrip()).decode()
