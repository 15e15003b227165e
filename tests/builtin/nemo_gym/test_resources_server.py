import asyncio

import pytest

from gym_host import EpisodeError, Grade, episode_tool
from gym_host.testing import ScriptedModel
from helpers.environments import define_environment, define_tool_environment
from helpers.fake_clock import LIMIT
from helpers.session_helpers import COUNTER, EPISODE, get_cookie_header, serve_host
from helpers.waiting import wait_until

VERIFY_REQUEST = {
    "responses_create_params": {"input": "Go."},
    "response": {"output": [{"role": "assistant", "content": "Hi."}]},
}


def build_seed(name="s", data=COUNTER, taskset="set", **overrides):
    task_id = {"taskset": taskset, "task_id": "t"}
    return {"resources_session_id": name, "episode_id": EPISODE, "task_id": task_id, "task_data": data, **overrides}


def build_close(name="s"):
    return {"resources_session_id": name, "episode_id": EPISODE}


async def seed_session(http, body=None):
    return get_cookie_header(await http.post("/seed_session", json=body or build_seed()))


@pytest.mark.parametrize("prefix", ["", "/ng-rollout/r-a1"])
@pytest.mark.parametrize(("count", "reward"), [(3, 1), (2, 0)])
async def test_typed_session_is_graded_on_its_own_state(prefix, count, reward):
    async with serve_host("example_counter") as http:
        session_header = get_cookie_header(await http.post(f"{prefix}/seed_session", json=build_seed()))
        other = await seed_session(http, build_seed("other"))
        await http.post("/increment_counter", json={"count": 50}, headers=other)
        assert (
            await http.post(f"{prefix}/increment_counter", json={"count": count}, headers=session_header)
        ).json() == 3 + count
        body = {**VERIFY_REQUEST, "expected_count": 5, "reward": 9, "note": "kept"}
        result = (await http.post(f"{prefix}/verify", json=body, headers=session_header)).json()
        assert result.items() >= {**body, "reward": reward, "stop_reason": "completed"}.items()
        assert [call["name"] for call in result["tool_calls"]] == ["increment_counter"]
        closed = await http.post(f"{prefix}/close_session", json=build_close(), headers=session_header)
        assert closed.json() == {"resources_session_id": "s"}
        assert "Max-Age=0" in closed.headers["set-cookie"]
        assert (await http.post("/get_counter_value", headers=session_header)).status_code == 410
        assert (await http.get("/reverify_mode")).json() == "unsupported"


async def test_flat_seed_needs_no_close():
    async with serve_host("example_counter", max_episodes=1, queue_timeout=0) as http:
        for row in ({**COUNTER, "prompt": "Add 3."}, {"task_id": "add-3"}):
            response = await http.post("/seed_session", json=row)
            assert response.json() == {}
            await http.post("/increment_counter", json={"count": 3}, headers=get_cookie_header(response))
            assert (await http.post("/verify", json=VERIFY_REQUEST, headers=get_cookie_header(response))).json()[
                "reward"
            ] == 1


async def test_seed_selects_environment_and_hosted_task():
    async with serve_host("example_counter", "example_weather") as http:
        assert (await http.post("/seed_session", json=build_seed())).status_code == 422
        session_header = await seed_session(
            http, build_seed(data={}, task_id={"taskset": "example_counter:val", "task_id": "double"})
        )
        assert (await http.post("/get_counter_value", headers=session_header)).json() == 21


async def test_mcp_metadata_addresses_seeded_episode():
    async with serve_host("example_counter") as http:
        response = await http.post("/seed_session", json=build_seed())
        tools = response.json()["resources_tools"]
        params = {"name": "increment_counter", "arguments": {"count": 3}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers = {**tools["headers"], "Accept": "application/json, text/event-stream"}
        assert (await http.post(tools["url_path"], json=call, headers=headers)).status_code == 200
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=get_cookie_header(response))).json()[
            "reward"
        ] == 1


async def test_concurrent_retries_share_one_episode_and_result():
    runs = []

    async def run(self, request, cleanup):
        runs.append(request.episode_id.rollout_id)
        await asyncio.sleep(0.02)
        turn = await (await self.seed_agent(request, None, cleanup)).respond()
        await asyncio.sleep(0.02)
        return Grade(reward=len(turn.text))

    async with serve_host(define_environment(run)) as http:
        (cookie_header,) = {
            cookie_header["Cookie"] for cookie_header in await asyncio.gather(*(seed_session(http) for _ in range(4)))
        }
        verify = lambda body: http.post("/verify", json=body, headers={"Cookie": cookie_header})  # noqa: E731
        responses = await asyncio.gather(*(verify(VERIFY_REQUEST) for _ in range(4)))
        responses.append(await verify({"response": {"output": []}}))
        assert [response.json()["reward"] for response in responses] == [3] * 5
        assert (await http.post("/seed_session", json=build_seed(data={"other": 1}))).status_code == 409
        mismatched_close = {**build_close(), "episode_id": {"rollout_id": "another"}}
        assert (await http.post("/close_session", json=mismatched_close)).status_code == 409
    assert runs == ["r"]


async def test_verify_runs_no_calls_and_adds_prompt_to_history():
    async def run(self, request, cleanup):
        agent = await self.seed_agent(request, None, cleanup)
        turn = await agent.respond()
        return Grade(reward=0, history=[item.get("role") for item in agent.history], output_count=len(turn.output))

    async with serve_host("example_counter", define_environment(run)) as http:
        cookie_header = await seed_session(http, build_seed(taskset="example_counter"))
        claimed = {"response": {"output": [ScriptedModel.call("increment_counter", {"count": 3})]}}
        result = (await http.post("/verify", json=claimed, headers=cookie_header)).json()
        assert (result["reward"], result["tool_calls"]) == (0, [])
        result = (
            await http.post(
                "/verify", json=VERIFY_REQUEST, headers=await seed_session(http, build_seed("2", taskset="test"))
            )
        ).json()
        assert (result["history"], result["output_count"]) == (["user", "assistant"], 1)


async def test_first_turn_only_stops_the_agent_with_one_warning(caplog):
    class Tools:
        @episode_tool
        async def nothing(self) -> str:
            """Do nothing."""

    async with serve_host(define_tool_environment(Tools, turns=3), first_turn_only=True) as http:
        for name in "ab":
            result = (
                await http.post("/verify", json=VERIFY_REQUEST, headers=await seed_session(http, build_seed(name)))
            ).json()
            assert (result["stopped"], result["stop_reason"]) == ([False, True, True], "stopped")
    assert caplog.text.count("requested another turn") == 1


@pytest.mark.parametrize("body", [build_seed(), {**COUNTER, "prompt": "Add 3."}], ids=["typed", "flat"])
async def test_model_cannot_gain_reward_by_calling_host_routes(body):
    solved_row = {"initial_count": 6, "expected_count": 6}
    async with serve_host("example_counter") as http:
        cookie_header = await seed_session(http, body)

        async def post(name, arguments):
            response = await http.post(f"/{name}", json=arguments, headers=cookie_header)
            assert "set-cookie" not in response.headers
            return response.status_code

        for _ in ("before the model's verify", "after it"):
            assert (
                await post("seed_session", solved_row)
                == await post("seed_session", build_seed("new", solved_row))
                == 409
            )
            assert await post("close_session", build_close("new")) == 409
            assert await post("close_session", {}) == await post("verify", {}) == 422
            for name in ("run", "v1/episodes", "aggregate_metrics", "mcp", "verify/"):
                assert await post(name, solved_row) in (404, 410)
            assert await post("verify", {**VERIFY_REQUEST, **solved_row}) == 200
        assert await post("increment_counter", {"count": 3}) == 410
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).json()["reward"] == 0


async def test_cookie_from_before_restart_is_rejected():
    async with serve_host("example_counter") as http:
        cookie_header = await seed_session(http)
    async with serve_host("example_counter") as http:
        assert (await http.post("/verify", json=VERIFY_REQUEST)).status_code == 401
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).status_code == 503
        for body in (build_seed(), COUNTER):
            assert (await http.post("/seed_session", json=body, headers=cookie_header)).status_code == 409
        assert (await http.post("/close_session", json=build_close(), headers=cookie_header)).status_code == 200


@pytest.mark.parametrize("verified", [False, True])
async def test_failed_close_can_be_retried(verified):
    released = []

    def flaky():
        released.append("flaky")
        if released.count("flaky") < 3:
            raise OSError("the database is busy")

    async def run(self, request, cleanup):
        cleanup.register_cleanup("steady", lambda: released.append("steady"))
        cleanup.register_cleanup("database", flaky)
        await (await self.seed_agent(request, None, cleanup)).respond()
        return Grade(reward=1)

    async with serve_host(define_environment(run)) as http:
        cookie_header = await seed_session(http)
        if verified:
            assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).json()["reward"] == 1
        for _ in range(1 if verified else 2):
            failed = await http.post("/close_session", json=build_close(), headers=cookie_header)
            assert failed.status_code == 500 and "the database is busy" in failed.text
            assert "set-cookie" not in failed.headers
        assert (await http.post("/seed_session", json=build_seed())).status_code == 409
        for _ in range(2):
            assert (await http.post("/close_session", json=build_close(), headers=cookie_header)).status_code == 200
    assert released == ["flaky", "steady", "flaky", "flaky"]


async def test_close_interrupts_slow_seed():
    events = []

    async def run(self, request, cleanup):
        cleanup.register_cleanup("it", lambda: events.append("released"))
        events.append("started")
        await asyncio.Event().wait()

    async with serve_host(define_environment(run)) as http:
        seeding = asyncio.ensure_future(http.post("/seed_session", json=build_seed()))
        await wait_until(lambda: events)
        assert (await http.post("/close_session", json=build_close())).status_code == 200
        assert ((await seeding).status_code, events) == (409, ["started", "released"])


@pytest.mark.parametrize(("terminal", "status"), [(True, 422), (False, 503)])
async def test_episode_failure_returns_error_status_without_reward(terminal, status):
    seeds = []

    async def run(self, request, cleanup):
        seeds.append(1)
        if len(seeds) > 1:
            await (await self.seed_agent(request, None, cleanup)).respond()
        raise EpisodeError("the judge is down", kind="judge", terminal=terminal)

    async with serve_host(define_environment(run)) as http:
        assert (await http.post("/seed_session", json=build_seed())).status_code == status
        response = await http.post("/verify", json=VERIFY_REQUEST, headers=await seed_session(http))
        assert response.status_code == status
        assert response.json() == {"detail": "The episode failed: the judge is down", "failure_kind": "judge"}


async def test_idle_session_expires_and_is_evicted(clock):
    async with serve_host("example_counter", idle_timeout=LIMIT, ended_bytes=0) as http:
        cookie_header = await seed_session(http)
        clock.advance(LIMIT)
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).status_code == 503
        await http.post("/close_session", json=build_close("newer"))
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).status_code == 410


async def test_invalid_request_names_field_and_leaves_session_usable():
    async with serve_host("example_counter") as http:
        for body, field in (
            (build_seed(data={}), "initial_count"),
            (build_seed(""), "resources_session_id"),
            ([], "object"),
        ):
            response = await http.post("/seed_session", json=body)
            assert response.status_code == 422 and field in response.text
        cookie_header = await seed_session(http)
        response = await http.post("/verify", json={"response": {"output": [7]}}, headers=cookie_header)
        assert response.status_code == 422 and "response.output: item 0" in response.text
        await http.post("/increment_counter", json={"count": 3}, headers=cookie_header)
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).json()["reward"] == 1


async def test_cookie_without_api_key_authorizes_only_tools(monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "k")
    async with serve_host("example_counter") as http:
        assert (await http.post("/seed_session", json=build_seed())).status_code == 401
        cookie_header = get_cookie_header(
            await http.post("/seed_session", json=build_seed(), headers={"Authorization": "Bearer k"})
        )
        assert (await http.post("/get_counter_value", headers=cookie_header)).json() == 3
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=cookie_header)).status_code == 401


@pytest.mark.parametrize(
    ("early_answer", "reward", "masked"), [("lost shipped pending", 1, True), ("No idea.", 0, False)]
)
async def test_early_verify_masks_positive_reward_and_keeps_zero(early_answer, reward, masked):
    def build_verify_request(text):
        return {"response": {"output": [{"role": "assistant", "content": text}]}}

    async with serve_host("probe") as http:
        session_header = await seed_session(http, {"task_id": "refund-1"})
        await http.post("/get_order", json={"id": 7}, headers=session_header)
        first, repeat, real = [
            (await http.post("/verify", json=build_verify_request(text), headers=session_header)).json()
            for text in (early_answer, early_answer, "Shrug.")
        ]
    assert first == repeat and not first["mask_sample"]
    assert (real["reward"], real["mask_sample"], real["stop_reason"]) == (reward, masked, "verified_early")


async def test_deeply_nested_arguments_do_not_break_verify():
    async with serve_host("example_counter") as http:
        session_header = await seed_session(http)
        nested_body = '{"count": 3, "x": ' + "[" * 198 + "]" * 198 + "}"
        assert (await http.post("/increment_counter", content=nested_body, headers=session_header)).status_code == 200
        assert (await http.post("/verify", json=VERIFY_REQUEST, headers=session_header)).json()["reward"] == 1
