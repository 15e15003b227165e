"""An environment with state: every episode has a counter of its own."""

from collections.abc import Iterator

from pydantic import BaseModel

from gym_host import (
    Cleanup,
    Environment,
    EpisodeRequest,
    Grade,
    ReferenceTurn,
    Task,
    TypedToolset,
    episode_tool,
    hookimpl,
)


class CounterTask(Task):
    initial_count: int
    expected_count: int


class Increment(BaseModel):
    count: int


class Counter:
    def __init__(self, count: int) -> None:
        self.count = count

    @episode_tool
    async def increment_counter(self, arguments: Increment) -> int:
        """Add to the counter and return its new value."""
        self.count += arguments.count
        return self.count

    @episode_tool
    async def get_counter_value(self) -> int:
        """Return the counter's value."""
        return self.count


class CounterEnvironment(Environment[CounterTask]):
    """Bring a counter to the right value."""

    name = "example_counter"
    example_calls = (("increment_counter", {"count": 1}), ("increment_counter", {"count": 2}))

    def tasks(self) -> Iterator[CounterTask]:
        yield CounterTask(task_id="add-3", prompt="Add 1, then 2.", initial_count=3, expected_count=6)
        yield CounterTask(task_id="subtract-4", prompt="Take 4 off the counter.", initial_count=10, expected_count=6)
        yield CounterTask(task_id="double", prompt="Double the counter.", initial_count=21, expected_count=42)
        yield CounterTask(task_id="reach-100", prompt="Bring the counter to 100.", initial_count=58, expected_count=100)

    async def run(self, request: EpisodeRequest[CounterTask], cleanup: Cleanup) -> Grade:
        counter = Counter(request.task.initial_count)
        served = await self.serve_tools(request, TypedToolset(counter), cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        await agent.respond()
        return Grade(reward=float(counter.count == request.task.expected_count))

    async def solve(self, task: CounterTask, turn: ReferenceTurn) -> str:
        current_count = await turn.call("get_counter_value")
        result = await turn.call("increment_counter", {"count": task.expected_count - current_count.output})
        return f"The counter is at {result.output}."


@hookimpl
def gym_environments() -> list[type[CounterEnvironment]]:
    return [CounterEnvironment]
