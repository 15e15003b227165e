"""The routes that the viewer's page reads. The page itself is tested in tests/interop/browser."""

import gzip
import json
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host_eval.statistics.stored_metrics import store_metrics
from gym_host_eval.viewer.files import Files
from gym_host_eval.viewer.index import FollowedFile, Index
from helpers.viewer_files import VERSION_1, encode_rollouts, make_rollout, open_viewer, write_rollouts

NAME = {"env": "quiz", "id": "b", "repeat": 1}


def get_column(page, name="task_id"):
    return [row[name] for row in page["rows"]]


async def test_a_rollout_is_found_by_name_after_the_file_is_rewritten(tmp_path):
    path = write_rollouts(
        tmp_path / "out", make_rollout("a", "model_error"), make_rollout("b", 0), make_rollout("b", 0.5, 1)
    )
    async with open_viewer(path) as get:
        assert (await get("rollouts", **NAME))["named"]["row"] == 2
        write_rollouts(tmp_path / "new", make_rollout("b", 0), make_rollout("b", 0.5, 1), make_rollout("a", 1)).replace(
            path
        )
        await get("overview")
        page = await get("rollouts", **NAME, limit=1)
        assert (page["offset"], page["before"]["reward"], page["after"]["task_id"]) == (1, 0, "a")
        assert await get("rollout", **NAME) == await get("rollouts/1") == make_rollout("b", 0.5, 1)
        assert (await get("rollouts", **NAME, task_id="a"))["named"]["reward"] == 0.5
        assert (await get("rollouts", env="quiz", id="c"))["named"] is None
        assert "no longer has" in (await get("rollout", env="quiz", id="b", repeat=7))["detail"]


async def test_a_masked_reward_is_neither_sorted_nor_filtered_as_a_reward(tmp_path):
    rollouts = (
        make_rollout("masked", 0, mask_sample=True),
        make_rollout("top", 1),
        make_rollout("top2", 0.25),
        make_rollout("x", "down"),
    )
    async with open_viewer(write_rollouts(tmp_path / "out", *rollouts)) as get:
        assert get_column(await get("rollouts", sort="reward")) == ["top2", "top", "masked", "x"]
        assert get_column(await get("rollouts", sort="reward", descending=True)) == ["top", "top2", "masked", "x"]
        assert get_column(await get("rollouts", max_reward=0.5)) == ["top2"]
        assert get_column(await get("rollouts", task_id="top")) == ["top"]


async def test_each_model_has_its_own_statistics_and_keeps_its_failures(tmp_path):
    small = make_rollout("a", "model_error", model="small"), make_rollout("b", 0.5, model="small")
    large = make_rollout("a", 1, model="large"), make_rollout("b", 1, model="large")
    async with open_viewer(write_rollouts(tmp_path / "out", *small, *large)) as get:
        overview = await get("overview")
        figures = {name: (part["mean_reward"], part["failures"]) for name, part in overview["models"].items()}
        assert figures == {"large": (1, 0), "small": (0.5, 1)}
        assert (overview["episodes"], overview["mean_reward"], overview["failures"]) == (4, 0.875, 1)
        assert get_column(await get("rollouts", model="large"), "nth") == [1, 1]
        assert (await get("rollout", env="quiz", id="b", repeat=0, nth=1))["reward"] == 1
        assert get_column(await get("tasks", model="small"), "mean") == [0.5, None]
        assert get_column(await get("repeats", env="quiz", id="a"), "model") == ["small", "large"]


async def test_comparison_is_recomputed_when_a_file_grows(tmp_path):
    a = write_rollouts(
        tmp_path / "a",
        make_rollout("up", 0),
        make_rollout("down", 1),
        make_rollout("same", 1),
        make_rollout("late", 0.5),
    )
    b = write_rollouts(tmp_path / "b", make_rollout("up", 1), make_rollout("down", 0.5), make_rollout("same", 1))
    async with open_viewer(a, b) as get:
        assert get_column(await get("tasks")) == ["down", "same", "up", "late"]
        assert get_column(await get("tasks", descending=True), "difference") == [1, 0, -0.5, None]
        assert get_column(await get("tasks", change="unpaired"), "only_in") == ["A"]
        b.write_bytes(b.read_bytes() + encode_rollouts(make_rollout("late", 0)))
        await get("overview", file="b")
        assert get_column(await get("tasks", change="lost")) == ["down", "late"]
        assert (await get("comparison"))["difference"] == 0


def test_comparison_equals_that_of_the_compare_command(command, tmp_path):
    a = write_rollouts(
        tmp_path / "a", make_rollout("x", 0), make_rollout("y", "down"), make_rollout("z", 1), make_rollout("y", 1, 1)
    )
    b = write_rollouts(
        tmp_path / "b", make_rollout("x", "down"), *(make_rollout(task, 0.5, model="new") for task in "yz")
    )
    with closing(FollowedFile(a)) as first, closing(FollowedFile(b)) as second:
        report = json.loads(json.dumps(Files([first, second]).get_comparison().report()))
    assert report == command("compare", a, b, "--json").json


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "Go."}\n{"prompt": "Stop."}\n', "line 1 is not a rollout: it has no format_version"),
        (b"Episodes 4\n", "line 1 is not valid JSON"),
        (gzip.compress(b'{"prompt": "Go."}\n'), "line 1 is not a rollout"),
        (gzip.compress(VERSION_1.read_bytes())[:-20], "a gzip file that is cut short"),
        (encode_rollouts(make_rollout("elsewhere", 1)), "the runs share no task"),
    ],
    ids=["tasks", "text", "gzipped tasks", "cut gzip", "other tasks"],
)
def test_a_file_that_cannot_be_shown_is_refused(command, content, message):
    Path("b").write_bytes(content)
    done = command("view", VERSION_1, "b", "--port", 0)
    assert done.status == 2 and message in " ".join(done.err.split())


STRAY = st.binary(max_size=20).map(lambda data: b"#" + data.replace(b"\n", b"")) | st.sampled_from(
    [b"{}", b"[1]", b'{"format_version": 2}', b'{"format_version": 1, "env', b"[" * 100_000]
)


@given(st.lists(STRAY | st.none(), max_size=6), st.integers(0, 10_000), st.booleans())
def test_invalid_lines_lose_no_rollout_as_the_file_grows(tmp_path_factory, strays, cut, is_compressed):
    parts = [
        encode_rollouts(make_rollout(f"t{at}", 1)) if each is None else each + b"\n"
        for at, each in enumerate([None, *strays])
    ]
    content, path = b"".join(parts), tmp_path_factory.mktemp("stray") / "out"
    pack = gzip.compress if is_compressed else bytes
    path.write_bytes(pack(content[:cut]))
    with closing(FollowedFile(path)) as file:
        path.write_bytes(pack(content))
        file.refresh()
        index, numbers = file.index, [at + 2 for at, each in enumerate(strays) if each is not None]
        shown = [index.read_rollout(row) + b"\n" for row in range(len(index.table))]
    assert shown == [part for at, part in enumerate(parts) if at + 1 not in numbers]
    assert index.skipped.truncated + index.skipped.stray == len(numbers)
    assert [line["line"] for line in index.skipped.first] == numbers[:5]


def test_stored_metrics_are_shown_only_for_the_matching_file_content(tmp_path):
    def get_shown_metrics(path):
        with closing(Index(path)) as index:
            overview = index.build_overview()
        return overview["metrics"] or overview["no_metrics"]

    path = write_rollouts(tmp_path / "out", make_rollout("a", 1))
    store_metrics(path, {"environments": {"quiz": {"metrics": {}}}})
    assert get_shown_metrics(path) is None
    store_metrics(path, {"environments": {"quiz": {"metrics": {"f1": 0.5, "broken": ["é"]}}}})
    (tmp_path / "out.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert get_shown_metrics(path) == get_shown_metrics(tmp_path / "out.gz") == {"f1": 0.5, "broken": ["é"]}
    assert get_shown_metrics(write_rollouts(path, make_rollout("a", 0))) is None
    next((tmp_path / ".gym-host").iterdir()).write_text("{")
    assert get_shown_metrics(tmp_path / "out.gz").endswith("cannot be read")


@pytest.mark.parametrize(
    ("reward", "fields", "mixed"), [(1, {}, ["max_steps"]), ("down", {}, []), (1, {"environment": "other"}, [])]
)
def test_overview_lists_the_settings_that_differ_within_a_file(command, tmp_path, reward, fields, mixed):
    other = make_rollout("b", reward, **fields)
    other["run"]["setup"]["max_steps"] = 7
    path = write_rollouts(tmp_path / "a", make_rollout("a", 1), other)
    with closing(Index(path)) as index:
        assert index.build_overview()["mixed_settings"] == mixed
    done = command("compare", path, write_rollouts(tmp_path / "b", make_rollout("a", 0)))
    assert ("different setups" in " ".join(done.err.split())) == bool(mixed)
