"""The viewer on two files, on one task's repeats, and on a file with several models."""

import re

from playwright.sync_api import expect

from helpers.commands import run_gym_host
from helpers.viewer_files import make_rollout, write_rollouts

REWARDS_A = {"gains": [0, 0, 1], "loses": [1, 1, 1], "slips": [1, 1, 0.5], "same": [1, 0, 1], "dropped": [1]}
REWARDS_B = {
    "gains": [1, 1, 1],
    "loses": [1, 0, 0],
    "slips": [1, 0.5, 0.5],
    "same": [0, 1, 1],
    "added": ["model_error"],
}


def make_rollouts(model, rewards):
    return [
        make_rollout(task, reward, index, model)
        for task, entry in rewards.items()
        for index, reward in enumerate(entry)
    ]


def test_comparison_matches_cli_and_shows_transcripts_side_by_side(page, start_host, tmp_path, save_screenshot):
    a, b = (
        write_rollouts(tmp_path / "a.jsonl", *make_rollouts("old", REWARDS_A)),
        write_rollouts(tmp_path / "b.jsonl", *make_rollouts("new", REWARDS_B)),
    )
    printed = re.search(
        r"B - A +(\S+) over 4 tasks \(95% interval (\S+) to (\S+)\)", run_gym_host("compare", a, b).stdout
    )
    page.goto(start_host("view", a, b).url)
    difference = page.get_by_role("region", name="Difference").locator(".mean")
    displayed = re.findall(r"[-+][\d.]+", difference.inner_text())
    assert [round(float(entry), 3) for entry in displayed] == [float(entry) for entry in printed.groups()]
    expect(page.locator(".facts > div")).to_have_text(["B won1", "B lost2", "Tied1"])
    expect(page.get_by_role("region", name="Setups").locator("td")).to_have_text(["model", "old", "new"])
    expect(page.get_by_role("region", name="Tasks to check").get_by_role("button")).to_have_text(["dropped", "added"])
    save_screenshot("viewer-comparison")
    page.get_by_role("link", name="Tasks").click()
    expect(page.locator("#table code")).to_have_text(["loses", "slips", "same", "gains", "added", "dropped"])
    columns = page.locator(".column > header")
    expect(columns).to_have_text(["A · repeat 2 · old1", "B · repeat 1 · new0"])
    left, right = (entry.bounding_box() for entry in page.locator(".column .transcript").all())
    assert left["x"] + left["width"] <= right["x"] and right["x"] + right["width"] <= 1280
    save_screenshot("viewer-side-by-side")
    page.get_by_role("group", name="Repeats in B").get_by_role("button", name="#0").click()
    page.reload()
    expect(columns).to_have_text(["A · repeat 2 · old1", "B · repeat 0 · new1"])
    page.get_by_role("button", name="Change").click()
    expect(page.locator("#rollout h2")).to_have_text("gains")
    page.get_by_role("combobox", name="Change").select_option("unpaired")
    expect(page.locator(".side-by-side")).to_contain_text("a.jsonl does not have this task.")
    page.get_by_role("link", name="Comparison").click()
    page.get_by_role("button", name="slips").click()
    page.get_by_role("button", name="List its rollouts").click()
    expect(page.locator("#table .badge")).to_have_text(["1", "1", "0.5"])
    page.get_by_role("combobox", name="File").select_option("b")
    expect(page.locator("#table .badge")).to_have_text(["1", "0.5", "0.5"])
    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("link", name="Comparison").click()
    expect(difference).to_be_visible()
    save_screenshot("phone-viewer-comparison")
    page.get_by_role("button", name="gains").click()
    expect(columns).to_have_text(["A · repeat 0 · old0", "B · repeat 2 · new1"])
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    save_screenshot("phone-viewer-side-by-side")


def test_comparison_warns_about_files_with_mixed_runs(page, serve_viewer, tmp_path):
    high_temperature = make_rollout("b", 1)
    high_temperature["run"]["setup"]["sampling"] = {"temperature": 2}
    a = write_rollouts(tmp_path / "a.jsonl", make_rollout("a", 1), high_temperature)
    b = write_rollouts(
        tmp_path / "b.jsonl", make_rollout("a", 1), make_rollout("a", 0), make_rollout("b", 1, model="other")
    )
    page.goto(serve_viewer(a, b))
    expect(page.locator("#notice p")).to_contain_text(
        ["a.jsonl has setups that differ in sampling.temperature.", "b.jsonl has several models, and 1 rollout with"]
    )


def test_task_view_shows_mean_and_repeats_of_exact_task_id(page, serve_viewer, tmp_path, save_screenshot):
    rollouts = make_rollouts("m", {"t1": [0.5, 0.5, 0.5, "model_error", 0.5, 0, 1], "t10": [1], "t11": [0]})
    page.goto(serve_viewer(write_rollouts(tmp_path / "out.jsonl", *rollouts)))
    page.get_by_role("button", name="All repeats").click()
    expect(page.locator(".task-mean")).to_have_text("Mean 0.5 floor 0.429")
    expect(page.locator("#table code")).to_have_text(["t11", "t1", "t10"])
    badges = page.locator(".column > header .badge")
    expect(badges).to_have_text(["0", "1", "0.5", "0.5"])
    page.get_by_role("button", name="#3").click()
    expect(badges).to_have_text(["failed", "0", "1", "0.5", "0.5"])
    page.get_by_role("button", name="#1").click()
    expect(badges).to_have_text(["failed", "0", "1", "0.5"])
    expect(page.get_by_role("button", name="#1")).to_be_focused()
    save_screenshot("viewer-repeats")
    page.get_by_role("button", name="List its rollouts").click()
    expect(page.locator("#table code")).to_have_text(["t1"] * 7)


def test_multi_model_file_labels_and_filters_by_model(page, serve_viewer, tmp_path, save_screenshot):
    path = write_rollouts(
        tmp_path / "out.jsonl",
        *make_rollouts("small", {"a": [0], "b": [0.5]}),
        *make_rollouts("large", {"a": [1], "b": [1]}),
    )
    page.goto(serve_viewer(path))
    expect(page.locator("#file")).to_contain_text("large, small")
    expect(page.locator("#table .note")).to_have_text(["small", "small", "large", "large"])
    page.locator("tr[data-row]").nth(2).click()
    page.reload()
    expect(page.locator(".outcome strong")).to_have_text("Reward 1")
    page.get_by_role("link", name="Summary").click()
    rows = page.get_by_role("region", name="Models").locator("tbody tr")
    expect(rows).to_contain_text(["large1", "small0.25"])
    expect(page.get_by_role("region", name="metrics")).to_have_count(0)
    save_screenshot("viewer-models")
    page.get_by_role("combobox", name="Model").select_option("small")
    page.get_by_role("link", name="Rollouts").click()
    expect(page.locator("#headline strong")).to_have_text("0.25")
    expect(page.locator("#table .badge")).to_have_text(["0", "0.5"])
