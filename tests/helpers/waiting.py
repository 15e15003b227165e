"""Poll for a condition."""

import asyncio


async def wait_until(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)
