"""Merging an agent's reported output with the host's record of calls."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host import Turn
from gym_host.testing import ScriptedModel
from gym_host_user_sim.transcript import parse_turn

call = ScriptedModel.call


def make_message(text):
    return {"type": "message", "role": "assistant", "content": text}


def make_call_with_output(name, output="ok"):
    tool_call = call(name)
    return [tool_call, {"type": "function_call_output", "call_id": tool_call["call_id"], "output": output}]


def parse_output(output, recorded_names):
    records = [SimpleNamespace(name=name, arguments={}, output=number) for number, name in enumerate(recorded_names)]
    return parse_turn(Turn("", output, records, False), {"a", "b"})


def get_outline(output, recorded_names):
    steps, reply = parse_output(output, recorded_names)
    return [(step.to_messages(0)[0]["content"], [tool_call.name for tool_call in step.calls]) for step in steps], reply[
        "content"
    ]


def test_text_stays_before_its_calls():
    output = [
        make_message("First."),
        *make_call_with_output("a"),
        make_message("Second."),
        *make_call_with_output("b"),
        make_message("Done."),
    ]
    assert get_outline(output, "ab") == ([("First.", ["a"]), ("Second.", ["b"])], "Done.")


def test_unreported_call_gets_step_without_text():
    assert get_outline([make_message("May I?"), *make_call_with_output("b")], "ab") == (
        [("", ["a"]), ("May I?", ["b"])],
        "",
    )


def test_parallel_calls_may_arrive_in_any_order():
    assert get_outline([make_message("Both."), call("a"), call("b")], "ba") == ([("Both.", ["b", "a"])], "")


def test_agent_local_tools_are_dropped_and_mcp_names_are_matched():
    output = [
        *make_call_with_output("shell"),
        make_message("Now."),
        *make_call_with_output("mcp__episode_mcp__a"),
        make_message("Done."),
    ]
    assert get_outline(output, "a") == ([("Now.", ["a"])], "Done.")


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([[make_message("Hi.")], [call("a")], *map(make_call_with_output, "abc")])),
    st.text("ab", max_size=8),
)
def test_every_recorded_call_appears_once_and_in_order(parts, recorded_names):
    steps, _ = parse_output([item for part in parts for item in part], recorded_names)
    outputs = [tool_call.output for step in steps for tool_call in step.calls if tool_call.recorded]
    assert outputs == [str(number) for number in range(len(recorded_names))]
