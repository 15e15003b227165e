"""The MCP SDK's server behind `/mcp`, for its versions 1 and 2."""

import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from gym_host.serialization import decode, encode
from gym_host.tools.images import Piece, encode_base64
from gym_host.tools.records import ImageResponse
from gym_host.tools.specs import render_output
from gym_host_mcp.endpoint import McpRequest
from gym_host_mcp.sdk_version import IS_SDK_1, limit_sdk_logging

log = logging.getLogger(__name__)

Handler = Callable[[Any, Any], Awaitable[Any]]


def create_session_manager() -> StreamableHTTPSessionManager:
    limit_sdk_logging()
    build = _create_v1_server if IS_SDK_1 else _create_v2_server
    server = build(_hide_exception_text(_list_tools), _hide_exception_text(_call_tool))
    # The gateway has checked the token, `Host` and `Origin`.
    return StreamableHTTPSessionManager(server, stateless=True, json_response=True)


def _create_v2_server(list_tools: Handler, call_tool: Handler) -> Server[Any]:
    server: Server[Any] = Server(
        "gym-host", version=version("gym-host"), on_list_tools=list_tools, on_call_tool=call_tool
    )
    server.middleware.clear()  # an OpenTelemetry span for each message
    return server


def _create_v1_server(list_tools: Handler, call_tool: Handler) -> Any:
    server: Any = Server("gym-host", version=version("gym-host"))
    # Not through its decorators, which keep one list of tools for all callers.
    for request_type, handler in ((types.ListToolsRequest, list_tools), (types.CallToolRequest, call_tool)):
        server.request_handlers[request_type] = lambda request, handler=handler: handler(
            server.request_context, request.params
        )
    return server


def _hide_exception_text(handler: Callable[[McpRequest, Any], Awaitable[Any]]) -> Handler:
    """The SDK would send an exception's text to the caller."""

    async def handle(context: Any, params: Any) -> Any:
        try:
            return await handler(context.request.scope[McpRequest.__name__], params)
        except Exception:
            log.exception("an MCP request failed")
            return types.ErrorData(code=types.INTERNAL_ERROR, message="The request failed with an internal error.")

    return handle


async def _list_tools(request: McpRequest, params: Any) -> types.ListToolsResult:
    tools = [
        {"name": spec.name, "description": spec.description, "inputSchema": _sanitize_input_schema(spec.parameters)}
        for spec in request.runner.specs
    ]
    return types.ListToolsResult.model_validate({"tools": decode(encode(tools))})


def _sanitize_input_schema(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the schema without the errors for which MCP's servers and clients reject a whole list of tools."""
    schema = {**parameters, "type": "object"}
    properties, required = schema.get("properties"), schema.get("required", [])
    property_items = properties.items() if isinstance(properties, dict) else ()
    schema["properties"] = {
        name: subschema if isinstance(subschema, dict) else {}
        for name, subschema in property_items
        if subschema is not False
    }
    if not isinstance(required, list | tuple) or not all(isinstance(name, str) for name in required):
        del schema["required"]
    if not isinstance(schema.get("$schema", ""), str):
        del schema["$schema"]
    return schema


async def _call_tool(request: McpRequest, params: types.CallToolRequestParams) -> Any:
    """A rejected call is an error result too, so that the model gets the same text as over other protocols."""
    response = await request.call(params.name)
    content = (
        list(map(_build_content_block, render_output(response.result())))
        if type(response) is ImageResponse
        else [_build_content_block(response.text)]
    )
    result: dict[str, Any] = {"content": content, "isError": response.is_error}
    if response.ends is not None:
        result["_meta"] = {"gym-host/ends": response.ends}
    # Version 2 takes a dict, which it validates itself.
    return types.CallToolResult.model_validate(result) if IS_SDK_1 else {**result, "resultType": "complete"}


def _build_content_block(piece: Piece) -> dict[str, str]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image", "data": encode_base64(piece), "mimeType": piece.media_type}
