"""Forks and checkpoints over HTTP, across workers and replicas."""

import gym_host as gh
from helpers.worker_fleet import fleet, pair  # noqa: F401


async def test_fork_has_its_own_token_and_checkpoint_opens_on_another_worker(pair):  # noqa: F811
    first, second = (gh.Client(str(worker.http.base_url)) for worker in pair)
    async with first, second:
        episode = await first.open_episode()
        await episode.call("add")
        fork = await episode.fork()
        copy = await second.open_episode(checkpoint=await fork.checkpoint())

        assert len({twin.tool_accesses[0].headers["Authorization"] for twin in (episode, fork, copy)}) == 3
        assert [(await twin.call("add")).output for twin in (fork, fork, copy, episode)] == [2, 3, 2, 2]


async def test_fork_is_forwarded_to_its_owner_and_is_idempotent(pair):  # noqa: F811
    owner, other = pair
    path = f"/v1/episodes/{(await owner.http.post('/v1/episodes')).json()['id']}/fork"

    replies = [await other.http.post(path, headers={"Idempotency-Key": key}) for key in ("a", "a", "b")]

    assert [reply.status_code for reply in replies] == [201] * 3
    assert replies[0].json()["id"] == replies[1].json()["id"] != replies[2].json()["id"]


async def test_agent_token_opens_no_checkpoint_route(fleet):  # noqa: F811
    (worker,) = await fleet.start_replica("a", 1)
    opened = (await worker.http.post("/v1/episodes")).json()
    path, headers = f"/v1/episodes/{opened['id']}", opened["tool_accesses"][0]["headers"]
    checkpoint = (await worker.http.get(f"{path}/checkpoint")).json()
    token_path = f"/v1/episodes/{headers['Authorization'].removeprefix('Bearer ')}"

    replies = [
        await worker.http.post(f"{path}/fork", headers=headers),
        await worker.http.get(f"{path}/checkpoint", headers=headers),
        await worker.http.post("/v1/episodes", json={"checkpoint": checkpoint}, headers=headers),
        await worker.http.post(f"{token_path}/fork"),
        await worker.http.get(f"{token_path}/checkpoint"),
    ]

    assert [reply.status_code for reply in replies] == [404] * 5 and len(worker.runtime.pool.episodes) == 1
