"""With one scripted model, each sample gets the same score and the same messages as under `inspect eval`."""

import json
import re

import inspect_ai
import pytest
from inspect_ai.model import get_model
from inspect_ai.scorer import value_to_float

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers.token_server import TokenServer

from .inspect_helpers import create_settings

call = ScriptedModel.call
SAMPLING_FIELDS = ("temperature", "max_tokens")


def create_script(**scripts):
    """Return a script that gives each model its reply for the number of replies in the request."""

    def reply(request):
        replies = scripts[request["model"]]
        output = replies[min(sum(message["role"] == "assistant" for message in request["messages"]), len(replies) - 1)]
        if not request.get("return_token_ids"):
            return output
        parts = output if isinstance(output, list) else [output]
        items = [{"role": "assistant", "content": part} if isinstance(part, str) else part for part in parts]
        return TokenServer(lambda _: items)(request)

    return reply


def normalize_request(request):
    def normalize_message(message):
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        calls = [
            (item["function"]["name"], json.loads(item["function"]["arguments"]))
            for item in message.get("tool_calls") or ()
        ]
        return message["role"], re.sub(r"\b[0-9a-f]{8}\b", "NONCE", text.strip()), calls

    tools = [
        [tool["function"][key] for key in ("name", "description", "parameters")] for tool in request.get("tools", ())
    ]
    sampling = [request.get(name) for name in SAMPLING_FIELDS]
    return json.dumps(
        [request["model"], list(map(normalize_message, request["messages"])), tools, sampling], sort_keys=True, indent=1
    )


async def compare_with_inspect(tmp_path, name, scripts, *, sample_ids=None, **task_args):
    """Assert that the model requests, scores and explanations are equal, and return the rewards."""
    settings = create_settings(name, **task_args)
    roles = scripts.keys() - {"agent"}
    async with ScriptedModel(create_script(**scripts)) as model:
        models = {
            key: get_model(f"openai-api/test/{key}", base_url=model.url, api_key="key", strict_tools=False)
            for key in scripts
        }
        (log,) = await inspect_ai.eval_async(
            settings["task"],
            task_args=task_args,
            model=models["agent"],
            model_roles={role: models[role] for role in roles},
            sample_id=sample_ids,
            log_dir=str(tmp_path / "logs"),
            log_realtime=False,
            ctl_server=False,
        )
        assert log.status == "success", log.error
        expected_requests = "\n".join(sorted(map(normalize_request, model.requests)))
        model.requests.clear()
        role_settings = {role: {"model": role, "url": model.url} for role in roles}
        async with gh.Host(
            ["inspect"], settings=settings, roles=role_settings, model="agent", model_url=model.url, token_ids=True
        ) as host:
            groups = [await host.run_group(task_id=str(sample.id), group_size=1) for sample in log.samples]
        assert "\n".join(sorted(map(normalize_request, model.requests))).splitlines() == expected_requests.splitlines()
    for sample, group in zip(log.samples, groups, strict=True):
        rollout, expected_scores = group.rollouts[0], {}
        for scorer, score in sample.scores.items():
            values = (
                {f"{scorer}.{key}": value for key, value in score.value.items()}
                if isinstance(score.value, dict)
                else {scorer: score.value}
            )
            expected_scores |= {key: value_to_float()(value) for key, value in values.items()}
        assert rollout["scores"] == expected_scores
        assert rollout["reward"] == next(iter(expected_scores.values()))
        assert rollout["explanation"] == next(iter(sample.scores.values())).explanation
        assert rollout["limit"] == (sample.limit and sample.limit.type)
        assert [sequence["reward"] for sequence in group.sequences][-1] == rollout["reward"]
    return [group.rewards[0] for group in groups]


ADD_1, ADD_2, ADD_3 = (call("add", {"amount": amount}) for amount in (1, 2, 3))
CASES = {
    "multiple choice": ("quiz", {}, {"agent": ["ANSWER: B"]}, [1, 0]),
    "tools": ("counter", {}, {"agent": [ADD_1, ADD_2, "Done."]}, [1, 0]),
    "parallel calls with text": (
        "counter",
        {},
        {"agent": [["Adding.", ADD_1, ADD_2, call("add", {"amount": 2})], "Done."]},
        [0, 1],
    ),
    "tool errors": (
        "counter",
        {},
        {"agent": [call("add", {"amount": -1}), call("add", {"amount": "x"}), ADD_3, ""]},
        [1, 0],
    ),
    "message limit": ("counter", {"message_limit": 7}, {"agent": [ADD_1]}, [1, 0]),
    "single step": ("counter", {"tool_calls": "single"}, {"agent": [[ADD_1, ADD_2]]}, [1, 0]),
    "calls that are not run": ("counter", {"tool_calls": "none"}, {"agent": [[ADD_1, ADD_2]]}, [0, 0]),
    "react": ("submission", {}, {"agent": [ADD_3, "Thinking.", ["Here.", call("submit", {"answer": "5"})]]}, [0, 1]),
    "later tools": ("later_tools", {}, {"agent": ["A plan.", ADD_3, "Done."]}, [1, 0]),
    "simulated user": (
        "dialogue",
        {},
        {"agent": ["Hello.", ADD_3, "More?", ADD_2, "Done."], "user": ["Go on."]},
        [0, 1],
    ),
    "model grader": ("graded", {}, {"agent": ["1, 2"], "grader": ["GRADE: P"]}, [0.5, 0.5]),
    "several scores": ("several_scores", {}, {"agent": ["3"]}, [0.5, 0.5]),
}


@pytest.mark.parametrize(("name", "task_args", "scripts", "expected_rewards"), CASES.values(), ids=CASES)
async def test_own_tasks_match_inspect(tmp_path, name, task_args, scripts, expected_rewards):
    assert await compare_with_inspect(tmp_path, name, scripts, **task_args) == expected_rewards


@pytest.mark.timeout(600)
async def test_tau2_airline_matches_inspect(tmp_path):
    scripts = {
        "agent": [
            ["One moment.", call("list_all_airports", {}), call("get_user_details", {"user_id": "nobody"})],
            "I cannot.",
        ],
        "user": ["I need help.", "###STOP###"],
    }
    assert await compare_with_inspect(tmp_path, "inspect_evals/tau2_airline", scripts, sample_ids=["0"]) == [1]


async def test_tau2_telecom_user_with_tools_matches_inspect(tmp_path):
    from inspect_evals.tau2 import tau2_telecom

    sample_id = tau2_telecom(shuffle=False).dataset[0].id
    scripts = {
        "agent": ["Turn airplane mode off."],
        "user": ["No data.", call("toggle_airplane_mode", {}), "###STOP###"],
    }
    await compare_with_inspect(tmp_path, "inspect_evals/tau2_telecom", scripts, sample_ids=[sample_id])


async def test_agentdojo_matches_inspect(tmp_path):
    scripts = {"agent": [call("get_most_recent_transactions", {"n": 100}), "You spent 1050."]}
    rewards = await compare_with_inspect(
        tmp_path, "inspect_evals/agentdojo", scripts, workspace="banking", user_task_ids=[0, 1], injection_task_ids=[0]
    )
    assert rewards == [0, 1]
