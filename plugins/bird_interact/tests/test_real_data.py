import json

import pytest

from gym_host import EpisodeError, Host
from gym_host_bird_interact.data.database_docs import DatabaseDocs

GOLD = "SELECT signalclass, AVG(snrratio) FROM signals GROUP BY 1"
FOLLOW_UP = "SELECT count(*) FROM signals JOIN telescopes ON telescref = telescregistry"


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def verdict_tasks(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("verdicts")
    for name in ("alien", "postgre_table_dumps"):
        (directory / name).symlink_to(real_data / "lite" / name)
    rows = [
        {**case, "instance_id": case["case"], "selected_database": "alien", "amb_user_query": "?"}
        for case in read_jsonl(real_data / "verdicts.jsonl")
    ]
    write_jsonl(directory / "bird_interact_data.jsonl", rows)
    return directory


@pytest.mark.parametrize("grading", ["official", "exact"])
async def test_grading_matches_every_recorded_verdict(real_data, verdict_tasks, open_folder, run_episode, grading):
    cases = read_jsonl(real_data / "verdicts.jsonl")
    settings = {"data_dir": verdict_tasks, "server_dir": open_folder, "grading": grading}
    async with Host(["bird_interact"], settings=settings) as host:
        verdicts = {
            item["case"]: (await run_episode(host, item["submission"], task_id=item["case"])).phase1_passed
            for item in cases
        }
    assert len(verdicts) == 26
    assert verdicts == {case["case"]: case[grading] and not case["cheat"] for case in cases}


async def test_official_download_runs_unmodified(real_data, tmp_path, open_folder, engine, caplog):
    directory = real_data / "lite"
    if engine == "SQLite":
        directory = tmp_path
        (directory / "alien").symlink_to(real_data / "sqlite" / "alien")
        (directory / "mini_interact.jsonl").symlink_to(real_data / "lite" / "bird_interact_data.jsonl")
    truth = [{"instance_id": "alien_1", "sol_sql": [GOLD], "test_cases": [], "follow_up": {"sol_sql": FOLLOW_UP}}]
    settings = {
        "data_dir": directory,
        "ground_truth": write_jsonl(tmp_path / "gt.jsonl", truth),
        "server_dir": open_folder,
    }
    async with Host(["bird_interact"], settings=settings) as host:
        listed = await host.tasks()
        assert len(listed) == 15 and "SnrRatio" not in json.dumps(listed)
        episode = await host.open_episode(task_id="alien_1")
        names = (await episode.call("get_all_external_knowledge_names")).text
        assert "(AOI)" in names and "(SNQI)" not in names
        assert "NoiseFloorDbm" in (await episode.call("ask_user", {"question": "How is SNQI defined?"})).text
        assert "\n1000\n" in (await episode.call("execute_sql", {"sql": FOLLOW_UP})).text
        for sql in (GOLD.lower(), "SELECT count(*) FROM signals"):
            await episode.call("submit_sql", {"sql": sql})
        assert (await episode.turn()).result.reward == 1
        with pytest.raises(EpisodeError, match=r"alien_2 has no ground truth.*--set ground_truth=FILE"):
            await host.open_episode(task_id="alien_2")
    assert "statements failed" not in caplog.text


def test_irregular_database_docs_are_loaded(real_data):
    assert "primary key" in DatabaseDocs(real_data / "sqlite" / "cross_db").get_column_meaning(
        "dataflow", "RECORDREGISTRY"
    )
    entries = read_jsonl(real_data / "sqlite" / "fake" / "fake_kb.jsonl")
    knowledge = DatabaseDocs(real_data / "sqlite" / "fake").get_knowledge()
    assert len(knowledge) < len(entries)
    assert {name: entry.id for name, entry in knowledge.items()} == {item["knowledge"]: item["id"] for item in entries}
