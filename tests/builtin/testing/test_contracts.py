import asyncio
import re

import pytest
from fastapi import Response

from gym_host import BaseAgent, ConfigurationError, Grade
from gym_host.server.app import Routes
from gym_host.testing import ScriptedModel, check_agent_session_contract, check_plugin, check_resources_session_contract
from gym_host_nemo_gym import sessions
from helpers.environments import define_environment
from helpers.session_helpers import get_base_url, serve_agent


class EchoAgent(BaseAgent):
    name = "echo"

    async def respond(self, state, input):
        return input.text


def test_probe_satisfies_resources_contract(monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "k")
    check_resources_session_contract(["probe"], tasks=[{"prompt": "Go.", "expected_answer": "Done"}])


def test_builtin_agents_satisfy_agent_contract(gym_model):
    check_agent_session_contract("simple", model_url=gym_model(["Hello."]).url, prompt="Hi.")
    check_agent_session_contract("command", agent_command="cat", prompt="Hi.")


async def test_remote_agent_satisfies_agent_contract_and_forwards_turn():
    async with ScriptedModel(["Hello."]) as model, serve_agent(model_url=model.url) as agent:
        await asyncio.to_thread(check_agent_session_contract, "remote", agent_url=get_base_url(agent), prompt="Hi.")
    assert [[item["content"] for item in body["messages"]] for body in model.requests] == [["Hi."]]


def test_shadowed_route_violates_contract(monkeypatch):
    post = Routes.post

    async def shadow(request, body):
        return Response("{}")

    def post_shadowed(self, path, body):
        add = post(self, path, body)
        return lambda endpoint: add(shadow if path in ("/close_session", "/v1/agent_sessions") else endpoint)

    monkeypatch.setattr(Routes, "post", post_shadowed)
    with pytest.raises(AssertionError, match=r"example_counter breaks .* /close_session answered 200"):
        check_resources_session_contract(["example_counter"])
    with pytest.raises(AssertionError, match="does another route shadow /v1/agent_sessions"):
        check_agent_session_contract(EchoAgent)


def test_accepting_seed_after_close_violates_contract(monkeypatch):
    def remove_instead_of_retaining(self, entry, size):
        if entry.is_closing and not entry.cookie:
            self.remove(entry)

    monkeypatch.setattr(sessions.SessionStore, "retain", remove_instead_of_retaining)
    with pytest.raises(AssertionError, match="a seed that comes after its close must get 409"):
        check_agent_session_contract(EchoAgent)


@pytest.mark.parametrize(
    ("failing_stage", "message"), [("seed", "a seed must"), ("grade", "a verify must"), ("close", "a close must")]
)
def test_failing_environment_violates_contract(failing_stage, message):
    def fail_at(name):
        if name == failing_stage:
            raise RuntimeError("broken on purpose")

    async def run(self, request, cleanup):
        fail_at("seed")
        cleanup.register_cleanup("it", lambda: fail_at("close"))
        await (await self.seed_agent(request, None, cleanup)).respond()
        fail_at("grade")
        return Grade(reward=0)

    with pytest.raises(AssertionError, match=f"{message} get 200.*broken on purpose"):
        check_resources_session_contract([define_environment(run)])


def test_failing_agent_close_violates_contract():
    class FailingCloseAgent(EchoAgent):
        async def _close_agent_session_state(self, state):
            raise RuntimeError("broken on purpose")

    with pytest.raises(AssertionError, match=r"a close must get 200.*broken on purpose"):
        check_agent_session_contract(FailingCloseAgent, prompt="Hi.")


def test_environment_without_tasks_raises_configuration_error():
    with pytest.raises(ConfigurationError, match="no task to seed"):
        check_resources_session_contract(["single_agent_turn"], settings={"resources_url": "http://127.0.0.1:1"})


def test_check_finds_an_environment_that_cannot_be_seeded_as_a_session():
    async def run(self, request, cleanup):
        question = request.task.responses_create_params["input"]
        await (await self.seed_agent(request, None, cleanup)).respond(question)
        return Grade(reward=0)

    with pytest.raises(AssertionError, match="a session's seed") as raised:
        check_plugin([define_environment(run, rows=[{"responses_create_params": {"input": "Go."}}])])
    assert re.findall(r"^FAIL  \w+: (.*)", str(raised.value), re.MULTILINE) == ["the session contract holds"]


def test_valid_plugin_passes_session_contract_check():
    assert {line.split()[0] for line in check_plugin(["example_counter"], limit=1).splitlines()} == {"ok"}
