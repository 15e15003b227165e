"""An environment whose tool's output can be made too long for the model. Any finished answer earns 1."""

from pydantic import BaseModel

from gym_host import (
    BaseEnvironmentServerWithTools,
    Grade,
    ScriptedUser,
    Task,
    TypedToolset,
    converse,
    episode_tool,
    hookimpl,
)


class ReportTask(Task):
    report_words: int = 0
    follow_ups: tuple[str, ...] = ()


class City(BaseModel):
    city: str


class Weather:
    def __init__(self, word_count):
        self.word_count = word_count

    @episode_tool
    async def get_weather(self, arguments: City) -> str:
        """Get the current weather in a city."""
        return "sunny" + " warm" * self.word_count


class Reports(BaseEnvironmentServerWithTools[ReportTask]):
    name = "reports"

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(Weather(request.task.report_words)), cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        *_, turn = await converse(agent, ScriptedUser(request.task.follow_ups), max_turns=10)
        return Grade(reward=float(bool(turn.answer) and not turn.stopped))


@hookimpl
def gym_environments():
    return [Reports]
