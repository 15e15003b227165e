"""BIRD-Interact in the playground, on a PostgreSQL server that the plugin starts."""

import runpy
from pathlib import Path

from playwright.sync_api import expect

from helpers.playground import (
    PHONE_VIEWPORT,
    assert_no_horizontal_overflow,
    call_tool,
    click_button,
    expect_status,
    open_tool_form,
)

FIXTURES = runpy.run_path(str(Path(__file__).parents[3] / "plugins/bird_interact/tests/conftest.py"))
download, open_folder = FIXTURES["download"], FIXTURES["open_folder"]

AMBIGUOUS_TASK = {
    "amb_user_query": "How many bargains do we stock?",
    "sol_sql": "SELECT count(*) FROM items WHERE price < 5",
    "user_query_ambiguity": {"critical_ambiguity": [{"term": "bargains", "sql_snippet": "price < 5"}]},
    "follow_up": {"query": "And what does the dearest item cost?", "sol_sql": "SELECT max(price) FROM items"},
}


def test_task_is_found_by_question_and_played_to_reward(page, open_folder, download, host, save_screenshot):
    data = download({}, AMBIGUOUS_TASK, {"amb_user_query": "Which shelves are in use?"}, stored_as="dumps")
    page.goto(f"{host('bird_interact', settings={'data_dir': data, 'server_dir': open_folder})}/ui")
    expect(page.locator(".preview")).to_have_text(
        ["Count them.", AMBIGUOUS_TASK["amb_user_query"], "Which shelves are in use?"]
    )
    page.get_by_label("Search tasks").fill("Bargains")
    page.get_by_label("Search tasks").press("Enter")
    expect_status(page, "your turn")
    expect(page.get_by_label("Transcript")).to_contain_text("PostgreSQL")
    call_tool(page, "ask_user", question="What do you mean by bargains?")
    expect(page.locator(".call .output").last).to_contain_text("5")

    sql = open_tool_form(page, "execute_sql").get_by_label("sql")
    sql.press_sequentially("SELECT name, price, pg_typeof(price) FROM items\nORDER BY price")  # Enter spends no budget
    sql.press("Control+Enter")
    expect(page.locator(".call .output").last).to_contain_text("numeric")
    expect(page.locator(".call")).to_have_count(2)
    save_screenshot("playground-bird")
    desktop_viewport = page.viewport_size
    page.set_viewport_size(PHONE_VIEWPORT)
    save_screenshot("playground-bird-phone", full_page=True)
    assert_no_horizontal_overflow(page)
    page.set_viewport_size(desktop_viewport)

    call_tool(page, "submit_sql", sql="SELECT count(*) FROM items WHERE price < 5")
    expect(page.locator(".call .output").last).to_contain_text("what does the dearest item cost?")
    page.reload()
    page.get_by_role("form", name="submit_sql").get_by_label("sql").fill("SELECT max(price) FROM items")
    click_button(page, "Call")
    expect(page.get_by_label("Outcome")).to_contain_text("Reward 1")
    expect(page.locator(".call")).to_have_count(4)
    save_screenshot("playground-bird-reward")
