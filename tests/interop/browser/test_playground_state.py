"""The playground displays the host's episode state, and restores the episode from its URL."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from gym_host import environment
from helpers.environments import define_tool_environment
from helpers.playground import (
    RecordingTools,
    call_over_mcp,
    call_tool,
    click_button,
    copy_mcp_settings,
    expect_status,
    open_first_task,
    open_tool_form,
    submit_answer,
)


def copy_server_settings(page):
    return json.loads(copy_mcp_settings(page, "JSON (mcpServers)"))["mcpServers"]["gym"]


@pytest.mark.parametrize("secret", ["", "the-same-secret-after-the-restart"])
def test_host_restart_is_reported_and_drafts_are_preserved(page, start_host, save_screenshot, secret):
    first = start_host("--plugin", "example_counter", env={"GYM_HOST_SECRET": secret})
    open_first_task(page, first.url)
    call_tool(page, "increment_counter", count="3")
    expect(page.locator(".call .output")).to_have_text("6")
    page.get_by_label("Your answer").fill("It is 6.")
    first.process.kill()
    first.process.wait()
    expect_status(page, "no connection")
    click_button(page, "Call")
    expect(page.get_by_label("Under way")).to_contain_text("queued")
    save_screenshot("playground-no-connection")
    start_host("--plugin", "example_counter", "--port", urlsplit(first.url).port, env={"GYM_HOST_SECRET": secret})
    for _ in range(2):
        expect_status(page, "lost")
        expect(page.locator("#notice")).to_contain_text("The host no longer has this episode")
        expect(page.locator(".call .output")).to_have_text("6")
        expect(page.get_by_label("Under way")).to_contain_text("not sent")
        expect(page.get_by_role("button", name="Call", exact=True)).to_be_disabled()
        save_screenshot("playground-lost")
        page.reload()
    click_button(page, "Start again")
    expect_status(page, "your turn")
    expect(page.get_by_label("Your answer")).to_have_value("It is 6.")
    click_button(page, "Call")
    click_button(page, "Send")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")


def test_unsent_answer_of_lost_episode_becomes_next_draft(page, start_host):
    first = start_host("--plugin", "example_counter")
    open_first_task(page, first.url)
    first.process.kill()
    first.process.wait()
    submit_answer(page, "A long answer.")
    start_host("--plugin", "example_counter", "--port", urlsplit(first.url).port)
    expect_status(page, "lost")
    click_button(page, "Start again")
    expect_status(page, "your turn")
    expect(page.get_by_label("Your answer")).to_have_value("A long answer.")


def test_idle_tab_does_not_overwrite_draft(page, host):
    open_first_task(page, host("example_counter"))
    idle_tab = page.context.new_page()
    idle_tab.goto(page.url)
    expect_status(idle_tab, "your turn")
    server = copy_server_settings(page)
    page.get_by_label("Your answer").fill("A draft.")
    episode_url = page.url
    page.goto(episode_url.replace("/ui", "/docs"))
    call_over_mcp(server, "increment_counter", count=3)
    expect(idle_tab.locator(".call .output")).to_have_text("6")
    page.goto(episode_url)
    expect(page.get_by_label("Your answer")).to_have_value("A draft.")


def test_agent_instructions_are_displayed(page, host):
    @environment(tasks=[{"prompt": "Go."}])
    async def with_instructions(episode):
        agent = await episode.agent(instructions="Answer in French.")
        await agent.respond()
        return 1

    open_first_task(page, host(with_instructions))
    expect(page.locator(".message .text")).to_have_text(["Answer in French.", "Go."])
    submit_answer(page, "Oui.")
    expect_status(page, "finished")
    expect(page.locator(".message .text")).to_have_text(["Answer in French.", "Go.", "Oui."])


def test_tool_failure_ends_episode_and_call_remains_in_transcript(page, host, save_screenshot):
    open_first_task(page, host(define_tool_environment(RecordingTools)))
    call_tool(page, "note", text="first")
    call_tool(page, "crash")
    for _ in range(2):
        expect_status(page, "failed")
        expect(page.get_by_label("Outcome")).to_contain_text("the database is down")
        expect(page.locator(".call")).to_contain_text(["Noted first.", "crash"])
        expect(page.get_by_label("Your answer")).to_be_hidden()
        save_screenshot("playground-failed")
        page.reload()


def test_mcp_calls_appear_live_and_ending_call_shows_reward(page, host):
    open_first_task(page, host(define_tool_environment(RecordingTools, turns=2)))
    server = copy_server_settings(page)
    call_over_mcp(server, "note", text="by the agent")
    expect(page.locator(".call .output")).to_have_text("Noted by the agent.")
    call_over_mcp(server, "hand_over")
    expect(page.locator(".message.user").last).to_contain_text("Turn 2.")
    call_tool(page, "note", text="by hand")
    expect(page.locator(".call")).to_have_count(3)
    call_over_mcp(server, "submit")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".call .output")).to_have_text(["Noted by the agent.", "Over.", "Noted by hand.", "Taken."])


def test_idle_timeout_is_shown_in_outcome(page, host):
    page.goto(f"{host('example_counter', idle_timeout=1)}/ui")
    page.locator("button.task").first.click()
    expect(page.get_by_label("Outcome")).to_contain_text("idle_timeout")


def test_episode_url_opens_episode_only_in_same_browser(page, browser, host, save_screenshot):
    with page.expect_response("**/v1/episodes") as opened:
        open_first_task(page, host("example_counter"))
    handle, episode_url = opened.value.json()["id"], page.url
    assert "task=add-3" in episode_url and not any(part in episode_url for part in handle.split("."))
    other_tab = page.context.new_page()
    other_tab.goto(episode_url)
    call_tool(other_tab, "increment_counter", count="3")
    expect(page.locator(".call .output")).to_have_text("6")
    assert "ghe_" not in page.evaluate("JSON.stringify(localStorage)")

    with browser.new_context() as other_context:
        other_page = other_context.new_page()
        other_page.goto(episode_url)
        expect(other_page.get_by_text("This browser does not have that episode.")).to_be_visible()
        click_button(other_page, "Play add-3")
        expect_status(other_page, "your turn")
        expect(other_page.locator(".call")).to_have_count(0)

    submit_answer(page, "Done.")
    expect(other_tab.get_by_label("Outcome")).to_contain_text("Reward 1")
    page.get_by_role("button", name="double").click()
    expect(page.locator("#title")).to_have_text("double")
    page.go_back()
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")


def test_reload_preserves_drafts_and_result_expired_on_host(page, host):
    open_first_task(page, host(define_tool_environment(RecordingTools), ended_seconds=2))
    open_tool_form(page, "note").get_by_label("text").fill("half a thought")
    open_tool_form(page, "submit").get_by_label("Raw JSON").check()
    page.get_by_role("form", name="submit").get_by_label("Arguments as JSON").fill('{"a": ')
    page.get_by_label("Your answer").fill("Not yet\nsure.")
    page.get_by_text("A task of your own").click()
    page.get_by_label("The task as JSON").fill('{"prompt"')
    page.reload()
    expect(page.get_by_role("form", name="submit").get_by_label("Arguments as JSON")).to_have_value('{"a": ')
    expect(open_tool_form(page, "note").get_by_label("text")).to_have_value("half a thought")
    expect(page.get_by_label("Your answer")).to_have_value("Not yet\nsure.")
    expect(page.get_by_label("The task as JSON")).to_have_value('{"prompt"')
    with page.expect_response("**/turns") as turn_response:
        click_button(page, "Send")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    while page.request.get(turn_response.value.url.removesuffix("/turns")).status != 410:
        page.wait_for_timeout(200)
    page.reload()
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".message.assistant")).to_contain_text("Not yet")
    expect(page.get_by_label("Your episodes")).to_contain_text("reward 1")


def test_transcript_over_storage_quota_is_fetched_from_host(page, host):
    task = {
        "prompt": "Read.",
        "tools": [{"name": "read"}],
        "tool_responses": [{"name": "read", "output": "word " * 1_200_000}],
    }
    open_first_task(page, host("probe", tasks=[task]))
    click_button(page, "Call")
    submit_answer(page, "Done.")
    for _ in range(2):
        expect(page.locator("#notice")).to_contain_text("too large for the browser")
        expect(page.locator(".call .output")).to_contain_text("word word")
        expect(page.get_by_label("Outcome")).to_be_visible()
        page.reload()


def test_playground_works_with_multiple_workers_and_api_key(page, start_host, save_screenshot):
    url = start_host("--plugin", "example_counter", "--workers", 2, env={"GYM_HOST_API_KEY": "the-right-key"}).url
    page.goto(f"{url}/ui")
    page.get_by_label("API key").fill("wrong")
    click_button(page, "Continue")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    save_screenshot("key")
    page.get_by_label("API key").fill("the-right-key")
    click_button(page, "Continue")
    page.get_by_label("Search tasks").fill("add")
    page.get_by_label("Search tasks").press("Enter")
    for _ in range(4):  # each episode opens on an arbitrary worker
        expect_status(page, "your turn")
        call_tool(page, "increment_counter", count="1")
        expect(page.locator(".call .output")).to_have_text("4")
        call_over_mcp(copy_server_settings(page), "increment_counter", count=2)
        expect(page.locator(".call .output")).to_have_text(["4", "6"])
        page.reload()
        submit_answer(page, "Done.")
        expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
        click_button(page, "Start again")
    persisted = page.evaluate("JSON.stringify(localStorage) + document.cookie + location.href")
    assert "ghh_" in persisted and "the-right-key" not in persisted and "ghe_" not in persisted
