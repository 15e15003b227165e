import asyncio

import pytest

from gym_host.http_client.pool import HttpPool, UnreachableError

SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
HALF = b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf"


@pytest.mark.parametrize(("answer", "expected"), [(SWITCHING, 101), (HALF, "timed out")])
async def test_a_connection_that_cannot_be_used_again_is_closed(answer, expected):
    closed = asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        await reader.read()
        writer.close()
        closed.set()

    pool = HttpPool()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            ending = (await pool.send("POST", url, b"{}", timeout=1 if answer is HALF else None)).status
        except UnreachableError as error:
            ending = error.timed_out and "timed out"
        await asyncio.wait_for(closed.wait(), 20)
        await pool.close()
    assert ending == expected
