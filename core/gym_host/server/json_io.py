"""What the routes share: reading a JSON body within the limits, and building a JSON response."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from gym_host.episodes.large_json import JsonDocument
from gym_host.episodes.pool import EpisodePool
from gym_host.errors import HostError
from gym_host.limits import Limits
from gym_host.serialization import decode_lenient, encode
from gym_host.server.asgi import build_too_large_error, get_status_headers, read_body


async def read_json_object(request: Request, limits: Limits) -> dict[str, Any]:
    """Return the body as a JSON object, whatever its content type. An empty body is `{}`."""
    body = await read_body(dict(request.scope["headers"]), request.receive, limits.max_body_bytes)
    if body is None:
        raise build_too_large_error(limits.max_body_bytes)
    try:
        value = decode_lenient(body, limits.max_json_depth) if body else {}
    except ValueError as error:
        raise HostError(422, f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise HostError(422, "The body must be a JSON object.")
    return value


def build_json_response(content: Any, status: int = 200) -> Response:
    """`content` is a value, a `JsonDocument`, or JSON that is already encoded."""
    if isinstance(content, JsonDocument):
        if not isinstance(content.content, bytes):
            return StreamingResponse(_iter_chunks(content), status, get_status_headers(status), "application/json")
        content = content.content
    body = content if isinstance(content, bytes) else encode(content)
    return Response(body, status, get_status_headers(status), "application/json")


async def _iter_chunks(content: JsonDocument) -> AsyncIterator[bytes]:
    for chunk in content.iter_json():
        yield chunk
        await asyncio.sleep(0)  # a fast reader never makes the sender wait, and other episodes need the loop


def get_tools_base_url(request: Request, pool: EpisodePool) -> str | None:
    """Return the URL that this client used, for tool accesses, unless the listener has a fixed `base_url`."""
    return None if pool.base_url else str(request.base_url).rstrip("/")


def build_body_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return `openapi_extra` for a route that reads its own body."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline(value) for key, value in node.items()}

    return {"requestBody": {"content": {"application/json": {"schema": inline(schema)}}}}


async def wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
