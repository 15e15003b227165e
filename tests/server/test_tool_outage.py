"""A tool's connection error fails the episode over every protocol."""

import pytest

from gym_host import episode_tool
from helpers.environments import define_tool_environment
from helpers.servers import http_host, open_episode, submit_turn
from helpers.session_helpers import get_cookie_header

TOOL_NAMES = ["search", "search_in_thread"]


class Tools:
    @episode_tool
    async def search(self) -> None:
        """Its back end is down."""
        raise ExceptionGroup("search failed", [ConnectionResetError()])

    @episode_tool
    def search_in_thread(self) -> None:
        """Its back end is down."""
        raise BrokenPipeError


@pytest.mark.parametrize("name", TOOL_NAMES)
async def test_verify_reports_a_retryable_failure(name):
    async with http_host(define_tool_environment(Tools)) as http:
        row = {"responses_create_params": {"input": "Go."}}
        headers = get_cookie_header(await http.post("/seed_session", json=row))
        assert (await http.post(f"/{name}", json={}, headers=headers)).status_code == 500
        response = await http.post("/verify", json={**row, "response": {"output": []}}, headers=headers)
    assert (response.status_code, response.json()["failure_kind"]) == (503, "tool_unreachable")


@pytest.mark.parametrize("name", TOOL_NAMES)
async def test_call_over_mcp_is_an_outage(name):
    async with http_host(define_tool_environment(Tools)) as http:
        state, headers = await open_episode(http)
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": {}}}
        await http.post("/mcp", json=request, headers={**headers, "Accept": "application/json, text/event-stream"})
        failure = (await submit_turn(http, state))["failure"]
    assert (failure["failure_kind"], failure["cause"], failure["terminal"]) == ("tool_unreachable", "outage", False)
