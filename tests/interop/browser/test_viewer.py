"""`gym-host view`, on a scripted model's rollouts of the weather example."""

import gzip
import json
import random
import re

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host
from helpers.viewer_files import VERSION_1, encode_rollouts, make_rollout, make_rollout_with_output, write_rollouts

CITIES = re.compile("Paris|Tokyo|Cairo|São Paulo|Kenya|Oslo|Lima|Hanoi")


@pytest.fixture(scope="module")
def weather_results(tmp_path_factory):
    rng = random.Random(3)

    def script(body):
        last = body["input"][-1]
        if last["type"] == "function_call_output" and last["output"].startswith("{"):
            reports = [item["output"] for item in body["input"] if item.get("output", "").startswith("{")]
            return " ".join("{city} is {sky}, at {temperature_c} °C.".format(**json.loads(entry)) for entry in reports)
        cities = CITIES.findall(body["input"][0]["content"])
        roll = rng.random()
        if roll < 0.03:
            return ScriptedModel.http(400, "this request is not supported")
        if roll < 0.15:
            return ScriptedModel.call("get_weather", {"town": cities[0]})
        cities = [city.replace("Kenya", "Nairobi") for city in cities] if roll > 0.45 else cities[:2]
        return [ScriptedModel.call("get_weather", {"city": city}) for city in cities]

    path = tmp_path_factory.mktemp("weather") / "weather.jsonl"
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(ScriptedModel(script)) as model:
        agent = ("--model", "scripted", "--model-url", model.url, "--model-api", "responses", "--concurrency", 1)
        process = run_gym_host("eval", "--plugin", "example_weather", *agent, "--repeats", 16, "-o", path)
    assert process.returncode == 0, process.stderr
    return path


def read_rollouts(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def expect_row_count(page, total):
    expect(page.locator("#pager span")).to_have_text(re.compile(f"of {total:,}$"))


def test_the_table_is_filtered_and_sorted_and_a_row_opens(page, start_host, weather_results, save_screenshot):
    rollouts = read_rollouts(weather_results)
    graded = [rollout for rollout in rollouts if "reward" in rollout]
    page.goto(start_host("view", weather_results).url)
    expect_row_count(page, 80)
    page.locator("tr[data-row]", has_text="warmer").first.click()
    expect(page.locator("#rollout .call").last).to_contain_text(re.compile(r"get_weather[\d.]+ ms.*São Paulo"))
    save_screenshot("viewer-weather")
    page.keyboard.press("ArrowDown")
    expect(page.locator("#rollout h2")).to_have_text("capital")
    page.get_by_role("link", name="Summary").click()
    page.get_by_role("button", name="Reward 0:").click()
    expect_row_count(page, sum(rollout["reward"] == 0 for rollout in graded))
    page.get_by_role("button", name="Clear").click()
    expect_row_count(page, 80)
    page.get_by_role("combobox", name="Outcome").select_option("failed:model_error")
    expect_row_count(page, 80 - len(graded))
    expect(page.locator("#rollout")).to_contain_text("this request is not supported")
    page.go_back()
    expect_row_count(page, 80)
    page.get_by_role("combobox", name="Tool").select_option("get_weather")
    page.get_by_label("Tool errors").check()
    expect_row_count(page, sum(any(call["is_error"] for call in rollout["tool_calls"]) for rollout in rollouts))
    expect(page.locator("#rollout .call.failed").first).to_contain_text("rejected")
    page.emulate_media(color_scheme="dark")
    save_screenshot("viewer-dark")
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Task id contains").press_sequentially("TRI")
    expect_row_count(page, 16)
    page.get_by_role("button", name="Reward", exact=True).click()
    page.reload()
    rewards = sorted(f"{rollout['reward']:g}" for rollout in graded if rollout["task_id"] == "trip")
    expect(page.locator("#table .badge")).to_have_text(rewards + ["failed"] * (16 - len(rewards)))


def test_version_1_file_is_displayed_and_refresh_loads_appended_lines(
    page, start_host, tmp_path, markup, save_screenshot
):
    path = tmp_path / "out.jsonl"
    path.write_bytes(VERSION_1.read_bytes())
    page.goto(start_host("view", path).url)
    expect_row_count(page, 4)
    steps = ["Add one, café.", "rejected", "amount", "Done.", "Again.", "Still done."]
    expect(page.locator(".transcript > li")).to_contain_text(steps)
    first, _, _, failed = VERSION_1.read_text().splitlines()
    for word in ("right", "add", "Done.", "Again.", "quiz", "parts", "environment_error"):
        first, failed = (line.replace(f'"{word}"', json.dumps(markup)) for line in (first, failed))
    with path.open("a") as file:
        file.write(f"{first}\n{failed}\n{first[:50]}")
    page.get_by_role("button", name="Refresh").click()
    expect_row_count(page, 6)
    expect(page.locator("#notice")).to_contain_text("1 line cut short")
    page.locator('tr[data-row="4"]').click()
    expect(page.locator("#rollout h2")).to_have_text(markup)
    expect(page.locator(".message.assistant .text").first).to_have_text(markup)
    expect(page.locator("#bold, main img")).to_have_count(0)
    save_screenshot("viewer-markup")


def test_large_file_is_paginated_with_bounded_dom_size(page, start_host, weather_results, tmp_path, save_screenshot):
    sample, rng = next(entry for entry in read_rollouts(weather_results) if "reward" in entry), random.Random(0)
    with (tmp_path / "many.jsonl").open("w") as file:
        for number in range(5000):
            print(json.dumps({**sample, "task_id": f"t{number}", "reward": rng.betavariate(5, 2)}), file=file)
    page.goto(start_host("view", file.name).url)
    expect_row_count(page, 5000)
    page.get_by_role("button", name="Next page").click()
    expect(page.locator("#rollout h2")).to_have_text("t50")
    assert page.locator("*").count() < 1500
    save_screenshot("viewer-many")
    page.keyboard.press("k")
    expect(page.locator('tr[aria-current="true"] code')).to_have_text("t49")
    page.set_viewport_size({"width": 390, "height": 800})
    save_screenshot("phone-viewer-list")
    page.get_by_text("t48").click()
    expect(page.locator(".transcript")).to_be_in_viewport()
    save_screenshot("phone-viewer")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.go_back()
    expect(page.locator('tr[aria-current="true"]')).to_be_in_viewport()
    page.get_by_role("link", name="Summary").click()
    expect(page.locator(".bar")).to_have_count(20)


def test_empty_file_shows_no_rollout_message(page, start_host, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    page.goto(start_host("view", tmp_path / "empty.jsonl").url)
    expect(page.get_by_text("There is no rollout to show.")).to_be_visible()


def test_a_bookmark_shows_the_same_rollout_after_the_run_is_resumed(page, start_host, weather_results, tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_bytes(weather_results.read_bytes())
    page.goto(start_host("view", path).url + "#row=70")  # selects by row index
    selected_row, bookmarked = page.locator('tr[aria-current="true"]'), read_rollouts(path)[70]
    expect(selected_row).to_be_in_viewport()
    bookmark = page.url
    assert bookmark.endswith(f"#env=example_weather&id={bookmarked['task_id']}&repeat={bookmarked['rollout_index']}")
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(ScriptedModel(lambda _: "Hm.")) as model:
        agent = ("--model", "scripted", "--model-url", model.url, "--model-api", "responses", "--retry-failed")
        assert run_gym_host("eval", "--plugin", "example_weather", *agent, "--repeats", 16, "-o", path).returncode == 0
    assert read_rollouts(path).index(bookmarked) != 70
    page.reload()
    expect(selected_row).to_have_attribute("data-row", str(read_rollouts(path).index(bookmarked)))
    expect(selected_row).to_be_in_viewport()
    page.get_by_text("The whole line as JSON").click()
    expect(page.locator(".pane")).to_contain_text(f'"rollout_index": {bookmarked["rollout_index"]},')
    page.goto(bookmark.replace("repeat=", "repeat=9"))
    expect(page.locator("#rollout")).to_contain_text(
        f"out.jsonl has no repeat 9{bookmarked['rollout_index']} of the task"
    )


def test_refresh_and_reload_preserve_scroll_position(page, start_host, tmp_path):
    long_rollout = make_rollout_with_output(
        {"role": "assistant", "content": "".join(f"Line {index}.\n" for index in range(900))}
    )
    others = [make_rollout(f"t{index}", 1) for index in range(45)]
    path = write_rollouts(tmp_path / "out.jsonl", make_rollout("t0", "model_error"), long_rollout, *others[1:])
    page.goto(start_host("view", path).url)
    page.get_by_text("t", exact=True).click()
    page.get_by_role("button", name="Show all").click()
    pane, scroller = page.locator(".pane"), page.locator("#scroller")
    scroll_script = "(each, top) => new Promise(done => { each.onscroll = () => done(); each.scrollTop = top; })"
    pane.evaluate(scroll_script, 9000)
    scroller.evaluate(scroll_script, 500)
    write_rollouts(tmp_path / "resumed", long_rollout, *others, make_rollout("new", 1)).replace(path)
    page.get_by_role("button", name="Refresh").click()
    expect_row_count(page, 47)
    expect(pane).to_have_js_property("scrollTop", 9000)
    expect(scroller).to_have_js_property("scrollTop", 500)
    page.reload()
    expect(pane).to_have_js_property("scrollTop", 9000)
    for view in ("Summary", "Rollouts"):
        page.get_by_role("link", name=view).click()
        expect(page.get_by_role("link", name=view)).to_have_attribute("aria-current", "page")
    expect(pane).to_have_js_property("scrollTop", 9000)


def test_gzipped_file_reports_stray_line_and_supports_keyboard_navigation(page, start_host, tmp_path, save_screenshot):
    rollouts = encode_rollouts(
        make_rollout("masked", 0, mask_sample=True), make_rollout("best", 1), make_rollout("worst", 0.1)
    )
    (path := tmp_path / "out.jsonl.gz").write_bytes(gzip.compress(b"nohup: ignoring input\n" + rollouts))
    viewer = start_host("view", path)
    page.goto(viewer.url + "#sort=reward")
    expect(page.locator("#table code")).to_have_text(["worst", "best", "masked"])
    expect(page.locator("#notice")).to_contain_text("1 stray line. Line 1 is not")
    assert "line 1 is not" in viewer.output
    save_screenshot("viewer-stray")
    for key in ("Tab", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#rollout h2")).to_have_text("best")
    page.reload()
    expect(page.locator("#rollout h2")).to_have_text("best")
    for _ in range(11):
        page.keyboard.press("Tab")
    expect(page.locator('tr[aria-current="true"]')).to_be_focused()
