"""The official OpenAI and Anthropic clients parse the proxy's responses, streams and errors."""

import json

import anthropic
import openai
import pytest

from gym_host.testing import ScriptedModel
from helpers.proxied_agent import start_proxied_program, user

SCHEMA = {"type": "object", "properties": {"line": {"type": "string"}}}
ARGUMENTS = {"line": "é\n\ndata: 😀"}
REPLY = ["Looking.", {**ScriptedModel.call("shell", ARGUMENTS), "reasoning_content": "Hmm."}]
OVERFLOW = ScriptedModel.http(400, {"error": {"message": "the request exceeds the available context size"}})


@pytest.fixture(params=["chat", "responses"])
async def variables(request, tmp_path):
    async with start_proxied_program(tmp_path, [REPLY, REPLY, OVERFLOW], model_api=request.param) as program:
        yield program.variables


@pytest.fixture
async def client(variables):
    async with openai.AsyncOpenAI(
        base_url=variables["OPENAI_BASE_URL"], api_key=variables["OPENAI_API_KEY"]
    ) as openai_client:
        yield openai_client


async def test_openai_client_parses_chat_completions(client):
    tools = [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}]
    parameters = {"model": "any", "messages": [user("Go.")], "tools": tools}
    async with client.chat.completions.stream(**parameters, stream_options={"include_usage": True}) as stream:
        streamed = await stream.get_final_completion()
    unstreamed = await client.chat.completions.create(**parameters)
    type(unstreamed).model_validate(unstreamed.to_dict())
    for answer in (streamed, unstreamed):
        (choice,) = answer.choices
        assert (choice.message.content, choice.finish_reason, answer.usage.total_tokens) == (
            "Looking.",
            "tool_calls",
            15,
        )
        assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    with pytest.raises(openai.BadRequestError) as raised:
        await client.chat.completions.create(**parameters)
    assert raised.value.code == "context_length_exceeded"


async def test_openai_client_parses_responses(client):
    parameters = {
        "model": "any",
        "input": "Go.",
        "tools": [{"type": "function", "name": "shell", "parameters": SCHEMA}],
    }
    async with client.responses.stream(**parameters) as stream:
        texts = [event.snapshot async for event in stream if event.type == "response.output_text.delta"]
        streamed = await stream.get_final_response()
    unstreamed = await client.responses.create(**parameters)
    for answer in (streamed, unstreamed):
        assert [item.type for item in answer.output] == ["reasoning", "message", "function_call"]
        assert ([answer.output_text], answer.usage.total_tokens) == (texts, 15)
        assert json.loads(answer.output[-1].arguments) == ARGUMENTS
    with pytest.raises(openai.BadRequestError):
        await client.responses.create(**parameters, stream=True)


async def test_anthropic_client_parses_messages(variables):
    tools = [{"name": "shell", "input_schema": SCHEMA}]
    parameters = {"model": "any", "max_tokens": 100, "messages": [user("Go.")], "tools": tools}
    base_url, key = variables["ANTHROPIC_BASE_URL"], variables["ANTHROPIC_AUTH_TOKEN"]
    async with anthropic.AsyncAnthropic(base_url=base_url, auth_token=key) as client:
        async with client.messages.stream(**parameters) as stream:
            streamed = await stream.get_final_message()
        unstreamed = await client.messages.create(**parameters)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await client.messages.create(**parameters)
    type(unstreamed).model_validate(unstreamed.to_dict())
    for answer in (streamed, unstreamed):
        thinking, text, tool_use = answer.content
        assert (thinking.thinking, text.text, tool_use.input) == ("Hmm.", "Looking.", ARGUMENTS)
        assert (answer.stop_reason, answer.usage.input_tokens, answer.usage.output_tokens) == ("tool_use", 10, 5)
