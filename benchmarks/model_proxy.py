"""The model proxy's CPU cost against a bare forwarder, and rollout size growth: `python benchmarks/model_proxy.py`.

Each Chat Completions request is 50 kB: a system prompt, 12 tools and 15 steps, with a unique last tool result. gym-host
checks the key of one of 8 episodes, parses the request, applies its settings, and records the new messages. Both
baselines use uvicorn and aiohttp, as gym-host does. The bare forwarder does the minimum needed to override the model:
it parses the JSON, sets `model`, and serializes it. The relay forwards the bytes without parsing them.
"""

import asyncio
import itertools
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Report, build_post_request, main, measure_cpu_costs, run_gym_host, run_server, send_requests

CALLS_PER_ROUND = 200
EPISODE_COUNT = 8
FILLER_TEXT = "Read the file, change what the task asks for, and run the tests again. "
CHAT_PATH = "/v1/model-proxy/v1/chat/completions"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"tool_{number}",
            "description": FILLER_TEXT * 12,
            "parameters": {
                "type": "object",
                "properties": {name: {"type": "string", "description": FILLER_TEXT} for name in ("path", "old", "new")},
                "required": ["path"],
            },
        },
    }
    for number in range(12)
]
INITIAL_MESSAGES = [{"role": "system", "content": FILLER_TEXT * 200}, {"role": "user", "content": "Fix the bug."}]


def make_assistant_message(number: int) -> dict[str, Any]:
    call = {"id": f"c{number}", "type": "function", "function": {"name": "tool_0", "arguments": '{"path": "a.py"}'}}
    return {"role": "assistant", "content": f"Step {number}.", "tool_calls": [call]}


def make_tool_message(assistant_message: dict[str, Any], text: str) -> dict[str, Any]:
    return {
        "role": "tool",
        "tool_call_id": assistant_message["tool_calls"][0]["id"],
        "content": text + FILLER_TEXT * 15,
    }


def run_baseline_server(name: str, port: int, model_url: str = "") -> None:
    import aiohttp
    import uvicorn

    numbers, sessions = itertools.count(1000), []

    async def handle_request(body: bytes) -> bytes:
        if name == "model":
            choice = {"index": 0, "message": make_assistant_message(next(numbers)), "finish_reason": "tool_calls"}
            usage = {"prompt_tokens": 12000, "completion_tokens": 20, "total_tokens": 12020}
            return json.dumps({"id": f"r{next(numbers)}", "model": "m", "choices": [choice], "usage": usage}).encode()
        if name == "forwarder":
            body = json.dumps({**json.loads(body), "model": "m"}).encode()
        if not sessions:
            sessions.append(aiohttp.ClientSession(headers={"Content-Type": "application/json"}))
        async with sessions[0].post(f"{model_url}/chat/completions", data=body) as response:
            return await response.read()

    async def app(scope: Any, receive: Any, send: Any) -> None:
        chunks = [await receive()]
        while chunks[-1].get("more_body"):
            chunks.append(await receive())
        content = (
            await handle_request(b"".join(chunk["body"] for chunk in chunks)) if scope["method"] == "POST" else b"{}"
        )
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    server_options = {"log_level": "warning", "access_log": False, "proxy_headers": False, "server_header": False}
    uvicorn.run(app, port=port, interface="asgi3", ws="none", lifespan="off", timeout_keep_alive=75, **server_options)


class EpisodeLauncher:
    """Opens episodes whose agent command writes its API key to a file and then blocks on a named pipe."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        script = 'mkfifo $$; echo "$$ $OPENAI_API_KEY" >$$.new; mv $$.new key; read -r _ <$$'
        self.command = f"cd {shlex.quote(str(directory))}; {script}"

    async def open(self, port: int) -> tuple[dict[str, str], Any]:
        """Return the authorization header, and a function that ends the episode and returns its result."""
        results: list[bytes] = []
        run = build_post_request("/run", {"task_id": "add-3"})
        run_task = asyncio.create_task(send_requests(port, [run], 1, connections=1, on_response=results.append))
        while not (file := self.directory / "key").exists():
            await asyncio.sleep(0.01)
        pipe, key = file.read_text().split()
        file.unlink()

        async def end_episode() -> bytes:
            (self.directory / pipe).write_text("\n")
            await run_task
            return results[0]

        return {"Authorization": f"Bearer {key}"}, end_episode


async def measure_rollout_bytes(launcher: EpisodeLauncher, port: int, call_count: int) -> int:
    (key, end_episode), messages, responses = await launcher.open(port), list(INITIAL_MESSAGES), []
    for number in range(call_count):
        request = build_post_request(CHAT_PATH, {"messages": messages, "tools": TOOLS}, key)
        await send_requests(port, [request], 1, connections=1, on_response=responses.append)
        assistant_message = json.loads(responses[-1])["choices"][0]["message"]
        messages += [assistant_message, make_tool_message(assistant_message, str(number))]
    rollout = await end_episode()
    (conversation,) = json.loads(rollout)["response"]["agent_conversations"]
    if conversation["model_calls"] != call_count:
        raise RuntimeError(f"{conversation['model_calls']} of {call_count} calls were recorded")
    return len(rollout)


async def measure(report: Report) -> None:
    history = [
        *INITIAL_MESSAGES,
        *(
            message
            for number in range(14)
            for message in (make_assistant_message(number), make_tool_message(make_assistant_message(number), ""))
        ),
    ]
    numbers = itertools.count()

    def build_chat_request(key: dict[str, str]) -> bytes:
        messages = [
            *history,
            make_assistant_message(14),
            make_tool_message(make_assistant_message(14), str(next(numbers))),
        ]
        return build_post_request(CHAT_PATH, {"model": "m", "messages": messages, "tools": TOOLS}, key)

    with tempfile.TemporaryDirectory() as directory, run_server(sys.executable, __file__, "model", "{port}") as model:
        launcher, url = EpisodeLauncher(Path(directory)), f"{model.url}/v1"
        agent = ("--agent", "command", "--agent-command", launcher.command, "--model-proxy", "--max-steps", 10**6)
        flags = ("--plugin", "example_counter", *agent, "--model", "m", "--model-url", url, "--model-api", "chat")
        with (
            run_server(sys.executable, __file__, "relay", "{port}", url) as relay,
            run_server(sys.executable, __file__, "forwarder", "{port}", url) as bare,
            run_gym_host(*flags, "--no-auth") as host,
        ):
            short_bytes, long_bytes = [
                await measure_rollout_bytes(launcher, host.port, call_count) for call_count in (10, 100)
            ]
            opened = [await launcher.open(host.port) for _ in range(EPISODE_COUNT)]

            def make_workload(port: int) -> Any:
                return lambda: send_requests(
                    port,
                    [build_chat_request(opened[index % EPISODE_COUNT][0]) for index in range(CALLS_PER_ROUND)],
                    CALLS_PER_ROUND,
                    connections=8,
                )

            servers = {"relay": relay, "bare forwarder": bare, "gym-host": host}
            costs = await measure_cpu_costs(
                {name: (server, make_workload(server.port)) for name, server in servers.items()}, 15
            )
            for _, end_episode in opened:
                await end_episode()
    report.add_result("A call's size", len(build_chat_request({})) / 1000, "kB")
    for name, cost in costs.items():
        report.add_result(f"Chat call, {name}", cost * 1e6, "us")
    report.add_result(
        "Chat call, gym-host / bare forwarder", costs["gym-host"] / costs["bare forwarder"], "x", at_most=3
    )
    report.add_result("Chat call, gym-host / relay", costs["gym-host"] / costs["relay"], "x")
    report.add_result("Rollout of 10 calls", short_bytes / 1000, "kB")
    report.add_result("Rollout of 100 calls", long_bytes / 1000, "kB")
    report.add_result("Rollout of 100 calls / of 10", long_bytes / short_bytes, "x", at_most=12)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_baseline_server(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
    else:
        main(measure)
