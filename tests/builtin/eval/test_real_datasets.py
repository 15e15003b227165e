"""`probe` on rows as real datasets have them: padded with nulls, repeated, and with dots in the names of tools."""

import json
import shutil
from pathlib import Path

import pytest

from gym_host import Host
from gym_host.testing import serve
from helpers.null_padding import pad_with_nulls

FIXTURES = Path(__file__).with_name("fixtures")
PLAY = ("--plugin", "probe", "--agent", "reference")


def task(name, properties, arguments, output, **schema):
    tool = {"name": name, "description": "A tool.", "parameters": {"properties": properties, **schema}}
    return {
        "responses_create_params": {"input": [{"role": "user", "content": "Go."}], "tools": [tool]},
        "tool_responses": [{"name": name, "arguments": arguments, "output": output}],
        "expected_calls": [{"name": name, "arguments": arguments}],
    }


WHERE = {"type": "object", "properties": {"city": {"type": "string"}, "zip": {"type": "string"}}}
ROWS = [
    task("math.factorial", {"n": {"type": "integer"}}, {"n": 5}, {"value": 120}, required=["n"]),
    task("weather", {"at": WHERE}, {"at": {"city": "Oslo"}}, {"sky": "clear"}),
    task("weather", {"at": WHERE}, {"at": {"zip": "0150"}}, {"sky": "grey"}),
    {
        **task("ping", {}, {}, {"up": True}),
        "tool_responses": [{"name": "ping", "output": {"up": False}, "is_error": True}],
        "expected_calls": [{"name": "ping"}],
        "user_turns": [{"role": "user", "content": "Again."}, {"type": "message", "role": "user", "content": "More."}],
    },
]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_null_padded_rows_run_like_plain_rows(command, rows, tmp_path):
    def play_rows(name, tasks):
        assert command("eval", *PLAY, "--tasks", write(tmp_path / "t", tasks), "-o", name).status == 0
        return sorted(
            json.dumps(
                [
                    row["reward"],
                    row["responses_create_params"],
                    [item for item in row["response"]["output"] if item.get("role") == "user"],
                    [(call["arguments"], call["output"], call["is_error"]) for call in row["tool_calls"]],
                ],
                sort_keys=True,
            )
            for row in rows(name)
        )

    assert play_rows("padded.jsonl", pad_with_nulls(ROWS)) == play_rows("plain.jsonl", ROWS)
    assert [row["reward"] for row in rows("padded.jsonl")] == [1] * 4


@pytest.mark.parametrize(
    ("at", "reward"), [({"city": "Oslo"}, 1), ({"city": "Oslo", "zip": "0150"}, 1), ({"zip": "0150"}, 0)]
)
async def test_null_argument_is_treated_as_absent(at, reward):
    async with Host(["probe"]) as host:
        episode = await host.open_episode(task=pad_with_nulls(ROWS)[1])
        await episode.call("weather", {"at": at})
        assert (await episode.turn("Done.")).result.reward == reward


NULLABLE = {"properties": {"a": {"type": ["string", "null"]}}, "required": ["a"]}


@pytest.mark.parametrize("schema", [NULLABLE, {"$ref": "#/$defs/n"}])
def test_a_null_that_the_tool_requires_or_returns_is_kept(gym_play, schema):
    row = task("f", {"x": schema}, {"x": {"a": None}}, {"next": None}, **{"$defs": {"n": NULLABLE}})
    result = gym_play(["probe"], task=row)
    [call] = result.model_dump()["tool_calls"]
    assert (result.reward, call["arguments"], call["output"]) == (1, {"x": {"a": None}}, {"next": None})


@pytest.mark.parametrize("way", ["here", "collated", "sent to a host", "a host's own"])
def test_repeated_rows_run_resume_and_replay(command, background, rows, tmp_path, way):
    tasks = write(tmp_path / "tasks.jsonl", pad_with_nulls(ROWS + ROWS[:1] * 2))
    listed = command("tasks", "--plugin", "probe", "--tasks", tasks).out
    ids = [json.loads(line)["task_id"] for line in listed.splitlines()]
    assert ids[4:] == [f"{ids[0]}-2", f"{ids[0]}-3"]
    if way == "collated":
        tasks.write_text(listed)
    source = [*PLAY, "--tasks", tasks]
    if "host" in way:
        url = background(serve(["probe"], tasks=tasks, agent="reference"))
        source = ["--url", url, *(["--tasks", tasks] if way == "sent to a host" else [])]
    for limit in (5, 6):
        assert command("eval", *source, "-o", "out.jsonl", "--limit", limit).status == 0
    assert [row["reward"] for row in rows()] == [1] * 6
    assert len({row["task_id"] for row in rows()}) == 6
    for given in ([], ["--tasks", tasks]):
        assert command("replay", "out.jsonl", "--plugin", "probe", *given).status == 0


@pytest.mark.parametrize("remote", [False, True])
def test_a_released_file_of_padded_rows_resumes_and_replays(command, background, rows, tmp_path, remote):
    tasks = FIXTURES / "padded_tasks.jsonl"
    shutil.copy(FIXTURES / "padded_version_1.jsonl", tmp_path / "out.jsonl")
    recorded = rows()
    source = [*PLAY, "--tasks", tasks]
    if remote:
        source = ["--url", background(serve(["probe"], tasks=tasks, agent="reference"))]
    assert command("eval", *source, "-o", "out.jsonl", "--repeats", 2).status == 0
    assert rows()[:2] == recorded
    assert sorted(row["task_id"] for row in rows()[2:]) == sorted(row["task_id"] for row in recorded)
    assert command("replay", "out.jsonl", "--plugin", "probe").status == 0
