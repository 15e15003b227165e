"""No request or exit of a program excludes its episode from the mean, and no outage is graded."""

import asyncio
import json
import random

import pytest

from gym_host.testing import ScriptedModel
from gym_host_command_agent.proxy import access
from helpers.proxied_agent import PATHS, SHELL, start_proxied_program, user
from helpers.waiting import wait_until

CALL = ScriptedModel.call("shell")
BAD_PROMPT = user("Bad.")


def build_error(status, text="no"):
    return ScriptedModel.http(status, {"error": {"message": text}}, {"retry-after": "0.01"})


def summarize_outcome(outcome):
    return outcome["stop_reason"] if "reward" in outcome else ("failure", outcome["cause"])


def build_script(reply):
    """Build a script that returns `reply` only for `BAD_PROMPT`."""
    return lambda body: reply if body["messages"] == [BAD_PROMPT] else CALL


async def post_bytes(program, api, content):
    return await program.http.post(
        program.variables["ANTHROPIC_BASE_URL"] + PATHS[api], content=content, headers=program.key
    )


@pytest.mark.parametrize("api", PATHS)
@pytest.mark.parametrize(("status", "expected"), [(0, "completed"), (1, "invalid_request")])
async def test_malformed_request_after_the_final_answer_is_graded(tmp_path, api, status, expected):
    async with start_proxied_program(tmp_path, ["Wrong."]) as program:
        await program.chat()
        for content in (b"{}", b"", b"[", b"[" * 5000, b'{"messages": 1, "input": 1}', b"\xff"):
            assert (await post_bytes(program, api, content)).status_code == 400
        assert summarize_outcome(await program.exit(status)) == expected


async def test_oversized_request_is_graded(tmp_path):
    async with start_proxied_program(tmp_path, [CALL], max_body_bytes=1000) as program:
        await program.chat()
        assert (await program.chat(user("x" * 1000))).status_code == 413
        assert summarize_outcome(await program.exit(1)) == "context_length_exceeded"


@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 500])
async def test_request_that_the_server_always_rejects_is_graded(tmp_path, status):
    async with start_proxied_program(tmp_path, build_script(build_error(status))) as program:
        await program.chat()
        assert (await program.chat(BAD_PROMPT)).status_code == 400
        assert summarize_outcome(await program.exit(1)) == "invalid_request"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (build_error(402), "unknown"),
        (build_error(429), "outage"),
        (build_error(502), "outage"),
        (build_error(500, "Context size has been exceeded."), "outage"),
        (build_error(500, "CUDA out of memory"), "outage"),
        (ScriptedModel.http(200, {"choices": [{"message": {"content": "Ha"}, "finish_reason": "abort"}]}), "outage"),
    ],
)
async def test_error_about_the_servers_state_is_a_failure_although_short_calls_work(tmp_path, reply, cause):
    async with start_proxied_program(tmp_path, build_script(reply)) as program:
        await program.chat()
        await program.chat(BAD_PROMPT)
        assert summarize_outcome(await program.exit()) == ("failure", cause)


@pytest.mark.parametrize(("status", "cause"), [(400, "unknown"), (401, "operator"), (500, "outage")])
async def test_error_that_every_request_gets_is_a_failure(tmp_path, status, cause):
    replies = iter([CALL])
    async with start_proxied_program(tmp_path, lambda _: next(replies, build_error(status))) as program:
        await program.chat()
        await program.chat()
        assert summarize_outcome(await program.exit()) == ("failure", cause)


async def test_program_whose_first_request_is_rejected_is_a_failure(tmp_path):
    async with start_proxied_program(tmp_path, build_script(build_error(400))) as program:
        await program.chat(BAD_PROMPT)
        assert summarize_outcome(await program.exit(1)) == ("failure", "unknown")


async def test_outage_that_ends_before_the_probe_is_not_attributed_to_the_agent(tmp_path):
    async with start_proxied_program(tmp_path, [CALL, build_error(500), "OK", "Done."]) as program:
        await program.chat()
        assert "Done." in (await program.chat()).text
        assert summarize_outcome(await program.exit()) == "completed"


@pytest.mark.parametrize(("is_server_down", "expected"), [(False, "command_failed"), (True, ("failure", "unknown"))])
async def test_abandoned_call_is_graded_if_the_server_works(tmp_path, monkeypatch, is_server_down, expected):
    monkeypatch.setattr(access, "_NORMAL_LATENCY_SECONDS", 0)
    released = asyncio.Event()

    async def script(body):
        if body["messages"] == [BAD_PROMPT]:
            await released.wait()
        return build_error(502) if is_server_down and len(program.requests) > 1 else CALL

    async with start_proxied_program(tmp_path, script) as program:
        await program.chat()
        call = asyncio.create_task(program.chat(BAD_PROMPT))
        await wait_until(lambda: len(program.requests) == 2)
        call.cancel()
        assert summarize_outcome(await program.exit(1)) == expected
        released.set()


@pytest.mark.parametrize(("is_provoked", "expected"), [(True, "completed"), (False, ("failure", "unknown"))])
async def test_call_abandoned_during_its_retries_is_sent_again(tmp_path, is_provoked, expected):
    released = asyncio.Event()

    async def script(body):
        if (count := len(program.requests)) == 3:
            await released.wait()
        return build_error(500) if body["messages"] == [BAD_PROMPT] and (is_provoked or count == 2) else CALL

    async with start_proxied_program(tmp_path, script, model_retries=1) as program:
        await program.chat()
        call = asyncio.create_task(program.chat(BAD_PROMPT))
        await wait_until(lambda: len(program.requests) == 3)
        call.cancel()
        assert summarize_outcome(await program.exit()) == expected
        released.set()


@pytest.mark.parametrize("script", ["exit 127", "kill -9 $$", "kill -9 0", "head -c 17M /dev/zero"])
async def test_any_exit_after_the_models_answer_is_graded(tmp_path, script):
    async with start_proxied_program(tmp_path, ["Wrong."]) as program:
        await program.chat()
        program.end_turn(script)
        assert summarize_outcome(await program.wait_for_outcome()) == "command_failed"


VALID_BODIES = {
    "chat": {
        "messages": [
            user([{"type": "text", "text": "Go."}]),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "shell", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": "Hi."},
        ],
        "tools": [SHELL],
        "stop": ["END"],
        "max_tokens": 5,
        "stream": True,
    },
    "responses": {
        "input": [
            {
                "type": "additional_tools",
                "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "e"}]}],
            },
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Go."}]},
            {"type": "function_call", "call_id": "c", "name": "shell", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Hi."},
        ],
        "tools": [{"type": "function", "name": "shell", "parameters": {"type": "object"}}],
        "reasoning": {"effort": "low"},
        "stream": True,
    },
    "messages": {
        "system": "Be brief.",
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shell", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "c", "content": "Hi."}]),
        ],
        "tools": [{"name": "shell", "input_schema": {"type": "object"}}],
    },
}
EDGE_CASE_JSON_VALUES = [
    "null",
    "-1",
    "1e999",
    "9" * 400,
    "true",
    '""',
    '"\\ud800"',
    "[]",
    "[[1]]",
    "{}",
    "[" * 190 + "]" * 190,
]


def mutate_json(value, generator):
    """Return `value` as JSON text, with one random node replaced or one field added."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        return generator.choice(EDGE_CASE_JSON_VALUES)
    if isinstance(value, list):
        index = generator.randrange(len(value))
        texts = (
            mutate_json(item, generator) if item_index == index else json.dumps(item)
            for item_index, item in enumerate(value)
        )
        return f"[{','.join(texts)}]"
    name = generator.choice([*value, generator.choice(["self", "usage", "id", "namespace", "chat_completion"])])
    others = [f'"{key}": {json.dumps(item)}' for key, item in value.items() if key != name]
    return "{" + ",".join([*others, f'"{name}": {mutate_json(value.get(name), generator)}']) + "}"


@pytest.mark.slow
@pytest.mark.parametrize("model_api", ["chat", "responses"])
@pytest.mark.parametrize("api", PATHS)
async def test_mutated_requests_leave_the_episode_graded(tmp_path, api, model_api):
    generator = random.Random(5)
    async with start_proxied_program(tmp_path, lambda _: CALL, model_api=model_api, max_steps=1000) as program:
        await program.chat()
        for _ in range(100):
            content = mutate_json(VALID_BODIES[api], generator)
            assert (await post_bytes(program, api, content)).status_code in (200, 400), content
        assert "reward" in await program.exit(1)
