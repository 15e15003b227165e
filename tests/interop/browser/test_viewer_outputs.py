"""How the viewer renders programs' output, attached files and step rewards."""

import json

import pytest
from playwright.sync_api import expect

from gym_host_eval.rollouts.attachments import store_attachments
from helpers.image_plugin import RED_PIXEL
from helpers.playground import click_button
from helpers.viewer_files import make_call_items, make_program_rollout, make_rollout_with_output

COMPILER_OUTPUT = "error[E0382]: moved\n  |\n2 | let s = String::new();\n  |   -\n3 | let t = s;\n  |         ^\n"
PYTEST_OUTPUT = (
    "".join(f"\x1b[32mtests/test_sum.py::test_{number} PASSED\x1b[0m\n" for number in range(80))
    + "collecting 10%\rcollecting 50%\r\x1b[Kcollected 81 items\r\n"
    + "\x1b[31mFAILED\x1b[0m tests/test_sum.py::test_empty\n"
)
PATCH = """diff --git a/a.sql b/a.sql
index 1..2 100644
--- a/a.sql
+++ b/a.sql
@@ -7,2 +7,2 @@
--- a comment
+++ {markup}
 SELECT 1
"""


def make_output_rollout(*outputs):
    return make_rollout_with_output(*(item for output in outputs for item in make_call_items("run", {}, output)))


def test_source_text_is_shown_exactly(page, view_rollouts):
    texts = [COMPILER_OUTPUT, "| a | b |\n|---|---|\n| 1 | 2 |\n", "a | b\n--|--\n1 | 2", '{"a": 1.0}']
    view_rollouts(make_output_rollout(*texts))
    expect(page.locator(".output")).to_have_count(len(texts))
    expect(page.locator(".transcript table")).to_have_count(0)
    assert [text.strip() for text in page.locator(".output pre").all_inner_texts()] == [text.strip() for text in texts]


def test_terminal_output_is_clean_and_its_end_is_in_view(page, view_rollouts, check_layouts):
    view_rollouts(make_output_rollout(PYTEST_OUTPUT))
    output = page.locator(".output pre")
    expect(output).to_be_in_viewport(ratio=1)
    assert output.inner_text().endswith("PASSED\ncollected 81 items\nFAILED tests/test_sum.py::test_empty\n")
    click_button(page, "Hide list")
    check_layouts("viewer-terminal")
    page.get_by_role("button", name="Show all").click()
    expect(output).to_contain_text("test_40 PASSED")


@pytest.mark.parametrize("suffix", ["", "\n\n[Budget left: 3]"])
def test_large_json_object_has_a_row_per_field(page, view_rollouts, suffix):
    meanings = {f"db|table|column_{number}": f'Line one.\nIt is "{number}".' for number in range(300)}
    view_rollouts(make_output_rollout(json.dumps(meanings) + suffix))
    assert page.locator(".output dd").first.inner_text() == 'Line one.\nIt is "0".'
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".output dt")).to_have_count(300)


def test_each_rendered_output_has_a_raw_view(page, view_rollouts):
    texts = ['{"output": "a\\n\\u003cb\\u003e"}', "\x1b[1ma\x1b[0m\rb", "a | b\n-----\n1 | 2"]
    view_rollouts(make_output_rollout(*texts))
    for index, text in enumerate(texts):
        click_button(output := page.locator(".output").nth(index), "Raw")
        assert output.locator("pre:visible").text_content() == text


def test_patch_is_a_diff_and_artifacts_open(page, view_rollouts, tmp_path, markup):
    files = [
        {"name": "changes.patch", "text": PATCH.format(markup=markup)},
        {"name": "artifacts/report.html", "text": markup},
        {"name": "artifacts/plot.png", "base64": RED_PIXEL.rpartition(",")[2]},
    ]
    rollout = make_rollout_with_output(attached_files=[{**file, "sha256": ""} for file in files])
    view_rollouts(store_attachments(tmp_path / "out.jsonl", rollout))
    expect(page.locator(".diff > div")).to_have_text(
        ["a.sql", "@@ -7,2 +7,2 @@", "--- a comment", f"+++ {markup}", "SELECT 1"]
    )
    expect(page.locator(".diff .context")).to_have_attribute("data-new", "8")
    page.get_by_text("artifacts/report.html").click()
    expect(page.locator(".attachment pre")).to_have_text(markup)
    page.get_by_text("artifacts/plot.png").click()
    expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 1)


@pytest.mark.parametrize("is_program", [False, True])
def test_each_step_reward_follows_its_step(page, view_rollouts, check_layouts, is_program):
    first_turn = [*make_call_items("guess", {"word": "crane"}, "Two letters."), {"role": "assistant", "content": "Hm."}]
    items = [*first_turn, {"role": "user", "content": "Again."}, {"role": "assistant", "content": "Crate."}]
    turns = [
        {"input_items": 1, "output_items": 3, "tool_calls": 0, "steps": 2},
        {"input_items": 1, "output_items": 1, "tool_calls": 0, "steps": 1},
    ]
    make = make_program_rollout if is_program else make_rollout_with_output
    view_rollouts(make(*items, turns=turns, step_rewards=[0.4, 0, -1]))
    steps = ["Two letters.", "step 1 0.4", "Hm.", "step 2 0", "Again.", "Crate.", "step 3 -1"]
    expect(page.locator(".transcript > li")).to_contain_text(steps)
    click_button(page, "Hide list")
    check_layouts("viewer-step-rewards")
