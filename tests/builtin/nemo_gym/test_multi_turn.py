"""A task that needs a second turn is the operator's error, since `/verify` carries only one."""

import pytest

import gym_host as gh
from gym_host.testing import check_plugin, check_resources_session_contract
from helpers.session_helpers import EPISODE, create_cookieless_client, get_base_url, get_cookie_header, serve_host

RETRY_PLUGIN = """
import gym_host as gh

@gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
async def retry(episode):
    agent = await episode.agent()
    turn = await agent.respond()
    try:
        if turn.text != "Right":
            turn = await agent.respond("Try again.")
    except Exception:
        pass
    return turn.text == "Right"
"""


@pytest.fixture
def retry_plugin(tmp_path):
    """An environment that requests a second turn only after a wrong answer, and swallows errors."""
    (path := tmp_path / "retry.py").write_text(RETRY_PLUGIN)
    return str(path)


def build_seed(name="s", taskset="retry", task_id="t"):
    return {"resources_session_id": name, "episode_id": EPISODE, "task_id": {"taskset": taskset, "task_id": task_id}}


async def play_session(http, seed, text, **response_fields):
    headers = get_cookie_header(await http.post("/seed_session", json=seed))
    response = {"output": [{"role": "assistant", "content": text}], **response_fields}
    return await http.post("/verify", json={"response": response}, headers=headers)


def assert_rejected(response):
    body = response.json()
    assert (response.status_code, body["failure_kind"], body["cause"]) == (422, "needs_more_turns", "operator")
    assert all(hint in body["detail"] for hint in ("/run", "/v1/episodes", "--first-turn-only"))
    assert "reward" not in body and "set-cookie" not in response.headers


async def test_second_turn_rejects_verify_and_later_seeds_of_that_environment(retry_plugin):
    async with serve_host(retry_plugin, "example_counter") as http:
        assert (await play_session(http, build_seed("right"), "Right")).json()["reward"] == 1
        assert_rejected(await play_session(http, build_seed("wrong"), "Wrong"))
        assert_rejected(await http.post("/seed_session", json=build_seed("later")))
        assert_rejected(await http.post("/seed_session", json={"task_source": "retry", "task_id": "t"}))
        assert (await play_session(http, build_seed("other", "example_counter", "add-3"), "")).json()["reward"] == 0
        async with gh.Client(get_base_url(http)) as client:
            episode = await client.open_episode(environment="retry")
            await episode.turn("Wrong")
            assert (await episode.turn("Right")).result.reward == 1


async def test_truncated_response_is_graded(retry_plugin):
    truncated = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    async with serve_host(retry_plugin) as http:
        result = (await play_session(http, build_seed(), "Ri", **truncated)).json()
        assert (result["reward"], result["stop_reason"]) == (0, "max_output_tokens")
        assert (await play_session(http, build_seed("later"), "Right")).json()["reward"] == 1


class SilentUser(gh.ScriptedUser):
    async def reply(self, turn):
        return None


@pytest.mark.parametrize(
    ("create_user", "max_turns", "rejected_at"),
    [
        (lambda: gh.ScriptedUser(["More."]), 2, "/seed_session"),
        (lambda: gh.ScriptedUser(text for text in ["More."]), 2, "/verify"),
        (lambda: gh.ScriptedUser(["More."]), 1, None),
        (lambda: gh.ScriptedUser([]), 5, None),
        (lambda: SilentUser(["More."]), 5, None),
    ],
)
async def test_converse_is_rejected_as_soon_as_a_second_turn_is_certain(create_user, max_turns, rejected_at):
    @gh.environment(tasks=[{"task_id": "t", "prompt": "Go."}])
    async def chat(episode):
        return len(await gh.converse(await episode.agent(), create_user(), max_turns=max_turns))

    seed = build_seed(taskset="chat")
    async with serve_host(chat) as http:
        if rejected_at == "/seed_session":
            assert_rejected(await http.post("/seed_session", json=seed))
        elif rejected_at == "/verify":
            assert_rejected(await play_session(http, seed, "Hi."))
        else:
            assert (await play_session(http, seed, "Hi.")).json()["reward"] == 1


async def test_declared_turns_reject_only_that_task():
    single = {"task_id": "single", "prompt": "Go.", "expected_answer": "Hi."}
    tasks = [single, {**single, "task_id": "double", "user_turns": ["More."]}]
    async with serve_host("probe", tasks=tasks) as http:
        assert_rejected(await http.post("/seed_session", json={"task_id": "double"}))
        assert (await play_session(http, {"task_id": "single"}, "Hi.")).json()["reward"] == 1
    async with serve_host("probe", tasks=tasks, first_turn_only=True) as http:
        assert (await play_session(http, {"task_id": "double"}, "Hi.")).json()["stop_reason"] == "stopped"


def test_evaluation_through_a_resources_server_stops_without_a_score(gym_serve, gym_model, retry_plugin):
    settings = {"resources_url": gym_serve([retry_plugin])}
    model = gym_model(lambda body: "Wrong")
    with pytest.raises(gh.ConfigurationError, match="--first-turn-only"):
        gh.evaluate(["single_agent_turn"], settings=settings, tasks=[{"prompt": "Go."}], model_url=model.url)


def test_check_and_session_contract_accept_a_multi_turn_environment(retry_plugin, caplog):
    check_resources_session_contract([retry_plugin])
    assert "--first-turn-only" in caplog.text
    check_plugin([retry_plugin])


@pytest.mark.slow
async def test_every_worker_rejects_later_seeds(start_host, retry_plugin):
    async with create_cookieless_client(start_host("--plugin", retry_plugin, "--workers", 2).url) as http:
        assert_rejected(await play_session(http, build_seed(), "Wrong"))
        for index in range(8):  # the ids hash to both workers
            assert_rejected(await http.post("/seed_session", json=build_seed(f"later-{index}")))
