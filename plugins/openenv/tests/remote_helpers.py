"""Helpers that run `openenv_remote` episodes against a `FakeServer`."""

from contextlib import asynccontextmanager

import gym_host as gh

from .remote_server import WalkEnvironment, run_fake_server

PLUGINS = ["openenv_remote"]
LEFT, RIGHT = {"move": "left"}, {"move": "right"}
WALK_SETTINGS = {"unfinished_reward": -9}
"""Required, since its steps have negative rewards."""


def make_host(server, *, limits=None, tasks=None, **settings):
    return gh.Host(PLUGINS, settings={"url": server.url, **settings}, tasks=tasks, **(limits or {}))


@asynccontextmanager
async def open_remote_episode(environment, *, server=None, task=None, **settings):
    """Yield an open episode and its server."""
    if environment is WalkEnvironment:
        settings = WALK_SETTINGS | settings
    with run_fake_server(environment, **(server or {})) as fake_server:
        async with make_host(fake_server, **settings) as host, await host.open_episode(task=task) as episode:
            yield episode, fake_server


async def play_moves(environment, *moves, **settings):
    """Play `moves` and a final reply. Returns the episode state and each move's result."""
    async with open_remote_episode(environment, **settings) as (episode, _):
        outputs = [await episode.call("take_action", move) for move in moves]
        state = await episode.refresh()
        return await episode.turn("Done.") if state.status == "waiting" else state, outputs
