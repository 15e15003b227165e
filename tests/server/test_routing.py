"""Requests that reach the wrong worker."""

import asyncio

import httpx
import pytest

from gym_host.episodes.credentials import TOKEN_PREFIX, Credentials
from gym_host.server.listener import bind_socket, serve_app
from helpers.mcp_client import MODES, connect, dump_wire_format
from helpers.servers import create_http_client, open_episode, submit_turn
from helpers.waiting import wait_until
from helpers.worker_fleet import SECRET, Tools


def get_comparable_parts(response):
    return (
        response.status_code,
        response.content,
        {key: value for key, value in response.headers.items() if key != "date"},
    )


async def iter_chunks(*chunks):
    for chunk in chunks:
        yield chunk


async def test_forwarded_response_equals_owners_response(pair):
    owner, other = pair
    state, headers = await open_episode(owner.http)
    large_body = b'{"text": "%b"}' % (b"x" * 200_000)
    handle = f"/v1/episodes/{state['id']}"
    requests = [
        (200, "POST", "/echo", headers, lambda: '{"text": "żółw"}'.encode()),
        (200, "POST", "/ng-rollout/a%20b/echo?x=1", headers, lambda: large_body),
        (200, "POST", "/echo", headers, lambda: iter_chunks(large_body[:5], large_body[5:])),
        (200, "POST", "/decline", headers, bytes),
        (422, "POST", "/echo", headers, lambda: b'{"text": "\\ud83d"}'),
        (404, "POST", "/a%0D%0Ab", headers, bytes),
        (404, "POST", "/run", headers, bytes),
        (405, "GET", "/echo", headers, bytes),
        (405, "HEAD", "/echo", headers, bytes),
        (413, "POST", "/echo", headers, lambda: large_body * 2),
        (413, "POST", "/echo", headers, lambda: iter_chunks(large_body, large_body)),
        (200, "GET", handle, {}, bytes),
        (422, "POST", f"{handle}/turns", {}, lambda: b"{"),
    ]
    for status, method, path, request_headers, body in requests:
        direct, forwarded = [
            await worker.http.request(method, path, headers=request_headers, content=body()) for worker in pair
        ]
        assert (forwarded.status_code, get_comparable_parts(forwarded)) == (status, get_comparable_parts(direct)), (
            method,
            path,
        )
    assert other.get_forwarded_count("answered") == len(requests)

    headers_with_key = {**headers, "Idempotency-Key": "k"}
    assert [(await worker.http.post("/add", headers=headers_with_key)).json() for worker in (other, owner, other)] == [
        1,
        1,
        1,
    ]
    async with connect(f"{other.http.base_url}/mcp", headers, MODES[-1]) as client:
        assert dump_wire_format(await client.call_tool("add", {}))["content"][0]["text"] == "2"
    assert (await submit_turn(other.http, state))["result"]["reward"] == 2
    assert [(await worker.http.post("/add", headers=headers)).status_code for worker in pair] == [410, 410]


async def test_idempotency_keys_hash_consistently_across_all_workers(fleet):
    workers = await fleet.start_replica("a", 3)
    for index in range(9):
        key = {"Idempotency-Key": f"key-{index}"}
        opened = await asyncio.gather(*(worker.http.post("/v1/episodes", headers=key) for worker in workers))
        assert len({response.json()["id"] for response in opened}) == 1
    episode_counts = [len(worker.runtime.pool.episodes) for worker in workers]
    assert sum(episode_counts) == 9 and all(episode_counts)


async def test_episodes_of_one_connection_are_balanced_and_tool_accesses_name_the_owner(fleet):
    workers = await fleet.start_replica("a", 2)
    async with create_http_client(workers[0].address.url) as http:
        states = [(await open_episode(http))[0] for _ in range(4)]
    given = sorted(httpx.URL(state["tool_accesses"][0]["base_url"]).port for state in states)
    assert given == sorted(workers[0].address.ports * 2)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"advertise_host": "pod-7.example"}, "http://pod-7.example:{port}"),
        ({"public_url": "https://gym.example/hosts"}, "https://gym.example/hosts"),
    ],
)
async def test_tool_accesses_follow_the_advertised_or_public_address(fleet, options, given):
    [worker] = await fleet.start_replica("a", 1, **options)
    direct, mcp = (await open_episode(worker.http))[0]["tool_accesses"]
    given = given.format(port=worker.address.port)
    assert (direct["base_url"], mcp["connection"]["url"]) == (given, f"{given}/mcp")


async def test_disconnect_does_not_cancel_forwarded_call(pair, monkeypatch):
    owner, other = pair
    monkeypatch.setattr(Tools, "gate", asyncio.Event())
    state, headers = await open_episode(owner.http)
    headers_with_key = {**headers, "Idempotency-Key": "k"}
    call = asyncio.create_task(other.http.post("/slow_add", headers=headers_with_key))
    await wait_until(lambda: any(runner.busy for runner in owner.runtime.pool.runners.values()))
    call.cancel()
    await asyncio.wait([call])
    Tools.gate.set()
    assert (await other.http.post("/slow_add", headers=headers_with_key)).json() == 1
    assert len((await submit_turn(other.http, state))["result"]["tool_calls"]) == 1


async def test_replaced_owner_returns_410_and_unreachable_owner_502(fleet, pair):
    owner, other = pair
    state, headers = await open_episode(owner.http)

    async def get_statuses():
        responses = [
            await other.http.post("/add", headers=headers),
            await other.http.post("/mcp", headers=headers),
            await other.http.post(f"/v1/episodes/{state['id']}/turns"),
        ]
        return [response.status_code for response in responses]

    assert (await other.http.post("/add", headers=headers)).json() == 1  # so that a connection is kept
    await owner.stack.aclose()
    replacement = await fleet.start(owner.address)
    assert await get_statuses() == [410] * 3
    await replacement.stack.aclose()
    owner.address.own.close()
    assert await get_statuses() == [502] * 3
    assert (other.get_forwarded_count("owner_gone"), other.get_forwarded_count("no_answer")) == (3, 3)


async def test_forwarding_requires_signed_owner_and_discards_unmarked_response(fleet):
    [worker] = await fleet.start_replica("a", 1)
    received_paths = []

    async def unrelated_app(scope, receive, send):
        received_paths.append(scope["path"])
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"not a tool's output"})

    listener = fleet.enter_context(bind_socket("127.0.0.1", 0))
    owner = f"b.0.c@127.0.0.1:{listener.getsockname()[1]}"
    async with serve_app(unrelated_app, [listener]):
        for secret, status, paths in (("another secret", 401, []), (SECRET, 410, ["/add"])):
            token = Credentials(secret, TOKEN_PREFIX).issue("episode", owner)
            response = await worker.http.post("/add", headers={"Authorization": f"Bearer {token}"})
            assert (response.status_code, received_paths) == (status, paths)


async def test_api_key_is_checked_before_and_after_forwarding(fleet, monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "key")
    owner, other = await fleet.start_replica("a", 2)
    key = {"Authorization": "Bearer key"}
    path = f"/v1/episodes/{(await owner.http.post('/v1/episodes', headers=key)).json()['id']}"
    assert (await other.http.get(path, headers=key)).status_code == 200
    assert (await other.http.get(path)).status_code == 401
    assert (await owner.http.get(path, headers={"X-Gym-Host-Forwarded-To": "any"})).status_code == 401
