"""An overflow or a moderated prompt at a remote agent's model ends the episode, which is graded."""

import json

import pytest

from gym_host import episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_tool_environment
from helpers.session_helpers import get_base_url, make_json_response, serve_agent, serve_host, serve_stub

MODEL_ERRORS = {
    "context_length_exceeded": {"message": "This model's maximum context length is 4096 tokens."},
    "content_filter": {"message": "The response was filtered due to the prompt.", "code": "content_filter"},
}
pytestmark = pytest.mark.parametrize(("kind", "error"), MODEL_ERRORS.items(), ids=MODEL_ERRORS)


class RoomTools:
    reward = 0

    @episode_tool
    async def look(self):
        self.reward = 0.25
        return "A room."


async def run_with_remote_agent(url):
    async with serve_host(define_tool_environment(RoomTools, turns=2), agent="remote", agent_url=url) as http:
        return (await http.post("/run", json={"task_id": "t"})).json()


async def test_remote_agent_is_graded_after_model_error(kind, error):
    script = [ScriptedModel.call("look"), ScriptedModel.http(400, {"error": error})]
    async with ScriptedModel(script) as model, serve_agent(model_url=model.url) as agent:
        result = await run_with_remote_agent(get_base_url(agent))
    assert (result["reward"], result["stop_reason"]) == (0.25, kind)


async def test_remote_agent_is_graded_after_model_error_relayed_as_text(kind, error):
    def handle_request(path, body):
        if path.endswith("responses"):
            return make_json_response(
                f"Hit an exception calling an inner server: {json.dumps({'error': error}).encode()}", 500
            )
        return {"agent_session_id": body["agent_session_id"]}

    async with serve_stub(handle_request) as (url, _):
        assert (await run_with_remote_agent(url))["stop_reason"] == kind
