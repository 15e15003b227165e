"""`--agent command` with a fake `AgentSandbox`. plugins/sandbox has the tests with real isolation."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import socket
import tempfile
import venv
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gym_host
from gym_host import BaseAgent, ConfigurationError, DirectHTTPToolAccess, Grade, evaluate_async, hookimpl
from gym_host.testing import ScriptedModel
from gym_host_command_agent.binds import Binds
from gym_host_command_agent.sandbox_socket import MAX_CONNECTIONS
from helpers.commands import command as command
from helpers.environments import define_environment
from helpers.servers import http_host, open_episode
from helpers.waiting import wait_until

URL = "http://127.0.0.1:1"
WAIT_COMMAND = "env >new; mv new variables; until [ -e ending ]; do sleep 0.005; done; . ./ending"
CHAT_PATH = "/v1/model-proxy/v1/chat/completions"
CHAT_BODY = {"messages": [{"role": "user", "content": "Go."}]}


class DirectorySandbox:
    """A sandbox without isolation. It runs commands in `directory` with minimal variables, and has a real socket."""

    def __init__(self, directory):
        self.directory, self.bound, self.groups, self.is_full = directory, [], [], False
        self.address = str(directory / "socket")

    def _remap_paths(self, text):
        return text.replace("/tmp/gym-host-", f"{self.directory}/")

    async def bind(self, path):
        self.bound.append(path)

    async def listen(self):
        self.listening = socket.create_server(self.address, family=socket.AF_UNIX)
        return self.listening, URL

    async def write(self, path, content):
        if self.is_full:
            raise OSError("No space left on device")
        (file := Path(self._remap_paths(path))).parent.mkdir(exist_ok=True)
        file.write_text(content)

    async def run(self, command, *, input, env, timeout):
        variables = {"PATH": "/usr/bin:/bin", **{name: self._remap_paths(value) for name, value in env.items()}}
        pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
        with tempfile.TemporaryFile() as stdin:  # uvloop raises when it writes to the pipe of a process that has exited
            stdin.write(input.encode())
            stdin.seek(0)
            process = await asyncio.create_subprocess_shell(
                command, cwd=self.directory, env=variables, start_new_session=True, stdin=stdin, **pipes
            )
        try:
            stdout, stderr = await process.communicate()
        except asyncio.CancelledError:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            raise
        return SimpleNamespace(exit_code=process.returncode, stdout=stdout.decode(), stderr=stderr.decode())

    async def program(self):
        """Return the variables of the running `WAIT_COMMAND`, and an HTTP client for the sandbox's socket."""
        await wait_until((self.directory / "variables").exists)
        lines = (self.directory / "variables").read_text().splitlines()
        client = httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=self.address, verify=False), base_url=URL)
        return dict(line.partition("=")[::2] for line in lines), client

    def end(self, script):
        (self.directory / "next").write_text(script)
        (self.directory / "next").rename(self.directory / "ending")


@pytest.fixture
def fake_sandbox():
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        yield DirectorySandbox(Path(directory))


async def ping() -> str:
    """Answer."""
    return "pong"


def build_environment(fake_sandbox, turns=1, between_turns=None, tools=(ping,)):
    @gym_host.environment(tasks=[{"task_id": "t", "prompt": "Go."}], name="test")
    async def play(episode):
        agent = await episode.agent(tools=list(tools), sandbox=fake_sandbox)
        texts = [(await agent.respond()).text]
        for _ in range(turns - 1):
            between_turns and between_turns()
            texts.append((await agent.respond("Again.")).text)
        return Grade(reward=0.25, texts=texts)

    return play


async def run_rollout(plugin, command, **options):
    flags = {"agent": "command", "agent_command": command, "retries": 0, "progress": False, **options}
    return (await evaluate_async([plugin], **flags)).rollouts[0]


def build_auth_header(credential):
    return {"Authorization": f"Bearer {credential}"}


@contextlib.asynccontextmanager
async def start_episode(fake_sandbox, script=(), **options):
    """Start an episode in which the test acts as the program."""
    async with ScriptedModel(script) as model:
        flags = {
            "agent": "command",
            "agent_command": WAIT_COMMAND,
            "model_proxy": True,
            "model_url": model.url,
            **options,
        }
        other = define_environment(run_other_episode, name="other")
        async with http_host(build_environment(fake_sandbox), other, model_retries=0, **flags) as http:
            running = asyncio.create_task(http.post("/run", json={"task_id": "t", "environment": "test"}))
            variables, client = await fake_sandbox.program()

            async def end(script):
                fake_sandbox.end(script)
                return (await running).json()

            async with client:
                token, key = (
                    build_auth_header(variables["GYM_HOST_TOKEN"]),
                    build_auth_header(variables["OPENAI_API_KEY"]),
                )
                yield SimpleNamespace(variables=variables, client=client, http=http, end=end, token=token, key=key)


async def run_other_episode(self, request, cleanup):
    agent = await self.seed_agent(request, await self.serve_tools(request, [ping], cleanup), cleanup)
    await agent.respond()
    return Grade(reward=0)


async def test_sandboxed_command_gets_its_input_turn_number_and_history(fake_sandbox):
    script = 'cat; echo "$GYM_HOST_TURN" >>"$GYM_HOST_EPISODE_DIR/n"; cat "$GYM_HOST_EPISODE_DIR/n"'
    script += '; grep -c "^\\[" "$GYM_HOST_HISTORY"; pwd -P'
    record = await run_rollout(build_environment(fake_sandbox, turns=2), script)
    assert record["texts"] == [
        f"Go.\n1\n0\n{fake_sandbox.directory.resolve()}",
        f"Again.\n1\n2\n3\n{fake_sandbox.directory.resolve()}",
    ]
    assert fake_sandbox.listening.fileno() == -1


def test_replay_does_not_grade_files_without_the_commands_work(command, tmp_path):
    (tmp_path / "touch.py").write_text(
        "import pathlib, tempfile, gym_host\n"
        f"from {__name__} import DirectorySandbox\n"
        "@gym_host.environment(tasks=[{'prompt': 'Go.'}])\n"
        "async def touch(episode):\n"
        "    box = DirectorySandbox(pathlib.Path(tempfile.mkdtemp(dir='.')).resolve())\n"
        "    await (await episode.agent(sandbox=box)).respond()\n"
        "    return (box.directory / 'work').exists()\n"
    )
    command("eval", "--plugin", "touch.py", "--agent", "command", "--agent-command", "touch work", "-o", "a.jsonl")
    result = command("replay", "a.jsonl", "--plugin", "touch.py", "-o", "b.jsonl")
    recorded, regraded = (json.loads((tmp_path / name).read_text()) for name in ("a.jsonl", "b.jsonl"))
    assert recorded["reward"] == 1 and "1 rollout diverged" in result.err
    assert regraded["failure"]["failure_kind"] == "replay_diverged" and regraded.get("reward") is None


async def test_the_socket_serves_the_episodes_tools_and_model(fake_sandbox, monkeypatch):
    monkeypatch.setenv("HOSTS_OWN", "secret")
    async with start_episode(fake_sandbox, ["Hello."], public_url="https://example.test/gym") as program:
        variables, client = program.variables, program.client
        assert "HOSTS_OWN" not in variables and variables["GYM_HOST_SANDBOX"] == "1"
        assert (await client.post(f"{variables['GYM_HOST_TOOLS_URL']}/ping", headers=program.token)).text == "pong"
        listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
        headers = {**program.token, "Accept": "application/json, text/event-stream"}
        response = await client.post(variables["GYM_HOST_MCP_URL"], json=listing, headers=headers)
        assert [tool["name"] for tool in response.json()["result"]["tools"]] == ["ping"]
        assert (variables["GYM_HOST_MCP_URL"], variables["OPENAI_BASE_URL"]) == (f"{URL}/mcp", URL + CHAT_PATH[:18])
        answer = await client.post(CHAT_PATH, json=CHAT_BODY, headers={"x-api-key": variables["OPENAI_API_KEY"]})
        assert answer.json()["choices"][0]["message"]["content"] == "Hello."
        result = await program.end('echo "$GYM_HOST_TOKEN"')
    assert (result["texts"], len(result["tool_calls"])) == (["[token]"], 1)
    assert result["response"]["agent_conversations"][0]["model_calls"] == 1


async def test_the_socket_serves_nothing_else_even_on_a_host_without_a_key(fake_sandbox):
    async with start_episode(fake_sandbox) as program:
        client = program.client
        _, other_headers = await open_episode(program.http, environment="other")
        assert (await program.http.post("/ping", headers=other_headers)).text == "pong"
        for headers in (
            other_headers,
            {},
            {"Authorization": "Bearer"},
            build_auth_header("ghm_other"),
            {"x-api-key": ""},
        ):
            for route in ("POST /ping", "POST /mcp", f"POST {CHAT_PATH}", "GET /v1/tasks", "GET /health", "POST /run"):
                assert (await client.request(*route.split(), headers=headers)).status_code == 401
        for own_headers in (
            program.token,
            program.key,
            {**other_headers, "x-api-key": program.variables["OPENAI_API_KEY"]},
        ):
            for route in ("GET /v1/tasks", "POST /v1/episodes", "POST /run", "GET /ng-rollout/x/v1/tasks", "GET /ui"):
                assert (await client.request(*route.split(), headers=own_headers)).status_code == 404, route
        assert (await client.post("/ping", headers=own_headers)).status_code == 404
        await program.end("true")


async def test_connection_count_and_header_size_are_limited(fake_sandbox):
    async with start_episode(fake_sandbox) as program:
        reader, writer = await asyncio.open_unix_connection(fake_sandbox.address)
        writer.write(b"POST /ping HTTP/1.1\r\nx: " + b"x" * 70_000)
        assert (await reader.readline()).startswith(b"HTTP/1.1 400")
        writer.close()
        open_writers = [(await asyncio.open_unix_connection(fake_sandbox.address))[1] for _ in range(MAX_CONNECTIONS)]
        call = asyncio.create_task(program.client.post("/ping", headers=program.token))
        assert not (await asyncio.wait([call], timeout=0.1))[0]
        open_writers.pop().close()
        assert (await call).text == "pong"
        assert (await program.end("true"))["reward"] == 0.25
        for writer in open_writers:
            writer.close()


@pytest.mark.parametrize("ending", ["echo answer; exit 1", "exit 127", "kill -9 $$"])
async def test_nonzero_exit_is_graded_once_the_model_has_answered(fake_sandbox, ending):
    async with start_episode(fake_sandbox, ["Hello."]) as program:
        await program.client.post(CHAT_PATH, json=CHAT_BODY, headers=program.key)
        result = await program.end(ending)
    assert (result["reward"], result["stop_reason"], result["texts"]) == (0.25, "command_failed", [""])


@pytest.mark.parametrize("ending", ["kill -9 $$", "exit 1"])
async def test_a_program_that_exits_during_a_call_is_graded(fake_sandbox, ending):
    received, released = asyncio.Event(), asyncio.Event()

    async def reply_late(request):
        received.set()
        await released.wait()
        return "Late."

    async with start_episode(fake_sandbox, reply_late) as program:
        await program.client.post("/ping", headers=program.token)
        call = asyncio.create_task(program.client.post(CHAT_PATH, json=CHAT_BODY, headers=program.key))
        await received.wait()
        result = await program.end(ending)
        released.set()
        await asyncio.gather(call, return_exceptions=True)
    assert result["stop_reason"] == "command_failed"


async def test_an_outage_stays_a_failure(fake_sandbox):
    async with start_episode(fake_sandbox, ["Hello.", ScriptedModel.http(500, "down")]) as program:
        for _ in range(2):
            await program.client.post(CHAT_PATH, json=CHAT_BODY, headers=program.key)
        result = await program.end("kill -9 $$")
    assert not result["_ng_failure_terminal"] and "500: down" in result["_ng_failure_message"]


async def test_nonzero_exit_before_any_model_call_is_a_failure(fake_sandbox):
    record = await run_rollout(
        build_environment(fake_sandbox), "echo broken >&2; exit 1", model_proxy=True, model_url=URL
    )
    assert "status 1: 'broken'" in record["failure"]["failure_reason"]


async def test_nonzero_exit_without_the_proxy_is_graded(fake_sandbox):
    assert (await run_rollout(build_environment(fake_sandbox), "exit 1"))["stop_reason"] == "command_failed"


async def test_a_disk_too_full_for_the_history_stops_the_agent(fake_sandbox):
    record = await run_rollout(
        build_environment(fake_sandbox, turns=3, between_turns=lambda: setattr(fake_sandbox, "is_full", True)),
        "echo one",
    )
    assert (record["texts"], record["stop_reason"]) == (["one", "", ""], "command_failed")


async def test_agent_that_reaches_the_episode_timeout_is_graded(fake_sandbox):
    record = await run_rollout(
        build_environment(fake_sandbox, turns=2), '[ "$GYM_HOST_TURN" = 1 ] || sleep 20', episode_timeout=0.5
    )
    assert (record["reward"], record["stop_reason"]) == (0.25, "episode_timeout")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """An executable named `mine`, on the host's PATH."""
    (script := tmp_path / "my agent" / "tools" / "mine").parent.mkdir(parents=True)
    script.write_text('#!/bin/sh\necho "$0|$*|$PATH"')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}:{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(script.parents[1])
    return script


@pytest.mark.parametrize("start", ["mine", "tools/mine", "sh ./tools/mine"])
async def test_bound_program_directory_is_appended_to_the_sandbox_path(fake_sandbox, program, start):
    record = await run_rollout(build_environment(fake_sandbox), f"{start} tools 'tools/mine'", agent_bind=".")
    assert record["texts"] == [f"{program}|tools tools/mine|/usr/bin:/bin:{program.parent}"]
    assert fake_sandbox.bound == [program.parents[1]]


async def test_error_for_a_missing_program_names_agent_bind(fake_sandbox, program):
    with pytest.raises(ConfigurationError, match=r"'mine', which is not in the sandbox: give --agent-bind"):
        await run_rollout(build_environment(fake_sandbox), "mine")


async def test_failure_for_a_missing_child_program_names_agent_bind(fake_sandbox, program):
    assert (
        "--agent-bind"
        in (await run_rollout(build_environment(fake_sandbox), "true; mine"))["failure"]["failure_reason"]
    )


@settings(derandomize=True, max_examples=100)
@given(st.text() | st.text("ab./ \n;&'$=-", max_size=600))
def test_command_without_a_bound_file_is_unchanged(command_line):
    assert Binds([]).make_paths_absolute(command_line) == command_line


def test_links_and_the_python_of_a_venv_are_bound_too(tmp_path):
    tmp_path = tmp_path.resolve()
    for directory in (
        "python-3.11.7/bin",
        "python-3.11.7/lib",
        "python-3.11.7/share",
        "real/bin",
        "home/bin",
        "home/lib",
    ):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "python-3.11.7/bin/python3.11").touch()
    (tmp_path / "real/pyvenv.cfg").touch()
    links = {"venv": "real", "real/bin/python": "home/bin/python3", "home/bin/python3": "python-3.11.7/bin/python3.11"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    binds = Binds([f"{tmp_path}/venv", f"{tmp_path}/real/bin"])
    expected = ["home/bin/python3", "python-3.11.7/bin/python3.11", "python-3.11.7/lib", "real", "venv"]
    assert [str(path.relative_to(tmp_path)) for path in binds.paths] == expected
    assert binds.search_path == [f"{tmp_path}/venv/bin", f"{tmp_path}/real/bin"]


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_real_venv_has_its_standard_library(tmp_path, symlinks):
    venv.create(tmp_path, symlinks=symlinks)
    library = Path(os.__file__).resolve()
    assert any(map(library.is_relative_to, [*Binds([str(tmp_path)]).paths, "/usr"]))


@pytest.mark.parametrize("target", ["real/bin/python3", "prefix/bin/python3", None], ids=["real", "prefix", "copy"])
def test_a_symlinked_prefix_has_its_library_at_both_paths(tmp_path, target):
    tmp_path = tmp_path.resolve()
    for directory in ("real/bin", "real/lib", "venv/bin"):
        (tmp_path / directory).mkdir(parents=True)
    (tmp_path / "real/bin/python3").touch()
    (tmp_path / "prefix").symlink_to("real")
    (tmp_path / "venv/pyvenv.cfg").write_text(f"home = {tmp_path}/prefix/bin\n")
    interpreter = tmp_path / "venv/bin/python"
    interpreter.symlink_to(tmp_path / target) if target else interpreter.touch()
    assert {tmp_path / "real/lib", tmp_path / "prefix/lib"} <= set(Binds([f"{tmp_path}/venv"]).paths)


@pytest.mark.parametrize(("path", "expected"), [("none", "No such file"), ("/", "every file"), ("", "path of a file")])
def test_invalid_bind_is_rejected_at_startup(command, path, expected):
    result = command("eval", "--plugin", "probe", "--agent", "command", "--agent-command", "cat", "--agent-bind", path)
    assert result.status == 2 and "--agent-bind" in result.err and expected in result.err


def test_binds_are_read_from_a_config_file_and_kept_on_a_resume(command, tmp_path):
    (tmp_path / "conf/agent").mkdir(parents=True)
    (tmp_path / "conf/run.toml").write_text('agent = "command"\nagent_command = "cat"\nagent_bind = "agent"')
    run = ("eval", "--plugin", "example_counter", "--config", "conf/run.toml", "--limit", 1, "-o", "out.jsonl")
    assert command(*run).status == 0
    assert command(*run, "--agent-bind", "conf/agent/").status == 0
    changed = command(*run, "--agent-bind", "conf")
    assert changed.status == 2 and "agent_bind was" in changed.err
    assert str(tmp_path) not in (tmp_path / "out.jsonl").read_text()


async def test_another_servers_tools_are_refused(fake_sandbox):
    async def run(self, request, cleanup):
        access = DirectHTTPToolAccess(name="far", base_url=URL)
        await (await self.seed_agent(request, [access], cleanup, sandbox=fake_sandbox)).respond()

    assert (await run_rollout(define_environment(run), "cat"))["failure"]["failure_kind"] == "no_tool_access"


async def test_an_agent_server_does_not_run_its_command_outside_the_sandbox(fake_sandbox, tmp_path, start_host):
    marker = tmp_path / "ran"
    server = start_host(
        "agent", "--no-auth", "--agent", "command", "--agent-command", f"touch {shlex.quote(str(marker))}"
    )
    with pytest.raises(ConfigurationError, match="would run outside it"):
        await run_rollout(build_environment(fake_sandbox), None, agent="remote", agent_url=server.url)
    assert not marker.exists()


async def test_an_agent_of_a_plugin_gets_the_sandbox(fake_sandbox):
    class CustomAgent(BaseAgent):
        name = "own"

        async def respond(self, state, input):
            return (await state.sandbox.run("cat", input="inside", env={}, timeout=5)).stdout

    plugins = [build_environment(fake_sandbox), SimpleNamespace(name="own", gym_agents=hookimpl(lambda: [CustomAgent]))]
    assert (await evaluate_async(plugins, agent="own", progress=False)).rollouts[0]["texts"] == ["inside"]


async def test_sandbox_of_the_wrong_type_is_rejected():
    with pytest.raises(ConfigurationError, match="must be an AgentSandbox, not str"):
        await run_rollout(build_environment("/tmp"), "cat")
