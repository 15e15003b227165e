"""A trainer's own loop: it steps a batch of episodes together, with one generation for all of them at each step.

    python examples/trainer_loop.py                          # in this process
    python examples/trainer_loop.py http://127.0.0.1:8000    # against gym-host --plugin example_counter

`generate` is a placeholder for your model. `collect` works with any environment.
"""

import asyncio
import json
import random
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gym_host import Client, Host, OpenEpisode

Message = dict[str, Any]
GROUP_SIZE = 8
MAX_STEPS = 6
DICE = random.Random()


@dataclass
class Sample:
    episode: OpenEpisode
    messages: list[Message]

    @property
    def reward(self) -> float | None:
        """`None` if the episode failed or is masked. Exclude it from the loss, since it is not a wrong answer."""
        result = self.episode.state.result
        return None if result is None or result.mask_sample else result.reward


async def collect(
    host: Host | Client, task_ids: list[str], generate: Callable[[list[Sample]], list[Message]]
) -> list[Sample]:
    """Run one episode for each task id to completion."""
    async with AsyncExitStack() as stack:  # ends the episodes if anything raises

        async def start(task_id: str) -> Sample:
            episode = await stack.enter_async_context(await host.open_episode(task_id=task_id))
            return Sample(episode, episode.messages)

        async def step(sample: Sample, reply: Message, is_last: bool) -> None:
            state = await sample.episode.turn(reply, stop=is_last)  # the host runs the reply's tool calls
            sample.messages += [reply, *state.messages]  # their outputs, or the user's next message

        samples = await asyncio.gather(*map(start, task_ids))
        for step_number in range(1, MAX_STEPS + 1):
            if waiting := [sample for sample in samples if sample.episode.state.status == "waiting"]:
                replies = await asyncio.to_thread(generate, waiting)
                await asyncio.gather(
                    *(step(*pair, step_number == MAX_STEPS) for pair in zip(waiting, replies, strict=True))
                )
        return samples


def generate(batch: list[Sample]) -> list[Message]:
    """Guess once, then answer. A model would be given each sample's `messages` and `episode.chat_tools`."""

    def guess() -> Message:
        function = {"name": "increment_counter", "arguments": json.dumps({"count": DICE.choice([3, -4, 21, 42])})}
        return {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]}

    done = {"role": "assistant", "content": "Done."}
    return [done if sample.messages[-1]["role"] == "tool" else guess() for sample in batch]


async def main(url: str | None = None) -> None:
    async with Client(url) if url else Host(["example_counter"]) as host:
        task_ids = [task["task_id"] for task in await host.tasks()]
        samples = await collect(host, [task_id for task_id in task_ids for _ in range(GROUP_SIZE)], generate)
    for index, task_id in enumerate(task_ids):
        group = samples[index * GROUP_SIZE : (index + 1) * GROUP_SIZE]
        if rewards := [sample.reward for sample in group if sample.reward is not None]:
            advantages = " ".join(f"{reward - fmean(rewards):+.2f}" for reward in rewards)
            print(f"{task_id:<12} mean reward {fmean(rewards):.2f}, advantages {advantages}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
