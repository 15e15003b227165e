"""Rollouts files for the viewer's tests, made from the first line of the version 1 fixture."""

import json
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from gym_host.server.options import ServerOptions
from gym_host_eval.viewer.app import create_viewer_app
from gym_host_eval.viewer.files import Files
from gym_host_eval.viewer.index import FollowedFile
from gym_host_eval.viewer.suite import Suite
from helpers.servers import create_http_client, serve_asgi_app

VERSION_1 = Path(__file__).parents[1] / "builtin" / "eval" / "fixtures" / "version_1.jsonl"
_SAMPLE = json.loads(VERSION_1.read_bytes().splitlines()[0])


def make_rollout(task_id, reward, repeat=0, model="scripted", **fields):
    """`reward` is a number, or the kind of a failure."""
    run = {**_SAMPLE["run"], "setup": {**_SAMPLE["run"]["setup"], "model": model}}
    row = {**_SAMPLE, "task_id": task_id, "task": {"task_id": task_id}, "rollout_index": repeat, "run": run, **fields}
    if isinstance(reward, str):
        del row["reward"]
        return {**row, "failure": {"failure_reason": f"a {reward}", "terminal": False, "failure_kind": reward}}
    return {**row, "reward": reward}


def make_rollout_with_output(*output, request=None, **fields):
    """Build a rollout with a single turn that consists of the `output` items."""
    transcript = {
        "responses_create_params": {"input": [{"role": "user", "content": "Go."}], **(request or {})},
        "response": {"output": [*output]},
        "tool_calls": [],
        "turns": [],
    }
    return make_rollout("t", 1, **{**transcript, **fields})


def make_call_items(name, arguments, output, call_id="c"):
    return [
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": call_id, "output": output},
    ]


def make_program_rollout(*items, **fields):
    """Build the rollout of an agent program whose one conversation consists of `items`."""
    response = {"output": [], "agent_conversations": [{"items": [*items], "model_calls": 1}]}
    return make_rollout_with_output(response=response, **fields)


def encode_rollouts(*rollouts):
    return b"".join(json.dumps(row).encode() + b"\n" for row in rollouts)


def write_rollouts(path, *rollouts):
    path.write_bytes(encode_rollouts(*rollouts))
    return path


@asynccontextmanager
async def serve_viewer_app(*paths):
    """Serve files or a suite's directory in this process, and yield the URL."""
    with ExitStack() as stack:
        if paths[0].is_dir():
            source = stack.enter_context(closing(Suite(paths[0])))
        else:
            source = Files([stack.enter_context(closing(FollowedFile(path))) for path in paths])
        async with serve_asgi_app(create_viewer_app(source, ServerOptions())) as url:
            yield url


@asynccontextmanager
async def open_viewer(*paths):
    """Yield a function that returns a route's JSON."""
    async with serve_viewer_app(*paths) as url, create_http_client(url) as http:

        async def get(route, **query):
            return (await http.get(f"/v1/{route}", params=query)).json()

        yield get
