"""The API reference at `/docs`."""

import json
import os
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from helpers.playground import PHONE_VIEWPORT, assert_no_horizontal_overflow, click_button


def expand_route(page, name):
    entry = page.locator(f"#{name}")
    if entry.get_attribute("open") is None:
        entry.locator("summary").first.click()
    return entry


def test_each_route_has_its_statuses_bodies_and_examples(page, host, save_screenshot):
    url = host("example_counter")
    page.goto(f"{url}/docs")
    paths = httpx.get(f"{url}/v1/openapi.json", trust_env=False).json()["paths"]
    expect(page.locator(".route")).to_have_count(sum(map(len, paths.values())))
    save_screenshot("reference", full_page=True)
    page.get_by_role("link", name="Hand in the answer").click()
    turns = page.locator("#post-v1-episodes-id-turns")
    expect(turns.get_by_role("listitem").filter(has_text="stop boolean")).to_contain_text("be graded")
    expect(turns.locator(".response .badge")).to_have_text(["200", "401", "404", "409", "410", "413", "422"])
    expect(turns.get_by_label("Example answer")).to_contain_text('"reward": 1')
    turns.get_by_text("Its fields").first.click()
    expect(turns.get_by_text("Whether training and means should exclude")).to_be_visible()
    turns.get_by_text("This host did not sign the id").click()
    expect(turns.get_by_label("Example answer").last).to_contain_text("no such episode id")
    page.reload()
    expect(turns.get_by_label("Example request")).to_be_in_viewport()
    save_screenshot("reference-route")


@pytest.mark.parametrize("key", ["", "the-key"])
def test_the_copied_examples_play_an_episode(page, host, monkeypatch, tmp_path, key):
    monkeypatch.setenv("GYM_HOST_API_KEY", key)
    page.goto(f"{host('example_counter')}/docs")
    if key:
        page.get_by_label("API key").fill(key)
        click_button(page, "Continue")

    def run_example(name, **variables):
        example = expand_route(page, name).get_by_label("Example request")
        click_button(example, "Copy")
        expect(example.get_by_role("button")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
        assert "the-key" not in command
        variables |= {"PATH": os.environ["PATH"], "GYM_HOST_API_KEY": key}
        return json.loads(
            subprocess.run(["sh", "-c", command], env=variables, cwd=tmp_path, capture_output=True).stdout
        )

    state = run_example("post-v1-episodes")
    token = state["tool_accesses"][0]["headers"]["Authorization"].removeprefix("Bearer ")
    assert run_example("post-tool", TOKEN=token) == 6
    assert run_example("post-v1-episodes-id-turns", ID=state["id"])["result"]["reward"] == 1
    token = run_example("post-seed_session")["resources_tools"]["headers"]["Authorization"].removeprefix("Bearer ")
    assert run_example("post-mcp", TOKEN=token)["result"]["content"][0]["text"] == "6"
    assert run_example("post-verify")["reward"] == 1


@pytest.mark.parametrize("width", [320, PHONE_VIEWPORT["width"]])
def test_phone_viewport_has_no_horizontal_overflow(page, host, save_screenshot, width):
    page.set_viewport_size({**PHONE_VIEWPORT, "width": width})
    page.goto(f"{host('example_counter')}/docs")
    expect(page.locator(".route").first).to_be_visible()
    save_screenshot(f"reference-phone-{width}")
    expand_route(page, "post-v1-episodes").evaluate("element => element.scrollIntoView()")
    save_screenshot(f"reference-route-phone-{width}")
    while (closed := page.locator("details:not([open])")).count():
        closed.evaluate_all("all => all.forEach((details) => details.firstChild.click())")
    assert_no_horizontal_overflow(page)
    min_width_script = "all => Math.min(...all.map((element) => element.getBoundingClientRect().width))"
    assert page.locator(".route > summary > span.quiet, .rows p").evaluate_all(min_width_script) > width / 2


@pytest.mark.parametrize("plugins", [["example_weather"], ["example_weather", "example_counter"]])
def test_the_copied_example_opens_a_task_of_this_host(page, host, plugins):
    page.goto(f"{host(*plugins)}/docs/")
    for route, expected_key in (("post-v1-episodes", "tool_accesses"), ("get-v1-tasks", "tasks")):
        command = expand_route(page, route).get_by_label("Example request").locator("pre").inner_text()
        process = subprocess.run(["sh", "-c", command], env={"PATH": os.environ["PATH"]}, capture_output=True)
        assert expected_key in json.loads(process.stdout)


def test_the_root_redirects_to_the_playground_without_the_api_key(page, host, monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "the-key")
    page.goto(url := host("example_counter"))
    expect(page).to_have_url(f"{url}/ui")
    expect(page.get_by_label("API key")).to_be_visible()
