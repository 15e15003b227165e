"""The environment of `large_record.py`. Each call of its tool returns 1 MiB of new text."""

from typing import Any

from gym_host import Environment, Grade, TypedToolset, episode_tool, hookimpl


class Tools:
    def __init__(self) -> None:
        self.count = 0

    @episode_tool
    async def page(self) -> str:
        """The next page."""
        self.count += 1
        return f"{self.count:08}" * (2**20 // 8)


class Pages(Environment):
    name = "pages"

    def tasks(self) -> list[dict[str, str]]:
        return [{"task_id": "t", "prompt": "Read."}]

    async def run(self, request: Any, cleanup: Any) -> Grade:
        served_tools = await self.serve_tools(request, TypedToolset(tools := Tools()), cleanup)
        await (await self.seed_agent(request, served_tools, cleanup)).respond()
        return Grade(reward=tools.count)


@hookimpl
def gym_environments() -> list[type[Pages]]:
    return [Pages]
