"""Time limits that pass when a test says so, however slow the machine is."""

import asyncio
import sys
import time
import weakref

import pytest

from gym_host.concurrency.scheduler import Scheduler
from gym_host.concurrency.timeouts import Deadlines
from gym_host.distribution import is_host_module
from helpers.waiting import wait_until

LIMIT = 200
"""Seconds: more than any test lasts, and less than the default limits of a tool call and of a model call."""


class Clock:
    """The real clock, plus what the test adds. The event loop's own timers, and so the test's clients, ignore it."""

    def __init__(self):
        self._added = 0
        self.loops = weakref.WeakKeyDictionary()

    def now(self):
        return time.monotonic() + self._added

    def advance(self, seconds):
        """From any thread. What is then due expires in the next pass of its event loop."""
        self._added += seconds
        for deadlines, loop in list(self.loops.items()):
            if not loop.is_closed():
                loop.call_soon_threadsafe(_fire, deadlines)

    async def advance_when(self, condition, seconds):
        await wait_until(condition)
        self.advance(seconds)

    async def outlast(self, awaitable, condition, seconds=LIMIT):
        """The result of something during which the time passes, as soon as `condition()` holds."""
        result, _ = await asyncio.gather(awaitable, self.advance_when(condition, seconds))
        return result

    async def cut_off(self, awaitable, *, after):
        """The result of something endless, whose `LIMIT` passes once it has run for `after` real seconds."""
        task = asyncio.ensure_future(awaitable)
        await asyncio.wait([task], timeout=after)
        self.advance(LIMIT)
        return await task


def _fire(deadlines):
    if deadlines._timer is not None:
        deadlines._timer.cancel()
        deadlines._expire()


@pytest.fixture
def clock(monkeypatch):
    """The clock of the hosts that the test then starts in this process."""
    clock, start = Clock(), Deadlines.start

    def register_and_start(self, key):
        clock.loops[self] = asyncio.get_running_loop()
        start(self, key)

    monkeypatch.setattr(Deadlines, "start", register_and_start)
    monkeypatch.setattr(Scheduler, "delay", lambda *_: 0)  # or a slow machine would put the limits off
    for name, module in list(sys.modules.items()):
        if is_host_module(name) and vars(module).get("monotonic") is time.monotonic:
            monkeypatch.setattr(module, "monotonic", clock.now)
    return clock
