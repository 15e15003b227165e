"""A tool can read the model output that called it from `agent.history`."""

from gym_host.testing import ScriptedModel

PLUGIN = '''
import gym_host as gh

@gh.environment(tasks=[{"prompt": "Read the history."}])
async def history(episode):
    during = []

    async def read_history() -> str:
        """Read the history."""
        during.extend(item["type"] for item in agent.history)
        return "Read."

    agent = await episode.agent(tools=[read_history])
    await agent.respond()
    return gh.Grade(reward=1, during=during, after=[item["type"] for item in agent.history])
'''


def test_history_includes_output_of_current_turn(gym_play, tmp_path):
    (path := tmp_path / "history_plugin.py").write_text(PLUGIN)
    result = gym_play([str(path)], [["Reading.", ScriptedModel.call("read_history", {})], "Done."])
    assert result.during == ["message", "message", "function_call"]
    assert result.after == [*result.during, "function_call_output", "message"]
