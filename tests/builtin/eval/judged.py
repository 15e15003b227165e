"""An environment whose reward is the number that the agent answers, and which the agent can break."""

from pydantic import BaseModel

from gym_host import BaseEnvironmentServerWithTools, EpisodeError, Grade, TypedToolset, episode_tool, hookimpl


class Tools:
    @episode_tool
    async def look(self) -> str:
        """Look around."""
        return "a room"

    @episode_tool
    async def crash(self) -> None:
        """Take the database down."""
        raise EpisodeError("the database is down")

    @episode_tool
    def hang_up(self) -> None:
        """Close the connection to the back end."""
        raise BrokenPipeError

    @episode_tool
    async def divide(self) -> float:
        """Raise an ordinary exception."""
        return 1 / 0


class Judged(BaseEnvironmentServerWithTools):
    name = "judged"

    class Settings(BaseModel):
        lowest: float = 0
        judge_is_up: bool = False

    @property
    def lowest_reward(self):
        return self.settings.lowest

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(Tools()), cleanup)
        answer = (await (await self.seed_agent(request, served, cleanup)).respond()).answer
        if answer == "judge" and not self.settings.judge_is_up:
            raise EpisodeError("the judge is down")
        return Grade(reward=1 if answer in ("judge", "mask") else float(answer or 0), mask_sample=answer == "mask")


@hookimpl
def gym_environments():
    return [Judged]
