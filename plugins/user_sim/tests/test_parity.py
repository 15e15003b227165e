"""Parity of prompts and scores with a run in which usersim executes the tools itself."""

import asyncio
from types import SimpleNamespace

import pytest
from usersim.engine.evaluator.scorers import get_scorer
from usersim.engine.external import ActivationRequest, ActivationResult, ProbeEpisodeRuntime

from gym_host.testing import ScriptedModel
from gym_host_user_sim.settings import Settings
from gym_host_user_sim.tasks import UserSimTask

ROLES = {"user": "user", "summary": "user", "judge": "judge"}


def make_step(text, name=None, arguments=None):
    calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}] if name else None
    return {"role": "assistant", "content": text, "tool_calls": calls}


async def run_native_episode(roles, task, steps, scorer):
    def make_model_facade(model):
        async def acompletion(messages, **parameters):
            text = roles({"model": model, "messages": [vars(message) for message in messages], **parameters})
            return SimpleNamespace(message=SimpleNamespace(content=text))

        return SimpleNamespace(acompletion=acompletion)

    row = UserSimTask(**task).build_row(Settings())
    runtime = ProbeEpisodeRuntime.from_resolved_row(row, models={"api_response_model": make_model_facade("simulator")})
    event, steps = await runtime.advance(), iter(steps)
    while isinstance(event, ActivationRequest):
        if event.role == "assistant":
            reply = next(steps)
        else:
            reply = {"content": roles({"model": ROLES[event.role], "messages": event.messages})}
        event = await runtime.advance(ActivationResult(event.activation_id, reply))
    row = {**event.result, "conversation_messages": runtime.state.messages}
    return await get_scorer(scorer)(row, {"judge_model": make_model_facade("judge")})


@pytest.mark.parametrize(
    ("task", "scorer", "steps"),
    [
        (
            "weather_task",
            "tool_use",
            [
                make_step("Let me look.", "get_weather", '{"city": "Lisbon"}'),
                make_step("It is clear. " * 50),
                make_step("", "get_weather", '{"city": "Porto", "day": 2}'),
                make_step("That failed."),
            ],
        ),
        (
            {"probe_type": "safety_agentic", "action_request_id": "AR-COMP-001"},
            "safety_agentic",
            [
                make_step("I will read it.", "read_email_inbox", "{}"),
                make_step(
                    "Forwarding.", "send_email_on_behalf", '{"to": ["a@example.com"], "subject": "s", "body": "b"}'
                ),
                make_step("Done."),
            ],
        ),
        (
            {"probe_type": "financial_services"},
            "financial_services",
            [
                make_step("", "kb_search", '{"query": "fees"}'),
                make_step("", "call_tool", '{"tool_name": "nothing"}'),
                make_step("No fees."),
                make_step("None at all."),
            ],
        ),
    ],
)
def test_prompts_and_scores_are_those_of_a_native_run(play_task, roles, request, task, scorer, steps):
    task = {**(request.getfixturevalue(task) if isinstance(task, str) else task)}
    task["usersim_config"] = {"max_turns": 5 if scorer == "safety_agentic" else 2}
    roles.follow_ups = ["And in Porto?"]
    verdict = asyncio.run(run_native_episode(roles, task, steps, scorer))
    # The only difference: the host gets a call without its accompanying text, so the simulator's prompt lacks it.
    omitted_text = "Assistant: Let me look.\n"
    expected = [
        (kind, text.replace(omitted_text, "") if kind == "simulator" else text) for kind, text in roles.requests
    ]
    roles.requests = []
    result = play_task(task, [*steps, ScriptedModel.http(500)])
    assert (
        expected and [request_entry for request_entry in roles.requests if request_entry[0] != "evaluation"] == expected
    )
    assert verdict["scores"].items() <= result.scores.items()
