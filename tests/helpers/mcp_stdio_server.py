"""An MCP server on stdio that also misbehaves on request. It avoids the SDK, which takes a second to import."""

import json
import os
import signal
import subprocess
import sys
import time

TOOLS = ["echo", "reply", "math.add", "count", "describe", "spawn", "write_raw", "exit", "sleep", "get_cwd", "touch"]
PAGE_SIZE = 4
call_count = 0


def build_text_result(value):
    return {"result": {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}}


def spawn_children():
    """Start a child, one in a new session, and an orphaned daemon. Return their ids."""
    children = [subprocess.Popen(["sleep", "60"], start_new_session=is_detached) for is_detached in (False, True)]
    daemon = subprocess.check_output("sleep 60 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
    return [os.getpid(), int(daemon), *(child.pid for child in children)]


def call_tool(name, arguments):
    global call_count
    match name:
        case "echo":
            return build_text_result(arguments["text"])
        case "reply":
            return arguments
        case "math.add":
            return build_text_result(arguments["a"] + arguments["b"])
        case "count":
            call_count += 1
            return build_text_result(call_count)
        case "describe":
            return build_text_result({"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ)})  # noqa: PTH109
        case "get_cwd":
            return build_text_result(os.getcwd())  # noqa: PTH109
        case "touch":
            os.close(os.open(arguments["path"], os.O_CREAT))
        case "spawn":
            return build_text_result(spawn_children())
        case "write_raw":
            print(arguments["line"], flush=True)
        case "exit":
            time.sleep(arguments.get("seconds", 0))
            sys.exit(f"out of memory {os.environ.get('TOKEN', '')}")
        case "sleep":
            time.sleep(arguments["seconds"])
    return build_text_result("done")


def list_tools(start):
    tools = [{"name": name, "description": name, "inputSchema": {"type": "object"}} for name in TOOLS]
    tools[0]["inputSchema"] |= {"properties": {"text": {"type": "string"}}, "required": ["text"]}
    end = start + PAGE_SIZE
    cursor = "0" if "--endless" in sys.argv else str(end) if end < len(tools) else None
    return {"result": {"tools": tools[start:end], **({"nextCursor": cursor} if cursor else {})}}


def serve_requests():
    for line in sys.stdin:
        request = json.loads(line)
        params = request.get("params") or {}
        match request["method"]:
            case "initialize":
                info = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
                response = {"result": {"protocolVersion": params["protocolVersion"], **info}}
            case "tools/list":
                response = list_tools(int(params.get("cursor") or 0))
            case "tools/call":
                response = call_tool(params["name"], params["arguments"])
            case _:
                continue
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)


if __name__ == "__main__":
    if "--stubborn" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    serve_requests()
    if "--stubborn" in sys.argv:
        time.sleep(60)
