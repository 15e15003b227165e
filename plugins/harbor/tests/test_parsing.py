"""Task directories, Dockerfiles and reward files, read without a sandbox."""

import contextlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gym_host as gh
from gym_host_harbor.config import parse_config
from gym_host_harbor.dockerfile import parse_dockerfile
from gym_host_harbor.errors import TaskRefusedError
from gym_host_harbor.rewards import combine_rewards, read_rewards
from gym_host_harbor.sandbox_spec import CopyAction
from gym_host_harbor.task_loader import find_tasks, read_task


def test_legacy_config_keys_parse_like_the_current_ones():
    old = parse_config('version = "1.0"\n[environment]\nmemory = "1.5G"\nstorage = "512m"\nallow_internet = false')
    new = parse_config('[environment]\nmemory_mb = 1536\nstorage_mb = 512\nnetwork_mode = "no-network"')
    for environment in (old.environment, new.environment):
        assert (environment.memory_mb, environment.storage_mb, environment.network) == (1536, 512, "no-network")
    assert parse_config("").environment.network == "public"
    assert (
        parse_config('[environment]\nallow_internet = false\nnetwork_mode = "public"').environment.network == "public"
    )


@given(st.sampled_from(["agent", "verifier", "environment", "solution", "steps"]), st.data())
def test_any_value_is_read_or_refused(table, data):
    keys = ["timeout_sec", "user", "env", "memory", "memory_mb", "workdir", "name", "min_reward", "healthcheck"]
    values = st.sampled_from([0, -1, 2.5, True, "", "2G", "/a", "..", [], [{}], {}, {"a": 1}, {"command": "a"}])
    chosen = data.draw(st.dictionaries(st.sampled_from(keys), values, max_size=3))
    lines = [f"{key} = {json.dumps(value, separators=(',', '='))}" for key, value in chosen.items()]
    with contextlib.suppress(TaskRefusedError):
        parse_config("\n".join(["[[steps]]" if table == "steps" else f"[{table}]", *lines]))


def test_step_settings_override_task_settings(write_task):
    config = """
        [agent]
        timeout_sec = 50
        [verifier]
        env = {A = "task", B = "task"}
        [[steps]]
        name = "one"
        min_reward = {style = 0.5}
        [[steps]]
        name = "two"
        min_reward = 1
        agent = {timeout_sec = 7}
        verifier = {timeout_sec = 8, env = {B = "step"}}
    """
    step_files = dict.fromkeys(
        ["one/instruction.md", "two/instruction.md", "two/tests/test.sh", "two/solution/solve.sh"], "x"
    )
    path = write_task({"task.toml": config} | {f"steps/{name}": text for name, text in step_files.items()})
    one, two = read_task(path).steps
    assert (one.agent_timeout, one.verifier_timeout, one.min_rewards) == (50, 600, {"style": 0.5})
    assert (two.agent_timeout, two.verifier_timeout, two.min_rewards) == (7, 8, {"reward": 1})
    assert two.verifier_env == {"A": "task", "B": "step"}
    assert (one.test_script, one.solution) == (path / "tests/test.sh", path / "solution")
    assert (two.test_script, two.solution) == (path / "steps/two/tests/test.sh", path / "steps/two/solution")


def test_only_leading_canary_lines_are_removed(write_task):
    text = "<!-- a Canary line -->\n# canary GUID 1\n\n# Birds\n# Feed the canary\n"
    assert read_task(write_task({"instruction.md": text})).steps[0].instruction == "# Birds\n# Feed the canary\n"


def test_find_tasks_accepts_nested_directories_and_a_single_task(write_task, tmp_path):
    for name in ("b", "a/one", "a/one/environment/inner", ".git/x"):
        write_task(name=name)
    (tmp_path / "tasks/a/loop").symlink_to(tmp_path / "tasks")
    assert list(find_tasks(tmp_path / "tasks")) == ["a/one", "b"]
    assert list(find_tasks(tmp_path / "tasks/b")) == ["b"]
    assert list(find_tasks(write_task(name=os.fsdecode(b"caf\xe9")))) == ["caf\\xe9"]


@pytest.mark.parametrize(("name", "message"), [(".", "There is no task in"), ("missing", "is not a directory")])
async def test_empty_or_missing_tasks_dir_is_a_configuration_error(harbor, tmp_path, name, message):
    with pytest.raises(gh.ConfigurationError, match=message):
        async with harbor(tasks_dir=tmp_path / name):
            pass


def test_dockerfile_is_parsed_into_a_sandbox_spec(tmp_path):
    (tmp_path / "a b.txt").touch()
    text = r"""
        # syntax=docker/dockerfile:1
        ARG BASE=/srv
        from python:3.12 AS only
        ENV A="x  y" B=it\'s \
            # a comment
            PATH=$BASE/bin:${PATH} C='$A' D=${UNSET:-other}
        ENV OLD form  of $B
        WORKDIR ${BASE}
        WORKDIR app
        COPY --chown=1:1 --chmod=755 ["a b.txt", "data/"]
        RUN --mount=type=cache,target=/x echo "1 <<TWO" \
            && true
        RUN cat <<'END' >file
# kept
END
        RUN ["echo", "a b"]
        USER nobody
        USER root
    """
    spec = parse_dockerfile(text, tmp_path, with_actions=True)
    assert spec.env.pop("PATH").startswith("/srv/bin:/usr/local/sbin:")
    assert spec.env == {"A": "x  y", "B": "it's", "C": "$A", "D": "other", "OLD": "form  of it's"}
    *workdir_actions, copy = spec.actions[:3]
    runs = spec.actions[3:]
    assert [action.workdir for action in workdir_actions] == ["/srv", "/srv/app"]
    assert (spec.workdir, copy) == ("/srv/app", CopyAction(tmp_path / "a b.txt", "/srv/app/data/", "755"))
    assert runs[0].command.split() == ["echo", '"1', '<<TWO"', "&&", "true"]
    assert [run.command for run in runs[1:]] == ["cat <<'END' >file\n# kept\nEND", "echo 'a b'"]
    assert parse_dockerfile(text, tmp_path, with_actions=False).actions == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FROM other", "several stages"),
        ("COPY --from=other /a /a", "COPY --from"),
        ("ADD https://example.invalid/a /a", "from a URL"),
        ("COPY <<END /a\ntext\nEND", "here-document"),
        ("COPY ../tests /tests", "not in its environment directory"),
        ("COPY link /a", "not in its environment directory"),
        ("COPY . .", ".dockerignore"),
        ("USER app", "another user"),
        ("RNU true", "unknown instruction"),
    ],
)
def test_a_dockerfile_that_needs_a_build_is_refused(write_task, line, message):
    context = write_task({"environment/.dockerignore": "secret"}) / "environment"
    (context / "link").symlink_to("../tests")
    with pytest.raises(TaskRefusedError, match=message):
        parse_dockerfile(f"FROM base\n{line}\n", context, with_actions=True)


@given(st.lists(st.tuples(st.sampled_from(["ENV", "ARG", "COPY", "RUN", "WORKDIR"]), st.text("a=$ {}:-'\"\\<[]*./\n"))))
def test_any_dockerfile_is_read_or_refused(tmp_path_factory, lines):
    with contextlib.suppress(TaskRefusedError):
        parse_dockerfile("\n".join(map(" ".join, lines)), tmp_path_factory.getbasetemp() / "none", with_actions=True)


@pytest.mark.parametrize(
    ("files", "rewards"),
    [
        ({"reward.txt": b"\xef\xbb\xbf .5\r\n"}, {"reward": 0.5}),
        ({"reward.txt": b"0", "reward.json": b'{"reward": 1, "style": 0}'}, {"reward": 1, "style": 0}),
        ({"reward.json": b'{"a": true, "b": 0}'}, {"reward": 0.5, "a": 1, "b": 0}),
        ({"reward.json": b'{"points": 7}'}, {"reward": 7, "points": 7}),
        ({"reward.txt": b"0", "reward.json": b'{"passed": 0, "total": 5}'}, {"reward": 0, "passed": 0, "total": 5}),
    ],
)
def test_reward_files_are_parsed(files, rewards):
    assert read_rewards(files) == rewards


def test_counts_without_a_reward_key_are_rejected():
    with pytest.raises(ValueError, match="no `reward`"):
        read_rewards({"reward.json": b'{"passed": 0, "total": 5}'})


@pytest.mark.parametrize("content", [b"", b"nan", b"1e999", b"{}", b'{"a": "1"}', b'{"a": NaN}', b"[1]", b"[" * 9999])
def test_invalid_reward_file_is_rejected(content):
    for name in ("reward.txt", "reward.json"):
        with pytest.raises(ValueError, match=name):
            read_rewards({name: content})


@given(st.lists(st.floats(0, 1), min_size=1, max_size=5), st.sampled_from(["mean", "final"]), st.data())
def test_stopping_early_never_raises_the_reward(rewards, strategy, data):
    step_rewards = [{"reward": reward} for reward in rewards]
    full_reward = combine_rewards(step_rewards, len(step_rewards), strategy)["reward"]
    assert full_reward == pytest.approx(rewards[-1] if strategy == "final" else sum(rewards) / len(rewards))
    assert (
        combine_rewards(step_rewards[: data.draw(st.integers(1, len(step_rewards)))], len(step_rewards), strategy)[
            "reward"
        ]
        <= full_reward
    )
