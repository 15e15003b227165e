"""Build environment classes for tests."""

from gym_host import BaseEnvironmentServerWithTools, Grade, TypedToolset


def define_environment(run, name="test", rows=({"task_id": "t", "prompt": "Go."},), **members):
    """Create an environment class whose `run` method is `run(self, request, cleanup)`."""
    namespace = {"name": name, "run": run, "tasks": lambda self: rows, **members}
    return type("TestEnvironment", (BaseEnvironmentServerWithTools,), namespace)


def define_tool_environment(make_tools, *, turns=1, max_steps=None, **members):
    """Create an environment that serves `make_tools()` for `turns` turns. The reward is `tools.reward`, or 1."""

    async def run(self, request, cleanup):
        tools = make_tools()
        served_tools = await self.serve_tools(request, TypedToolset(tools), cleanup)
        agent = await self.seed_agent(request, served_tools, cleanup, max_steps=max_steps)
        turn_results = [await agent.respond(f"Turn {index + 1}." if index else None) for index in range(turns)]
        return Grade(reward=getattr(tools, "reward", 1), stopped=[turn.stopped for turn in turn_results])

    return define_environment(run, **members)
