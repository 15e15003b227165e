"""A streaming client gets keep-alive events during a slow call, and then its answer or its error."""

import asyncio
import json

import pytest

from gym_host.testing import ScriptedModel
from gym_host_command_agent.proxy import routes
from helpers.proxied_agent import PATHS, start_proxied_program, user

CONTEXT_OVERFLOW = ScriptedModel.http(400, {"error": {"message": "This model's maximum context length is 4096."}})
OUTAGE = ScriptedModel.http(503, "down")
KEEP_ALIVE_LINES = {"chat": ": keep-alive", "responses": "event: response.in_progress", "messages": "event: ping"}


@pytest.fixture(autouse=True)
def shorten_keep_alive_interval(monkeypatch):
    monkeypatch.setattr(routes, "KEEP_ALIVE_SECONDS", 0.01)


class BlockedModel:
    """A script that replies only after the client has read three keep-alive events."""

    def __init__(self, reply):
        self.reply, self.released = reply, asyncio.Event()

    async def __call__(self, body):
        await self.released.wait()
        return self.reply

    async def read_events(self, program, api):
        body = {"input": "Go."} if api == "responses" else {"messages": [user("Go.")]}
        url, lines = program.variables["ANTHROPIC_BASE_URL"] + PATHS[api], []
        async with program.http.stream("POST", url, json={**body, "stream": True}, headers=program.key) as response:
            async for line in response.aiter_lines():
                lines.append(line)
                if lines.count(KEEP_ALIVE_LINES[api]) == 3:
                    self.released.set()
        return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("api", PATHS)
async def test_answer_follows_keep_alive_events(tmp_path, api):
    async with start_proxied_program(tmp_path, model := BlockedModel("Hello.")) as program:
        events = await model.read_events(program, api)
        result = await program.exit()
    assert "Hello." in json.dumps(events)
    assert (result["stop_reason"], result["response"]["usage"]["total_tokens"]) == ("completed", 15)


async def test_responses_stream_keeps_its_id_and_sequence_numbers(tmp_path):
    async with start_proxied_program(tmp_path, model := BlockedModel("Hello.")) as program:
        events = await model.read_events(program, "responses")
        (response_id,) = {event["response"]["id"] for event in events if "response" in event}
        await program.post("responses", {"input": "More.", "previous_response_id": response_id})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events].count("response.created") == 1
    assert [message["content"] for message in program.requests[1]["messages"]] == ["Go.", "Hello.", "More."]


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(
    ("reply", "expected_text", "expected_ending"),
    [(CONTEXT_OVERFLOW, "prompt is too long", "context_length_exceeded"), (OUTAGE, "unavailable", "outage")],
)
async def test_late_error_is_sent_as_an_event(tmp_path, api, reply, expected_text, expected_ending):
    async with start_proxied_program(tmp_path, model := BlockedModel(reply)) as program:
        last_event = (await model.read_events(program, api))[-1]
        outcome = await program.exit(1)
    assert last_event.get("type") == {"responses": "response.failed", "messages": "error"}.get(api)
    assert expected_text in last_event.get("response", last_event)["error"]["message"]
    assert (outcome.get("stop_reason") or outcome["cause"]) == expected_ending
