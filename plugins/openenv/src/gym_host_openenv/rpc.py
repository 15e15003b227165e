"""OpenEnv's JSON-RPC, which comes to `POST /mcp` or in an `mcp` message. It is not standard MCP."""

from typing import Any

from gym_host_openenv.observations import format_tool_result, format_tools, get_error_type
from gym_host_openenv.session import Session
from gym_host_openenv.session_registry import SessionRegistry
from gym_host_openenv.wire import Json, ProtocolError

PARSE_ERROR, _INVALID_REQUEST, _METHOD_NOT_FOUND, _INVALID_PARAMS, _SERVER_ERROR = (
    -32700,
    -32600,
    -32601,
    -32602,
    -32000,
)
_METHODS = ("tools/list", "tools/call", "openenv/session/create", "openenv/session/close")


async def handle_rpc(request: Any, registry: SessionRegistry, socket_session: Session | None = None) -> Json:
    """Handle one JSON-RPC request. `socket_session` is set if it arrived on a WebSocket."""
    request = request if isinstance(request, dict) else {}
    request_id = raw_id if isinstance(raw_id := request.get("id"), str | int) else None
    method, params = request.get("method"), request.get("params") or {}
    if request.get("jsonrpc") != "2.0" or not isinstance(method, str) or not isinstance(params, dict):
        shape = '{"jsonrpc": "2.0", "id": 1, "method": NAME, "params": {...}}'
        return make_rpc_error(request_id, _INVALID_REQUEST, f"A request must be {shape}.")
    if method not in _METHODS:
        advice = f"There are {', '.join(_METHODS)}. Standard MCP is at the host's own /mcp."
        return make_rpc_error(request_id, _METHOD_NOT_FOUND, f"There is no method {method[:100]!r}. {advice}")
    try:
        return {
            "jsonrpc": "2.0",
            "id": request_id,
            "result": await _dispatch_method(method, params, registry, socket_session),
        }
    except ProtocolError as error:
        code = _INVALID_PARAMS if error.code == "VALIDATION_ERROR" else _SERVER_ERROR
        return make_rpc_error(request_id, code, str(error), error.data)


def make_rpc_error(request_id: str | int | None, code: int, message: str, data: Json | None = None) -> Json:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message, "data": data}}


async def _dispatch_method(
    method: str, params: Json, registry: SessionRegistry, socket_session: Session | None
) -> Json:
    session_id = params.get("session_id")
    if method == "openenv/session/create":
        return {"session_id": registry.create()}
    if method == "openenv/session/close":
        await registry.close(session_id)
        return {"session_id": session_id, "closed": True}
    session = socket_session or registry.find(session_id)
    if method == "tools/list":
        return {"tools": format_tools(session.tools, "inputSchema")}
    if not isinstance(name := params.get("name"), str):
        raise ProtocolError("VALIDATION_ERROR", "params.name must be the name of a tool.")
    result = await session.call(name, params.get("arguments"))
    if result.is_error:
        raise ProtocolError("EXECUTION_ERROR", result.text, error_type=get_error_type(result))
    return format_tool_result(result) | ({"_meta": {"gym-host/ends": result.ends}} if result.ends else {})
