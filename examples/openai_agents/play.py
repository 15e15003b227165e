"""One turn of an openai-agents program, with the episode's tools and a subagent of its own.

gym-host eval --agent command --model-proxy --agent-command 'python examples/openai_agents/play.py' ...
"""

import asyncio
import os
import sys
from pathlib import Path

from agents import Agent, Runner, SQLiteSession, set_default_openai_client, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


def get_timeout(name: str) -> float:
    """The host enforces the timeouts. A call may also wait in a queue or for a retry, so add the episode's."""
    return (int(os.environ[name]) + int(os.environ["GYM_HOST_EPISODE_TIMEOUT_MS"])) / 1000


async def main() -> None:
    set_tracing_disabled(True)  # or else the SDK sends each run to OpenAI
    client = AsyncOpenAI(timeout=get_timeout("GYM_HOST_MODEL_TIMEOUT_MS"), max_retries=0)  # the host retries
    set_default_openai_client(client, use_for_tracing=False)
    model = f"openai/{os.environ['GYM_HOST_MODEL']}"  # the SDK takes what is before a slash as the provider
    headers = {"Authorization": f"Bearer {os.environ['GYM_HOST_TOKEN']}"}
    checker = Agent("checker", instructions="Say whether the plan is right.", model=model)
    timeout = get_timeout("GYM_HOST_TOOL_TIMEOUT_MS")
    server = {
        "url": os.environ["GYM_HOST_MCP_URL"],
        "headers": headers,
        "timeout": timeout,
        "sse_read_timeout": timeout,
    }
    async with MCPServerStreamableHttp(server, client_session_timeout_seconds=timeout) as tools:
        agent = Agent(
            "player",
            instructions="Do the task with your tools.",
            model=model,
            mcp_servers=[tools],
            tools=[checker.as_tool("check_plan", "Have a plan checked.")],
        )
        history = SQLiteSession("episode", Path(os.environ["GYM_HOST_EPISODE_DIR"], "history.db"))
        result = await Runner.run(agent, sys.stdin.read(), session=history, max_turns=None)
    print(result.final_output)


asyncio.run(main())
