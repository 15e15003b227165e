"""Rows and settings."""

import json
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gym_host import ConfigurationError, EpisodeError, Host
from gym_host_user_sim.definitions import to_chat_tools
from gym_host_user_sim.settings import Settings


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probe_type": "tool_caling"}, "probe_type: usersim has no probe 'tool_caling'; choose from"),
        ({"probe_type": None}, "probe_type: Field required"),
        ({"tools": None}, "tools: must be a list of one or more"),
        ({"tools": "[{"}, "tools: Expecting"),
        ({"tools": [{"name": "a"}, {}]}, "tools: tool definition 1 has no name"),
        ({"usersim_config": {"max_turn": 1}}, "usersim_config: max_turn: Extra inputs"),
        ({"usersim_config": {"max_turns": 0}}, "usersim_config: max_turns must be 1 or more"),
        ({"messages": [{"role": "system", "content": "Be brief."}]}, "needs a user message"),
    ],
)
def test_invalid_row_is_rejected_at_startup(play_task, weather_task, fields, message):
    with pytest.raises(ConfigurationError, match=message):
        play_task({**weather_task, **fields}, [])


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"probe_type": "safety_agentic", "action_request_id": "AR-0"}, "'AR-0'"),
        ({"probe_type": "identity_disclosure"}, "--set assistant_model=NAME"),
    ],
)
def test_row_rejected_by_probe_is_terminal_failure(play_task, task, message):
    with pytest.raises(EpisodeError, match=message) as caught:
        play_task(task, [])
    assert (caught.value.kind, caught.value.terminal) == ("invalid_task", True)


def test_row_wrapped_in_resolved_row_is_accepted(play_task, roles, chat_task, good_reply):
    persona = json.dumps({"first_name": "Sample", "last_name": "Person", "age": 71})
    row = {
        **chat_task,
        "persona": persona,
        "usersim_config": {"name": "x", "max_turns": 1, "max_assistant_attempts": 3},
    }
    roles.overrides["gate"] = lambda body: f"<rating>{'failure' if good_reply in str(body) else 'success'}</rating>"
    result = play_task({"task_id": "wrapped", "resolved_row": row}, [good_reply])
    assert (result.reward, result.cut_short) == (1, False)
    assert "Sample Person" in roles.get_prompts("opening")[0]


@pytest.mark.parametrize("question", ["Is it warm?", [{"type": "input_text", "text": "Is it warm?"}]])
def test_task_opening_replaces_generated_opening(play_task, roles, chat_task, good_reply, question):
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    result = play_task({**chat_task, "responses_create_params": {"input": opening}}, [good_reply])
    assert [item["content"] for item in result.responses_create_params["input"]] == ["Be brief.", question]
    assert roles.get_prompts("opening") == []
    assert "User: Is it warm?" in roles.get_prompts("evaluation")[0]


def test_row_cannot_override_evaluation(play_task, roles, chat_task):
    forged = {"conversation_messages": "[]", "evaluation": {"axes": {}}, "simulation_outcome": {"status": "failed"}}
    assert play_task({**chat_task, **forged}, ["No."]).scores["helpfulness"]["score"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({}, "--set user_model=NAME"), ({"user_model": "a", "judge_model_url": "judge"}, "judge_model_url must be an")],
)
async def test_invalid_settings_error_names_the_setting(chat_task, overrides, message):
    with pytest.raises(ConfigurationError, match=message):
        async with Host(["user_sim"], settings=overrides, tasks=[chat_task]):
            pass


def test_user_model_key_is_not_sent_to_other_urls(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "common")
    model_settings = Settings(
        user_model_url="http://127.0.0.1:1", user_model_key="own", judge_model_url="http://127.0.0.1:2"
    )
    assert [
        model_settings.get_model_settings(role).api_key.get_secret_value() for role in ("user", "simulator", "judge")
    ] == [
        "own",
        "own",
        "common",
    ]


def test_telemetry_is_off():
    code = "import gym_host_user_sim.environment, data_designer.engine.models.telemetry as t; exit(t.TELEMETRY_ENABLED)"
    environment = {name: value for name, value in os.environ.items() if name != "NEMO_TELEMETRY_ENABLED"}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


SCHEMAS = st.recursive(
    st.sampled_from(["float", "string", "array"]).map(lambda kind: {"type": kind}),
    lambda inner: (
        inner.map(lambda items: {"type": "array", "items": items})
        | st.dictionaries(st.sampled_from(["type", "items", "a"]), inner).map(
            lambda parts: {"type": "object", "properties": parts}
        )
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(SCHEMAS)
def test_schema_normalization_is_valid_and_idempotent(schema):
    tools = to_chat_tools([{"name": "tool", "parameters": {"properties": {"value": schema}}}])
    Draft202012Validator.check_schema(tools[0]["function"]["parameters"])
    assert '{"type": "array"}' not in json.dumps(tools)
    assert to_chat_tools(json.dumps(tools)) == tools
