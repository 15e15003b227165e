"""Contract checks for NeMo Gym's sessions, run over a socket through every layer of a server."""

import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from gym_host.agents.base import BaseAgent
from gym_host.agents.remote_tools import build_cookie_header
from gym_host.concurrency.sync_bridge import run_sync
from gym_host.episodes.tasks import Task, to_task_row
from gym_host.errors import ConfigurationError
from gym_host.http_client.pool import HttpPool, HttpResponse
from gym_host.models.items import build_response_object, message, new_id
from gym_host.plugins.hookspecs import hookimpl
from gym_host.plugins.loading import PluginSource
from gym_host.runtime.host import Tasks, build_setup
from gym_host.runtime.runtime import Runtime
from gym_host.serialization import encode
from gym_host.server.listener import serve_runtime
from gym_host.server.options import ServerOptions
from gym_host_nemo_gym import create_agent_server

_EPISODE_ID = {"rollout_id": "contract-check", "attempt": 0}
_REQUEST_TIMEOUT = 120


def check_resources_session_contract(
    plugins: Iterable[PluginSource],
    *,
    settings: Mapping[str, Any] | None = None,
    tasks: Tasks = None,
    **limits: Any,
) -> None:
    """Seed, verify and close sessions on each environment's first task. Raises `AssertionError` at a broken rule.

    The arguments are `Host`'s. It serves the plugins on a loopback port, in an event loop of its own. The rules do
    not depend on the number of turns, so a multi-turn task is checked as under `--first-turn-only`.
    """
    __tracebackhide__ = True

    async def check() -> None:
        async with (
            Runtime(build_setup(plugins, settings, tasks, limits)) as runtime,
            serve_runtime(runtime, ServerOptions.model_validate({"port": 0, "first_turn_only": True})) as url,
        ):
            for loaded in runtime.catalog:
                if not loaded.tasks:
                    raise ConfigurationError(f"the environment {loaded.name} has no task to seed; give it tasks=.")
                await check_resources_server(url, loaded.name, loaded.get_task())

    run_sync(check())


async def check_resources_server(url: str, environment: str, task: Task) -> None:
    """Check the Resources session contract for `environment` on the running host at `url`."""
    row = to_task_row(task)
    parameters = {"input": task.opening_input()}
    data = {key: value for key, value in row.items() if key != "responses_create_params"}
    seed = {"task_id": {"taskset": environment, "task_id": task.task_id}, "task_data": data}
    response = build_response_object([message("assistant", "Done.")], [], {})
    verify = {**data, "responses_create_params": parameters, "response": response}
    async with _open_client(url, f"{environment} breaks the Resources session contract") as client:
        sessions = _SessionChecker(client, "resources_session_id", "/seed_session", "/close_session", seed)
        name, cookies = await sessions.check_seeding()
        await client.expect_status(409, "a flat seed with a session's cookie", "/seed_session", row, cookies)
        await client.expect_status(404, "a call of a tool named run", "/run", row, cookies)
        first = await client.expect_status(200, "a verify", "/verify", verify, cookies)
        client.require(type(first.fields.get("reward")) in (int, float), "a verify must answer with a reward")
        client.require(first.fields.get("response") == response, "a verify must send its fields back")
        repeated = await client.expect_status(200, "a repeated verify", "/verify", verify, cookies)
        client.require(repeated.fields == first.fields, "a repeated verify must get the first verdict")
        await sessions.check_closing(name, cookies)
        await client.expect_status(410, "a verify after the close", "/verify", verify, cookies)

        flat = await client.expect_status(200, "a flat seed", "/seed_session", {"task_source": environment, **row})
        client.require(bool(flat.cookies), "a flat seed must set a cookie")
        await client.expect_status(200, "a verify after a flat seed", "/verify", verify, flat.cookies)


def check_agent_session_contract(
    agent: str | type[BaseAgent[Any]],
    *,
    plugins: Iterable[PluginSource] = (),
    settings: Mapping[str, Any] | None = None,
    prompt: str | None = None,
    **options: Any,
) -> None:
    """Seed and close sessions of an agent, as `gym-host agent` serves it. Raises `AssertionError` at a broken rule.

    `agent` is a class, or the name of one that is built in or among `plugins`. With a `prompt` it plays a turn
    too, with no tools. `options` are named as the flags are, such as `model_url`.
    """
    __tracebackhide__ = True
    name = agent if isinstance(agent, str) else agent.name
    agent_plugins = [] if isinstance(agent, str) else [SimpleNamespace(name=name, gym_agents=hookimpl(lambda: [agent]))]
    setup = build_setup(plugins, settings, None, {**options, "agent": name})

    async def check() -> None:
        async with (
            create_agent_server(replace(setup, plugins=[*agent_plugins, *setup.plugins])) as runtime,
            serve_runtime(runtime, ServerOptions(port=0)) as url,
            _open_client(url, f"{name} breaks the agent session contract") as client,
        ):
            seed = {"task_id": {"taskset": "contract", "task_id": "check"}, "tool_accesses": []}
            sessions = _SessionChecker(
                client, "agent_session_id", "/v1/agent_sessions", "/v1/agent_sessions/close", seed
            )
            session, cookies = await sessions.check_seeding()
            if prompt is not None:
                turn = await client.expect_status(
                    200, "a turn", "/ng-rollout/check/v1/responses", {"input": prompt}, cookies
                )
                client.require(isinstance(turn.fields.get("output"), list), "a turn must answer with its items")
            await sessions.check_closing(session, cookies)
            await client.expect_status(409, "a turn after the close", "/v1/responses", {"input": "Hello."}, cookies)

    run_sync(check())


@dataclass
class _Response:
    fields: dict[str, Any]
    cookies: dict[str, str]


@dataclass
class _ContractClient:
    http: HttpPool
    url: str
    subject: str

    def require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise AssertionError(f"{self.subject}: {rule}.")

    async def expect_status(
        self, status: int, description: str, path: str, body: Any, cookies: Mapping[str, str] | None = None
    ) -> _Response:
        headers = build_cookie_header(cookies or {})
        if key := os.environ.get("GYM_HOST_API_KEY", "").strip():
            headers["Authorization"] = f"Bearer {key}"
        reply = await self.http.send("POST", self.url + path, encode(body), headers, timeout=_REQUEST_TIMEOUT)
        summary = f"{path} answered {reply.status}: {reply.text[:1000]}"
        self.require(reply.status == status, f"{description} must get {status}, but {summary}")
        self.require(status == 200 or not reply.cookies, f"{description} must not set a cookie")
        return _Response(_parse_fields(reply), reply.cookies)


@dataclass
class _SessionChecker:
    """Checks the rules that Resources sessions and agent sessions share."""

    client: _ContractClient
    id_field: str
    seed_path: str
    close_path: str
    seed_fields: dict[str, Any]

    async def check_seeding(self) -> tuple[str, dict[str, str]]:
        """Returns an open session's id and cookies."""
        name, require = new_id("session"), self.client.require
        cookies = (await self._seed(200, "a seed", name)).cookies
        require(bool(cookies), "a seed must set a cookie")
        require(
            (await self._seed(200, "a repeated seed", name)).cookies == cookies, "a repeated seed must be one session"
        )
        await self._seed(409, "a seed of that id for another episode", name, episode_id={**_EPISODE_ID, "attempt": 1})
        other_task = {**self.seed_fields["task_id"], "task_id": new_id("task")}
        await self._seed(409, "a seed of that id for another task", name, task_id=other_task)
        await self._seed(409, "a seed with another session's cookie", new_id("session"), cookies)
        await self._close(409, "a close with another session's cookie", new_id("session"), cookies)
        return name, cookies

    async def check_closing(self, name: str, cookies: dict[str, str]) -> None:
        first = await self._close(200, "a close", name, cookies)
        repeated = await self._close(200, "a repeated close", name, cookies)
        self.client.require(repeated.fields == first.fields, "a repeated close must get the first receipt")
        await self._seed(409, "a seed after the close", name)

        unused, unseeded = new_id("session"), new_id("session")
        await self._seed(200, "a seed", unused)
        await self._close(200, "a close with no cookie, before any turn", unused)
        await self._close(200, "a close of an id that was never seeded", unseeded)
        await self._seed(409, "a seed that comes after its close", unseeded)

    async def _seed(
        self, status: int, description: str, name: str, cookies: dict[str, str] | None = None, **overrides: Any
    ) -> _Response:
        return await self._send(status, description, self.seed_path, name, {**self.seed_fields, **overrides}, cookies)

    async def _close(
        self, status: int, description: str, name: str, cookies: dict[str, str] | None = None
    ) -> _Response:
        return await self._send(status, description, self.close_path, name, {}, cookies)

    async def _send(
        self,
        status: int,
        description: str,
        path: str,
        name: str,
        fields: dict[str, Any],
        cookies: dict[str, str] | None,
    ) -> _Response:
        body = {self.id_field: name, "episode_id": _EPISODE_ID, **fields}
        answer = await self.client.expect_status(status, description, path, body, cookies)
        has_session_id = status != 200 or answer.fields.get(self.id_field) == name
        self.client.require(
            has_session_id, f"{description} must answer with its {self.id_field}; does another route shadow {path}?"
        )
        return answer


@asynccontextmanager
async def _open_client(url: str, subject: str) -> AsyncIterator[_ContractClient]:
    http = HttpPool()
    try:
        yield _ContractClient(http, url, subject)
    finally:
        await http.close()


def _parse_fields(reply: HttpResponse) -> dict[str, Any]:
    try:
        return dict(json.loads(reply.body))
    except TypeError, ValueError:
        return {}
