"""An environment that generates its tasks lazily, for `first_tasks.py`."""

import random

from pydantic import BaseModel

from gym_host import environment


class Settings(BaseModel):
    size: int


def generate_tasks(settings):
    for index in range(settings.size):
        numbers = random.Random(index).sample(range(1000), 20)
        yield {"task_id": f"sum-{index}", "prompt": f"Add {numbers}.", "total": sum(numbers)}


@environment(tasks=generate_tasks, settings=Settings)
async def numbers(episode):
    """Add twenty numbers."""
    agent = await episode.agent()
    return (await agent.respond()).answer == str(episode.task.total)


@numbers.solution
def solve(task, turn):
    return str(task.total)
