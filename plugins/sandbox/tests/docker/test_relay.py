import asyncio
import contextlib
import hashlib

import pytest

from gym_host import EpisodeError

BODY = bytes(range(256)) * 4000


async def echo_request(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + await reader.readexactly(len(BODY)))
        await writer.drain()


@pytest.mark.parametrize("missing_interpreter", ["perl", "python3"])
async def test_relay_forwards_concurrent_requests_and_is_restarted(create_container, missing_interpreter):
    sandbox = await create_container(files={"body": BODY})
    await sandbox.run(f"rm /usr/bin/{missing_interpreter}")
    listener, url = await sandbox.listen()
    request = f"curl -sS --noproxy '*' -H Expect: --data-binary @body {url} | sha256sum"
    expected = f"{hashlib.sha256(BODY).hexdigest()}  -\n"
    async with await asyncio.start_unix_server(echo_request, sock=listener):
        assert (await sandbox.run(f"for _ in 1 2 3 4; do {request} & done; wait")).stdout == expected * 4
        wait = f"until (: </dev/tcp/{url.removeprefix('http://').replace(':', '/')}); do sleep 0.1; done"
        assert (await sandbox.run(f"pkill -9 'relay|python3' && sleep 0.1 && {wait}; {request}")).stdout == expected
        assert (await sandbox.verify(request)).stdout != expected
        assert (await sandbox.run(request)).stdout == expected


async def test_relay_needs_an_interpreter(create_container):
    sandbox = await create_container()
    await sandbox.run("rm /usr/bin/perl /usr/bin/python3")
    with pytest.raises(EpisodeError, match="needs perl or python3"):
        await sandbox.listen()
