"""The property that forks and kills do not change an episode: it ends as its uninterrupted twin does."""

import asyncio
import json
import random
from dataclasses import dataclass

import gym_host as gh
from gym_host.models.items import extract_item_text

EPISODE_COUNT = 6
KILL_COUNT = 2


class RestartableHost:
    """`gym-host ARGUMENTS --state-dir DIRECTORY`, on the same port after each restart."""

    def __init__(self, start_host, directory, *arguments, workers=1):
        self._start_host = start_host
        self._arguments = [*arguments, "--state-dir", directory, "--grace-period", 0]
        self.running = start_host(*self._arguments, "--workers", workers)
        self.url = self.running.url

    async def kill(self):
        process = self.running.process
        process.kill()
        await asyncio.to_thread(process.wait)

    async def start(self):
        """Start it again, with one worker."""
        port = self.url.rpartition(":")[2]
        self.running = await asyncio.to_thread(self._start_host, *self._arguments, "--port", port)


@dataclass
class _Subject:
    episode: gh.OpenEpisode
    steps: list
    expected: tuple


async def take_step(episode, step):
    """`step` is the output of a turn, or the name and the arguments of a direct call."""
    if episode.state.status == "waiting":
        await (episode.call(*step) if isinstance(step, tuple) else episode.turn(step))


async def finish(episode):
    """Return the reward and the transcript, without ids and durations."""
    if episode.state.status == "waiting":
        await episode.turn("That is all.", stop=True)
    result = episode.state.result
    assert result is not None, episode.state
    items = [*result.responses_create_params["input"], *result.response["output"]]
    calls = [[call[key] for key in ("name", "arguments", "output", "status")] for call in result.tool_calls]
    texts = [(item.get("type"), item.get("role"), extract_item_text(item)) for item in items]
    return result.reward, result.stop_reason, result.turns, getattr(result, "step_rewards", None), texts, calls


async def check_twins(host, draw_steps, seed=0):
    """`draw_steps(generator, task)` returns the steps of one episode. Return the twins' rewards."""
    generator, subjects = random.Random(seed), []
    async with gh.Client(host.url) as client:
        tasks = await client.tasks()
        for task in generator.choices(tasks, k=EPISODE_COUNT):
            twin = await client.open_episode(task_id=task["task_id"])
            episode, steps = await twin.fork(), draw_steps(generator, task)  # the same `episode.random`
            for step in steps:
                await take_step(twin, step)
            subjects.append(_Subject(episode, steps, await finish(twin)))
        for round_index in range(KILL_COUNT + 1):
            if round_index:
                await host.kill()
                await host.start()
            for subject in subjects:
                count = len(subject.steps) if round_index == KILL_COUNT else generator.randint(0, len(subject.steps))
                for step in subject.steps[:count]:
                    subject.episode = await _maybe_fork(client, subject.episode, generator)
                    await take_step(subject.episode, step)
                del subject.steps[:count]
        for subject in subjects:
            assert await finish(subject.episode) == subject.expected
    return [subject.expected[0] for subject in subjects]


async def _maybe_fork(client, episode, generator):
    method = generator.choice(["fork", "checkpoint", None, None])
    if method is None or episode.state.status != "waiting":
        return episode
    async with episode:
        if method == "fork":
            return await episode.fork()
        return await client.open_episode(checkpoint=json.loads(json.dumps(await episode.checkpoint())))
