"""The proxy's three APIs over a model's two. The tests with real clients are in tests/interop/agents."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gym_host import ModelClient, ModelSettings
from gym_host.models.chat import to_chat
from gym_host.testing import ScriptedModel
from gym_host_command_agent.proxy.calls import HistoryReader
from gym_host_command_agent.proxy.chat_api import CHAT
from gym_host_command_agent.proxy.conversations import Conversations
from gym_host_command_agent.proxy.messages_api import MESSAGES
from gym_host_command_agent.proxy.responses_api import RESPONSES
from gym_host_command_agent.proxy.translation import Translator
from helpers.proxied_agent import start_proxied_program, user
from helpers.strategies import json_values

SCHEMA = {"type": "object", "properties": {"line": {"type": "string"}}}
IRREGULAR_JSON = '{ "line":  "é" }'
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def build_chat_round(answer):
    reply = answer["choices"][0]["message"]
    return [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "Ran."}]


def build_responses_round(answer):
    result = {"type": "function_call_output", "call_id": answer["output"][-1]["call_id"], "output": "Ran."}
    return [*answer["output"], result]


def build_messages_round(answer):
    result = {"type": "tool_result", "tool_use_id": answer["content"][-1]["id"], "content": "Ran."}
    return [{"role": "assistant", "content": answer["content"]}, user([result])]


INITIAL_BODIES = {
    "chat": {
        "messages": [{"role": "system", "content": "Be brief."}, user("Go.")],
        "tools": [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}],
        "max_completion_tokens": 32000,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [user("Go.")],
        "tools": [{"type": "function", "name": "shell", "parameters": SCHEMA}],
        "max_output_tokens": 32000,
    },
    "messages": {
        "system": [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")],
        "messages": [user([{"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}])],
        "tools": [{"name": "shell", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 32000,
    },
}
ROUNDS = {"chat": build_chat_round, "responses": build_responses_round, "messages": build_messages_round}


@pytest.mark.parametrize("model_api", ["chat", "responses"])
@pytest.mark.parametrize("api", INITIAL_BODIES)
async def test_tool_round_trip_reaches_the_model_unchanged_with_the_host_settings(tmp_path, api, model_api):
    call = {**ScriptedModel.call("shell", IRREGULAR_JSON), "call_id": "the_same"}
    options = {"model_api": model_api, "temperature": 0.5, "max_tokens": 70}
    async with start_proxied_program(tmp_path, [["Looking.", call], call, "Done."], **options) as program:
        body = {**INITIAL_BODIES[api], "model": "theirs", "temperature": 1, "top_p": 0.9}
        history = "input" if api == "responses" else "messages"
        for _ in range(2):
            body[history] = [*body[history], *ROUNDS[api]((await program.post(api, body)).json())]
        streamed = await program.post(api, {**body, "stream": True})
        result = await program.exit()
    assert streamed.headers["content-type"] == "text/event-stream" and '"Done."' in streamed.text
    last = program.requests[-1]
    limits = {name: value for name, value in last.items() if name.startswith("max_")}
    assert (last["model"], last["temperature"], last["top_p"], [*limits.values()]) == ("ours", 0.5, 0.9, [70])
    assert "stream" not in last and len(last["tools"]) == 1
    (conversation,) = result["response"]["agent_conversations"]
    messages = last.get("messages") or to_chat(last["input"])
    assert to_chat(conversation["items"])[-len(messages) - 1 : -1] == messages
    contents = [entry["content"] for entry in to_chat(conversation["items"])]
    assert contents == ["Be brief.", "Go.", "Looking.", "Ran.", "", "Ran.", "Done."]
    calls = [entry["tool_calls"][0] for entry in messages if "tool_calls" in entry]
    assert [call["function"]["arguments"] for call in calls] == [IRREGULAR_JSON] * 2 and calls[0]["id"] != calls[1][
        "id"
    ]


async def test_namespaces_and_free_form_tools_are_plain_functions_to_the_model(tmp_path):
    tools = [
        {"type": "namespace", "name": "mcp__gym", "tools": [{"type": "function", "name": "add"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {"type": "web_search"},
    ]
    calls = [ScriptedModel.call("mcp__gym__add"), ScriptedModel.call("patch", {"input": "+ line"})]
    async with start_proxied_program(tmp_path, [calls, "Done."]) as program:
        initial = [{"role": "developer", "content": "Be safe."}, user("Go.")]
        body = {"instructions": "Be brief.", "input": initial, "tools": tools}
        add, patch = (await program.post("responses", body)).json()["output"]
        results = [
            {"type": f"{entry['type']}_output", "call_id": entry["call_id"], "output": ""} for entry in (add, patch)
        ]
        await program.post("responses", {**body, "input": [*initial, add, patch, *results]})
    assert (add["namespace"], add["name"]) == ("mcp__gym", "add")
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "+ line")
    system, _, reply, *answers = program.requests[1]["messages"]
    assert (system["content"], len(answers)) == ("Be brief.\n\nBe safe.", 2)
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": call["name"], "arguments": call["arguments"]} for call in calls
    ]
    assert [tool["function"]["name"] for tool in program.requests[0]["tools"]] == ["mcp__gym__add", "patch"]


async def test_an_agent_may_refer_to_earlier_responses_and_items(tmp_path):
    async with start_proxied_program(tmp_path, ["One.", "Two.", "Three."]) as program:
        first = (await program.post("responses", {"instructions": "Old.", "input": "1"})).json()
        await program.post("responses", {"instructions": "New.", "input": "2", "previous_response_id": first["id"]})
        await program.post(
            "responses", {"input": [user("1"), {"type": "item_reference", "id": first["output"][0]["id"]}]}
        )
        unknown = await program.post("responses", {"input": "3", "previous_response_id": "resp_1"})
    contents = [[entry["content"] for entry in request["messages"]] for request in program.requests[1:]]
    assert contents == [["New.", "1", "One.", "2"], ["1", "One."]]
    assert unknown.status_code == 400 and "previous_response_id" in unknown.json()["error"]["message"]


async def test_messages_carry_thinking_images_and_bad_arguments(tmp_path):
    call = {**ScriptedModel.call("shell", '{"line"'), "reasoning_content": "Hmm."}
    async with start_proxied_program(tmp_path, [call, "Done."]) as program:
        body = INITIAL_BODIES["messages"]
        thinking, use = (await program.post("messages", body)).json()["content"]
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": [IMAGE]}
        appended = [
            {"role": "assistant", "content": [thinking, use]},
            user([result]),
            {"role": "system", "content": "Note."},
        ]
        await program.post("messages", {**body, "messages": body["messages"] + appended})
    assert (thinking["thinking"], use["input"]) == ("Hmm.", {"invalid_json": '{"line"'})
    messages = program.requests[1]["messages"]
    assert [entry["role"] for entry in messages] == ["system", "user", "assistant", "tool", "user", "user"]
    assert messages[2]["reasoning_content"] == "Hmm." and "data:image/png;base64,AAAA" in json.dumps(messages[4])


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [(b"{", 400, "EOF"), (b"[]", 400, "JSON object"), (b"{}", 400, "no message"), (b" " * 2000, 413, "limit")],
)
async def test_unparsable_body_is_rejected_in_the_error_format_of_its_api(tmp_path, body, status, expected):
    async with start_proxied_program(tmp_path, [], max_body_bytes=1000) as program:
        answer = await program.post("messages", None, content=body)
    assert (answer.status_code, answer.json()["type"]) == (status, "error") and expected in answer.text


WORDS = st.sampled_from(
    [
        *("type", "role", "content", "text", "name", "id", "call_id", "input", "output", "arguments", "function"),
        *("user", "assistant", "system", "tool", "message", "function_call", "function_call_output", "reasoning"),
        *("tool_use", "tool_result", "thinking", "custom", "namespace", "tools", "tool_calls", "parameters"),
    ]
)


def replace_node(value, path, replacement):
    """Return a copy of `value` with the node at the index `path` replaced by `replacement`."""
    if not path or not isinstance(value, dict | list) or not value:
        return replacement
    copy = value.copy()
    key = (list(value) if isinstance(value, dict) else range(len(value)))[path[0] % len(value)]
    copy[key] = replace_node(value[key], path[1:], replacement)
    return copy


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), json_values(WORDS, WORDS))
def test_mutated_request_is_rejected_or_can_be_sent_and_recorded(path, replacement):
    response = {"id": "r", "model": "m", "output": [ScriptedModel.call("shell")]}
    for api in (CHAT, RESPONSES, MESSAGES):
        initial, history = INITIAL_BODIES[api.name], "input" if api is RESPONSES else "messages"
        appended = ROUNDS[api.name](api.write(response, api.read(initial, reader := HistoryReader())))
        body = replace_node({**initial, history: initial[history] + appended}, path, replacement)
        for model_api in ("chat", "responses"):
            conversations, call = Conversations(), None
            with contextlib.suppress(ValueError, TypeError):
                read = api.read(body, reader)
                conversations.add_prompt(Translator(model_api).prepare(read, api.name), read.tools)
                call = read
            if call is not None:
                ModelClient(ModelSettings(api=model_api))._build_request(call.items, call.tools, call.parameters)
                assert len(conversations.to_records()) == 1
