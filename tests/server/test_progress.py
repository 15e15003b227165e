"""`GET /v1/episodes/{id}/progress`."""

import asyncio

import pytest

from gym_host import EpisodeError, ToolResult, episode_tool
from helpers.environments import define_tool_environment
from helpers.servers import http_host, open_episode, submit_turn


class Tools:
    def __init__(self):
        self.started, self.release = asyncio.Event(), asyncio.Event()

    @episode_tool
    async def slow(self) -> str:
        """Wait for the test."""
        self.started.set()
        await self.release.wait()
        return "Late."

    @episode_tool
    async def submit(self) -> ToolResult:
        """End the turn."""
        return ToolResult("Taken.", ends="turn")

    @episode_tool
    async def large(self) -> str:
        """More than is ever encoded in one piece."""
        return "x" * 2_000_000

    @episode_tool
    async def crash(self) -> str:
        """Fail the episode."""
        raise EpisodeError("the database is down", kind="database_outage")


async def get_progress(http, state, **query):
    response = await http.get(f"/v1/episodes/{state['id']}/progress", params=query)
    assert response.status_code == 200, response.text
    return response.json()


async def test_progress_reports_calls_and_turns_without_blocking():
    tools = Tools()
    async with http_host(define_tool_environment(lambda: tools, turns=2)) as http:
        state, token = await open_episode(http)
        first = await get_progress(http, state)
        assert (first["transcript"]["response"]["output"], first["tools"]) == (state["input"], state["tools"])
        short = {"id": state["id"], "status": "waiting", "revision": first["revision"]}
        assert await get_progress(http, state, known=first["revision"]) == short

        call = asyncio.create_task(http.post("/slow", headers=token))
        await tools.started.wait()
        assert (await get_progress(http, state, known=first["revision"]))["status"] == "working"
        tools.release.set()
        await call
        await http.post("/submit", headers=token)
        ended = await get_progress(http, state, known=first["revision"])
        assert (ended["status"], ended["tool_ended"]) == ("waiting", "turn")
        assert [call["output"] for call in ended["transcript"]["tool_calls"]] == ["Late.", "Taken."]

        await submit_turn(http, state)
        second = await get_progress(http, state, known=ended["revision"])
        assert second["tool_ended"] is None and [turn["tool_calls"] for turn in second["transcript"]["turns"]] == [2]
        assert second["transcript"]["response"]["output"][-1]["content"] == "Turn 2."
        assert await submit_turn(http, state) == await get_progress(http, state, known=second["revision"])


@pytest.mark.parametrize(("first", "length"), [("submit", 6), ("large", 2_000_000)])
async def test_progress_of_failed_episode_is_its_state_plus_transcript(first, length):
    async with http_host(define_tool_environment(Tools, turns=2)) as http:
        state, token = await open_episode(http)
        await http.post(f"/{first}", headers=token)
        await submit_turn(http, state)
        await http.post("/crash", headers=token)
        final = (await http.get(f"/v1/episodes/{state['id']}")).json()
        failed = await get_progress(http, state)
    calls = failed.pop("transcript")["tool_calls"]
    assert failed == final and set(final) == {"id", "status", "failure"}
    assert [(call["name"], call["status"]) for call in calls] == [(first, "ran"), ("crash", "raised")]
    assert len(calls[0]["output"]) == length
