"""One environment on one host, played the same way by the real client of each protocol."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from openenv import GenericEnvClient

from gym_host import Client, MCPToolAccess
from gym_host.testing import ScriptedModel
from helpers.servers import create_http_client

HERE = Path(__file__).parent
ITEMS, ANSWER = ["boots", "kite", "coat", "map"], "The bag is ready."


async def run_via_client(url):
    async with Client(url) as client, await client.open_episode(task_id="trip") as episode:
        for item in ITEMS:
            await episode.call("pack", {"thing": item})
        return (await episode.turn(ANSWER)).result.reward


async def run_via_mcp(url):
    """MCP has only tools, so the episode is opened and its turn is ended from outside."""
    async with Client(url) as client, await client.open_episode(task_id="trip") as episode:
        (access,) = (entry.connection for entry in episode.tool_accesses if isinstance(entry, MCPToolAccess))
        async with (
            httpx.AsyncClient(headers=access.headers, trust_env=False) as http,
            streamable_http_client(access.url, http_client=http) as streams,
            ClientSession(*streams[:2]) as session,
        ):
            await session.initialize()
            for item in ITEMS:
                await session.call_tool("pack", {"thing": item})
        return (await episode.turn(ANSWER)).result.reward


async def run_via_openenv(url):
    async with GenericEnvClient(f"{url}/v1/plugins/openenv/packing") as env:
        await env.reset(task_id="trip")
        for item in ITEMS:
            await env.step({"type": "call_tool", "tool_name": "pack", "arguments": {"thing": item}})
        return (await env.step({"message": ANSWER})).reward


def script(body):
    step = sum(item.get("type") == "function_call_output" for item in body["input"])
    return ScriptedModel.call("pack", {"thing": ITEMS[step]}) if step < len(ITEMS) else ANSWER


async def run_via_nemo_gym(url, directory):
    """Its Environment Server and its agent, with our host as their Resources Server."""
    async with Client(url) as client:
        (row,) = await client.tasks()
    async with ScriptedModel(script) as model:
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = {"agent": one.getsockname()[1], "environment": other.getsockname()[1]}
        servers = {
            "ours": {"is": "counter", "port": httpx.URL(url).port},  # to NeMo Gym, any Resources Server
            "model": {"is": "model", "port": httpx.URL(model.url).port},
            "agent": {"is": "agent", "model_server": "model", "resources_server": "ours"},
            "environment": {"is": "environment", "resources_server": "ours", "agent_server": "agent"},
        }
        config = json.dumps({key: {"port": ports.get(key), **server} for key, server in servers.items()})
        with ExitStack() as stack:
            for key, port in ports.items():
                command = [sys.executable, HERE.parent / "nemo_gym" / "nemo_server.py", key, str(port), config]
                process = stack.enter_context(subprocess.Popen(command, cwd=directory))
                stack.callback(process.terminate)
                while not is_listening(port):
                    assert process.poll() is None
                    await asyncio.sleep(0.1)
            row["responses_create_params"] = {"input": [{"role": "user", "content": row["prompt"]}]}
            task = {"task_id": {"taskset": "packing", "task_id": "trip"}, "task_input": row}
            async with create_http_client(f"http://127.0.0.1:{ports['environment']}") as http:
                response = await http.post("/run", json={"episode_id": {"rollout_id": "r"}, "task": task})
    assert response.status_code == 200 and response.json().get("result"), response.text
    return response.json()["result"]["reward"]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_every_protocol_gets_the_same_reward(start_host, tmp_path):
    url = start_host("--plugin", HERE / "packing.py", "--plugin", "openenv").url
    rewards = {
        "OpenEnv": await run_via_openenv(url),
        "NeMo Gym": await run_via_nemo_gym(url, tmp_path),
        "MCP": await run_via_mcp(url),
        "Client": await run_via_client(url),
    }
    assert rewards == {"OpenEnv": 0.75, "NeMo Gym": 0.75, "MCP": 0.75, "Client": 0.75}
