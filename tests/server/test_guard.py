"""The `Origin` and `Host` checks, and the API key."""

import logging

import pytest

from gym_host import ConfigurationError
from gym_host.server.options import ServerOptions, get_api_key
from helpers.servers import http_host, open_episode, submit_turn


@pytest.mark.parametrize("origin", ["https://page.example", "null", "http://127.0.0.1:1"])
async def test_foreign_origin_is_rejected_for_every_protocol(origin):
    async with http_host("example_counter") as http:
        _, token = await open_episode(http)
        for path, headers in [("/v1/episodes", {}), ("/run", {}), ("/get_counter_value", token), ("/mcp", token)]:
            assert (await http.post(path, headers={**headers, "Origin": origin})).status_code == 403
        assert (await http.post("/v1/episodes", headers={"Origin": str(http.base_url)})).status_code == 201


async def test_host_without_api_key_rejects_unknown_host_header():
    async with http_host("example_counter", advertise_host="gym.test", public_url="https://proxy.test") as http:
        for name, status in [
            ("localhost:1", 200),
            ("[::1]:1", 200),
            ("gym.test:1", 200),
            ("PROXY.test", 200),
            ("rebound.example", 421),
            ("localhost.example", 421),
            ("[", 421),
        ]:
            assert (await http.get("/v1/tasks", headers={"Host": name})).status_code == status, name


async def test_api_key_is_required_except_for_tools_and_health(monkeypatch, caplog):
    monkeypatch.setenv("GYM_HOST_API_KEY", "the-key")
    caplog.set_level(logging.DEBUG, "gym_host")
    caplog.set_level(logging.DEBUG, "uvicorn")
    async with http_host("example_counter") as http:
        for method, path in [("POST", "/v1/episodes"), ("POST", "/run"), ("GET", "/v1/tasks"), ("GET", "/metrics")]:
            for headers in ({}, {"Authorization": "Bearer another"}):
                assert (await http.request(method, path, headers=headers)).status_code == 401
        for path in ("/health", "/healthz", "/livez", "/readyz"):
            assert (await http.get(path)).status_code == 200
        http.headers["Authorization"] = "Bearer the-key"
        state, token = await open_episode(http)
        assert (await http.post("/get_counter_value")).status_code == 401
        assert (await http.post("/get_counter_value", headers=token)).json() == 3
        result = (await submit_turn(http, state))["result"]
    for secret in ("the-key", state["id"], token["Authorization"][7:]):
        assert secret not in caplog.text + str(result)


def test_non_loopback_address_requires_api_key_or_no_auth(monkeypatch):
    with pytest.raises(ConfigurationError, match="set GYM_HOST_API_KEY, or give --no-auth"):
        get_api_key(ServerOptions(host="0.0.0.0"))
    assert get_api_key(ServerOptions(host="0.0.0.0", no_auth=True)) is None
    monkeypatch.setenv("GYM_HOST_API_KEY", "k\n")
    assert get_api_key(ServerOptions(host="0.0.0.0")) == "k"
