"""CPU cost of an MCP call against a minimal official SDK server: `python benchmarks/mcp_call.py`. Requires mcp 2.

The servers handle the same `tools/call` of `get_weather`, over 32 keep-alive connections, in protocol versions with and
without a handshake. gym-host checks the token of one of 32 episodes, validates the arguments, and records the call. The
bare server is the SDK's low-level one, stateless and returning JSON, with no router, token or validation. Under the
2026 protocol it lists its tools on each call, unless `tuned` disables that; both variants are measured.
"""

import json
import sys
from functools import partial
from typing import Any

from harness import Report, build_post_request, main, measure_cpu_costs, run_gym_host, run_server, send_requests

CALLS_PER_ROUND = 500
PROTOCOLS = ("2025-06-18", "2026-07-28")


def serve_bare(port: int, tuned: bool) -> None:
    import uvicorn
    import uvloop
    from mcp import types
    from mcp.server.lowlevel import Server
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
    from starlette.responses import Response

    async def call_tool(context: Any, params: Any) -> types.CallToolResult:
        text = json.dumps({"city": params.arguments["city"], "sky": "sunny", "temperature_c": 20})
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)])

    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = types.ListToolsResult(tools=[types.Tool(name="get_weather", input_schema=schema)])

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return tools

    lookup = (lambda name: None) if tuned else None
    server = Server("bare", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lookup)
    manager = StreamableHTTPSessionManager(server, stateless=True, json_response=True)

    async def app(scope: Any, receive: Any, send: Any) -> None:
        await (manager.handle_request if scope["path"] == "/mcp" else Response())(scope, receive, send)

    async def serve() -> None:
        config = uvicorn.Config(
            app,
            port=port,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        async with manager.run():
            await uvicorn.Server(config).serve()

    uvloop.run(serve())


def build_weather_call(protocol: str, auth_headers: dict[str, str]) -> bytes:
    params: dict[str, Any] = {"name": "get_weather", "arguments": {"city": "Paris"}}
    headers = {**auth_headers, "Accept": "application/json, text/event-stream", "MCP-Protocol-Version": protocol}
    if protocol >= "2026":
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "get_weather"}
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": protocol,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    return build_post_request("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}, headers)


def check_result(body: bytes) -> None:
    if b'"isError":false' not in body or b"Paris" not in body:
        raise RuntimeError(f"unexpected tools/call response: {body!r}")


async def measure(report: Report) -> None:
    episode_headers: list[dict[str, str]] = []

    def collect_headers(body: bytes) -> None:
        episode_headers.append(json.loads(body)["tool_accesses"][1]["connection"]["headers"])

    with (
        run_server(sys.executable, __file__, "{port}") as bare,
        run_server(sys.executable, __file__, "{port}", "tuned") as tuned,
        run_gym_host("--plugin", "example_weather") as host,
    ):
        await send_requests(host.port, [build_post_request("/v1/episodes", {})], 32, on_response=collect_headers)
        for protocol in PROTOCOLS:
            requests = [build_weather_call(protocol, auth_headers) for auth_headers in episode_headers]
            servers = {"bare SDK server": bare, "tuned SDK server": tuned, "gym-host": host}
            costs = await measure_cpu_costs(
                {
                    name: (
                        server,
                        partial(send_requests, server.port, requests, CALLS_PER_ROUND, on_response=check_result),
                    )
                    for name, server in servers.items()
                },
                40,
            )
            for name, cost in costs.items():
                report.add_result(f"MCP call, {protocol}, {name}", cost * 1e6, "us")
            for name, bound in (("bare SDK server", 1), ("tuned SDK server", None)):
                ratio = costs["gym-host"] / costs[name]
                report.add_result(f"MCP call, {protocol}, gym-host / {name}", ratio, "x", at_most=bound)


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_bare(int(sys.argv[1]), tuned="tuned" in sys.argv)
    else:
        main(measure)
