"""An SFT line has one list of tools, so it cannot hold a conversation whose tools change."""

import json
from pathlib import Path

import gym_host as gh


def test_sft_export_skips_rollout_whose_tools_changed(command):
    def look() -> str:
        """Look."""

    class LateTool(gh.Environment):
        name = "late_tool"

        def tasks(self):
            return [{"task_id": name, "prompt": name} for name in ("fixed", "changing")]

        async def run(self, request, cleanup):
            served = await self.serve_tools(request, [look], cleanup)
            agent = await self.seed_agent(request, served, cleanup)
            for hidden in (["look"] if request.task.task_id == "changing" else [], []):
                served.hide(hidden)
                await agent.respond()
            return gh.Grade(reward=1)

        async def solve(self, task, turn):
            return "Done."

    gh.evaluate([LateTool], agent="reference", output="out.jsonl")
    command("export", "out.jsonl", "-o", "sft.jsonl")
    lines = [json.loads(line) for line in Path("sft.jsonl").read_text().splitlines()]
    assert [line["messages"][0]["content"] for line in lines] == ["fixed"]
