"""`gym-host suite`: the file, the runs, shards and executors."""

import asyncio
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from gym_host import ConfigurationError
from gym_host.testing import ScriptedModel
from gym_host_eval.rollouts.attachments import read_attachment, store_attachments
from gym_host_eval.suite.file import read_suite
from gym_host_eval.suite.layout import RunName, get_shard_directory
from gym_host_eval.suite.shards import merge_shards
from helpers.rollout_lines import make_rollout, write_rollouts

BENCHMARKS = """
[[benchmark]]
name = "sums"
tasks = "sums.jsonl"
map.prompt = "question"
repeats = 2

[[benchmark]]
name = "choices"
tasks = "choices.jsonl"

[[benchmark]]
name = "capital"
tasks = "capital.jsonl"
"""
EXPECTED_REWARDS = {
    ("base", "sums"): 0.5,
    ("base", "choices"): 0,
    ("base", "capital"): 1,
    ("org/tuned", "sums"): 1,
    ("org/tuned", "choices"): 1,
    ("org/tuned", "capital"): 1,
}
TRACKER = """
import gym_host as gh

@gh.hookimpl
def gym_evaluation_finished(summary):
    with open("tracked.txt", "a") as file:
        print(*summary["suite"].values(), summary["episodes"], file=file)
"""
MINIMAL = '[[benchmark]]\nname = "a"\nplugin = "example_counter"\nagent = "reference"\n'


def answer_question(body):
    prompt, is_tuned = json.dumps(body["messages"]), body["model"] == "org/tuned"
    if "Double" in prompt:
        number = int(prompt.split("Double ")[1].split(".")[0])
        return f"Answer: {2 * number if is_tuned or number % 2 else -1}"
    return "Answer: Lima" if "Peru" in prompt else f"Answer: {'B' if is_tuned else 'A'}"


def get_rewards(result):
    return {(entry["model"], entry["benchmark"]): entry["mean_reward"] for entry in result.json["results"]}


@pytest.fixture
def model(background, tmp_path):
    """Write `suite.toml`, with two models and three benchmarks, and return the models' server."""
    server = background(ScriptedModel(answer_question))
    write_rollouts(tmp_path / "sums.jsonl", *({"question": f"Double {n}.", "answer": 2 * n} for n in range(6)))
    choices = ({"prompt": f"Pick {n}.", "choices": ["no", "yes"], "answer": "B"} for n in range(3))
    write_rollouts(tmp_path / "choices.jsonl", *choices)
    write_rollouts(tmp_path / "capital.jsonl", {"prompt": "The capital of Peru?", "answer": "Lima"})
    (tmp_path / "tracker.py").write_text(TRACKER)
    header = f'model = ["base", "org/tuned"]\nmodel_url = "{server.url}"\nplugin = ["qa", "tracker.py"]\n'
    (tmp_path / "suite.toml").write_text(f"{header}eval_workers = 0\n{BENCHMARKS}")
    return server


@pytest.fixture
def install_executor(monkeypatch, tmp_path):
    """Return a function that installs a class as the executor `local`."""

    def install(executor_class):
        monkeypatch.setitem(sys.modules, "local_executor", SimpleNamespace(Executor=executor_class))
        (metadata := tmp_path / "local_executor-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: local-executor\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[gym_host.executors]\nlocal = local_executor:Executor\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_two_commands_give_a_table_and_a_plot_and_the_suite_resumes(command, model):
    first = command("suite", "suite.toml", "-o", "out")
    assert (first.status, len(model.requests)) == (0, 32), first.err
    assert "[6/6] capital for org/tuned: 1 rollout" in first.err
    assert command("report", "out", "--plot", "out.png").out == first.out
    with Image.open("out.png") as image:
        assert image.width > 500
    assert list(get_rewards(command("report", "out", "--format", "json")).items()) == list(EXPECTED_REWARDS.items())
    path = Path("out/org%2Ftuned/sums.jsonl")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:9]))
    assert "only 9 of 12 rollouts" in command("report", "out").out
    assert (command("suite", "suite.toml", "-o", "out").out, len(model.requests)) == (first.out, 35)


@pytest.mark.parametrize(("file", "content"), [("choices.jsonl", "not JSON\n"), ("broken.py", "1 / 0\n")])
def test_broken_benchmark_does_not_stop_the_others(command, model, file, content):
    Path(file).write_text(content)
    if file.endswith(".py"):
        suite = Path("suite.toml")
        suite.write_text(suite.read_text().replace('name = "choices"', 'name = "choices"\nplugin = "broken.py"'))
    result = command("suite", "suite.toml", "-o", "out", "--json")
    assert result.status == 2 and "choices for base failed" in result.err
    assert get_rewards(result) == {name: reward for name, reward in EXPECTED_REWARDS.items() if "choices" not in name}
    assert [mean["mean_reward"] for mean in command("report", "out", "--json").json["means"]] == [None, None]
    suite = Path("suite.toml")
    suite.write_text(
        "[[benchmark]]".join(part for part in suite.read_text().split("[[benchmark]]") if "choices" not in part)
    )
    assert command("suite", "suite.toml", "-o", "out").status == 0
    assert [mean["mean_reward"] for mean in command("report", "out", "--json").json["means"]] == [0.75, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MINIMAL + MINIMAL.replace('"a"', '"b"') + "repeat = 2", "benchmark 'b': it has the unknown key 'repeat'; did"),
        (MINIMAL + "repeats = 0", "--repeats is wrong"),
        (MINIMAL + 'tasks = "absent.jsonl"', "no tasks file absent.jsonl"),
        (MINIMAL + "set.absent = 1", "no setting 'absent'"),
        (MINIMAL + 'model_key_variable = "ABSENT"', "must name a variable that is set"),
        (MINIMAL + 'output = "x"', "give --output on the command line"),
        (MINIMAL + MINIMAL.replace('"a"', '"A"'), "occurs twice"),
        (MINIMAL.replace("example_counter", "example_countre"), "did you mean 'example_counter'"),
        (MINIMAL.replace("reference", "referee"), "did you mean 'reference'"),
        (MINIMAL.replace('name = "a"', ""), "benchmark 1: it needs a name"),
        (MINIMAL.replace("[[benchmark]]", "[benchmark]"), "double brackets"),
        ('model = ["m", "m"]\n' + MINIMAL, "occurs twice"),
        ("model = []\n" + MINIMAL, "empty list"),
        ("model = [1.5]\n" + MINIMAL, "name in quotes"),
        ("model = [{temperature = 1}]\n" + MINIMAL, "a model needs a name"),
        ('model = [{name = "m", temprature = 1}]\n' + MINIMAL, "model 'm': it has the unknown key 'temprature'"),
        (MINIMAL + "[sampeling]\ntop_k = 1", "did you mean 'sampling'"),
    ],
)
def test_invalid_file_runs_nothing(command, text, expected):
    Path("suite.toml").write_text(text)
    result = command("suite", "suite.toml", "-o", "out")
    assert result.status == 2 and expected in result.err
    assert not Path("out").exists()


def test_model_overrides_benchmark_which_overrides_top_level_and_variables(tmp_path, monkeypatch):
    for name, value in {"MODEL": "other", "PLUGIN": "probe", "REPEATS": "9", "RETRIES": "7"}.items():
        monkeypatch.setenv(f"GYM_HOST_{name}", value)
    (tmp_path / "shared.toml").write_text("max_tokens = 5\ntemperature = 0.1")
    (tmp_path / "suite.toml").write_text("""
        model = ["..", {name = "hot", model = "m", temperature = 2, sampling.min_p = 0.1}]
        plugin = "example_counter"
        repeats = 2
        sampling = {top_k = 1, seed = 3}
        [slurm]
        partition = "gpu"
        [[benchmark]]
        name = "a"
        config = "shared.toml"
        temperature = 0.5
        sampling.top_k = 2
    """)
    suite = read_suite(tmp_path / "suite.toml", ["slurm"])
    agents = [run.setup.agent for run in suite.runs]
    assert [(agent.model, agent.temperature, agent.max_tokens) for agent in agents] == [("..", 0.5, 5), ("m", 2, 5)]
    assert agents[1].sampling == {"top_k": 2, "seed": 3, "min_p": 0.1}
    first = suite.runs[0]
    assert (first.setup.plugins, first.options.repeats, first.options.retries) == (["example_counter"], 2, 7)
    assert first.name.get_path(Path("out")) == Path("out/%2E./a.jsonl")
    assert suite.executor_tables == {"slurm": {"partition": "gpu"}}


@pytest.mark.slow
def test_shards_merge_and_resume_under_another_shard_count(command, model):
    assert command("suite", "suite.toml", "-o", "out", "--shard", "0/2").status == 0
    assert "only unmerged shards" in command("report", "out").err and not Path("tracked.txt").exists()
    assert get_rewards(command("suite", "suite.toml", "-o", "out", "--json")) == EXPECTED_REWARDS
    assert command("suite", "suite.toml", "-o", "out", "--shard", "1/3").status == 0
    assert get_rewards(command("suite", "suite.toml", "-o", "out", "--json")) == EXPECTED_REWARDS
    assert len(model.requests) == 32
    assert len(Path("out/base/sums.jsonl").read_bytes().splitlines()) == 12


def test_merge_keeps_the_finished_line_and_drops_an_interrupted_write(tmp_path, rows):

    name = RunName("m", "b")
    paths = [name.get_path(directory) for directory in (tmp_path, get_shard_directory(tmp_path, (0, 1)))]
    for path in paths:
        path.parent.mkdir(parents=True)
    write_rollouts(paths[0], make_rollout("a", None), make_rollout("b", 1), make_rollout("c", None, attempt=0))
    write_rollouts(paths[1], make_rollout("a", 0), make_rollout("b", 1), make_rollout("c", None, attempt=1))
    paths[1].write_text(paths[1].read_text() + '{"format_version": 1, "envi')
    merge_shards(tmp_path, name)
    merged = {row["task_id"]: row.get("reward", row.get("attempt")) for row in rows("m/b.jsonl")}
    assert (merged, len(rows("m/b.jsonl")), paths[1].exists()) == ({"a": 0, "b": 1, "c": 1}, 3, False)


@pytest.mark.slow
def test_executor_resumes_a_killed_shard_and_gives_the_same_figures(command, model, install_executor):
    submissions = []

    class LocalExecutor:
        def __init__(self, table):
            assert table == {"queue": "short"}

        async def run(self, jobs):
            submissions.append([job.index for job in jobs])
            for job in jobs:
                with job.log_path.open("ab") as log:
                    process = subprocess.Popen(job.command, stdout=log, stderr=log)
                while process.poll() is None:
                    paths = job.log_path.parent.glob("*/*.jsonl")
                    if job.index == 0 and len(jobs) > 1 and any(path.stat().st_size for path in paths):
                        process.kill()
                    await asyncio.sleep(0.005)
                yield job

    install_executor(LocalExecutor)
    Path("suite.toml").write_text(Path("suite.toml").read_text() + '[local]\nqueue = "short"\n')
    sharded = command("suite", "suite.toml", "-o", "sharded", "--executor", "local", "--shards", 2, "--json")
    assert (sharded.status, submissions) == (0, [[0, 1], [0]]), sharded.err
    tracked = Path("tracked.txt").read_text().splitlines()
    assert (len(tracked), tracked[0]) == (6, "base sums 12")
    assert sharded.json == command("suite", "suite.toml", "-o", "whole", "--json").json


@pytest.mark.parametrize(
    ("fault", "status", "expected", "call_count"),
    [
        ("exits", 2, "shard 0/1 ended 3 times without a new rollout", 3),
        ("raises", 2, "the executor failed: the queue is closed", 1),
        ("returns", 2, "returned before 1 of its jobs had ended", 1),
        ("interrupted", 130, "the same command resumes", 1),
    ],
)
def test_executor_is_closed_when_its_jobs_do_not_finish(command, install_executor, fault, status, expected, call_count):
    closed_calls = []

    class FaultyExecutor:
        def __init__(self, table):
            pass

        async def run(self, jobs):
            try:
                if fault == "raises":
                    raise ConfigurationError("the queue is closed")
                if fault == "interrupted":
                    os.kill(os.getpid(), signal.SIGINT)
                    await asyncio.Event().wait()
                if fault == "exits":
                    yield jobs[0]
            finally:
                closed_calls.append(jobs)

    install_executor(FaultyExecutor)
    Path("suite.toml").write_text(MINIMAL)
    result = command("suite", "suite.toml", "-o", "out", "--executor", "local")
    assert (result.status, len(closed_calls)) == (status, call_count) and expected in result.err


def test_merge_moves_attached_files_and_removes_those_of_replaced_lines(tmp_path):
    def build_rollout(path, reward, text):
        entry = {
            "name": "log.txt",
            "size": len(text),
            "sha256": hashlib.sha256(text.encode()).hexdigest(),
            "text": text,
        }
        return store_attachments(path, {**make_rollout("a", reward), "attached_files": [entry]})

    name = RunName("m", "b")
    merged_path, shard_path = name.get_path(tmp_path), name.get_path(get_shard_directory(tmp_path, (0, 1)))
    write_rollouts(merged_path, build_rollout(merged_path, None, "failed"))
    write_rollouts(shard_path, build_rollout(shard_path, 1, "finished"))
    merge_shards(tmp_path, name)
    assert read_attachment(merged_path, json.loads(merged_path.read_text())["attached_files"][0]) == b"finished"
    assert len(list(tmp_path.rglob("*log.txt"))) == 1


@pytest.mark.parametrize(
    ("models", "expected_keys"),
    [
        ('{name = "a", model_url = "URL:2/x"}, {name = "b", model_url = "URL:2/y"}', ["default", "default"]),
        ('"a", {name = "b", model_url = "URL:2"}', ["default", ""]),
        ('{name = "a", model_url = "URL:2"}, {name = "b", model_url = "URL:3"}', ["", ""]),
        ('"a", {name = "b", model_url = "URL:2", model_key_variable = "OTHER"}', ["default", "other"]),
        ('"a", {name = "b", model_url = "URL:2", model_key_variable = "OPENAI_API_KEY"}', ["default", "default"]),
        ('{name = "a", model_key_variable = ""}', [""]),
    ],
)
def test_default_key_is_not_shared_between_servers(tmp_path, monkeypatch, caplog, models, expected_keys):
    variables = {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1", "OPENAI_API_KEY": "default", "OTHER": "other"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = f'model = [{models}]\n[[benchmark]]\nname = "a"\nplugin = "example_counter"'
    (tmp_path / "suite.toml").write_text(text.replace("URL", "http://127.0.0.1"))
    assert [run.setup.agent.get_model_key() for run in read_suite(tmp_path / "suite.toml").runs] == expected_keys
    assert ("is not sent for" in caplog.text) == ("" in expected_keys[1:])


def test_named_key_is_sent_and_redacted(command, background, monkeypatch):
    key, headers = "plain-words-only", []

    class EchoingModel(ScriptedModel):
        async def _handle_request(self, scope, receive, send):
            headers.append(dict(scope["headers"]).get(b"authorization"))
            await super()._handle_request(scope, receive, send)

    monkeypatch.setenv("PROVIDER", key)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-provider")
    named, unnamed = (background(EchoingModel(lambda _: key)) for _ in range(2))
    Path("suite.toml").write_text(f"""
        model = [
            {{name = "named", model_url = "{named.url}", model_key_variable = "PROVIDER"}},
            {{name = "unnamed", model_url = "{unnamed.url}"}},
        ]
        benchmark = [{{name = "a", plugin = "example_counter", limit = 1, eval_workers = 0}}]
    """)
    assert command("suite", "suite.toml", "-o", "out").status == 0
    assert list(dict.fromkeys(headers)) == [f"Bearer {key}".encode(), None]
    assert key not in Path("out/named/a.jsonl").read_text()
