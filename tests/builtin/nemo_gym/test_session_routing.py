"""Requests of a session that reach the wrong worker."""

from helpers.session_helpers import get_cookie_header

SEED = {
    "resources_session_id": "s",
    "episode_id": {"rollout_id": "r", "attempt": 0},
    "task_id": {"taskset": "test", "task_id": "t"},
}
CLOSE = {key: SEED[key] for key in ("resources_session_id", "episode_id")}
VERIFY = {"response": {"output": []}}


async def seed_on_worker(worker, body):
    """The headers of a new session. Cookies travel only where a test sends them."""
    response = await worker.http.post("/seed_session", json=body)
    worker.http.cookies.clear()
    return get_cookie_header(response)


async def test_cookie_routes_to_session_from_any_worker(pair):
    cookie = await seed_on_worker(pair[0], SEED)
    assert [(await worker.http.post("/ng-rollout/r/add", headers=cookie)).json() for worker in pair] == [1, 2]
    for worker in pair:
        assert (await worker.http.post("/v1/episodes", headers=cookie)).status_code == 404
        other_seed = {**SEED, "resources_session_id": "another"}
        assert (await worker.http.post("/seed_session", json=other_seed, headers=cookie)).status_code == 409
    for worker in pair:
        assert (await worker.http.post("/verify", json=VERIFY, headers=cookie)).json()["reward"] == 2
    for worker in pair:
        assert (await worker.http.post("/close_session", json=CLOSE, headers=cookie)).status_code == 200


async def test_session_id_hashes_to_one_worker_and_ids_spread_over_all(fleet):
    workers = await fleet.start_replica("a", 3)
    for number in range(9):
        session = {"resources_session_id": f"sesión-{number}"}
        assert len({(await seed_on_worker(worker, SEED | session))["Cookie"] for worker in workers}) == 1
    episode_counts = [len(worker.runtime.pool.episodes) for worker in workers]
    assert sum(episode_counts) == 9 and all(episode_counts)

    for number in range(9):
        session = {"resources_session_id": f"sesión-{number}"}
        assert (await workers[0].http.post("/close_session", json=CLOSE | session)).status_code == 200
        assert (await workers[1].http.post("/seed_session", json=SEED | session)).status_code == 409
    assert sum(len(worker.runtime.pool.episodes) for worker in workers) == 0
    for body in (b"{", b"[1]", b"[" * 100_000, b'{"resources_session_id": {}}', b"\xff"):
        assert (await workers[0].http.post("/seed_session", content=body)).status_code == 422


async def test_replaced_or_unreachable_owner_returns_error_status(fleet, pair):
    owner, other = pair
    cookie_header = await seed_on_worker(owner, {"task_id": "t"})

    async def get_statuses():
        return [
            (await other.http.post(path, json=VERIFY, headers=cookie_header)).status_code
            for path in ("/add", "/verify")
        ]

    assert (await other.http.post("/add", headers=cookie_header)).json() == 1  # so that a connection is kept
    await owner.stack.aclose()
    replacement = await fleet.start(owner.address)
    assert await get_statuses() == [410, 503]
    await replacement.stack.aclose()
    owner.address.own.close()
    assert await get_statuses() == [502, 502]
    assert (other.get_forwarded_count("owner_gone"), other.get_forwarded_count("no_answer")) == (2, 2)
