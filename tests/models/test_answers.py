"""Responses with status 200 that are truncated or malformed, or that report an error."""

import pytest

from gym_host import EpisodeError, ModelClient, ModelSettings, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.servers import http_host, open_episode, submit_turn

call = ScriptedModel.call
LIMIT = 50
USAGE_AT_LIMIT = {"output_tokens": LIMIT}
TEXT = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "I w"}]}


def build_chat_case(finish_reason, message=None, tokens=5, **choice):
    message_field = {} if message is None else {"message": {"role": "assistant", **message}}
    return "chat", {
        "choices": [{"finish_reason": finish_reason, **message_field, **choice}],
        "usage": {"completion_tokens": tokens},
    }


def build_tool_calls(arguments="{}", name="look"):
    return {"tool_calls": [{"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}]}


def build_responses_case(*output, **fields):
    return "responses", {"status": "completed", "output": output, **fields}


def build_incomplete_case(reason, *output):
    return build_responses_case(*output, status="incomplete", incomplete_details={"reason": reason})


CASES_BY_STOP_REASON = {
    "max_output_tokens": {
        "text": build_chat_case("length", {"content": "I w"}),
        "thinking alone": build_chat_case("length", {"content": None}),
        "a call": build_chat_case("length", build_tool_calls('{"id":')),
        "a call that looks whole": build_chat_case("length", build_tool_calls()),
        "a call before its arguments": build_chat_case("length", build_tool_calls("")),
        "vLLM, a call reported as finished": build_chat_case("tool_calls", build_tool_calls('{"id":'), LIMIT),
        "vLLM, repetition": build_chat_case("repetition", {"content": "a a a"}),
        "responses, a call": build_incomplete_case("max_output_tokens", call("look")),
        "responses, an incomplete call": build_responses_case({**call("look"), "status": "incomplete"}),
        "responses, no output": build_incomplete_case("max_output_tokens"),
        "llama.cpp, time": build_incomplete_case("time_limit", TEXT),
        "llama.cpp, indentation": build_incomplete_case("indentation_limit", TEXT),
        "an unknown reason": build_incomplete_case("new_reason", TEXT),
        "an unknown limit": build_chat_case("line_limit", {"content": "I w"}),
        "llama.cpp, a call reported as completed": build_responses_case(call("look", ""), usage=USAGE_AT_LIMIT),
        "llama.cpp, text reported as completed": build_responses_case(TEXT, usage=USAGE_AT_LIMIT),
    },
    "malformed_function_call": {
        "a null name": build_chat_case("tool_calls", build_tool_calls(name=None)),
        "no function": build_chat_case("tool_calls", {"tool_calls": [{"id": "c"}]}),
        "responses, a null name": build_responses_case(call(None)),
        "responses, no name": build_responses_case({"type": "function_call", "call_id": "c", "arguments": "{}"}),
        "Gemini": build_chat_case("MALFORMED_FUNCTION_CALL", {}, 0),
        "Gemini, no message": build_chat_case("function_call_filter: MALFORMED_FUNCTION_CALL", None, 0),
        "OpenRouter": build_chat_case("error", {"content": ""}, 0, native_finish_reason="MALFORMED_FUNCTION_CALL"),
        "OpenRouter, with an error": build_chat_case(
            "error", {}, error={"code": 502}, native_finish_reason="MALFORMED_RESPONSE"
        ),
    },
    "content_filter": {
        "Azure": build_chat_case("content_filter", {}, 0),
        "Gemini": build_chat_case("content_filter: PROHIBITED_CONTENT", None, 0),
        "Anthropic": build_chat_case("refusal", {"content": ""}),
        "responses": build_incomplete_case("content_filter"),
    },
    "context_length_exceeded": {
        "Anthropic": build_chat_case("model_context_window_exceeded", {"content": "I w"}),
        "llama.cpp": build_incomplete_case("context_limit", TEXT),
        "Mistral": build_chat_case("model_length", {"content": "I w"}),
        "responses": build_responses_case(status="failed", error={"code": "context_length_exceeded"}),
    },
    "completed": {
        "a model that ends at once": build_chat_case("stop", {"content": ""}, 1),
        "llama.cpp, the same": build_responses_case(usage={"output_tokens": 1}),
        "text that ends at the limit": build_responses_case(TEXT, usage=USAGE_AT_LIMIT, incomplete_details=None),
        "an answer about errors": build_chat_case("stop", {"content": "error: context_length_exceeded"}),
    },
}
INVALID_RESPONSES = {
    **{
        finish_reason: build_chat_case(finish_reason, build_tool_calls())
        for finish_reason in ("insufficient_system_resource", "abort", "server_interrupted", "error", "network_error")
    },
    "an error in a choice": build_chat_case(
        "error", {"content": "I w"}, error={"code": 502, "message": "Provider is gone"}
    ),
    "no choices": ("chat", {"choices": []}),
    "no message": build_chat_case("stop"),
    "no token": build_chat_case("stop", {"content": ""}, 0),
    "a number as content": build_chat_case("stop", {"content": 5}),
    "a number as a part": build_chat_case("stop", {"content": [5]}),
    "a number as calls": build_chat_case("tool_calls", {"tool_calls": 5}),
    "responses, an error": build_responses_case(status="failed", error={"code": "server_error", "message": "Sorry."}),
    "responses, no output": ("responses", {"output": []}),
    "responses, no token": build_responses_case(usage={"output_tokens": 0}),
    "responses, a number as content": build_responses_case({**TEXT, "content": 5}),
    "responses, aborted": build_incomplete_case("abort", TEXT),
    "vLLM, an aborted Harmony model": (
        "responses",
        {**build_incomplete_case("max_output_tokens")[1], "usage": {"output_tokens": 2}},
    ),
    "responses, still running": build_responses_case(TEXT, status="in_progress"),
}


class Room:
    reward = 0

    @episode_tool
    async def look(self):
        self.reward = 1
        return "A room."


ROOM = define_tool_environment(Room)


async def run_episode(model, api, body):
    model.set_script(ScriptedModel.http(200, body), "Done.")
    row = {"responses_create_params": {"input": "Go.", "max_output_tokens": LIMIT}}
    return await model.run(row, ROOM, model_api=api)


@pytest.mark.parametrize(
    ("api", "body", "reason"),
    [
        pytest.param(*answer, reason, id=f"{reason}: {name}")
        for reason, answers in CASES_BY_STOP_REASON.items()
        for name, answer in answers.items()
    ],
)
async def test_model_stop_reason_is_graded_and_its_call_is_not_run(model, api, body, reason):
    result = await run_episode(model, api, body)
    assert (result["reward"], result["stop_reason"], result["tool_calls"]) == (0, reason, [])


@pytest.mark.parametrize(
    "answer",
    [
        build_chat_case("tool_calls", build_tool_calls("")),
        build_chat_case("tool_calls", build_tool_calls(None)),
        build_chat_case("tool_calls", build_tool_calls({})),
        build_responses_case(call("look", "")),
        build_responses_case(call("look"), usage=USAGE_AT_LIMIT),
    ],
)
async def test_complete_call_is_run_and_empty_arguments_become_an_empty_object(model, answer):
    result = await run_episode(model, *answer)
    assert (result["reward"], result["stop_reason"]) == (1, "completed")


async def test_calls_before_a_truncated_call_are_run(model):
    result = await run_episode(model, *build_incomplete_case("max_output_tokens", call("look"), call("look", '{"id":')))
    assert (result["reward"], result["stop_reason"], len(result["tool_calls"])) == (1, "max_output_tokens", 1)
    assert result["response"]["output"][1]["arguments"] == '{"id":'


@pytest.mark.parametrize(("api", "body"), INVALID_RESPONSES.values(), ids=INVALID_RESPONSES)
async def test_invalid_response_is_retried_and_then_raises_a_retryable_error(model, api, body):
    invalid_response = ScriptedModel.http(200, body)
    model.set_script(invalid_response, "Hello.", invalid_response)
    async with ModelClient(ModelSettings(url=model.url, api=api, retries=1)) as client:
        assert await client.text("Go.") == "Hello."
        with pytest.raises(EpisodeError) as raised:
            await client.create("Go.")
    assert (raised.value.kind, raised.value.terminal, len(model.requests)) == ("model_error", False, 4)


@pytest.mark.parametrize(
    "answer", [build_chat_case("stop", {"content": "Hi."}), build_responses_case(TEXT)], ids=["chat", "responses"]
)
async def test_sglang_metadata_values_are_converted_to_strings(model, answer):
    api, body = answer
    metadata = {"weight_version": "7", "weight_versions": [{"version": "7", "start": 0}]}
    result = await run_episode(model, api, {**body, "metadata": metadata})
    assert result["response"]["metadata"] == {**metadata, "weight_versions": '[{"version": "7", "start": 0}]'}


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        (call(None), "malformed_function_call"),
        ({"role": "assistant", **build_tool_calls(name=None)}, "malformed_function_call"),
        ({**call("look"), "status": "incomplete"}, "max_output_tokens"),
    ],
)
async def test_nameless_or_truncated_call_from_a_caller_is_graded(output, reason):
    async with http_host(define_tool_environment(Room, turns=2)) as host:
        state, _ = await open_episode(host, task_id="t")
        result = (await submit_turn(host, state, [output]))["result"]
    assert (result["reward"], result["stop_reason"], result["tool_calls"]) == (0, reason, [])
