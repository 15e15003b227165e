"""An episode's outcome follows from the model calls that the proxy observed, whatever the exit status."""

import asyncio

import pytest

from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.fake_clock import LIMIT
from helpers.proxied_agent import Tools, start_proxied_program, user
from helpers.token_server import TokenServer
from helpers.waiting import wait_until


def build_error(status, text):
    return ScriptedModel.http(status, {"error": {"message": text}})


OUTAGE = build_error(500, "down")
OVERFLOW = build_error(400, "This model's maximum context length is 4096 tokens.")
TRUNCATED = ScriptedModel.http(200, {"choices": [{"message": {"content": "Half"}, "finish_reason": "length"}]})
CALL = ScriptedModel.call("shell")
MAIN, AUXILIARY = {}, {"tools": []}


def summarize_outcome(outcome):
    return outcome.get("stop_reason") or (outcome["failure_kind"], outcome["cause"], outcome["terminal"])


@pytest.mark.parametrize(
    ("calls", "status", "expected"),
    [
        ([(MAIN, CALL), (MAIN, OUTAGE)], 0, ("model_error", "outage", False)),
        ([(MAIN, OUTAGE), (MAIN, "Done.")], 0, "completed"),
        ([(MAIN, OUTAGE), (AUXILIARY, "A title")], 0, ("model_error", "outage", False)),
        ([(AUXILIARY, OUTAGE), (MAIN, "Done.")], 0, "completed"),
        ([(MAIN, OVERFLOW), (AUXILIARY, OUTAGE)], 1, ("model_error", "outage", False)),
        ([(MAIN, CALL), (MAIN, OVERFLOW)], 1, "context_length_exceeded"),
        ([(MAIN, OVERFLOW), (AUXILIARY, "A summary"), (MAIN, "Done.")], 0, "completed"),
        ([(MAIN, build_error(400, "flagged by moderation"))], 1, "content_filter"),
        ([(MAIN, TRUNCATED)], 1, "max_output_tokens"),
        ([(MAIN, "Done."), (AUXILIARY, TRUNCATED)], 0, "completed"),
        ([(MAIN, ScriptedModel.call("no_such_tool"))], 1, "malformed_function_call"),
        ([(MAIN, "Done.")], 1, "command_failed"),
        ([], 1, ("agent_error", "unknown", False)),
        ([(MAIN, build_error(400, "no, says http://127.0.0.1/v1"))], 0, ("model_error", "unknown", True)),
        ([({"n": 2}, None)], 0, "invalid_request"),
        ([({"n": 2}, None)], 1, ("agent_error", "unknown", True)),
    ],
)
async def test_outcome_follows_from_the_model_calls_and_the_exit_status(tmp_path, calls, status, expected):
    async with start_proxied_program(tmp_path, [reply for _, reply in calls]) as program:
        for fields, _ in calls:
            assert "127.0.0.1" not in (await program.chat(**fields)).text
        # With the proxy, the command's output does not affect the outcome.
        outcome = await program.exit(status, "This model's maximum context length is 4096 tokens.")
    assert summarize_outcome(outcome) == expected
    if "reward" in outcome:
        assert len(outcome["response"]["output"]) == (status == 0)


OPERATOR_ERRORS = [
    (build_error(401, "wrong key"), "model_auth"),
    (build_error(403, "Forbidden"), "model_auth"),
    (build_error(404, "Not found"), "model_not_found"),
    (build_error(400, "Invalid model: other"), "model_not_found"),
    (build_error(400, "Unrecognized request argument supplied: insufficient_quota"), "model_quota"),
    (build_error(400, "max_tokens is too large"), "model_settings"),
    ("An answer without ids.", "model_token_ids"),
]


@pytest.mark.parametrize(("reply", "kind"), OPERATOR_ERRORS)
@pytest.mark.parametrize("is_provoked", [False, True])
async def test_error_is_attributed_to_the_operator_only_if_the_probe_also_fails(tmp_path, reply, kind, is_provoked):
    working = TokenServer(lambda _: "OK")

    def script(body):
        return working(body) if is_provoked and "own" not in body else reply

    async with start_proxied_program(tmp_path, script, token_ids=True, max_tokens=7) as program:
        assert (await program.chat(own=1)).status_code == 400
        failure = await program.exit(1)
    assert summarize_outcome(failure) == (kind, "unknown" if is_provoked else "operator", True)
    assert [request["max_tokens"] for request in program.requests] == [7, 7]
    assert failure["partial"]["response"]["token_ids"] == []


async def test_a_provoked_error_cannot_undo_an_episode_that_a_tool_has_ended(tmp_path):
    async with start_proxied_program(tmp_path, [build_error(401, "wrong key"), "OK"]) as program:
        await program.http.post("/finish", headers={"Authorization": f"Bearer {program.variables['GYM_HOST_TOKEN']}"})
        await program.chat(api_key="another")
        assert summarize_outcome(await program.exit(1)) == "ended_by_tool"


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_several_samples_in_one_call_are_refused(tmp_path, api):
    async with start_proxied_program(tmp_path, ["Hi."]) as program:
        answer = await program.post(api, {"messages": [user("Go.")], "input": "Go.", "n": 2})
        await program.exit()
    assert (answer.status_code, program.requests) == (400, [])


async def test_max_steps_bounds_calls_in_flight_and_in_later_turns_but_counts_no_outage(tmp_path):
    replies = iter([OUTAGE])
    async with start_proxied_program(
        tmp_path, lambda _: next(replies, "Hi."), define_tool_environment(Tools, turns=3), max_steps=3
    ) as program:
        assert [(await program.chat()).status_code for _ in range(2)] == [503, 200]
        program.end_turn("true")
        await program.wait_until_started()
        answers = await asyncio.gather(*(program.chat() for _ in range(4)))
        result = await program.exit(1)
    assert sorted(answer.status_code for answer in answers) == [200, 200, 400, 400]
    assert (result["stop_reason"], result["stopped"]) == ("max_steps", [False, True, True])
    assert (len(program.requests), result["response"]["usage"]["total_tokens"]) == (4, 45)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"plugin": define_tool_environment(Tools, max_steps=1)}, "max_steps"), ({"max_record_bytes": 10}, "max_calls")],
)
async def test_turn_ends_when_the_agent_keeps_calling_past_a_limit(tmp_path, options, reason):
    async with start_proxied_program(tmp_path, [CALL], **options) as program:
        assert [(await program.chat()).status_code for _ in range(4)] == [200, 400, 400, 400]
        assert summarize_outcome(await program.wait_for_outcome()) == reason


async def test_an_outage_after_a_tool_has_ended_the_episode_changes_nothing(tmp_path):
    async with start_proxied_program(tmp_path, [OUTAGE]) as program:
        await program.http.post("/finish", headers={"Authorization": f"Bearer {program.variables['GYM_HOST_TOKEN']}"})
        await program.chat()
        assert summarize_outcome(await program.exit(1)) == "ended_by_tool"


@pytest.mark.parametrize(
    ("first_reply", "fields", "disconnects", "expected"),
    [
        (CALL, MAIN, True, "completed"),
        (CALL, MAIN, False, "completed"),
        ("Done.", AUXILIARY, False, "completed"),
    ],
)
async def test_abandoned_call_does_not_change_the_stop_reason(tmp_path, first_reply, fields, disconnects, expected):
    released = asyncio.Event()

    async def script(body):
        if body["messages"] == [user("Slow.")]:
            await released.wait()
        return first_reply

    async with start_proxied_program(tmp_path, script) as program:
        await program.chat()
        slow_call = asyncio.create_task(program.chat(user("Slow."), **fields))
        await wait_until(lambda: len(program.requests) == 2)
        if disconnects:
            slow_call.cancel()
        outcome = await program.exit()
        assert disconnects or (await slow_call).status_code == 409
        released.set()
    assert summarize_outcome(outcome) == expected
    assert outcome.get("partial", outcome)["response"]["usage"]["total_tokens"] == 15


@pytest.mark.parametrize(("last", "expected"), [(CALL, "episode_timeout"), (OUTAGE, ("model_error", "outage", False))])
async def test_episode_timeout_after_model_calls_is_graded_unless_there_was_an_outage(tmp_path, clock, last, expected):
    async with start_proxied_program(tmp_path, [CALL, last], episode_timeout=LIMIT) as program:
        await program.chat()
        await program.chat()
        clock.advance(LIMIT)
        assert summarize_outcome(await program.wait_for_outcome()) == expected
