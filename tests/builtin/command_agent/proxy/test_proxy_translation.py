"""What one API can express and another cannot still reaches the model or the agent."""

import json

import pytest

from gym_host.testing import ScriptedModel
from helpers.proxied_agent import start_proxied_program, user

SCHEMA = {"type": "object", "properties": {}}
ADD = {"type": "function", "name": "add", "parameters": SCHEMA, "defer_loading": True}
GYM_NAMESPACE = {"type": "namespace", "name": "mcp__gym", "tools": [ADD]}
TOOL_SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": SCHEMA}


def build_image(byte_count):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * byte_count}}


def get_tool_names(request):
    return [tool.get("function", tool)["name"] for tool in request["tools"]]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"stop_reason": "END"}, ("stop_sequence", "END")),
        ({"matched_stop": "END"}, ("stop_sequence", "END")),
        ({"stop_reason": 151645}, ("end_turn", None)),
        ({"matched_stop": "<|im_end|>"}, ("end_turn", None)),
        ({}, ("end_turn", None)),
    ],
)
async def test_matched_stop_sequence_reaches_a_messages_client(tmp_path, choice, expected):
    reply = ScriptedModel.http(200, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop", **choice}]})
    body = {"messages": [user("Go.")], "stop_sequences": ["STOP", "END"]}
    async with start_proxied_program(tmp_path, [reply, reply]) as program:
        answer = (await program.post("messages", body)).json()
        lines = (await program.post("messages", {**body, "stream": True})).text.splitlines()
    delta = json.loads(lines[lines.index("event: message_delta") + 1].removeprefix("data: "))["delta"]
    assert (
        (answer["stop_reason"], answer["stop_sequence"]) == (delta["stop_reason"], delta["stop_sequence"]) == expected
    )


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("content", ["", "No such file.", [{"type": "text", "text": "No such file."}, build_image(4)]])
@pytest.mark.parametrize("is_error", [False, True])
async def test_failed_tool_result_says_that_it_failed(tmp_path, api, content, is_error):
    tool_use = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "read", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "t1", "is_error": is_error, "content": content}
    async with start_proxied_program(tmp_path, ["Hi."], model_api=api) as program:
        await program.post("messages", {"messages": [user("Go."), tool_use, user([result])]})
    sent = json.dumps(program.requests)
    assert ("the tool call failed" in sent, "No such file." in sent) == (is_error, bool(content))


async def test_count_tokens_has_a_fixed_estimate_for_each_image(tmp_path):
    async with start_proxied_program(tmp_path, []) as program:

        async def count_tokens(*blocks):
            body = {"messages": [user([{"type": "text", "text": "Look."}, *blocks])]}
            return (await program.post("/v1/messages/count_tokens", body)).json()["input_tokens"]

        small, large = await count_tokens(build_image(100)), await count_tokens(build_image(500_000))
        nested = await count_tokens({"type": "tool_result", "content": [build_image(500_000)] * 2})
    assert 1600 < small == large < 1700
    assert 3200 < nested < 3400


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_tool_search_is_a_function_whose_result_adds_tools(tmp_path, api):
    script = [ScriptedModel.call("tool_search", {"query": "add"}), ScriptedModel.call("mcp__gym__add")]
    async with start_proxied_program(tmp_path, script, model_api=api) as program:
        body = {"input": [user("Go.")], "tools": [TOOL_SEARCH]}
        (search,) = (await program.post("responses", body)).json()["output"]
        found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client"}
        body["input"] += [search, {**found, "tools": [GYM_NAMESPACE]}]
        (call,) = (await program.post("responses", body)).json()["output"]
        (conversation,) = (await program.exit())["response"]["agent_conversations"]
    assert (search["type"], search["execution"], search["arguments"]) == (
        "tool_search_call",
        "client",
        {"query": "add"},
    )
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "mcp__gym", "add")
    assert list(map(get_tool_names, program.requests)) == [["tool_search"], ["tool_search", "mcp__gym__add"]]
    assert "defer_loading" not in json.dumps(program.requests)
    item_types = [item["type"] for item in conversation["items"]]
    assert item_types == ["message", "function_call", "function_call_output", "function_call"]


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("chat", ScriptedModel.call("mcp__gym__add")),
        ("responses", ScriptedModel.call("mcp__gym__add")),
        ("responses", {**ScriptedModel.call("add"), "namespace": "mcp__gym"}),
    ],
)
async def test_tools_in_an_input_item_are_offered_as_functions(tmp_path, api, reply):
    default_namespace = {"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}
    declaration = {"type": "additional_tools", "role": "developer", "tools": [default_namespace, GYM_NAMESPACE]}
    async with start_proxied_program(tmp_path, [reply], model_api=api) as program:
        (call,) = (await program.post("responses", {"input": [declaration, user("Go.")]})).json()["output"]
        (conversation,) = (await program.exit())["response"]["agent_conversations"]
    assert get_tool_names(program.requests[0]) == get_tool_names(conversation) == ["exec", "mcp__gym__add"]
    assert (call["namespace"], call["name"]) == ("mcp__gym", "add")
    assert [item.get("name") for item in conversation["items"]] == [None, "mcp__gym__add"]
