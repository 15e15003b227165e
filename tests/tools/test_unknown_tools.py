import json

from gym_host import Host
from gym_host.models.items import function_call, function_output
from gym_host.testing import ScriptedModel
from gym_host.tools.unknown import UnknownTools
from gym_host_eval.rollouts.reader import parse_rollout
from gym_host_eval.viewer.index import Index


async def play_calls(*names):
    async with Host(["example_counter"]) as host:
        episode = await host.open_episode()
        await episode.turn([ScriptedModel.call(name) for name in names])
        return (await episode.turn("Done.")).result.model_dump(mode="json")


def encode_rollout(result):
    fields = {"format_version": 1, "environment": "counter", "task_id": "a", "rollout_index": 0, "task": {}}
    return json.dumps(fields | result).encode()


async def test_unknown_calls_are_indexed_in_the_response_and_absent_from_tool_calls():
    result = await play_calls("invented", "get_counter_value", "add<|channel|>")
    assert result["response"]["unknown_tool_calls"] == [0, 2]
    assert [call["name"] for call in result["tool_calls"]] == ["get_counter_value"]


async def test_reader_and_viewer_add_the_indices_to_a_rollout_of_an_earlier_release(tmp_path):
    result = await play_calls("get_counter_value", "invented")
    del result["response"]["unknown_tool_calls"]
    (path := tmp_path / "out.jsonl").write_bytes(encode_rollout(result) + b"\n")
    assert parse_rollout(path.read_bytes())["response"]["unknown_tool_calls"] == [1]
    index = Index(path)
    try:
        assert json.loads(index.read_rollout(0))["response"]["unknown_tool_calls"] == [1]
    finally:
        index.close()


async def test_tool_output_with_the_text_of_the_error_is_not_an_unknown_call():
    result = await play_calls("get_counter_value")
    result["response"]["output"][1]["output"] = "There is no tool named 'hammer'."
    assert parse_rollout(encode_rollout(result))["response"]["unknown_tool_calls"] == []


def test_agents_own_tools_and_unanswered_calls_are_not_unknown_calls():
    unknown = UnknownTools()
    unknown.add("fly")
    calls = [function_call(name, "{}") for name in ("Bash", "fly", "mcp__episode_mcp__fly", "fly")]
    assert unknown.find_calls([*calls, *(function_output(call["call_id"], "no") for call in calls[:3])]) == [1, 2]
