"""Shared helpers for the playground's browser tests."""

import asyncio
import threading

import httpx
from playwright.sync_api import expect

from gym_host import EpisodeError, ToolResult, episode_tool

PHONE_VIEWPORT = {"width": 390, "height": 844}


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_first_task(page, url):
    page.goto(f"{url}/ui")
    page.locator("button.task").first.click()
    expect_status(page, "your turn")


def expect_status(page, text):
    expect(page.locator("#status")).to_have_text(text)


def submit_answer(page, text):
    page.get_by_label("Your answer").fill(text)
    click_button(page, "Send")


def open_tool_form(page, tool):
    """Expand the entry for `tool` and return its form."""
    entry = page.locator(".tool", has=page.get_by_text(tool, exact=True))
    if entry.get_attribute("open") is None:
        entry.locator("summary").first.click()
    return page.get_by_role("form", name=tool)


def call_tool(page, tool, **fields):
    form = open_tool_form(page, tool)
    for name, text in fields.items():
        form.get_by_label(name).fill(text)
    click_button(form, "Call")


def copy_mcp_settings(page, name):
    if not page.get_by_label("Format").is_visible():
        page.get_by_text("MCP settings").click()
    page.get_by_label("Format").select_option(name)
    expect(page.get_by_role("group", name="MCP settings")).to_contain_text("Bearer")
    page.locator("button.copy").click()
    expect(page.locator("button.copy")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def call_over_mcp(server, name, **arguments):
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    headers = {**server["headers"], "Accept": "application/json, text/event-stream"}
    httpx.post(server["url"], json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()


def count_open_episodes(url):
    lines = httpx.get(f"{url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("gym_host_episodes_open"))


def assert_no_horizontal_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


class RecordingTools:
    """`note` records its argument in `notes`, then blocks until the `gate` event is set."""

    def __init__(self):
        self.notes = []
        self.gate = threading.Event()
        self.gate.set()

    @episode_tool
    async def note(self, text: str) -> str:
        """Write it down."""
        self.notes.append(text)
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        return f"Noted {text}."

    @episode_tool
    async def submit(self) -> ToolResult:
        """Hand it in."""
        return ToolResult("Taken.", ends="episode")

    @episode_tool
    async def hand_over(self) -> ToolResult:
        """End the turn."""
        return ToolResult("Over.", ends="turn")

    @episode_tool
    async def crash(self) -> str:
        """Fail the episode."""
        raise EpisodeError("the database is down", kind="database_outage")
