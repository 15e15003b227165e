"""NeMo Gym's real servers and gym-host's, each in a process of its own, around one scripted model."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from gym_host.testing import ScriptedModel
from helpers.commands import GYM_HOST_COMMAND

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
sys.modules["ray"] = None  # so that nothing can start it

NEMO_SERVERS = {
    "their_agent": {"is": "agent", "model_server": "model", "resources_server": "our_counter"},
    "their_weather": {"is": "weather"},
    "their_counter": {"is": "counter"},
    "with_their_agent": {"is": "environment", "resources_server": "our_counter", "agent_server": "their_agent"},
    "with_our_agent": {"is": "environment", "resources_server": "their_weather", "agent_server": "our_agent"},
}
GYM_HOST_SERVERS = {"our_counter": {"is": "counter"}, "our_agent": {"is": "agent"}}


def script(body):
    """Makes the calls that the last user message spells out or implies, one for each model call."""
    items = body.get("input") or body["messages"]
    # In Chat form, a tool's images follow it in a user message whose content is a list.
    user_index = max(
        index for index, item in enumerate(items) if item.get("role") == "user" and type(item["content"]) is str
    )
    text = items[user_index]["content"]
    if text.startswith("["):
        calls = json.loads(text)
    elif counts := re.findall(r"add (\d+)", text, re.IGNORECASE):
        calls = [("increment_counter", {"count": int(count)}) for count in counts]
    else:
        calls = [("get_weather", {"city": "San Francisco"})]
    step = sum(item.get("type") == "function_call_output" or item.get("role") == "tool" for item in items[user_index:])
    return ScriptedModel.call(*calls[step]) if step < len(calls) else "Done."


@pytest.fixture(scope="session")
def urls(tmp_path_factory):
    """The address of each server, by its key."""
    directory = tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        model = stack.enter_context(portal.wrap_async_context_manager(ScriptedModel(script)))
        with ExitStack() as socket_stack:
            listeners = {
                key: socket_stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                for key in {**NEMO_SERVERS, **GYM_HOST_SERVERS}
            }
            ports = {key: listener.getsockname()[1] for key, listener in listeners.items()}
        server_urls = {key: f"http://127.0.0.1:{port}" for key, port in ports.items()}
        servers = {key: {**server, "port": ports[key]} for key, server in {**NEMO_SERVERS, **GYM_HOST_SERVERS}.items()}
        servers["model"] = {"is": "model", "port": httpx.URL(model.url).port}
        servers["settings"] = {"observability_enabled": True}

        launcher = Path(__file__).with_name("nemo_server.py")
        commands = {key: [sys.executable, launcher, key, ports[key], json.dumps(servers)] for key in NEMO_SERVERS}
        common_flags = ["--model-url", model.url, "--observability", "--grace-period", 0, "--port"]
        commands["our_counter"] = [
            *GYM_HOST_COMMAND,
            "--plugin",
            "example_counter",
            *common_flags,
            ports["our_counter"],
        ]
        commands["our_agent"] = [
            *GYM_HOST_COMMAND,
            "agent",
            "--resources-url",
            server_urls["their_counter"],
            *common_flags,
            ports["our_agent"],
        ]
        environ = {name: value for name, value in os.environ.items() if not name.startswith(("GYM_HOST_", "OPENAI_"))}
        processes = {}
        for key, command in commands.items():
            log = stack.enter_context((directory / key).open("w"))
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=directory, env=environ)
            processes[key] = stack.enter_context(process)
            stack.callback(process.terminate)
        for key, process in processes.items():
            while not is_listening(ports[key]):
                assert process.poll() is None, (directory / key).read_text()
                time.sleep(0.1)
        yield {**server_urls, "model": model.url}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def post(urls):
    def post(server, path, body):
        response = httpx.post(urls[server] + path, json=body, timeout=100, trust_env=False)
        assert response.status_code == 200, response.text
        return response.json()

    return post
