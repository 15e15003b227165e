"""`POST /<tool>`: the hot path, in plain ASGI."""

import asyncio
import functools
import logging

from gym_host.episodes.metrics import MetricCounts
from gym_host.serialization import encode_text
from gym_host.server.asgi import (
    END_OF_BODY,
    JSON,
    Headers,
    Receive,
    Send,
    get_request_cycle,
    read_body,
    try_write_response,
)
from gym_host.tools.records import ImageResponse, ToolResponse, build_error_response
from gym_host.tools.runner import ToolRunner

log = logging.getLogger(__name__)

_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_ONLY_POST = build_error_response(405, "Tools are called with POST.")
_STATUS_HEADERS = {401: (b"www-authenticate", b"Bearer"), 405: (b"allow", b"POST")}


async def call_tool(
    runner: ToolRunner, method: str, name: str, headers: Headers, receive: Receive, limit: int, images: bytes = b"true"
) -> ToolResponse:
    """`images` is the default value of the `X-Tool-Images` header."""
    if method != "POST":
        return _ONLY_POST if runner.has_tool(name) else runner.build_unknown_tool_error(name)
    body = await read_body(headers, receive, limit)
    if body is None:
        return runner.build_too_large_error()
    key, client = headers.get(b"idempotency-key"), get_request_cycle(receive)
    response = await (runner.call_once(name, body, key, client) if key else runner.call(name, body, client))
    if type(response) is ImageResponse and headers.get(b"x-tool-images", images) == b"false":
        _warn_of_lost_images(name)
        return ToolResponse(response.status, encode_text(response.text), True, response.is_error, response.ends)
    return response


@functools.lru_cache(maxsize=256)
def _warn_of_lost_images(name: str) -> None:
    log.warning("Tool %s returned an image to an agent that takes only text, so its model does not see it.", name)


async def send_unrecorded(send: Send, response: ToolResponse, metrics: MetricCounts) -> None:
    """Send the response to a call that was rejected without a record, and count it."""
    metrics.count("tool_refusals", str(response.status))
    await send_tool_response(send, response)


async def send_tool_response(send: Send, response: ToolResponse) -> None:
    # Let the other pending calls run first: consecutive writes cost far less than writes between calls.
    await asyncio.sleep(0)
    content_type = _TEXT if response.is_text else JSON
    if (
        type(response) is ToolResponse
        and not response.is_error
        and not response.ends
        and try_write_response(send, content_type[1], response.body)
    ):
        return await send(END_OF_BODY)
    headers = [content_type, (b"content-length", b"%d" % len(response.body))]
    if type(response) is ImageResponse:
        headers.append((b"x-tool-output", b"parts" if response.is_list else b"image"))
    if response.is_error:
        headers.append((b"x-tool-error", b"true"))
        if response.status in _STATUS_HEADERS:
            headers.append(_STATUS_HEADERS[response.status])
    if response.ends is not None:
        headers.append((b"x-tool-ends", response.ends.encode()))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    return await send({"type": "http.response.body", "body": response.body})
