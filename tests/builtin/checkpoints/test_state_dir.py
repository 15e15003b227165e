"""`--state-dir`: a served episode outlives its worker and its host."""

import asyncio
import contextlib
import dataclasses
import errno
import os
import shutil

import psutil
import pytest

import gym_host as gh
from gym_host.runtime.host import build_setup
from gym_host.runtime.runtime import Runtime
from gym_host.server.address import WorkerAddress
from gym_host.server.listener import bind_socket, serve_runtime
from gym_host.server.options import ServerOptions
from gym_host.server.routing import Router
from gym_host.testing import ScriptedModel
from helpers import restorable_plugin
from helpers.twins import RestartableHost

call = ScriptedModel.call
ADD_ONE = ("increment_counter", {"count": 1})


class Server(contextlib.AsyncExitStack):
    """One worker in the test's event loop."""

    def __init__(self, directory, listener):
        super().__init__()
        self.directory, self._listener = directory, listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    async def start(self):
        options = ServerOptions(state_dir=self.directory)
        address = WorkerAddress(options, self._listener.dup())
        setup = build_setup(["example_counter", restorable_plugin], None, None, {})
        runtime = await self.enter_async_context(Runtime(dataclasses.replace(setup, secret=address.secret)))
        await self.enter_async_context(serve_runtime(runtime, options, Router(address, setup.limits)))

    async def restart(self):
        await self.aclose()
        await self.start()

    def get_journal(self):
        (path,) = self.directory.glob("episodes/*.journal")
        return path


@pytest.fixture
async def server(tmp_path):
    with bind_socket("127.0.0.1", 0) as listener:
        async with Server(tmp_path / "state", listener) as server:
            await server.start()
            yield server


@pytest.fixture
async def client(server):
    async with gh.Client(server.url) as client:
        yield client


async def test_acknowledged_calls_and_turns_are_neither_lost_nor_doubled(server, client):
    episode = await client.open_episode(environment="example_counter", task_id="add-3")
    await episode.call(*ADD_ONE, idempotency_key="call")
    first_state = await episode.turn([call(*ADD_ONE)], idempotency_key="turn")

    await server.restart()
    repeated = await asyncio.gather(*(episode.call(*ADD_ONE, idempotency_key="call") for _ in range(3)))
    assert [result.output for result in repeated] == [4, 4, 4]
    assert (await episode.call(*ADD_ONE)).output == 6

    await server.restart()
    assert await episode.turn([call(*ADD_ONE)], idempotency_key="turn") == first_state
    result = (await episode.turn("Done.")).result
    assert (result.reward, len(result.tool_calls)) == (1, 3) and "forked_at_step" not in result.response

    await server.restart()
    assert (await episode.refresh()).result == result
    with pytest.raises(gh.HostError, match="has ended"):
        await episode.call(*ADD_ONE)


async def test_step_rewards_of_direct_calls_reach_the_next_state(server, client):
    episode = await client.open_episode(environment="dice")
    totals = [(await episode.call("roll", {"sides": 1000})).output for _ in range(20)]
    await server.restart()
    assert (await episode.turn("Next.")).step_reward == sum(total % 3 for total in totals)


async def test_snapshots_are_stored_with_their_calls_and_compacted(server, client, monkeypatch):
    monkeypatch.setattr("gym_host_checkpoints.journal_file.MIB", 0)
    episode = await client.open_episode(environment="tickets")
    issued = [(await episode.call("issue")).output for _ in range(2)]
    await episode.turn("Next.")
    issued += [(await episode.call("issue")).output for _ in range(60)]
    assert server.get_journal().read_bytes().count(b'"snapshot"') < 20

    await server.restart()
    result = (await episode.turn("Done.")).result
    assert (result.issued, result.counts) == (issued, [2, 62])


@pytest.mark.parametrize("damage", ["truncated", "last line removed", "altered", "emptied"])
async def test_damaged_journal_is_an_error_and_never_an_earlier_state(server, client, damage):
    episode = await client.open_episode(environment="example_counter")
    for _ in range(2):
        await episode.call(*ADD_ONE)
    await server.restart()
    data = server.get_journal().read_bytes()
    damaged = {
        "truncated": data[:-5],
        "last line removed": b"".join(data.splitlines(keepends=True)[:-1]),
        "altered": data.replace(b"Add 1", b"Add 2"),
        "emptied": b"",
    }
    server.get_journal().write_bytes(damaged[damage])

    for request in (episode.refresh, lambda: episode.call(*ADD_ONE)):
        with pytest.raises(gh.HostError, match="--state-dir is damaged") as raised:
            await request()
        assert raised.value.status == 410


async def test_interrupted_append_is_ignored(server, client):
    episode = await client.open_episode(environment="example_counter")
    await episode.call(*ADD_ONE)
    await server.restart()
    with server.get_journal().open("ab") as file:
        file.write(b'[{"type":"call","na' * 100)

    assert (await episode.call(*ADD_ONE)).output == 5
    await server.restart()
    assert (await episode.call(*ADD_ONE)).output == 6


async def test_full_store_refuses_requests_and_loses_nothing(server, client, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    episode = await client.open_episode(environment="example_counter", task_id="add-3")
    await episode.call(*ADD_ONE)
    requests = (
        lambda: episode.call(*ADD_ONE),
        lambda: episode.turn([call(*ADD_ONE)]),
        lambda: client.open_episode(environment="example_counter"),
    )
    with monkeypatch.context() as patch:
        patch.setattr("gym_host_checkpoints.journal_file._write_at", fail_write)
        for request in requests:
            with pytest.raises(gh.HostError, match="No space left") as raised:
                await request()
            assert raised.value.status == 503

    assert (await episode.call(*ADD_ONE)).output == 5


@pytest.mark.parametrize(
    ("environment", "tool", "expected"),
    [("outside", "ping", "restorable=False"), ("unrepeatable", "draw", "replay_diverged at step 0: call 1")],
)
async def test_episode_that_cannot_be_restored_says_why(server, client, environment, tool, expected):
    episode = await client.open_episode(environment=environment)
    await episode.call(tool)
    await server.restart()
    with pytest.raises(gh.HostError, match=expected):
        await episode.call(tool)


async def test_damaged_identity_and_second_host_are_refused(server, client, tmp_path, monkeypatch):
    monkeypatch.setattr("gym_host_checkpoints.state_directory._LOCK_TIMEOUT", 0)
    await client.open_episode(environment="example_counter")
    shutil.copytree(server.directory, tmp_path / "copy")
    (tmp_path / "copy" / "identity").write_text("")

    with bind_socket("127.0.0.1", 0) as listener:
        with pytest.raises(gh.ConfigurationError, match="identity is damaged"):
            WorkerAddress(ServerOptions(state_dir=tmp_path / "copy"), listener)
        options = ServerOptions(state_dir=server.directory)
        async with Runtime(build_setup(["example_counter"], None, None, {})) as runtime:
            router = Router(WorkerAddress(options, listener), runtime.setup.limits)
            with pytest.raises(gh.ConfigurationError, match="another host uses"):
                await serve_runtime(runtime, options, router).__aenter__()


async def test_episodes_outlive_killed_workers_and_a_restart_with_fewer_workers(start_host, tmp_path):
    host = RestartableHost(start_host, tmp_path / "state", "--plugin", "example_counter", workers=2)
    async with gh.Client(host.url, retries=6) as client:
        episodes = [await client.open_episode(task_id="add-3") for _ in range(8)]

        async def add_one(expected):
            results = await asyncio.gather(*(episode.call(*ADD_ONE) for episode in episodes))
            assert [result.output for result in results] == [expected] * len(episodes)

        await add_one(4)
        for worker in psutil.Process(host.running.process.pid).children():
            worker.kill()
        await add_one(5)
        await host.kill()
        await host.start()
        await add_one(6)
        assert [(await episode.turn("Done.")).result.reward for episode in episodes] == [1] * len(episodes)
