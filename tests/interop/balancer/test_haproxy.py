"""Two replicas of two workers, each on a loopback address of its own, behind HAProxy with `deploy/haproxy.cfg`."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from gym_host import Client
from helpers.mcp_client import MODES, connect
from helpers.servers import create_http_client, open_episode, submit_turn
from helpers.waiting import wait_until

COUNT_TO_500_TASK = {"prompt": "Count to 500.", "initial_count": 0, "expected_count": 500}
INCREMENT_ARGUMENTS = {"count": 1}


async def get_metric_totals(cluster, name):
    """Return the sum of the samples of metric `name` for each replica."""
    pages = [(await cluster.http.get(f"{replica.url}/metrics")).text for replica in cluster.replicas]
    return [
        sum(
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == name
        )
        for page in pages
    ]


async def test_500_calls_on_new_connections_reach_the_same_episode(cluster):
    http = cluster.http
    state, headers = await open_episode(http, task=COUNT_TO_500_TASK)
    assert state["tool_accesses"][0]["base_url"] == cluster.url
    counts = []
    for _ in range(25):
        calls = (http.post("/increment_counter", json=INCREMENT_ARGUMENTS, headers=headers) for _ in range(20))
        counts += [response.json() for response in await asyncio.gather(*calls)]
    assert sorted(counts) == list(range(1, 501))
    assert (await http.post("/get_counter_value", headers=headers)).json() == 500
    result = (await submit_turn(http, state))["result"]
    assert (result["reward"], len(result["tool_calls"])) == (1, 501)
    assert sorted(await get_metric_totals(cluster, "gym_host_tool_calls_total")) == [0, 501]
    assert max(await get_metric_totals(cluster, "gym_host_forwarded_total")) >= 250


async def test_the_episodes_api_and_mcp_work_through_the_balancer(cluster):
    async def run_with_client():
        async with Client(cluster.url) as client:
            episode = await client.open_episode(task_id="add-3")
            for _ in range(3):
                await episode.call("increment_counter", INCREMENT_ARGUMENTS)
            return (await episode.turn("Done.")).result.reward

    async def run_with_mcp(mode):
        state, _ = await open_episode(cluster.http, task_id="add-3")
        connection = state["tool_accesses"][1]["connection"]
        async with connect(connection["url"], connection["headers"], mode) as session:
            for _ in range(3):
                await session.call_tool("increment_counter", INCREMENT_ARGUMENTS)
        return (await submit_turn(cluster.http, state))["result"]["reward"]

    episodes = [episode for _ in range(4) for episode in (run_with_client(), *map(run_with_mcp, MODES))]
    assert set(await asyncio.gather(*episodes)) == {1}


async def test_draining_replica_finishes_episodes_forwarded_by_other_replica(cluster):
    http, (draining, remaining) = cluster.http, cluster.replicas
    async with create_http_client(draining.url) as direct:
        state, headers = await open_episode(direct, task_id="add-3")
    draining.process.terminate()
    await wait_until(lambda: "Waiting up to" in draining.output)
    for _ in range(3):
        assert (await http.post("/increment_counter", json=INCREMENT_ARGUMENTS, headers=headers)).status_code == 200
        await asyncio.sleep(0.7)  # spans HAProxy's 1 s health check, which marks the replica down
    for _ in range(4):
        await open_episode(http)
    assert (await submit_turn(http, state))["result"]["reward"] == 1
    assert await asyncio.to_thread(draining.process.wait, 30) == 0
    assert (await http.post("/increment_counter", json=INCREMENT_ARGUMENTS, headers=headers)).status_code == 502
    assert "Traceback" not in draining.output + remaining.output
