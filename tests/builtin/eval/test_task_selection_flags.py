"""Selecting tasks by id, field, sample and shard, from sets that may be infinite."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host.datasets.selection import TaskSelector
from gym_host.datasets.selection_options import SelectionOptions
from gym_host.testing import serve

TASKS = [
    {"task_id": "add-1", "level": 1, "topic": "sums", "tags": ["easy", "new"], "meta": {"split": "test"}, "ok": True},
    {"task_id": "add-2", "level": 2.0, "topic": "sums", "tags": [], "meta": {"split": "train"}, "ok": 1},
    {"task_id": "mul-1", "level": "2", "topic": "a=b, c", "tags": ["new"], "meta": None},
    {"task_id": "7", "level": 3, "topic": "Ünï"},
]
ENDLESS = """
import itertools
from gym_host import environment

def rows():
    print("making tasks")
    for number in itertools.count():
        assert number < 1000, "it read on"
        yield {"task_id": f"n{number}", "prompt": "Go.", "odd": bool(number % 2)}

@environment(tasks=rows)
async def endless(episode):
    await (await episode.agent()).respond()
    return 1

@endless.solution
def solve(task, turn):
    return "Done."
"""
SIMULATED = """
from gym_host import environment

@environment(tasks=[{"task_id": "a"}, {"task_id": "b"}])
async def shop(episode):
    await (await episode.agent()).respond(await episode.model("simulator").simulate("Ask for something."))
    return 1
"""
IDS = st.lists(st.text(min_size=1, max_size=6), min_size=1, max_size=40, unique=True)


def list_tasks(done):
    assert done.status == 0, done.err
    return [json.loads(line)["task_id"] for line in done.out.splitlines()]


def select_task_ids(ids, **choice):
    return list(TaskSelector(SelectionOptions(**choice)).select_tasks("e", ((id, {}) for id in ids), dict))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--task-id", "7", "--task-id", "add-1", "--task-id", "7"), ["add-1", "7"]),
        (("--where", "level=2"), ["add-2", "mul-1"]),
        (("--where", "level=1", "--where", "level = 3"), ["add-1", "7"]),
        (("--where", "level=2", "--where", "topic=sums"), ["add-2"]),
        (("--where", "topic=a=b, c"), ["mul-1"]),
        (("--where", "topic=Ünï"), ["7"]),
        (("--where", "tags=new"), ["add-1", "mul-1"]),
        (("--where", "meta.split=test"), ["add-1"]),
        (("--where", "ok=True"), ["add-1"]),
        (("--where", "ok=1"), ["add-2"]),
        (("--where", "target=1", "--where", "environment=quiz", "--limit", 3), ["add-1", "add-2", "mul-1"]),
        (("--where", "level=2", "--limit", 1), ["add-2"]),
        (("--task-id", "add-2", "--task-id", "7", "--limit", 1), ["add-2"]),
        (("--sample", 9), ["add-1", "add-2", "mul-1", "7"]),
    ],
)
def test_selection_flags_select_the_expected_tasks(command, quiz, flags, expected):
    assert list_tasks(command("tasks", *quiz(*TASKS), "--rows", *flags)) == expected


def test_task_ids_are_read_from_a_file_a_variable_and_a_config(command, quiz, tmp_path, monkeypatch):
    (tmp_path / "ids.txt").write_text("mul-1 \n\nadd-1\n", encoding="utf-8-sig", newline="\r\n")
    run = ("tasks", *quiz(*TASKS))
    assert list_tasks(command(*run, "--task-id", "@ids.txt", "--task-id", 7)) == ["add-1", "mul-1", "7"]
    (tmp_path / "run.toml").write_text('task_id = ["@ids.txt", 7]\nwhere.level = [1, 3]')
    assert list_tasks(command(*run, "--config", "run.toml")) == ["add-1", "7"]
    monkeypatch.setenv("GYM_HOST_WHERE", "topic=a=b, c\ntopic=Ünï")
    assert list_tasks(command(*run)) == ["mul-1", "7"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--task-id", "add-1", "--task-id", "mul1"), "there is no task 'mul1'; did you mean 'mul-1'?"),
        (("--task-id", "zzz", "--task-id", "yyy"), "nor 1 more that --task-id names; there are 'add-1', 'add-2',"),
        (("--task-id", "add-1,add-2"), "give --task-id once for each"),
        (("--task-id", "@empty.txt"), "empty.txt is empty"),
        (("--task-id", "@missing.txt"), "cannot read missing.txt"),
        (("--where", "levle=2"), "no task has the field 'levle' for --where; did you mean 'level'?"),
        (("--where", "meta.splt=test"), "did you mean 'meta.split'?"),
        (("--where", "topic=SUMS"), "no task has 'SUMS' as its topic; did you mean 'sums'?"),
        (("--where", "level=1", "--where", "level=9"), "no task has '9' as its level; there are '1', '2.0', '2', '3'."),
        (("--where", "level=3", "--where", "topic=sums"), "no task has all of level=3 and topic=sums"),
        (("--where", "level=3", "--task-id", "add-1"), "none of the tasks that --task-id names has '3'"),
        (("--where", "level=1,3"), "give --where once for each"),
        (("--where", "level>=2"), "is not FIELD=VALUE"),
        (("--where", "level"), "is not FIELD=VALUE"),
        (("--shard", "4/4"), "they are 0/4 to 3/4"),
        (("--shard", "0/0"), "N is at least 1"),
        (("--shard", "2"), "write I/N"),
        (("--shard", "0/1000000"), "--shard 0/1000000 is empty"),
        (("--sample", 0), "--sample is wrong"),
        (("--sample-seed", 1), "--sample N"),
    ],
)
def test_empty_selection_is_rejected(command, quiz, tmp_path, flags, words):
    (tmp_path / "empty.txt").write_text("\n")
    done = command("eval", *quiz(*TASKS), "--agent", "reference", "-o", "out.jsonl", *flags)
    assert done.status == 2 and words in done.err
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize("condition", ['where.meta.split = "test"', "where.day = 2024-05-01"])
def test_config_accepts_paths_and_dates(command, quiz, tmp_path, condition):
    more = {"task_id": "more", "meta": {"split": "test", "source": "web"}, "day": "2024-05-01"}
    tasks = quiz({**TASKS[0], "day": "2024-05-01"}, *TASKS[1:], more)
    (tmp_path / "run.toml").write_text(condition)
    assert list_tasks(command("tasks", *tasks, "--rows", "--config", "run.toml")) == ["add-1", "more"]


def test_unknown_id_suggests_the_nearest_of_many_ids(command, quiz):
    done = command("tasks", *quiz(*(f"task-{number}" for number in range(3000))), "--task-id", "task_2718")
    assert "did you mean 'task-2718'?" in done.err


@given(IDS, st.integers(1, 6), st.none() | st.integers(1, 40), st.randoms())
def test_shards_are_disjoint_and_complete_in_any_order(ids, count, sample, random):
    shards = [
        select_task_ids(random.sample(ids, len(ids)), sample=sample, shard=(index, count)) for index in range(count)
    ]
    assert sorted(id for shard in shards for id in shard) == sorted(select_task_ids(ids, sample=sample))


@given(IDS, st.integers(1, 40), st.integers())
def test_sample_keeps_the_order_and_is_a_subset_of_a_larger_sample(ids, size, seed):
    sample = select_task_ids(ids, sample=size, sample_seed=seed)
    assert sample == [id for id in ids if id in sample] and len(sample) == min(size, len(ids))
    assert set(sample) <= set(select_task_ids(ids[::-1], sample=size + 1, sample_seed=seed))


def test_samples_and_shards_are_uniform_and_stable():
    ids = [str(number) for number in range(1000)]
    assert select_task_ids(ids, sample=3) == ["183", "324", "846"]
    assert select_task_ids(ids, sample=3, sample_seed=1) == ["21", "527", "612"]
    assert [len(select_task_ids(ids, shard=f"{index}/4")) for index in range(4)] == [221, 272, 270, 237]
    assert all(35 < len(select_task_ids(ids, sample=200, shard=(index, 4))) < 65 for index in range(4))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--limit", 2), ["n0", "n1"]),
        (("--limit", 2, "--where", "odd=true", "--eval-workers", 1), ["n1", "n3"]),
        (("--task-id", "n500"), ["n500"]),
        (("--limit", 100, "--sample", 2), sorted(select_task_ids([f"n{number}" for number in range(100)], sample=2))),
    ],
)
def test_selection_from_an_infinite_generator(command, tmp_path, rows, flags, expected):
    (tmp_path / "endless.py").write_text(ENDLESS)
    done = command("eval", "--plugin", "endless.py", "--agent", "reference", "-o", "out.jsonl", *flags)
    assert done.status == 0, done.err
    assert sorted(rollout["task_id"] for rollout in rows()) == expected
    assert list_tasks(command("tasks", "--plugin", "endless.py", "--limit", 1)) == ["n0"]
    replayed = command("replay", "out.jsonl", "--plugin", "endless.py", "--json").json
    assert (replayed["replayed"], replayed["changed"]) == (len(expected), 0)


def test_task_id_may_belong_to_any_environment(command, quiz):
    both = (*quiz("a")[:2], "--plugin", "example_counter", "--rows")
    [row] = map(json.loads, command("tasks", *both, "--task-id", "add-3").out.splitlines())
    assert (row["task_id"], row["task_source"]) == ("add-3", "example_counter")


def test_selection_from_a_remote_host_equals_local_selection(command, background, quiz, rows):
    url = background(serve([quiz()[1]], tasks=[{"prompt": "Go.", **task} for task in TASKS], agent="reference"))
    for source, flags in [((), ("--limit", 1)), ((), ("--where", "level=3")), (quiz(*TASKS), ("--task-id", "mul-1"))]:
        assert command("eval", "--url", url, *source[2:], *flags, "-o", "out.jsonl").status == 0
    assert [rollout["task_id"] for rollout in rows()] == ["add-1", "7", "mul-1"]
    assert "did you mean 'add-1'" in command("eval", "--url", url, "--task-id", "add1").err


def test_eval_reports_an_unknown_group_by_field_and_keeps_its_summary(command, quiz):
    run = ("eval", *quiz(*TASKS), "--agent", "reference", "-o", "out.jsonl", "--json")
    result = command(*run, "--group-by", "topics")
    assert "did you mean 'topic'" in result.err and list(result.json["groups"]) == ["(none)"]
    assert list(command(*run, "--group-by", "stop_reason").json["groups"]) == ["completed"]
    summary = command(*run, "--group-by", "topic", "--pass-threshold", 2).json
    assert (summary["groups"]["sums"]["episodes"], summary["pass_at_k"]) == (2, {"1": 0})


def test_a_blank_cell_is_in_the_group_without_a_value(command, quiz):
    tasks = quiz({"task_id": "a", "topic": ""}, {"task_id": "b", "topic": 0}, "c")
    groups = command("eval", *tasks, "--agent", "reference", "--group-by", "topic", "--json").json["groups"]
    assert {name: group["episodes"] for name, group in groups.items()} == {"0": 1, "(none)": 2}


def test_tasks_command_reports_model_calls_and_rows_flag_makes_none(command, tmp_path, gym_model):
    (tmp_path / "shop.py").write_text(SIMULATED)
    model = gym_model(lambda body: "Have you any tea?")
    run = ("tasks", "--plugin", "shop.py")
    done = command(*run, "--rows")
    assert (done.out, done.err) == ('{"task_id":"a"}\n{"task_id":"b"}\n', "")
    assert "--rows lists the tasks" in command(*run).err
    done = command(*run, "--role", f"simulator.url={model.url}")
    assert (list_tasks(done), len(model.requests)) == (["a", "b"], 2)
    assert done.err.count("shop calls a model to open a task") == 1 and "--rows" in done.err
    assert command("tasks", "--plugin", "example_counter").err == ""
