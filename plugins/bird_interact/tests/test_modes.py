import json

import pytest

from gym_host import Host
from gym_host.testing import ScriptedModel
from gym_host_bird_interact.databases.base import Result
from gym_host_bird_interact.databases.time_accounting import WaitTracker
from gym_host_bird_interact.episode.tables import format_table
from gym_host_bird_interact.results import compute_metrics
from helpers.fake_clock import LIMIT

CORRECT, INCORRECT, FOLLOW_UP = "SELECT 4", "SELECT 5", "SELECT 2"
TASK = {
    "user_query_ambiguity": {
        "critical_ambiguity": [{"term": "them", "sql_snippet": "FROM items"}],
        "non_critical_ambiguity": [{"term": "order", "sql_snippet": "ORDER BY 1"}],
    },
    "knowledge_ambiguity": [{"term": "Bargain", "sql_snippet": "price < 5", "deleted_knowledge": 0}],
    "follow_up": {"query": "And the shelves?", "sol_sql": "SELECT count(*) FROM shelves"},
}
VISIBLE = {"id": 1, "knowledge": "Bargain Shelf", "description": "", "definition": "Has a Bargain."}


async def test_each_tool_returns_its_output_and_charges_its_cost(open_shop_host):
    calls = [
        (
            "execute_sql",
            {"sql": "-- two\nSELECT id, name FROM items LIMIT 2;"},
            1,
            "id | name\n---------\n1 | nail\n2 | saw",
        ),
        ("execute_sql", {"sql": "SELECT nope"}, 1, "SQL error: no such column: nope"),
        ("get_schema", {}, 1, "CREATE TABLE items (...);\n"),
        (
            "get_all_column_meanings",
            {},
            1,
            '{"store|items|price": "In euros.", "store|items|name": {"column_meaning": "Its name."}}',
        ),
        ("get_column_meaning", {"table_name": "ITEMS", "column_name": "price"}, 0.5, "In euros."),
        ("get_column_meaning", {"table_name": "items", "column_name": "name"}, 0.5, '{"column_meaning": "Its name."}'),
        ("get_column_meaning", {"table_name": "x", "column_name": "y"}, 0.5, "No meaning was found for that column."),
        ("get_all_external_knowledge_names", {}, 0.5, '["Bargain Shelf"]'),
        ("get_knowledge_definition", {"knowledge_name": "Bargain Shelf"}, 0.5, json.dumps(VISIBLE)),
        ("get_knowledge_definition", {"knowledge_name": "Bargain"}, 0.5, "No entry of that name was found."),
        ("get_knowledge_definition", {"knowledge_name": ""}, 0.5, json.dumps([VISIBLE])),
        ("get_all_knowledge_definitions", {}, 1, json.dumps([VISIBLE])),
        ("ask_user", {"question": "What are bargains?"}, 2, 'By "Bargain" I mean: Under 5 euros.\nprice < 5'),
        ("submit_sql", {"sql": CORRECT}, 3, "Correct. Reward: 0.7.\n\nThe user has a follow-up: And the shelves?"),
        ("get_all_external_knowledge_names", {}, 0.5, '["Bargain Shelf"]'),
    ]
    async with open_shop_host(TASK) as host:
        episode, budget = await host.open_episode(), 6 + 2 * 2 + 2 * 3
        assert episode.messages[-1]["content"] == "Database: shop\nTask: t0\nBudget: 16\n\nCount them."
        descriptions = {tool["name"]: tool["description"] for tool in episode.tools}
        assert descriptions.keys() == {name for name, *_ in calls}
        for name, arguments, cost, answer in calls:
            budget -= cost
            assert (await episode.call(name, arguments)).text == f"{answer}\n\nBudget left: {budget:g}"
            assert descriptions[name].endswith(f"Costs {cost:g}.")


async def test_call_over_budget_is_rejected_except_last_submission(open_shop_host):
    async with open_shop_host(TASK, patience=0) as host:
        episode = await host.open_episode()
        for _ in range(9):
            await episode.call("get_schema")
        refused = await episode.call("ask_user", {"question": "Them?"})
        assert refused.is_error and refused.text.endswith("Budget left: 1")
        assert (await episode.call("submit_sql", {"query": CORRECT})).ends is None
        last = await episode.call("submit_sql", {"sql": CORRECT})
        assert last.ends == "episode" and "shelves" not in last.text
        result = (await episode.turn()).result
        assert (result.reward, result.questions, result.budget_left) == (0.7, 0, 0)


@pytest.mark.parametrize(
    ("submissions", "reward"),
    [
        ([CORRECT, FOLLOW_UP], 1),
        ([INCORRECT, INCORRECT, CORRECT, INCORRECT, FOLLOW_UP], 1),
        ([CORRECT, CORRECT, CORRECT], 0.7),
        ([CORRECT, FOLLOW_UP, FOLLOW_UP], 1),
        ([FOLLOW_UP], 0),
        ([INCORRECT] * 6 + [CORRECT], 0),
        (["", "-- nothing", "SELECT '\0'"], 0),
    ],
)
async def test_agentic_reward_is_sum_of_passed_phases(open_shop_host, run_episode, submissions, reward):
    async with open_shop_host(TASK) as host:
        result = await run_episode(host, *submissions)
    assert (result.reward, result.phase1_passed, result.phase2_passed) == (reward, reward > 0, reward == 1)


async def test_single_phase_earns_full_reward_only_in_mini_interact(open_shop_host, run_episode, engine):
    async with open_shop_host({"follow_up": {"query": "More?", "sol_sql": []}}, grading="official") as host:
        assert (await run_episode(host, CORRECT)).reward == {"SQLite": 1, "PostgreSQL": 0.7}[engine]
        assert (await run_episode(host, f"SELECT 1; {CORRECT}")).reward == {"SQLite": 0, "PostgreSQL": 0.7}[engine]


@pytest.mark.parametrize(
    ("submissions", "reward"),
    [
        ([CORRECT, FOLLOW_UP], 1),
        ([INCORRECT, CORRECT, FOLLOW_UP], 0.8),
        ([CORRECT, INCORRECT, FOLLOW_UP], 0.9),
        ([INCORRECT, CORRECT, INCORRECT, FOLLOW_UP], 0.7),
        ([CORRECT, CORRECT, CORRECT], 0.7),
        ([INCORRECT, INCORRECT], 0),
    ],
)
async def test_conversational_reward_is_reduced_after_a_retry(open_shop_host, submissions, reward):
    async with open_shop_host(TASK, mode="c-interact") as host:
        episode = await host.open_episode()
        for sql in submissions:
            assert episode.state.status == "waiting"
            assert (await episode.call("submit_sql", {"sql": sql})).ends
            assert "Correct" not in (await episode.call("submit_sql", {"sql": CORRECT})).text
            await episode.turn("Sent.")
        assert episode.state.result.reward == reward


async def test_conversation_opens_with_database_docs_and_limits_questions(open_shop_host):
    async with open_shop_host(TASK, mode="c-interact", patience=1) as host:
        episode = await host.open_episode()
        assert [tool["name"] for tool in episode.tools] == ["ask_user", "submit_sql"]
        opening = episode.messages[0]["content"]
        assert "CREATE TABLE items" in opening and "Has a Bargain." in opening
        assert "Under 5" not in opening and "In euros" not in opening
        assert not (await episode.call("ask_user", {"question": "Them?"})).is_error
        await episode.call("submit_sql", {"sql": CORRECT})
        assert (await episode.turn()).messages[-1]["content"].endswith("And the shelves?")
        refused = [(await episode.call("ask_user", {"question": "Them?"})).is_error for _ in range(3)]
        assert refused == [False, False, True]


async def test_an_episode_stops_after_sixty_model_calls(open_shop_host):
    async with open_shop_host() as host:
        episode = await host.open_episode()
        for step in range(60):
            state = await episode.turn(
                [{"type": "function_call", "call_id": f"c{step}", "name": "get_schema", "arguments": "{}"}]
            )
        assert state.result.stop_reason == "max_steps"


async def test_timed_out_last_submission_ends_the_episode(open_shop_host, clock, monkeypatch):
    monkeypatch.setattr(WaitTracker, "is_mostly_waiting", False)  # independent of machine load
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    async with open_shop_host(patience=0, limits={"tool_timeout": LIMIT}) as host:
        episode = await host.open_episode()
        await episode.call("submit_sql", {"sql": INCORRECT})
        await clock.cut_off(episode.call("submit_sql", {"sql": endless}), after=0.3)
        await episode.call("submit_sql", {"sql": CORRECT})
        assert (await episode.turn()).result.reward == 0


def test_format_table_truncates_cells_rows_and_words():
    assert format_table(Result(("a",), [("x" * 150,), (None,)])) == f"a\n-\n{'x' * 100}\nNone"
    assert format_table(Result(("a",), [(1,)] * 150)).count("\n") == 101
    long_result = Result(("a",), [("w " * 10,)] * 100)
    assert format_table(long_result) == "a\n-\n" + f"{'w ' * 10}\n" * 49 + "w w w w w w w w..."
    assert format_table(long_result, flatten=True) == "a - " + "w " * 497 + "w..."


@pytest.mark.parametrize(("settings", "lines"), [({}, 29), ({"flatten_long_tables": True}, 1)])
async def test_a_long_table_keeps_its_lines_unless_it_is_to_be_flattened(settings, lines):
    async with Host(["bird_interact"], settings=settings) as host:
        response = await (await host.open_episode()).call("execute_sql", {"sql": "SELECT * FROM trips"})
    table = response.text.partition("...")[0]
    assert (len(table.split()), len(table.splitlines())) == (500, lines)


def test_a_rollout_of_a_release_that_flattened_long_tables_replays(command, gym_model, tmp_path):
    model = gym_model([ScriptedModel.call("execute_sql", {"sql": "SELECT * FROM trips"}), "Done."])
    plugin, path = ("--plugin", "bird_interact"), tmp_path / "out.jsonl"
    command("eval", *plugin, "--set", "flatten_long_tables=true", "--model-url", model.url, "--limit", 1, "-o", path)
    assert command("replay", path, *plugin, "--set", "flatten_long_tables=false", "--json").json["diverged"] == 1
    rollout = json.loads(path.read_text())
    for key in ("sampling", "system_prompt", "bird_interact.flatten_long_tables"):
        del rollout["run"]["setup"][key]
    path.write_text(json.dumps(rollout))
    assert command("replay", path, *plugin, "--json").json["changed"] == 0


def test_metrics_are_over_all_rollouts():
    rollouts = [
        {"reward": 1, "phase1_passed": True, "phase2_passed": True},
        {"reward": 0.5, "phase1_passed": True, "phase2_passed": False},
        {"reward": 0, "task_id": "t2", "broken_gold": True},
        {"reward": 0},
    ]
    expected = {"mean_reward": 0.375, "phase1_pass_rate": 0.5, "phase2_pass_rate": 0.25, "broken_gold": ["t2"]}
    assert compute_metrics(iter(rollouts)) == expected
    assert compute_metrics([]) == {}
