"""The description of `/mcp`."""

from typing import Literal

from gym_host.server.openapi import JSON, TEXT, Body, Operation, ResponseSpec
from gym_host.server.reference import Object


class RpcResponse(Body):
    jsonrpc: Literal["2.0"]
    id: int | str | None
    result: Object | None = None
    """For `tools/call`, the output as `content`. A call that direct HTTP would refuse has `isError`."""
    error: Object | None = None


_CALL = {"name": "increment_counter", "arguments": {"count": 3}}
_CALL_RESPONSE = {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "6"}], "isError": False}}
_ACCEPT = {"name": "Accept", "in": "header", "required": True, "example": "application/json, text/event-stream"}

OPERATIONS = {
    "POST /mcp": Operation(
        "Tools",
        {
            200: ResponseSpec("The answer to a request.", RpcResponse, {"called": _CALL_RESPONSE}),
            202: ResponseSpec("A notification was taken.", media_types=()),
            400: ResponseSpec("The body is no JSON-RPC message.", RpcResponse),
            401: ResponseSpec("There is no token, or this host did not sign it.", str, media_types=(TEXT,)),
            403: ResponseSpec("The token is not the one that was issued for its episode.", str, media_types=(TEXT,)),
            410: ResponseSpec("The episode is not running here.", str, media_types=(TEXT,)),
        },
        example={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": _CALL},
        credential="episodeToken",
        base={
            "operationId": "mcp",
            "description": "List and call an episode's tools over MCP: streamable HTTP, stateless, with JSON answers.",
            "parameters": [{**_ACCEPT, "schema": {"type": "string"}}],
            "requestBody": {"content": {JSON: {"schema": {"type": "object", "description": "A JSON-RPC message."}}}},
        },
    )
}
