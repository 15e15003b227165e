"""One episode that a trainer plays, and the reward for its outcome."""

import logging
from contextlib import suppress
from typing import Any

from gym_host.errors import ConfigurationError, EpisodeError, HostError
from gym_host.failures import Failure, Stop, classify_error
from gym_host.http_client.retries import is_retryable
from gym_host.models.chat import Input
from gym_host.models.items import Item
from gym_host.runtime.connection import OpenEpisode, Result
from gym_host_trl.source import EpisodeSource

log = logging.getLogger(__name__)

_INVALID_OUTPUT_STATUSES = (413, 422)
_NOT_OPENED = Failure(failure_reason="the episode was never opened", terminal=True)


class Attempt:
    """Its coroutines run in the event loop of `source`."""

    def __init__(self, source: EpisodeSource, row: dict[str, Any]) -> None:
        self.source = source
        self.row = row
        self.episode: OpenEpisode | None = None
        self.failure: Failure | None = _NOT_OPENED
        self.is_finished = False

    @property
    def is_waiting(self) -> bool:
        return self.episode is not None and self.failure is None and self.episode.state.status == "waiting"

    @property
    def can_reopen(self) -> bool:
        """Whether the episode failed to open, and may open in another attempt."""
        return self.episode is None and self.failure is not None and self.failure.is_retryable

    @property
    def result(self) -> Result | None:
        return self.episode.state.result if self.episode is not None and self.failure is None else None

    @property
    def reward(self) -> float | None:
        """`failure_reward` applies to failures that the model may have caused, as counted by `mean_reward_floor`."""
        if self.result is not None:
            return None if self.result.mask_sample else self.result.reward
        if self.episode is None or (self.failure is not None and not self.failure.counts_in_floor):
            return None
        return self.source.failure_reward

    async def open(self) -> OpenEpisode | None:
        """Open the episode. Raises only non-retryable host errors, since any exception ends TRL's training."""
        try:
            self.episode = await self.source.open_row(self.row)
        except (EpisodeError, HostError) as error:
            if isinstance(error, HostError) and not is_retryable(error.status):
                raise
            self.record_error(error)
        else:
            self.failure = None
        return self.episode

    async def submit_turn(self, output: Input, *, stop: Stop = False) -> list[Item]:
        """Submit one step if the episode is waiting for it. Returns the next input as Chat messages."""
        if self.episode is None or not self.is_waiting:
            return []
        try:
            state = await self.episode.turn(output, stop=stop)
        except (HostError, ConnectionError) as error:
            if output and isinstance(error, HostError) and error.status in _INVALID_OUTPUT_STATUSES:  # invalid output
                return await self.submit_turn([], stop=stop or True)
            self.record_error(error)
            return []
        self.failure = state.failure
        return state.messages

    def record_error(self, error: Exception) -> None:
        """Fail this attempt with `error`. A `HostError` or a `ConnectionError` means that the host is unavailable."""
        if isinstance(error, HostError | ConnectionError):
            error = EpisodeError(str(error), kind="unavailable")
        self.failure = classify_error(error)

    async def handle_request_error(self, error: HostError | ConnectionError) -> None:
        """Record `error` from a failed request, unless the episode has ended, in which case its outcome is used."""
        if self.episode is not None and isinstance(error, HostError):
            with suppress(HostError, ConnectionError):
                state = await self.episode.refresh()
                self.failure = state.failure
                if state.status != "waiting":
                    return
        self.record_error(error)

    def raise_if_misconfigured(self) -> None:
        """Raise `ConfigurationError` for a fatal failure, since every later episode may have it too."""
        if self.failure is not None and self.failure.is_fatal:
            raise ConfigurationError(self.failure.failure_reason)

    async def finish(self) -> None:
        """Release the episode, and log a warning if it failed."""
        self.is_finished = True
        await self.abandon()
        self.raise_if_misconfigured()
        if self.failure is not None:
            outcome = "has no reward" if self.reward is None else f"failed, and gets {self.reward:g}"
            log.warning("A rollout %s: %s", outcome, self.failure.failure_reason)

    async def abandon(self) -> None:
        if self.episode is not None:
            await self.source.abandon(self.episode)
