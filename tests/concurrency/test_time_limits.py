import asyncio

import pytest

from gym_host.concurrency.timeouts import TimeLimit
from helpers.fake_clock import LIMIT


async def start_limited_task(future):
    async def wait_with_limit():
        with TimeLimit(LIMIT):
            await future

    task = asyncio.create_task(wait_with_limit())
    await asyncio.sleep(0)
    return task


async def test_expired_limit_raises_timeout_error_and_uncancels_the_task(clock):
    task = await start_limited_task(asyncio.Future())
    clock.advance(LIMIT)
    with pytest.raises(TimeoutError):
        await task
    assert task.cancelling() == 0


async def test_result_in_the_same_iteration_as_expiry_is_returned(clock):
    task = await start_limited_task(result := asyncio.Future())
    asyncio.get_running_loop().call_soon(result.set_result, None)
    clock.advance(LIMIT)
    await task
    assert task.cancelling() == 0


async def test_external_cancellation_during_expiry_raises_cancelled_error(clock):
    async def cancel_during_cleanup():
        try:
            await asyncio.Future()
        finally:
            task.cancel()

    task = await start_limited_task(cancel_during_cleanup())
    clock.advance(LIMIT)
    with pytest.raises(asyncio.CancelledError):
        await task
