"""The host's optimizations of uvicorn's WebSocket change nothing that a client or a route sees."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosedError
from websockets.frames import Frame, Opcode

from gym_host import hookimpl
from gym_host.testing import serve
from helpers.waiting import wait_until


def serve_router(router, **options):
    return serve([SimpleNamespace(name="echo", gym_routes=hookimpl(lambda host: router))], **options)


@asynccontextmanager
async def serve_echo(**options):
    """Yields `open(count)`, for a socket whose route echoes `count` messages and returns without closing."""
    router = APIRouter()

    @router.websocket("/{count}")
    async def echo(socket: WebSocket, count: int):
        await socket.accept()
        for _ in range(count):
            if (message := await socket.receive())["type"] == "websocket.disconnect":
                return
            with suppress(WebSocketDisconnect):
                await socket.send({**message, "type": "websocket.send"})

    async with serve_router(router, **options) as url:
        yield lambda count: connect(f"ws{url[4:]}/v1/plugins/echo/{count}", proxy=None)


def encode_frame(data, opcode=Opcode.TEXT, fin=True, mask=True):
    return Frame(opcode, data, fin).serialize(mask=mask)


async def write_separately(socket, chunks):
    for chunk in chunks:
        socket.transport.write(chunk)
        for _ in range(3):  # the host shares this event loop, and reads each piece by itself
            await asyncio.sleep(0)


def encode_message(message, rng):
    data, opcode = (message, Opcode.BINARY) if isinstance(message, bytes) else (message.encode(), Opcode.TEXT)
    if rng.random() < 0.7:
        return [encode_frame(data, opcode)]
    cut = rng.randint(0, len(data))
    return [
        encode_frame(data[:cut], opcode, fin=False),
        encode_frame(b"", Opcode.PING),
        encode_frame(data[cut:], Opcode.CONT),
    ]


async def test_messages_are_echoed_in_order_for_any_fragmentation():
    rng = random.Random(0)
    async with serve_echo() as open_socket:
        for _ in range(60):
            sizes = rng.choices([0, 1, 5, 123, 124, 125, 126, 127, 300, 65533, 65534], k=rng.randint(1, 6))
            messages = [rng.choice(["x" * size, "é" + "x" * size, b"\x81" * size]) for size in sizes]
            chunks = [chunk for message in messages for chunk in encode_message(message, rng)]
            index, cut = rng.randrange(len(chunks)), rng.choice([1, 2, 3, 4, 6, 8, 9])
            split = [*chunks[:index], chunks[index][:cut], chunks[index][cut:], *chunks[index + 1 :]]
            joined = [*chunks[:index], b"".join(chunks[index:])]
            async with open_socket(len(messages)) as socket:
                await write_separately(socket, rng.choice([chunks, split, joined]))
                assert [await socket.recv() for _ in messages] == messages


async def test_frame_payload_is_not_parsed_as_frame():
    inner = encode_frame(b"inner")
    async with serve_echo() as open_socket, open_socket(1) as socket:
        await write_separately(socket, [bytes([0x82, 0x80 + len(inner), 0, 0, 0, 0]), inner])
        assert await socket.recv() == inner


@pytest.mark.parametrize(
    ("chunks", "code"),
    [
        ([encode_frame(b"x" * 201)], 1009),
        ([encode_frame(b"\xff")], 1007),
        ([encode_frame(b"plain", mask=False)], 1002),
        ([encode_frame(b"", fin=False), encode_frame(b"whole")], 1002),
    ],
)
async def test_invalid_frame_closes_socket(chunks, code):
    async with serve_echo(max_body_bytes=200) as open_socket, open_socket(2) as socket:
        await socket.send("x" * 200)
        assert await socket.recv() == "x" * 200
        await write_separately(socket, chunks)
        with pytest.raises(ConnectionClosedError, match=str(code)):
            await socket.recv()


async def test_send_after_invalid_frame_logs_no_route_error(caplog):
    async with serve_echo() as open_socket, open_socket(2) as socket:
        await write_separately(socket, [encode_frame(b"right") + encode_frame(b"\xff")])
        with pytest.raises(ConnectionClosedError, match="1007"):
            await socket.recv()
    assert "Exception in ASGI application" not in caplog.text


async def test_client_that_stops_reading_large_message_is_disconnected():
    router, disconnected = APIRouter(), []

    @router.websocket("/long")
    async def long(socket: WebSocket):
        await socket.accept()
        await socket.receive()
        with pytest.raises(WebSocketDisconnect):
            await socket.send_text("x" * 2**24)
            await asyncio.sleep(0)
            await socket.send_text("More.")
        disconnected.append(True)

    final_frames = [b"", encode_frame(b"", Opcode.CLOSE), encode_frame(b"plain", mask=False)]
    async with serve_router(router, keep_alive=1) as url:
        sockets = [await connect(f"ws{url[4:]}/v1/plugins/echo/long", proxy=None) for _ in final_frames]
        try:
            for socket, final_frame in zip(sockets, final_frames, strict=True):
                socket.transport.pause_reading()
                await write_separately(socket, [encode_frame(b"Go."), final_frame])
            await wait_until(lambda: len(disconnected) == len(sockets))
        finally:
            for socket in sockets:
                socket.transport.abort()
