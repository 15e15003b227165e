"""NeMo Gym's sessions through the balancer."""

import asyncio

import httpx

from helpers.servers import create_http_client

ROW = {"initial_count": 3, "expected_count": 6, "responses_create_params": {"input": "Add 3."}}


async def test_nemo_gym_sessions_work_through_load_balancer(cluster):
    async def run_session():
        async with create_http_client(cluster.url, limits=httpx.Limits(max_keepalive_connections=0)) as http:
            await http.post("/seed_session", json=ROW)
            for _ in range(3):
                await http.post("/increment_counter", json={"count": 1})
            return (await http.post("/verify", json={**ROW, "response": {"output": []}})).json()["reward"]

    assert await asyncio.gather(*(run_session() for _ in range(4))) == [1] * 4
