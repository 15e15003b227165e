import asyncio
import gc
import weakref

import pytest

from gym_host import EpisodeError, Grade, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment
from helpers.session_helpers import COUNTER, make_counter_script, serve_host
from helpers.waiting import wait_until

IDS = {"episode_id": {"rollout_id": "r", "attempt": 2}, "task_id": {"taskset": "set", "task_id": "t"}}
PARAMETERS = {"input": [{"role": "user", "content": "Add 3."}], "temperature": 0.5}


def make_typed_request(task_input, **task_id):
    return {
        "episode_id": IDS["episode_id"],
        "task": {"task_id": {**IDS["task_id"], **task_id}, "task_input": task_input},
    }


@pytest.mark.parametrize("fields", [COUNTER, {"task_data": COUNTER}])
async def test_typed_request_returns_typed_response(fields):
    async with (
        ScriptedModel(make_counter_script(3)) as model,
        serve_host("example_counter", model_url=model.url) as http,
    ):
        response = (
            await http.post("/run", json=make_typed_request({**fields, "responses_create_params": PARAMETERS}))
        ).json()
    result = response.pop("result")
    assert (response, result["reward"], result["response"]["usage"]["total_tokens"]) == (IDS, 1, 30)
    assert model.requests[0]["temperature"] == 0.5


async def test_flat_row_gets_its_fields_back_with_the_result():
    row = {**COUNTER, "responses_create_params": PARAMETERS, "_ng_task_index": 4, "agent_ref": {"name": "a"}}
    stale = {"reward": 1, "_ng_failure_class": "environment_server_failed"}
    async with (
        ScriptedModel(make_counter_script(1)) as model,
        serve_host("example_counter", model_url=model.url) as http,
    ):
        response = (await http.post("/ng-rollout/4-0/run", json={**row, **stale})).json()
    assert response.items() >= {**COUNTER, "_ng_task_index": 4, "agent_ref": {"name": "a"}, "reward": 0}.items()
    assert "_ng_failure_class" not in response


@pytest.mark.parametrize(
    ("labels", "episode"),
    [
        ({"_ng_rollout_id": "x", "_ng_task_index": 1, "_ng_attempt_index": 2}, "x/2"),
        ({"_ng_task_index": 0, "_ng_rollout_index": 3}, "0-3/0"),
    ],
)
async def test_failure_is_reported_in_flat_and_typed_responses(labels, episode):
    async def run(self, request, cleanup):
        raise EpisodeError(f"{request.episode_id.rollout_id}/{request.episode_id.attempt}" + request.task.prompt)

    async with serve_host(define_environment(run), agent="reference") as http:
        assert (await http.post("/run", json={**labels, "prompt": "", "reward": 1})).json() == {
            **labels,
            "prompt": "",
            "_ng_failure_class": "environment_server_failed",
            "_ng_failure_terminal": False,
            "_ng_failure_message": episode,
            "_ng_failure_stage": "seed",
        }
        failure = {"failure_reason": "r/2" + "x" * 1997, "terminal": False, "stage": "seed"}
        assert (await http.post("/run", json=make_typed_request({"prompt": "x" * 3000}))).json() == {
            **IDS,
            "failure": failure,
        }


async def test_run_selects_environment_or_returns_422():
    async with serve_host("example_counter", "example_weather", agent="reference") as http:
        own = await http.post("/run", json=make_typed_request(None, taskset="example_counter:val", task_id="double"))
        assert own.json()["result"]["reward"] == 1
        assert (await http.post("/run", json={"task_id": "paris", "task_source": "example_weather"})).json()["reward"]
        for body in (
            make_typed_request(COUNTER),
            COUNTER,
            make_typed_request({}, taskset="example_counter"),
            {"task": {"task_input": {}}},
        ):
            assert (await http.post("/run", json=body)).status_code == 422
        assert "requestBody" in (await http.get("/v1/openapi.json")).json()["paths"]["/run"]["post"]


async def test_run_without_agent_is_terminal_failure():
    async with serve_host("example_counter") as http:
        failure = (await http.post("/run", json=make_typed_request(COUNTER))).json()["failure"]
    assert (failure["stage"], failure["terminal"]) == ("admission", True) and "--model" in failure["failure_reason"]


async def test_full_host_is_retryable_failure_and_disconnect_frees_slot():
    events = []

    async def run(self, request, cleanup):
        cleanup.register_cleanup("it", lambda: events.append("released"))
        events.append("started")
        await asyncio.Event().wait()

    async with serve_host(define_environment(run), agent="reference", max_episodes=1, max_queued=0) as http:
        first = asyncio.ensure_future(http.post("/run", json={}))
        await wait_until(lambda: events)
        failure = (await http.post("/run", json=make_typed_request({}))).json()["failure"]
        first.cancel()
        assert (failure["stage"], failure["terminal"]) == ("admission", False)
        await wait_until(lambda: events == ["started", "released"])


async def test_episodes_state_is_freed_without_the_garbage_collector():
    live_objects = weakref.WeakSet()

    class Counter:
        @episode_tool
        async def increment_counter(self, count: int) -> str:
            return "Added."

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, counter := Counter(), cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        live_objects.update((counter, agent, request._services))
        await agent.respond()
        return Grade(reward=len(served.calls))

    async with (
        ScriptedModel(make_counter_script(3)) as model,
        serve_host(define_environment(run), model_url=model.url) as http,
    ):
        gc.disable()
        try:
            assert (await http.post("/run", json={"task_id": "t"})).json()["reward"] == 1
            await wait_until(lambda: not live_objects)
        finally:
            gc.enable()
