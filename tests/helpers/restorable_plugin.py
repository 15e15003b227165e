"""Environments with each kind of state that a checkpoint must restore."""

import os
import uuid

import gym_host as gh

TASKS = [{"task_id": "only", "prompt": "Begin."}]


@gh.environment(tasks=TASKS)
async def dice(episode):
    """Its state comes from `episode.random`, in `run()` and in a tool, over three turns."""
    total = episode.random.randrange(1000)

    async def roll(sides: int) -> int:
        """Roll a die, and return the total."""
        nonlocal total
        total += episode.random.randrange(sides)
        episode.add_reward(total % 3)
        return total

    agent = await episode.agent(tools=[roll])
    for _ in range(3):
        await agent.respond(f"The total is {total}.")
    return total


@gh.environment(tasks=TASKS)
async def chat(episode):
    """A simulated user, and a judge that is also asked between turns."""
    agent, notes = await episode.agent(), []
    user = gh.ModelUser(episode.model("user"), "You want a haiku.")
    turn = await agent.respond()
    while len(notes) < 3 and not turn.stopped:
        notes.append(await episode.model("judge").text(f"Rate: {turn.text}"))
        turn = await agent.respond(await user.reply(turn))
    return gh.Grade(reward=len("".join(notes)), notes=notes)


class Tickets:
    """Its outputs cannot be recomputed."""

    run_count = 0

    def __init__(self):
        self.issued = []

    @gh.episode_tool
    async def issue(self) -> str:
        """Issue a ticket."""
        Tickets.run_count += 1
        self.issued.append(uuid.uuid4().hex)
        return self.issued[-1]

    async def snapshot(self):
        return self.issued

    async def restore(self, snapshot):
        self.issued = snapshot


@gh.environment(tasks=TASKS)
async def tickets(episode):
    """`run()` reads the toolset's state between turns."""
    toolset, counts = Tickets(), []
    agent = await episode.agent(tools=toolset)
    for _ in range(2):
        await agent.respond("Issue tickets.")
        counts.append(len(toolset.issued))
    return gh.Grade(reward=counts[0], counts=counts, issued=toolset.issued)


@gh.environment(tasks=TASKS)
async def submitted(episode):
    """Another tool reads the toolset's state, and its output does not show what it read."""
    toolset, counts = Tickets(), []

    async def submit() -> str:
        """Submit the tickets so far."""
        counts.append(len(toolset.issued))
        return "Submitted."

    await (await episode.agent(tools=[toolset, submit])).respond()
    return gh.Grade(reward=1, counts=counts, issued=toolset.issued)


@gh.environment(tasks=TASKS)
async def unrepeatable(episode):
    async def draw() -> str:
        """Return text that differs in each run."""
        return os.urandom(8).hex()

    async def ping() -> str:
        """Return a constant."""
        return "pong"

    await (await episode.agent(tools=[draw, ping])).respond()
    return 1


@gh.environment(tasks=TASKS, restorable=False)
async def outside(episode):
    async def ping() -> str:
        """Return a constant."""
        return "pong"

    await (await episode.agent(tools=[ping])).respond()
    return 1
