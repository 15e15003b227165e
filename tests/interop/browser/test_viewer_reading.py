"""How the viewer shows a transcript: BIRD's sample played by a scripted reasoning model, and malformed items."""

import json
import re
from importlib.resources import files

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from gym_host.testing import ScriptedModel
from helpers.commands import run_gym_host
from helpers.image_plugin import IMAGE_PLUGIN_PATH, PHOTO_PART
from helpers.viewer_files import make_rollout_with_output, write_rollouts

SAMPLE = files("gym_host_bird_interact") / "sample" / "bird_interact_data.jsonl"
TASKS = {task["instance_id"]: task for task in map(json.loads, SAMPLE.read_text().splitlines())}
REASONING = '"Busiest" could mean the most trips, or the most for each dock. I will look at both before I ask.'
SQL = """SELECT s.name, s.district, COUNT(*) AS "trips",
       ROUND(COUNT(*) * 1.0 / s.docks, 1) AS per_dock
FROM stations s JOIN trips t ON t.from_station = s.station_id
GROUP BY s.station_id ORDER BY "trips" DESC LIMIT 4"""


def make_call(name, reasoning=None, **arguments):
    return {**ScriptedModel.call(name, arguments), **({"reasoning_content": reasoning} if reasoning else {})}


def get_scripted_replies(task):
    """Return the model's replies for `task`: reasoning on sample_2, and a different mistake on several others."""
    gold = [make_call("submit_sql", sql=";\n".join(part["sol_sql"])) for part in (task, task["follow_up"]) if part]
    select_all = make_call("execute_sql", "First, what is in there?", sql="SELECT * FROM trips")
    return {
        "sample_2": [
            make_call("execute_sql", REASONING, sql=SQL),
            make_call("ask_user", question="What is busiest?"),
            *gold,
        ],
        "sample_3": [make_call("describe", table="bikes"), make_call("", sql="SELECT 1")],
        "sample_4": [select_all, ScriptedModel.http(400, "this request is not supported")],
        "sample_5": [select_all, gold[0], "I cannot do the follow-up."],
        "sample_8": [
            make_call("execute_sql", sql="SELECT nothing"),
            make_call("submit_sql", sql="SELECT 1"),
            "I give up.",
        ],
        "sample_10": [make_call("get_schema"), gold[0], "That is all."],
    }.get(task["instance_id"], [make_call("get_all_external_knowledge_names"), *gold])


@pytest.fixture(scope="module")
def bird_results(tmp_path_factory):
    def script(body):
        task = TASKS[re.search(r"Task: (\S+)", body["messages"][1]["content"])[1]]
        return [*get_scripted_replies({"follow_up": None, **task}), "Done."][
            sum(entry["role"] == "tool" for entry in body["messages"])
        ]

    path = tmp_path_factory.mktemp("bird") / "bird.jsonl"
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(ScriptedModel(script)) as model:
        agent = ("--model", "scripted", "--model-url", model.url, "--model-api", "chat", "--concurrency", 1)
        process = run_gym_host("eval", "--plugin", "bird_interact", *agent, "--repeats", 2, "-o", path, "--json")
    assert process.returncode == 0, process.stderr
    return path, json.loads(process.stdout)


def open_task(page, task_id):
    page.locator("tr[data-row]").filter(has=page.get_by_text(task_id, exact=True)).first.click()
    expect(page.locator("#rollout h2")).to_have_text(task_id)


def test_bird_sql_and_tables_are_rendered_in_large_pane(page, serve_viewer, bird_results, save_screenshot):
    page.goto(serve_viewer(bird_results[0]))
    open_task(page, "sample_2")
    pane = page.locator(".pane").bounding_box()
    assert pane["width"] * pane["height"] > 0.55 * 1280 * 800
    steps = page.locator(".transcript > li")
    expect(steps).to_contain_text(["You turn a user's request", "busiest stations", REASONING, "execute_sql"])
    assert steps.nth(3).locator(".fields pre").inner_text() == SQL
    expect(steps.nth(3).get_by_role("columnheader")).to_have_text(["name", "district", "trips", "per_dock"])
    save_screenshot("viewer-bird")
    open_task(page, "sample_5")
    page.get_by_role("button", name="Hide list").click()
    expect(page.locator("#table")).to_be_hidden()
    cell_offsets_script = "rows => rows.map(row => [...row.cells].map(cell => cell.offsetLeft))"
    rows = page.locator(".call tr").evaluate_all(cell_offsets_script)
    assert len(rows) > 25 and all(row == rows[0][: len(row)] for row in rows) and len(rows[-2]) == 9
    save_screenshot("viewer-table")
    page.set_viewport_size({"width": 390, "height": 800})
    page.locator(".call table").scroll_into_view_if_needed()
    assert page.locator(".pane").evaluate("pane => pane.scrollWidth") <= 390
    save_screenshot("phone-viewer-table")


def test_unknown_tool_calls_and_failure_transcript_are_displayed(page, serve_viewer, bird_results, save_screenshot):
    page.goto(serve_viewer(bird_results[0]))
    open_task(page, "sample_3")
    expect(page.locator(".call .badge")).to_have_text(["no such tool", "names no tool"])
    expect(page.locator(".ending")).to_have_text("Stopped: malformed_function_call")
    save_screenshot("viewer-no-tool")
    open_task(page, "sample_4")
    expect(page.locator('tr[aria-current="true"]')).to_contain_text("model_error")
    expect(page.locator(".outcome")).to_contain_text("this request is not supported")
    expect(page.locator(".transcript > li").last).to_contain_text("SELECT * FROM trips")
    expect(page.locator(".ending")).to_have_text("The episode failed after this: model_error")
    page.emulate_media(color_scheme="dark")
    save_screenshot("viewer-failure")


def test_summary_matches_eval_output(page, serve_viewer, bird_results, save_screenshot):
    path, printed = bird_results
    page.goto(serve_viewer(path))
    page.get_by_role("link", name="Summary").click()

    def read_statistic(card, name):
        row = page.get_by_role("region", name=card, exact=True).locator("tr, dl > div").filter(has_text=name)
        return float(row.locator("td, dd").last.inner_text().replace(",", ""))

    displayed = [
        read_statistic("Reward", "Reward floor"),
        read_statistic("The environment's metrics", "phase2_pass_rate"),
        read_statistic("Means of scores and fields", "submissions"),
        read_statistic("Stop reasons", "ended_by_tool"),
        read_statistic("Tools", "(no such tool)"),
        read_statistic("Tokens", "Out"),
    ]
    expected = [
        printed["mean_reward_floor"],
        printed["metrics"]["phase2_pass_rate"],
        printed["means"]["submissions"],
        printed["stop_reasons"]["ended_by_tool"],
        printed["tools"]["(no such tool)"]["errors"],
        printed["tokens"]["output_tokens"],
    ]
    assert displayed == pytest.approx(expected, abs=0.001) and printed["mean_reward_floor"] < printed["mean_reward"]
    expect(page.get_by_role("region", name="Failures")).to_contain_text("this request is not supported")
    page.set_viewport_size({"width": 1280, "height": 1300})
    save_screenshot("viewer-summary")
    page.set_viewport_size({"width": 390, "height": 1300})
    assert page.locator("#figures").evaluate("each => each.scrollWidth") <= 390
    save_screenshot("phone-viewer-summary")
    page.get_by_role("row", name="malformed_function_call").get_by_role("button").click()
    expect(page.locator("#table code")).to_have_text(["sample_3"] * 2)


def test_reasoning_in_each_format_precedes_its_response(page, view_rollouts, save_screenshot):
    def make_message(text, **fields):
        return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}

    first, second = make_call("look", at="sky"), make_call("look", "Look twice.", at="sea")
    outputs = [
        {"type": "function_call_output", "call_id": entry["call_id"], "output": "Blue."} for entry in (first, second)
    ]
    view_rollouts(
        make_rollout_with_output(
            *(make_message("Looking."), first, second, *outputs),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "A summary."}]},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
            make_message("One.", reasoning="As OpenRouter has it."),
            make_message(
                "Two.", chat_content=[{"type": "thinking", "thinking": [{"type": "text", "text": "Mistral's."}]}]
            ),
            make_message("<think>In line.</think>\n\nThree."),
            request={"instructions": "Be brief."},
        )
    )
    expect(page.locator(".transcript > li")).to_contain_text(
        [
            *(
                "instructionsBe brief.",
                "Go.",
                "Look twice.",
                "Looking.",
                "sky",
                "sea",
                "A summary.",
                "not send as text",
            ),
            *("As OpenRouter has it.", "One.", "Mistral's.", "Two.", "Three."),
        ]
    )
    expect(page.locator(".message .reasoning .text")).to_have_text("<think>In line.</think>")
    expect(page.get_by_text("Look twice.")).to_be_visible()
    save_screenshot("viewer-reasoning")


def test_scores_nested_values_rtl_text_and_tables_are_rendered(page, view_rollouts, save_screenshot):
    edit = make_call("edit", changes=[{"path": "C:\\a.py", "text": 'print("a")\nprint("b")', "line": "7"}])
    listing = "".join(f"{name:<150}{size}\n" for name, size in (("name", "size"), ("a.py", 12), ("b.py", 3456)))
    view_rollouts(
        make_rollout_with_output(
            *(edit, {"type": "function_call_output", "call_id": edit["call_id"], "output": listing}),
            {"role": "assistant", "content": "مرحبا بالعالم!\nHello.\n\n| a | b |\n|---|---|\n| 1 | x | y |\n| 2 | |"},
            scores={"right": 0.9996, "polite": 0.5},
        )
        | {"reward": 0.9996}
    )
    expect(page.locator(".scores > div")).to_have_text(["right0.9996", "polite0.5"])
    expect(page.locator("#table .badge, #headline strong")).to_have_text(["0.9996"] * 2)
    assert page.locator(".call .fields pre").all_inner_texts() == ["C:\\a.py", 'print("a")\nprint("b")', '"7"']
    assert page.locator(".output .columns").evaluate("each => each.scrollWidth > each.clientWidth")
    text = page.locator(".assistant .text")
    expect(text.locator("td")).to_have_text(["| 1 | x | y |", "2", ""])
    expect(text.locator("table")).to_have_css("direction", "ltr")
    relative_x_script = """(text, at) => {
        const range = new Range();
        range.setStart(text.firstChild, at);
        range.setEnd(text.firstChild, at + 1);
        return (range.getBoundingClientRect().x - text.getBoundingClientRect().x) / text.clientWidth;
    }"""
    first_letter, mark, hello = (text.evaluate(relative_x_script, offset) for offset in (0, 13, 15))
    assert first_letter > mark > 0.5 > hello
    save_screenshot("viewer-values")


def test_pipes_outside_tables_are_rendered_as_text(page, view_rollouts):
    sql = "SELECT a || b,\n-------\n  c || d\nFROM t"
    view_rollouts(
        make_rollout_with_output(make_call("run", sql=sql), {"role": "assistant", "content": "Odds | ends\n---\nNone."})
    )
    assert page.locator(".call .fields pre").inner_text() == sql
    expect(page.locator(".transcript table")).to_have_count(0)


def test_items_with_arbitrary_field_types_are_rendered(page, view_rollouts):
    fields = ("type", "role", "name", "content", "arguments", "summary", "reasoning_details", "chat_content")
    items = [
        {**dict.fromkeys(fields, value), **kind}
        for value in (None, 10**30, "", [None, [7]], {"text": {}})
        for kind in ({}, {"type": "message"}, {"type": "function_call"}, {"type": "reasoning"})
    ]
    view_rollouts(make_rollout_with_output(*items, {"role": "assistant", "content": "The end."}))
    expect(page.locator(".transcript > li").last).to_contain_text("The end.")


def test_tool_and_task_images_are_rendered(page, serve_viewer, tmp_path):
    path = tmp_path / "out.jsonl"
    assert run_gym_host("eval", "--plugin", IMAGE_PLUGIN_PATH, "--agent", "reference", "-o", path).returncode == 0
    result_row = json.loads(path.read_text())
    result_row["responses_create_params"]["input"][0]["content"] = [PHOTO_PART]
    page.goto(serve_viewer(write_rollouts(path, result_row)))
    expect(page.locator(".message img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator(".call img")).to_have_count(2)


def test_very_long_word_is_split_into_short_text_nodes(page, view_rollouts):
    """Chromium needs about 30 s to wrap it in one piece."""
    answer = "A" * 200_000
    view_rollouts(make_rollout_with_output(make_call(answer), {"role": "assistant", "content": answer}))
    page.get_by_role("button", name="Show all 200,000 characters").click()
    text = page.locator(".assistant .text")
    assert text.inner_text() == answer
    assert text.evaluate("each => Math.max(...[...each.childNodes].map(node => node.textContent.length))") < 1000
    assert len(page.locator(".call .name").inner_text()) < 1000


def test_outcome_call_count_matches_table(page, serve_viewer, tmp_path):
    function_call = {"type": "function_call", "call_id": "1", "name": "invented", "arguments": "{}"}
    call_output = {"type": "function_call_output", "call_id": "1", "output": "There is no tool named 'invented'."}
    page.goto(
        serve_viewer(write_rollouts(tmp_path / "out.jsonl", make_rollout_with_output(function_call, call_output)))
    )
    expect(page.locator("tr[data-row] td").nth(3)).to_have_text("1")
    expect(page.locator(".outcome header .quiet")).to_have_text("1 call")


def test_command_agent_conversations_are_displayed(page, view_rollouts, save_screenshot, markup):
    def make_message(role, text):
        return {"type": "message", "role": role, "content": text}

    task = {**make_call("Agent", "A helper can check.", prompt="Is 1 + 2 right?"), "call_id": "c"}
    result = {"type": "function_call_output", "call_id": "c", "output": "It is right."}
    main = {
        "items": [
            make_message("system", "You are a coder."),
            make_message("user", "Go."),
            task,
            result,
            make_message("assistant", "Added."),
        ],
        "tools": [{"type": "function", "name": "Agent", "description": "Start a subagent."}],
        "model_calls": 2,
        "usage": {"total_tokens": 1234},
        "rewrites": [{"after_items": 3, "new_items": [make_message("user", "A summary.")]}],
    }
    subagent = {"items": [make_message("user", "Is 1 + 2 right?"), make_message("assistant", markup)], "model_calls": 1}
    branch = {
        "items": [make_message("assistant", "Unused.")],
        "model_calls": 1,
        "continues": {"conversation": 0, "items": 2},
    }
    view_rollouts(
        make_rollout_with_output(
            response={
                "output": [make_message("assistant", "Printed.")],
                "agent_conversations": [main, subagent, branch],
            }
        )
    )
    sections = page.locator(".conversation")
    titles = ["2 model calls · 1,234 tokens", "1 model call", "branches off conversation 1, after 2 items"]
    expect(sections.locator("> summary")).to_contain_text(titles)
    steps = ["You are a coder.", "Go.", "A helper can check.", "It is right.", "Added."]
    expect(sections.first.locator(".transcript > li")).to_contain_text(steps)
    expect(sections.nth(1)).to_contain_text(markup)
    save_screenshot("viewer-conversations")
    for title, text in [("changed its history", "A summary."), ("What the environment saw", "Printed.")]:
        expect(page.get_by_text(text)).to_have_count(0)
        page.get_by_text(title).click()
        expect(page.get_by_text(text)).to_be_visible()
