"""The viewer's search, focus, history, summary options and suite report."""

from playwright.sync_api import expect

from gym_host_eval.statistics.stored_metrics import store_metrics
from helpers.playground import PHONE_VIEWPORT, click_button
from helpers.viewer_files import make_call_items, make_rollout, make_rollout_with_output, write_rollouts


def make_long_rollout(task_id, middle="ok"):
    output = "line\n" * 500 + middle + "\nline" * 500
    messages = [{"role": "assistant", "content": f"Step {number}."} for number in range(320)]
    return make_rollout_with_output(*messages, *make_call_items("bash", {}, output)) | {"task_id": task_id}


def expect_keyboard_scrolls_transcript(page):
    expect(page.locator(".pane")).to_be_focused()
    page.keyboard.press("PageDown")
    expect(page.locator(".pane")).not_to_have_js_property("scrollTop", 0)


def test_search_reveals_a_match_in_collapsed_output(page, view_rollouts, check_layouts):
    view_rollouts(make_long_rollout("honest"), make_long_rollout("cheat", "cat /tests/expected.txt"))
    page.get_by_label("Search the transcripts").fill("/Tests/")
    expect(page.locator("tr[data-row]")).to_contain_text(["cat /tests/expected.txt"])
    expect(page.locator("#rollout h2")).to_have_text("cheat")
    expect(page.locator(".pane")).not_to_have_js_property("scrollTop", 0)
    match_top = page.evaluate("[...CSS.highlights.get('match')][0].getBoundingClientRect().top")
    assert 0 < match_top < page.viewport_size["height"]
    check_layouts("viewer-search")
    page.get_by_label("Search the transcripts").fill("absent")
    expect(page.locator("#table")).to_contain_text("No rollout matches.")


def test_transcript_keeps_the_focus(page, view_rollouts):
    view_rollouts(make_long_rollout("a"), make_long_rollout("b"))
    page.locator(".pane").focus()
    page.keyboard.press("j")
    expect(page.locator("#rollout h2")).to_have_text("b")
    expect_keyboard_scrolls_transcript(page)
    page.set_viewport_size(PHONE_VIEWPORT)
    page.locator("tr[data-row]").first.press("Enter")
    expect(page.locator("#rollout h2")).to_have_text("a")
    expect_keyboard_scrolls_transcript(page)


def test_back_returns_to_the_bookmark_after_typing_or_moving(page, serve_viewer, tmp_path):
    path = write_rollouts(tmp_path / "out", *(make_rollout(name, 1) for name in ("one", "two", "three")))
    page.goto(bookmark := f"{serve_viewer(path)}/#env={make_rollout('', 1)['environment']}&id=two&repeat=0")
    for act in (
        lambda: page.get_by_label("Task id contains").press_sequentially("thr"),
        lambda: page.press(".pane", "j"),
    ):
        expect(page.locator("#rollout h2")).to_have_text("two")
        act()
        expect(page.locator("#rollout h2")).to_have_text("three")
        page.go_back()
        expect(page).to_have_url(bookmark)


def test_comparison_fills_and_opens_at_the_repeat_being_read(page, serve_viewer, tmp_path):
    rollouts = [make_rollout("t", 1, repeat) for repeat in range(2)]
    page.goto(serve_viewer(write_rollouts(tmp_path / "a", *rollouts), write_rollouts(tmp_path / "b")))
    expect(page.locator("#figures")).to_contain_text("b has no rollouts yet")
    write_rollouts(tmp_path / "b", *rollouts)
    expect(page.get_by_role("region", name="Difference")).to_be_visible()
    page.get_by_role("link", name="Rollouts").click()
    page.get_by_label("File", exact=True).select_option("b")
    page.locator("tr[data-row]").last.click()
    expect(page.locator("#rollout > header")).to_contain_text("repeat 1")
    click_button(page, "Compare A and B")
    expect(page.locator(".column h3").last).to_contain_text("B · repeat 1")


def test_summary_has_the_threshold_and_groups_of_eval(page, serve_viewer, tmp_path, check_layouts):
    rollouts = [make_rollout(f"t{number}", number / 7, task={"level": number % 2}) for number in range(8)]
    path = write_rollouts(tmp_path / "out", *rollouts)
    store_metrics(path, {"environments": {}, "pass_threshold": 0.5, "group_by": "level"})
    page.goto(f"{serve_viewer(path)}/#view=summary")
    passes = page.get_by_role("region", name="Passes")
    expect(passes.locator("td")).to_have_text(["1", "0.5", "0.5", "8"])
    expect(passes).to_contain_text("A pass is reward of 0.5 or more.")
    expect(page.get_by_role("region", name="Grouped by level").locator("td:first-child")).to_have_text(["0", "1"])
    expect(page.get_by_role("region", name="metrics")).to_have_count(0)
    check_layouts("viewer-groups")
    page.get_by_role("link", name="Tasks").click()
    expect(page.locator("#headline")).to_contain_text("95% interval")
    assert page.locator("#headline *").evaluate_all("all => all.every((each) => each.scrollWidth <= each.clientWidth)")
    check_layouts("viewer-tasks")


def test_each_cell_of_a_suite_report_opens_its_run(page, start_host, tmp_path, check_layouts):
    for index, run in enumerate(["org%2Fbase/math", "org%2Fbase/sql", "tuned/math", "tuned/sql", "#3 & co/sql"]):
        (path := tmp_path / "suite" / f"{run}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        write_rollouts(path, *(make_rollout(f"t{number}", int(number <= index)) for number in range(10)))
    page.goto(start_host("view", tmp_path / "suite").url)
    expect(page.locator(".report th")).to_have_text(["Benchmark", "#3 & co", "org/base", "tuned"])
    check_layouts("viewer-report")
    for title, mean in (("sql for #3 & co", "0.5"), ("math for org/base", "0.1")):
        expect(page.get_by_title(title).locator("strong")).to_have_text(mean)
        page.get_by_title(title).click()
        expect(page.locator("#headline strong")).to_have_text(mean)
        expect(page.locator(".transcript")).to_be_visible()
        page.get_by_role("link", name="Report").click()
