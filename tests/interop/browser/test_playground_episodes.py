"""The playground's forks, time limits and coding tasks."""

import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

from gym_host import environment
from helpers.playground import RecordingTools, call_tool, click_button, expect_status, open_first_task, submit_answer


def test_fork_continues_from_the_current_step_and_leaves_the_original_open(page, host, check_layouts):
    open_first_task(page, host("example_counter"))
    call_tool(page, "increment_counter", count="1")
    expect(page.locator(".call .output")).to_have_text(["4"])
    click_button(page, "Fork")
    expect(page.locator("#subtitle")).to_contain_text("a fork of")
    call_tool(page, "increment_counter", count="2")
    expect(page.locator(".call .output")).to_have_text(["4", "6"])
    check_layouts("playground-fork")
    submit_answer(page, "Done.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".call .output")).to_have_text(["4", "6"])
    page.get_by_role("link", name="the original").click()
    expect(page.locator(".call .output")).to_have_text(["4"])
    submit_answer(page, "Done.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 0")


def test_refused_fork_shows_the_reason(page, host):
    @environment(tasks=[{"prompt": "Go."}], restorable=False)
    async def live(episode):
        return bool(await (await episode.agent()).respond())

    open_first_task(page, host(live))
    click_button(page, "Fork")
    expect(page.locator("#problem")).to_contain_text("cannot be restored")
    expect_status(page, "your turn")


def test_time_limit_counts_down_and_is_explained(page, host, check_layouts):
    @environment(tasks=[{"prompt": "Go."}])
    async def timed(episode):
        agent = await episode.agent(tools=[RecordingTools().note])
        await agent.respond(timeout=600)
        await agent.respond("Hurry.", timeout=1)
        return 0

    open_first_task(page, host(timed))
    expect(page.get_by_role("timer")).to_have_text(re.compile(r"^9:\d\d left$"))
    check_layouts("playground-countdown")
    submit_answer(page, "Thinking.")
    expect(page.get_by_label("Outcome")).to_contain_text("The turn passed its time limit")
    expect(page.get_by_role("timer")).to_have_count(0)


def test_harbor_task_is_solved_with_edit_file(page, host, tmp_path, check_layouts):
    page.goto(f"{host('harbor', settings={'cache_dir': tmp_path})}/ui")
    page.get_by_role("button", name="fix-total").click()
    call_tool(page, "edit_file", path="/app/total.sh", old_text="total - ", new_text="total + 0*")
    call_tool(page, "edit_file", path="/app/total.sh", old_text="0*", new_text="")
    call_tool(page, "edit_file", path="/app/total.sh", old_text="total=1", new_text="total=0")
    submit_answer(page, "Fixed.")
    expect(page.get_by_label("Outcome")).to_contain_text("The tests passed.", timeout=60_000)
    check_layouts("playground-harbor")


def test_picker_follows_the_episode_and_a_connection_error_clears(page, start_host):
    flags = ("--plugin", "example_counter", "--plugin", "example_weather")
    open_first_task(page, (first := start_host(*flags)).url)
    call_tool(page, "increment_counter", count="1")
    page.get_by_label("Environment").select_option("example_weather")
    page.get_by_role("button", name="warmer").click()
    click_button(page, "Keep it open")
    expect(page.locator("#subtitle")).to_have_text("example_weather")
    page.go_back()
    expect(page.get_by_label("Environment")).to_have_value("example_counter")
    expect(page.locator('button.task[aria-current="true"]')).to_contain_text("add-3")
    first.process.kill()
    first.process.wait()
    page.get_by_label("Search tasks").fill("double")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    start_host(*flags, "--port", urlsplit(first.url).port)
    expect(page.locator("button.task")).to_have_count(1)
    expect(page.get_by_text("does not answer")).to_have_count(0)
