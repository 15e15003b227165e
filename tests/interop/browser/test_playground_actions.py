"""The playground executes each user action exactly once."""

import pytest
from playwright.sync_api import expect

from helpers.environments import define_tool_environment
from helpers.playground import (
    RecordingTools,
    call_tool,
    click_button,
    count_open_episodes,
    expect_status,
    open_first_task,
    open_tool_form,
    submit_answer,
)


@pytest.fixture
def notebook(page, host):
    """An open episode of three turns."""
    tools = RecordingTools()
    open_first_task(page, host(define_tool_environment(lambda: tools, turns=3), max_calls=4))
    yield tools
    tools.gate.set()


def test_double_click_and_key_repeat_send_one_action(page, notebook):
    open_tool_form(page, "note").get_by_label("text").fill("once")
    page.get_by_role("button", name="Call", exact=True).dblclick(delay=150)
    expect(page.locator(".call")).to_have_count(1)
    page.get_by_label("Your answer").fill("First.")
    page.get_by_role("button", name="Send", exact=True).dblclick(delay=150)
    expect(page.locator(".message.user").last).to_contain_text("Turn 2.")
    page.get_by_label("Your answer").fill("Second.")
    for _ in range(2):
        page.get_by_label("Your answer").press("Control+Enter")
        expect(page.locator(".message.user").last).to_contain_text("Turn 3.")
    open_tool_form(page, "note").get_by_label("text").fill("held")
    page.keyboard.down("Control")
    for _ in range(5):
        page.keyboard.down("Enter")
    expect(page.locator(".call").last).to_contain_text("held")
    expect_status(page, "your turn")
    assert notebook.notes == ["once", "held"]


@pytest.mark.parametrize("path", ["**/note", "**/turns"])
def test_request_with_lost_response_is_retried_idempotently(page, notebook, path):
    keys = []

    def drop_first_response(route):
        keys.append(route.request.headers["idempotency-key"])
        response = route.fetch()
        route.abort() if len(keys) == 1 else route.fulfill(response=response)

    page.route(path, drop_first_response)
    call_tool(page, "note", text="once")
    submit_answer(page, "First.")
    expect(page.locator(".message .text")).to_have_text(["Go.", "First.", "Turn 2."])
    expect_status(page, "your turn")
    assert notebook.notes == ["once"] and keys == [keys[0]] * 2
    expect(page.locator(".message .text")).to_have_text(["Go.", "First.", "Turn 2."])


def test_actions_queued_during_slow_call_survive_reload_in_order(page, notebook, save_screenshot):
    notebook.gate.clear()
    for text in ("slow", "second", "never mind", "third"):
        call_tool(page, "note", text=text)
    submit_answer(page, "All noted.")
    expect_status(page, "working")
    pending_actions = page.locator(".action")
    pending_actions.filter(has_text="never mind").get_by_role("button", name="Take back").click()
    expect(pending_actions.locator(".badge")).to_have_text(["running", "queued", "queued", "queued"])
    save_screenshot("playground-queue")
    page.reload()
    expect(pending_actions).to_contain_text(["slow", "second", "third", "All noted."])
    notebook.gate.set()
    expect(page.locator(".message.user").last).to_contain_text("Turn 2.")
    expect(page.locator(".call .output")).to_have_text(["Noted slow.", "Noted second.", "Noted third."])
    expect(pending_actions).to_have_count(0)
    assert notebook.notes == ["slow", "second", "third"]


def test_rejected_call_is_shown_with_reason(page, notebook):
    for number in range(5):
        call_tool(page, "note", text=str(number))
    expect(page.locator(".action")).to_contain_text("its limit of 4 tool calls")
    expect(page.locator(".call")).to_have_count(4)


def test_call_interrupted_by_episode_end_is_not_labelled_refused(page, notebook):
    notebook.gate.clear()
    call_tool(page, "note", text="begun")
    while not notebook.notes:
        page.wait_for_timeout(50)
    click_button(page, "End")
    click_button(page.get_by_role("dialog"), "End it")
    expect(page.locator(".action .badge")).to_have_text("no result")
    expect(page.locator(".action")).to_contain_text("It may have run.")


def test_switching_task_ends_used_episode_only_after_confirmation(page, host, save_screenshot):
    url = host("example_counter")
    open_first_task(page, url)

    def select_task(task, choice=None):
        page.get_by_role("button", name=task).dblclick()
        if choice:
            save_screenshot("playground-question")
            click_button(page.get_by_role("dialog"), choice)
        if choice != "Cancel":
            expect(page.locator("#title")).to_have_text(task)

    def wait_for_open_episodes(count):
        while count_open_episodes(url) != count:
            page.wait_for_timeout(50)

    select_task("subtract-4")  # the first episode is unused, so it is discarded without confirmation
    wait_for_open_episodes(1)
    call_tool(page, "increment_counter", count="-4")
    select_task("double", "Cancel")
    expect(page.locator(".call .output")).to_have_text("6")
    select_task("double", "Keep it open")
    wait_for_open_episodes(2)
    page.get_by_label("Your answer").fill("A draft.")
    select_task("reach-100", "End it")
    wait_for_open_episodes(2)
    episodes = page.get_by_label("Your episodes").get_by_role("link")
    expect(episodes).to_have_text(["doubleended", "subtract-4left open"])
    episodes.last.click()
    wait_for_open_episodes(1)
    submit_answer(page, "Done.")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    click_button(page, "Start again")
    click_button(page, "End")
    click_button(page.get_by_role("dialog"), "End it")
    expect(page.get_by_label("Outcome")).to_have_text("EndedYou ended the episode, so it has no grade.")
    expect_status(page, "ended")
    wait_for_open_episodes(0)
