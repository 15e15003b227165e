"""Admission control for `max_episodes`."""

import asyncio

from gym_host.concurrency.waiting import Signal
from gym_host.errors import HostError
from gym_host.limits import Limits


class Admission:
    """`max_episodes` slots, with a queue that `max_queued` and `queue_timeout` bound."""

    def __init__(self, limits: Limits) -> None:
        self.accepting = True
        self.used_slot_count = 0
        self._idle = Signal()
        self._limits = limits
        self._slots = asyncio.Semaphore(limits.max_episodes)
        self._queued_count = 0

    async def acquire_slot(self) -> None:
        """Acquire a slot, or raise a `HostError` with status 503."""
        self._raise_if_closed()
        if not self._slots.locked():
            await self._slots.acquire()
            self.used_slot_count += 1
            return
        if self._queued_count >= self._limits.max_queued:
            raise self._build_capacity_error()
        self._queued_count += 1
        try:
            async with asyncio.timeout(self._limits.queue_timeout):
                await self._slots.acquire()
        except TimeoutError:
            raise self._build_capacity_error() from None
        finally:
            self._queued_count -= 1
        self.used_slot_count += 1
        if not self.accepting:
            self.release_slot()
            self._raise_if_closed()

    def release_slot(self) -> None:
        self._slots.release()
        self.used_slot_count -= 1
        if not self.used_slot_count:
            self._idle.fire()

    async def emptied(self) -> None:
        """Wait until no slot is in use."""
        if self.used_slot_count:
            await self._idle.wait()

    def _raise_if_closed(self) -> None:
        if not self.accepting:
            raise HostError(503, "The host is shutting down and opens no new episodes.")

    def _build_capacity_error(self) -> HostError:
        limit = self._limits.max_episodes
        return HostError(503, f"The host has its limit of {limit} episodes open; try again shortly.")
