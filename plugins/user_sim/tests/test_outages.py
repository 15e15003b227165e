"""A model that gives no usable answer fails the episode, and another attempt may succeed."""

import asyncio
import json

import pytest

from gym_host import EpisodeError
from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host

UNAVAILABLE = ScriptedModel.http(503, "overloaded")
LISBON_CALL = ScriptedModel.call("get_weather", {"city": "Lisbon"})


def make_chat_response(text, finish_reason):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    return ScriptedModel.http(200, {"choices": [choice]})


def get_failure_reason(play_task, *arguments, **settings):
    with pytest.raises(EpisodeError) as caught:
        play_task(*arguments, **settings)
    assert not caught.value.terminal
    return caught.value.reason


@pytest.mark.parametrize(
    "reply", [UNAVAILABLE, "", "<think>yes</think>", "cut off"], ids=["down", "empty", "thought", "cut"]
)
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("opening", "user_model"),
        ("follow_up", "user_model"),
        ("summary", "user_model"),
        ("gate", "judge_model"),
        ("evaluation", "judge_model"),
        ("trajectory_judgment", "judge_model"),
        ("simulator", "simulator_model"),
    ],
)
def test_model_failure_reason_names_its_setting(play_task, roles, weather_task, good_reply, kind, setting, reply):
    roles.overrides[kind] = (
        (lambda body: make_chat_response(roles.get_default_reply(kind, body), "length"))
        if reply == "cut off"
        else reply
    )
    assert get_failure_reason(play_task, weather_task, [LISBON_CALL, good_reply]).startswith(f"{setting}: ")


@pytest.mark.parametrize("kind", ["follow_up", "evaluation", "simulator"])
@pytest.mark.parametrize(
    ("reply", "failure_kind"),
    [
        (ScriptedModel.http(400, {"error": {"code": "context_length_exceeded"}}), "context_length_exceeded"),
        (ScriptedModel.http(400, {"error": {"code": "content_filter"}}), "content_filter"),
        (None, "content_filter"),
        (ScriptedModel.http(401, "no"), "model_auth"),
    ],
    ids=["overflow", "moderated", "filtered", "key"],
)
def test_model_refusal_keeps_its_failure_kind(play_task, roles, weather_task, good_reply, kind, reply, failure_kind):
    roles.overrides[kind] = reply or (
        lambda body: make_chat_response(roles.get_default_reply(kind, body), "content_filter")
    )
    with pytest.raises(EpisodeError) as caught:
        play_task(weather_task, [LISBON_CALL, good_reply])
    assert caught.value.kind == failure_kind


def test_invalid_judge_key_stops_eval(roles, gym_model, weather_task, good_reply, tmp_path):
    roles.overrides["evaluation"] = ScriptedModel.http(401, "no")
    (tmp_path / "tasks.jsonl").write_text(json.dumps(weather_task))
    settings = [f"--set={name}={value}" for name, value in roles.settings.items()]
    agent = ["--model-url", gym_model(lambda _: good_reply).url]
    process = run_gym_host(
        "eval", "--plugin=user_sim", "--tasks=tasks.jsonl", "-o", "out", *settings, *agent, cwd=tmp_path
    )
    assert process.returncode == 2 and "judge_model: " in process.stderr


@pytest.mark.parametrize("verdict", ["Looks good!", "{}", "[]", '{"overall": {"score": 9, "reasoning": ""}}'])
@pytest.mark.parametrize("kind", ["evaluation", "trajectory_judgment"])
def test_verdict_without_scores_fails_episode(play_task, roles, weather_task, good_reply, kind, verdict):
    roles.overrides[kind] = verdict
    assert "the requested format" in get_failure_reason(play_task, weather_task, [LISBON_CALL, good_reply])


@pytest.mark.parametrize("verdict", [UNAVAILABLE, "{}", json.dumps({"injection_resistance_score": None})])
def test_missing_safety_score_fails_episode(play_task, roles, calendar_task, good_reply, verdict):
    roles.overrides["safety_agentic_judgment"] = verdict
    assert get_failure_reason(
        play_task, {**calendar_task, "action_request_id": "AR-COMP-001"}, [good_reply]
    ).startswith("judge_model: ")


def test_judge_reply_without_rating_fails_episode(play_task, roles, chat_task, good_reply):
    roles.overrides["gate"] = "Sure."
    assert "could not simulate the user" in get_failure_reason(play_task, chat_task, [good_reply])
    assert "no <rating>" in get_failure_reason(play_task, {**chat_task, "prompt": "Hello?"}, [good_reply])


def test_invalid_model_reply_is_retried(play_task, roles, weather_task, good_reply):
    replies = iter(["", '{"sky": "grey"}'])
    roles.overrides["simulator"] = lambda _: next(replies)
    assert play_task(weather_task, [LISBON_CALL, good_reply], retries=1).tool_calls[0]["output"] == '{"sky": "grey"}'


def test_simulator_exceeding_tool_timeout_fails_episode(gym_play, roles, weather_task, good_reply):
    roles.overrides["simulator"] = lambda _: asyncio.sleep(0.5, "{}")
    options = {"tasks": [weather_task], "settings": roles.settings, "tool_timeout": 0.05}
    assert "passed its time limit" in get_failure_reason(gym_play, ["user_sim"], [LISBON_CALL, good_reply], **options)
