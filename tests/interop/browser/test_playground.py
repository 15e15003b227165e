"""The playground at `/ui`: tasks, forms and MCP settings."""

import json
import tomllib
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gym_host import Grade, ToolResult, TypedToolset, episode_tool
from helpers.environments import define_environment, define_tool_environment
from helpers.image_plugin import RED_PIXEL, ImageEnvironment
from helpers.playground import (
    PHONE_VIEWPORT,
    RecordingTools,
    assert_no_horizontal_overflow,
    call_over_mcp,
    call_tool,
    click_button,
    copy_mcp_settings,
    expect_status,
    open_first_task,
    open_tool_form,
    submit_answer,
)

CODEX_SETTINGS_PATH = Path(__file__).parents[3] / "examples/codex/server.toml"
TRIP_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "description": "Where to go."},
        "nights": {"type": "integer", "minimum": 1},
        "class": {"enum": ["economy", "business"], "default": "economy"},
        "insured": {"type": "boolean"},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/Guest"}},
        "budget": {"anyOf": [{"type": "number"}, {"type": "string"}, {"type": "null"}]},
        "notes": {"type": "object"},
    },
    "required": ["city", "nights"],
    "$defs": {"Guest": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}},
}


def test_tool_image_is_rendered_instead_of_base64(page, host):
    open_first_task(page, host(ImageEnvironment))
    click_button(page, "Call")
    transcript = page.get_by_label("Transcript")
    expect(transcript.locator("img")).to_have_count(1)
    submit_answer(page, "Done.")
    expect_status(page, "finished")
    expect(transcript.locator("img")).to_have_count(1)
    expect(transcript).not_to_contain_text(RED_PIXEL)


def test_a_task_is_played_to_its_reward(page, host, save_screenshot):
    page.goto(f"{host('example_weather', 'example_counter')}/ui/")
    expect(page.locator("button.task")).to_have_count(5)
    save_screenshot("welcome")
    page.get_by_role("button", name="warmer").click()
    expect(page.get_by_label("Transcript")).to_contain_text("Which is warmer right now")
    for number, city in enumerate(["Cairo", "São Paulo"], start=1):
        page.get_by_label("city").fill(city)
        click_button(page, "Call")
        expect(page.locator(".call .output")).to_have_count(number)
    page.get_by_text("MCP settings").click()
    save_screenshot("playground")
    page.reload()
    expect(page.locator(".call")).to_have_count(2)
    submit_answer(page, "Cairo is warmer.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".call")).to_have_count(2)
    save_screenshot("reward")
    page.get_by_label("Environment").select_option("example_counter")
    page.get_by_role("button", name="add-3").click()
    expect(page.locator("#title")).to_have_text("add-3")
    submit_answer(page, "No.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 0")


def test_schema_form_validates_and_sends_typed_arguments(page, host, save_screenshot):
    expected = {
        "city": "Oslo",
        "nights": 12345678901234567891,
        "class": "business",
        "insured": False,
        "guests": [{"name": "A"}],
        "budget": 0.5,
        "notes": {"a": [1]},
    }
    task = {
        "prompt": "Book a trip.",
        "tools": [{"name": "book", "description": "Book a trip.", "parameters": TRIP_SCHEMA}],
        "tool_responses": [{"name": "book", "output": "Booked."}],
        "expected_calls": [{"name": "book", "arguments": expected}],
        "user_turns": ["Are you sure?"],
    }
    open_first_task(page, host("probe", tasks=[task]))
    form = page.get_by_role("form", name="book")
    click_button(page, "Call")
    expect(form.get_by_role("alert")).to_have_text(["city is required.", "nights is required."])
    expect(form.get_by_label("city")).to_be_focused()
    call_tool(page, "book", city="Oslo", nights="two")
    expect(form.get_by_role("alert")).to_contain_text("nights must be a number")
    call_tool(page, "book", nights="0")
    expect(page.locator(".call")).to_contain_text(["rejected"])
    for name in ("city", "nights"):
        form.get_by_label(name).fill(str(expected[name]))
    form.get_by_label("class").select_option("business")
    form.get_by_label("insured").select_option("false")
    click_button(page, "Add to guests")
    form.get_by_label("name").fill("A")
    form.get_by_label("Type of budget").select_option("number")
    form.get_by_label("Value of budget").fill(".5")
    form.get_by_label("notes").fill('{"a": [1]}')
    page.reload()
    click_button(page, "Call")
    expect(page.locator(".call").last).to_contain_text("Booked.")
    save_screenshot("form")
    form.get_by_label("Raw JSON").check()
    assert json.loads(form.get_by_label("Arguments as JSON").input_value()) == expected
    submit_answer(page, "Done.")
    expect(page.locator(".message.user").last).to_contain_text("Are you sure?")
    submit_answer(page, "Yes.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")


def test_enter_adds_a_line_and_an_empty_required_string_is_sent(page, host):
    tools = RecordingTools()
    open_first_task(page, host(define_tool_environment(lambda: tools)))
    field = open_tool_form(page, "note").get_by_label("text")
    field.press("Control+Enter")
    expect(page.locator(".call")).to_have_count(1)
    field.press_sequentially("Cairo\nOslo\nLima")
    assert field.evaluate("field => field.scrollHeight <= field.clientHeight")
    field.press("Control+Enter")
    expect(page.locator(".call")).to_have_count(2)
    assert tools.notes == ["", "Cairo\nOslo\nLima"]


@pytest.mark.parametrize("size", [{"width": 1280, "height": 600}, PHONE_VIEWPORT], ids=["wide", "phone"])
def test_validation_and_tool_errors_are_scrolled_into_view(page, host, save_screenshot, size):
    names = [f"field_{number}" for number in range(30)]
    schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}, "required": names[:1]}
    page.set_viewport_size(size)
    open_first_task(
        page, host("probe", tasks=[{"prompt": "Fill it in. " * 200, "tools": [{"name": "fill", "parameters": schema}]}])
    )
    click_button(page, "Call")
    expect(page.get_by_text("field_0 is required.")).to_be_in_viewport(ratio=1)
    save_screenshot(f"playground-error-{size['width']}")
    page.get_by_label("Raw JSON").check()
    click_button(page, "Call")
    expect(page.locator(".call.failed .output")).to_be_in_viewport(ratio=0.9)


def test_copied_mcp_settings_connect_and_match_codex_example(page, host):
    open_first_task(page, host("example_counter"))
    server = json.loads(copy_mcp_settings(page, "JSON (mcpServers)"))["mcpServers"]["gym"]
    codex_settings = tomllib.loads(copy_mcp_settings(page, "TOML (Codex)"))["mcp_servers"]["gym"]
    example_settings = tomllib.loads(CODEX_SETTINGS_PATH.read_text())["mcp_servers"]["gym"]
    assert codex_settings == {**example_settings, "url": server["url"], "http_headers": server["headers"]}
    assert codex_settings["default_tools_approval_mode"] == "approve"
    call_over_mcp(server, "increment_counter", count=3)
    submit_answer(page, "Done.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".call")).to_contain_text("increment_counter")


def test_banner_url_opens_playground(page, start_host):
    [url] = (word for word in start_host("--plugin", "example_counter").output.split() if word.endswith("/ui"))
    page.goto(url)
    expect(page.locator("button.task")).to_have_count(4)


def test_markup_is_rendered_as_text(page, host, markup):
    schema = {"type": "object", "properties": {markup: {"enum": [markup], "description": markup}}}
    task = {
        "task_id": markup,
        "prompt": markup,
        "tools": [{"name": "show", "description": markup, "parameters": schema}],
        "tool_responses": [{"name": "show", "output": markup}],
    }
    open_first_task(page, host("probe", tasks=[task]))
    click_button(page, "Call")
    expect(page.locator(".call .output")).to_have_text(markup)
    submit_answer(page, markup)
    expect(page.get_by_label("Outcome")).to_contain_text("masked")
    expect(page.locator(".message .text")).to_have_text([markup, markup])
    expect(page.locator("#bold, main img")).to_have_count(0)


def test_ending_tool_shows_reward_and_grading_error_shows_failure(page, host):
    class Tools:
        @episode_tool
        async def submit(self) -> ToolResult:
            """Hand it in."""
            return ToolResult("Taken.", ends="episode")

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(Tools()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return Grade(reward=1 / len(served.calls))

    open_first_task(page, host(define_environment(run)))
    click_button(page, "Call")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    click_button(page, "Start again")
    expect(page.locator("#status")).to_have_text("your turn")
    click_button(page, "Send and stop")
    expect(page.get_by_label("Outcome")).to_contain_text("ZeroDivisionError")


def test_task_picker_supports_pagination_search_and_custom_rows(page, host, save_screenshot):
    tasks = [{"task_id": f"t{n}", "prompt": "Go.", "initial_count": n, "expected_count": n} for n in range(5000)]
    tasks[4321]["prompt"] = "Find the Needle in here."
    page.goto(f"{host('example_counter', tasks=tasks)}/ui")
    click_button(page, "Next page")
    expect(page.locator("#task-pager")).to_contain_text("100 of 5,000")
    search = page.get_by_label("Search tasks")
    search.fill("needle")
    expect(page.locator("button.task")).to_have_text(["t4321Find the Needle in here."])
    search.fill("t49")
    expect(page.locator("#task-pager")).to_contain_text("50 of 111")
    search.fill("nowhere")
    expect(page.locator("#tasks")).to_have_text("No task has these words.")
    search.fill("t499")
    search.press("Enter")
    expect(page.locator("#title")).to_have_text("t499")
    page.reload()
    expect(page.locator("button.task")).to_have_count(11)
    page.get_by_text("A task of your own").click()
    for row, selector, expected_text in [
        ("{", "#own-problem", "not valid JSON"),
        ('{"prompt": "Mine."}', "#own-problem", "initial_count"),
        (json.dumps({**tasks[0], "prompt": "Mine."}), "#transcript", "Mine."),
    ]:
        page.get_by_label("The task as JSON").fill(row)
        click_button(page, "Open this task")
        expect(page.locator(selector)).to_contain_text(expected_text)


def test_phone_viewport_switches_between_tasks_and_episode(page, host, save_screenshot):
    page.set_viewport_size(PHONE_VIEWPORT)
    page.emulate_media(color_scheme="dark")
    page.goto(f"{host('example_counter')}/ui")
    expect(page.locator("button.task").first).to_be_in_viewport()
    save_screenshot("playground-welcome-phone")
    assert_no_horizontal_overflow(page)
    page.locator("button.task").first.click()
    expect(page.get_by_label("Transcript")).to_be_in_viewport()
    call_tool(page, "increment_counter", count="3")
    expect(page.locator(".call .output")).to_be_in_viewport()
    save_screenshot("playground-phone")
    assert_no_horizontal_overflow(page)
    page.locator("#to-tasks").click()
    expect(page.get_by_label("Search tasks")).to_be_in_viewport()
    page.get_by_text("Back to the episode").click()
    submit_answer(page, "Done.")
    expect(page.get_by_label("Outcome")).to_be_in_viewport()


def test_tool_list_updates_each_turn(page, host):
    def early(text: str) -> str:
        """Is there from the start."""
        return text

    def late() -> str:
        """Appears in the second turn."""
        return "late ran"

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, [early, late], cleanup)
        agent = await self.seed_agent(request, served, cleanup)
        for hidden in (["late"], [], ["early", "late"]):
            served.hide(hidden)
            await agent.respond("Go.")
        return Grade(reward=1)

    open_first_task(page, host(define_environment(run)))
    expect(page.locator(".tool .name")).to_have_text(["early"])
    open_tool_form(page, "early").get_by_label("text").fill("a draft")
    submit_answer(page, "First.")
    expect(page.locator(".tool .name")).to_have_text(["early", "late"])
    expect(open_tool_form(page, "early").get_by_label("text")).to_have_value("a draft")
    page.reload()
    expect(page.locator(".tool .name")).to_have_text(["early", "late"])
    call_tool(page, "late")
    expect(page.locator(".call")).to_contain_text("late ran")
    submit_answer(page, "Second.")
    expect(page.locator("#tools")).to_contain_text("no tools")
