"""The body, URL and headers of the requests to a model server."""

import json

import pytest
from fastapi import Request

from gym_host import EpisodeError, ModelClient, ModelSettings, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.servers import serve_asgi_app

call = ScriptedModel.call
both_apis = pytest.mark.parametrize("api", ["responses", "chat"])
REJECTION = ScriptedModel.http(400, {"message": "Assistant message must have either content or tool_calls."})


class Room:
    @episode_tool
    async def look(self):
        return "A room."


ONE_TURN, TWO_TURNS = define_tool_environment(Room), define_tool_environment(Room, turns=2)


async def run_episode(model, script, plugin=ONE_TURN, row=None, **options):
    model.set_script(*script)
    return await model.run(row or {"task_id": "t"}, plugin, **options), model.requests


def get_history(body):
    return body.get("input") or body["messages"]


@both_apis
@pytest.mark.parametrize(
    ("name", "arguments", "sent_name"),
    [
        *(("look", text, "look") for text in ('{"id":', "", "{}{}", '"x"', '{"a": "\\ud800"}', '{"a": 1e999}')),
        ("look<|channel|>", "{}", "look__channel__"),
        ("x" * 200, "{}", "x" * 64),
    ],
)
async def test_malformed_call_is_repaired_in_the_request_but_not_in_the_rollout(model, api, name, arguments, sent_name):
    result, requests = await run_episode(model, [call(name, arguments), "Sorry."], model_api=api)
    sent = get_history(requests[1])[1]
    sent = sent if api == "responses" else sent["tool_calls"][0]["function"]
    recorded = result["response"]["output"][0]
    assert (sent["name"], sent["arguments"]) == (sent_name, "{}")
    assert (recorded["name"], recorded["arguments"], result["stop_reason"]) == (name, arguments, "completed")


@both_apis
@pytest.mark.parametrize("empty_reply", ["", "\n"])
async def test_rejected_empty_reply_is_resent_as_a_placeholder_and_graded(model, api, empty_reply):
    result, requests = await run_episode(model, [empty_reply, REJECTION, "Hello."], TWO_TURNS, model_api=api)
    assert (result["reward"], result["response"]["output"][0]["content"][0]["text"]) == (1, empty_reply)
    assert ["(no reply)" in json.dumps(get_history(request)) for request in requests] == [False, False, True]


async def test_rejection_that_persists_with_the_placeholder_is_raised(model):
    model.set_script(REJECTION)
    async with ModelClient(ModelSettings(url=model.url)) as client:
        with pytest.raises(EpisodeError) as raised:
            await client.create([{"role": "assistant", "content": ""}, {"role": "user", "content": "Well?"}])
    assert (raised.value.terminal, len(model.requests)) == (True, 2)


@pytest.mark.parametrize(
    ("parameters", "sent"),
    [
        ({"text": {"verbosity": "low"}}, {"verbosity": "low"}),
        (
            {"text": {"verbosity": "high", "format": {"type": "json_object"}}},
            {"verbosity": "high", "response_format": {"type": "json_object"}},
        ),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        ({"include": ["reasoning.encrypted_content"]}, {}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
    ],
)
async def test_parameter_is_converted_to_its_chat_form(model, parameters, sent):
    model.set_script("Hi.")
    async with ModelClient(ModelSettings(url=model.url, api="chat")) as client:
        await client.create("Go.", **parameters)
    assert model.requests == [{"messages": [{"role": "user", "content": "Go."}], **sent}]


@pytest.mark.parametrize(
    ("api", "option", "field"),
    [
        ("chat", None, "max_tokens"),
        ("chat", "max_completion_tokens", "max_completion_tokens"),
        ("responses", "max_completion_tokens", "max_output_tokens"),
    ],
)
async def test_token_limit_field_is_configurable(model, api, option, field):
    row = {"responses_create_params": {"input": "Go.", "max_output_tokens": 9}}
    _, (request,) = await run_episode(model, ["Hi."], row=row, model_api=api, model_token_limit_field=option)
    assert {key: value for key, value in request.items() if key.startswith("max_")} == {field: 9}


@pytest.mark.parametrize(
    ("api", "url_suffix", "expected_url", "key", "api_key_header"),
    [
        ("responses", "/v1?api-version=X", "/v1/responses?api-version=X", "k3y", "k3y"),
        ("chat", "/d/?api-version=X&a=%2F", "/d/chat/completions?api-version=X&a=/", "k3y", "k3y"),
        ("chat", "/d/chat/completions?api-version=X", "/d/chat/completions?api-version=X", "eyJ0.a.b", None),
        ("responses", "/v1?tenant=X", "/v1/responses?tenant=X", "k3y", None),
    ],
)
async def test_url_keeps_its_query_and_azure_gets_the_api_key_header(
    api, url_suffix, expected_url, key, api_key_header
):
    requests = []

    async def app(scope, receive, send):
        requests.append(Request(scope))
        await ScriptedModel.http(401, {})(scope, receive, send)

    async with (
        serve_asgi_app(app) as url,
        ModelClient(ModelSettings(url=url + url_suffix, api=api, api_key=key)) as client,
    ):
        with pytest.raises(EpisodeError) as raised:
            await client.create("Go.")
    (request,) = requests
    assert f"{request.url.path}?{request.url.query}".replace("%2F", "/") == expected_url
    assert (request.headers["authorization"], request.headers.get("api-key")) == (f"Bearer {key}", api_key_header)
    assert "=X" not in raised.value.reason
