import asyncio
import base64
import itertools
import json
import shlex
import sys
from contextlib import asynccontextmanager

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, serve
from helpers.servers import http_host, serve_asgi_app
from helpers.token_server import END, TokenServer
from helpers.waiting import wait_until


@gh.environment(tasks=[{"task_id": "t", "prompt": "Say a number."}])
async def numbers(episode):
    answer = (await (await episode.agent()).respond()).text
    if answer == "break":
        raise RuntimeError("the grader broke")
    return gh.Grade(reward=float(answer) if answer.isdigit() else 0, mask_sample=answer == "mask")


@pytest.fixture(params=["host", "client"])
def connect(request):
    @asynccontextmanager
    async def connect(script, plugins=(numbers,), **options):
        async with ScriptedModel(script) as connect.model:
            options = {"model": "base", "model_url": connect.model.url, **options}
            if request.param == "host":
                async with gh.Host(plugins, **options) as host:
                    yield host
            else:
                async with serve(plugins, **options) as url, gh.Client(url) as client:
                    yield client

    return connect


def reply_in_order(*replies):
    remaining = iter(replies)
    return TokenServer(lambda _: next(remaining))


async def test_group_has_rollouts_rewards_and_the_sequences_of_the_export(connect, command, tmp_path):
    async with connect(reply_in_order("1", "2", "mask", "break"), token_ids=True) as connection:
        group = await connection.run_group(task_id="t", group_size=4)
    assert (group.environment, group.task_id) == ("numbers", "t")
    assert sorted(group.rewards, key=str) == [1, 2, None, None]
    assert [rollout["rollout_index"] for rollout in group.rollouts] == [0, 1, 2, 3]
    for sequence in group.sequences:
        assert bytes(sequence["completion_ids"]).decode() == f"{group.rewards[sequence['rollout_index']]:g}{END}"
        assert sequence["group_id"] == group.id
    (tmp_path / "group.jsonl").write_text("".join(json.dumps(rollout) + "\n" for rollout in group.rollouts))
    await asyncio.to_thread(command, "export", "group.jsonl", "--format", "tokens", "-o", "tokens.jsonl")
    exported = list(map(json.loads, (tmp_path / "tokens.jsonl").read_text().splitlines()))
    assert len(exported) == 2 and exported == group.sequences == gh.training_sequences(group)


async def test_rollouts_run_at_once_and_each_group_has_its_own_model(connect):
    barrier = asyncio.Barrier(6)

    async def reply(body):
        await barrier.wait()
        return str(body["max_tokens"])

    async with connect(reply, max_tokens=5, temperature=0.5) as connection:
        adapter, base = await asyncio.gather(
            connection.run_group(group_size=3, model="adapter", sampling={"max_tokens": 7, "top_k": 2}),
            connection.run_group(group_size=3, task={"prompt": "Another."}),
        )
    assert (adapter.rewards, base.rewards) == ([7] * 3, [5] * 3)
    sent = {(body["model"], body["temperature"], body.get("top_k")) for body in connect.model.requests}
    assert sent == {("adapter", 0.5, 2), ("base", 0.5, None)}
    setup = adapter.rollouts[0]["run"]["setup"]
    assert (setup["model"], setup["sampling"]["max_output_tokens"]) == ("adapter", 7)
    with pytest.raises(ValueError, match="--token-ids"):
        _ = base.sequences


async def test_model_override_does_not_reach_a_role():
    @gh.environment(tasks=[{"prompt": "Go."}])
    async def judged(episode):
        await (await episode.agent()).respond()
        return float(await episode.model("judge").text("Grade."))

    async with ScriptedModel(lambda _: "1") as model:
        roles = {"judge": {"model": "judge", "url": model.url}}
        async with gh.Host([judged], model_url=model.url, roles=roles) as host:
            assert (await host.run_group(group_size=1, model="adapter")).rewards == [1]
    assert [body["model"] for body in model.requests] == ["adapter", "judge"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"group_size": 0}, 422, "group_size"),
        ({"group_size": 10**9}, 422, "group_size"),
        ({"task_id": "other"}, 404, "no task"),
        ({"model_url": "http://127.0.0.1:1"}, 422, "model_url"),
        ({"sampling": {"api_base": "http://127.0.0.1:1"}}, 422, "'api_base' is not a sampling parameter"),
        ({"sampling": {"extra_body": {"base_url": "http://127.0.0.1:1"}}}, 422, "'base_url' is not"),
        ({"task": {"prompt": "Go.", "responses_create_params": {"api_base": "x"}}}, 422, "'api_base' is not"),
        ({"sampling": {"temperature": -1}}, 422, "temperature"),
        ({"sampling": {"model": "other"}}, 422, "beside 'sampling'"),
    ],
)
async def test_invalid_request_is_rejected_before_any_model_call(body, status, message):
    async with ScriptedModel([]) as model, http_host(numbers, model_url=model.url) as http:
        response = await http.post("/v1/groups", json=body)
    assert (response.status_code, model.requests) == (status, [])
    assert message in response.json()["detail"]


async def test_host_without_a_model_rejects_what_it_cannot_honour():
    async with gh.Host([numbers]) as host:
        with pytest.raises(gh.HostError, match="has no model"):
            await host.run_group()
    async with gh.Host(["example_counter"], agent="reference") as host:
        assert (await host.run_group(group_size=2)).rewards == [1, 1]
        for override in ({"model": "adapter"}, {"sampling": {"temperature": 1}}):
            with pytest.raises(gh.HostError, match="does not call the host's model"):
                await host.run_group(**override)


async def test_outage_is_retried_and_never_a_zero(connect):
    outage = ScriptedModel.http(500, "out of memory")
    async with connect([outage, "3", outage, outage, outage], model_retries=0) as connection:
        recovered, failed = [await connection.run_group(group_size=1) for _ in range(2)]
    assert (recovered.rewards, recovered.rollouts[0]["run"]["lost_attempts"]) == ([3], 1)
    assert (failed.rewards, failed.rollouts[0]["run"]["episode_id"]["attempt"]) == ([None], 2)


async def test_unknown_model_raises(connect):
    not_found = ScriptedModel.http(404, {"error": {"message": "The model `typo` does not exist.", "code": 404}})
    async with connect(lambda _: not_found) as connection:
        with pytest.raises(gh.ConfigurationError, match="typo"):
            await connection.run_group(group_size=2, model="typo")


async def test_cancelling_ends_the_episodes(connect):
    open_count = 0

    @gh.environment(tasks=[{"prompt": "Go."}])
    async def endless(episode):
        nonlocal open_count
        open_count += 1
        try:
            await asyncio.Event().wait()
        finally:
            open_count -= 1

    async with connect([], [endless], max_episodes=3) as connection:
        group = asyncio.create_task(connection.run_group(group_size=5))
        await wait_until(lambda: open_count == 3)
        group.cancel()
        await wait_until(lambda: open_count == 0)
        await asyncio.wait([group])
        await asyncio.sleep(0.02)
        assert open_count == 0  # the queued rollouts do not start


async def test_secret_is_redacted_and_withholds_only_its_rollouts_ids(connect, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-9f8e7d6c5b4a39281706")
    async with connect(reply_in_order(secret, "1"), token_ids=True) as connection:
        group = await connection.run_group(group_size=2)
    assert secret not in json.dumps(group.rollouts)
    assert [sequence["reward"] for sequence in group.sequences] == [1]


async def test_secret_is_redacted_from_a_binary_attachment(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", secret := "sk-9f8e7d6c5b4a39281706")

    @gh.environment(tasks=[{"prompt": "Go."}])
    async def attaching(episode):
        await (await episode.agent()).respond()
        gh.attach("dump.bin", b"\xff" + secret.encode())
        return 1

    attaching.solution(lambda task, turn: "Done.")
    async with gh.Host([attaching], agent="reference") as host:
        (rollout,) = (await host.run_group(group_size=1)).rollouts
    assert base64.b64decode(rollout["attached_files"][0]["base64"]) == b"\xff[secret]"


PROGRAM = """
import json, os, urllib.request
history = []
for text in "ab":
    history.append({"role": "user", "content": text})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    body = json.dumps({"model": "its own", "messages": history, "temperature": 0}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    history.append(answer["choices"][0]["message"])
"""


@pytest.mark.parametrize("is_proxied", [False, True])
async def test_each_episode_has_one_affinity_key_and_each_call_its_version(is_proxied, tmp_path):
    @gh.environment(tasks=[{"prompt": "Go."}])
    async def shaped(episode):
        agent = await episode.agent()
        await agent.respond()
        if not is_proxied:
            await agent.respond("Again.")
        episode.add_reward(0.5)
        return 1

    versions, requests = itertools.count(), []
    server = TokenServer(
        lambda _: "ok", "sglang", lambda body: body.update(metadata={"weight_version": next(versions)})
    )

    async def serve_model(scope, receive, send):
        if scope["method"] == "GET":
            return await ScriptedModel.http(404)(scope, receive, send)
        body = json.loads((await receive())["body"])
        headers = dict(scope["headers"])
        requests.append((headers[b"x-session-id"], headers[b"x-smg-routing-key"], body["model"], body["temperature"]))
        return await server(body)(scope, receive, send)

    (tmp_path / "program.py").write_text(PROGRAM)
    command = shlex.join([sys.executable, "-S", str(tmp_path / "program.py")])
    agent = {"agent": "command", "agent_command": command, "model_proxy": True} if is_proxied else {}
    async with serve_asgi_app(serve_model) as url, gh.Host([shaped], model_url=url, token_ids=True, **agent) as host:
        group = await host.run_group(group_size=2, model="adapter", sampling={"temperature": 0.7})
    assert len(requests) == 4 and len(set(requests)) == 2
    assert all(request == (request[0], request[0], "adapter", 0.7) for request in requests)
    spans = [sequence["spans"] for sequence in group.sequences]
    assert [[span["reward"] for span in own] for own in spans] == [[0, 0.5]] * 2
    assert sorted(span["policy_version"] for own in spans for span in own) == list("0123")


async def test_several_workers(start_host, background):
    model = background(ScriptedModel(TokenServer(lambda _: "Done.")))
    host = start_host("--plugin", "example_counter", "--workers", 2, "--model-url", model.url, "--token-ids")
    async with gh.Client(host.url) as client:
        groups = await asyncio.gather(*(client.run_group(group_size=3) for _ in range(8)))
    assert [len(group.sequences) for group in groups] == [3] * 8
