"""`evaluate()` and `evaluate_async()`: `gym-host eval` as a call, from a script, a running loop or a notebook."""

import asyncio
import os
from importlib import import_module
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from gym_host import ConfigurationError, EpisodeError, environment, evaluate, evaluate_async, read_rollouts
from gym_host.testing import serve

QUIZ = Path(__file__).with_name("quiz.py")
TASKS = [{"task_id": number, "prompt": "Go.", "level": number % 2} for number in range(6)]
NOTEBOOK = """
import asyncio, gym_host
cleaned = []

def doubled(number):
    return 2 * number

@gym_host.environment(tasks=[{"prompt": "Go.", "wait": 0}, {"prompt": "Stay.", "wait": 100}])
async def mine(episode):
    async def clean():
        await asyncio.sleep(0.01)
        cleaned.append(episode.task.prompt)

    episode.cleanup.register_cleanup("note", clean)
    await (await episode.agent()).respond()
    print("playing", episode.task.prompt, flush=True)
    await asyncio.sleep(episode.task.wait)
    return await gym_host.run_in_process(doubled, 0.25)

@mine.solution
def solve(task, turn):
    return "Done."

gym_host.evaluate([mine], agent="reference", limit=1)
"""


@environment(tasks=TASKS)
async def where_played(episode):
    await (await episode.agent()).respond()
    return os.getpid()


where_played.solution(lambda task, turn: "Done.")


def test_evaluate_returns_the_same_result_as_the_command(command, tmp_path, capsys):
    result = evaluate("example_counter", agent="reference", repeats=2, sample=3, output=tmp_path / "out.jsonl")
    assert capsys.readouterr() == ("", "gym-host: 6 of 6 rollouts graded, mean reward 1.000.\n")
    assert result.rollouts == list(read_rollouts(tmp_path / "out.jsonl")) and len(result.rollouts) == 6
    flags = ("--agent", "reference", "--repeats", 2, "--sample", 3, "-o", "out.jsonl", "--json")
    resumed = command("eval", "--plugin", "example_counter", *flags)
    assert resumed.json == result.summary and "has 6 of 6" in resumed.err


def test_keywords_take_python_values(gym_model, tmp_path, capsys):
    model = gym_model(lambda body: "Done.")
    (tmp_path / "prompt.txt").write_text("Be brief.")
    result = evaluate(
        [QUIZ],
        tasks=(task for task in TASKS),
        settings={"step": 2},
        model_url=model.url,
        temperature=0.5,
        top_p=None,
        sampling={"top_k": 3},
        system_prompt=tmp_path / "prompt.txt",
        task_id=range(4),
        where={"level": 1},
        shard=(0, 1),
        group_by="level",
        pass_threshold=0,
        tool_timeout=5,
        progress=False,
    )
    assert sorted(rollout["task_id"] for rollout in result.rollouts) == ["1", "3"]
    assert (list(result.summary["groups"]), result.summary["pass_at_k"]) == (["1"], {"1": 1})
    request = model.requests[0]
    assert (request["temperature"], request["top_k"], request["messages"][0]["content"]) == (0.5, 3, "Be brief.")
    assert capsys.readouterr().err == ""


async def test_plugin_object_runs_in_process_with_or_without_a_running_loop():
    results = [
        evaluate(where_played, agent="reference"),
        *await asyncio.gather(*(evaluate_async([where_played], agent="reference") for _ in range(2))),
    ]
    assert [result.summary["mean_reward"] for result in results] == [os.getpid()] * 3


def test_named_plugin_runs_in_a_worker_that_imports_the_callers_modules(tmp_path, monkeypatch):
    (tmp_path / "beside_the_script.py").write_text("from gym_host import Task\nclass Mine(Task): ...")
    monkeypatch.syspath_prepend(tmp_path)
    tasks = [*TASKS[1:], import_module("beside_the_script").Mine(prompt="Go.")]
    source = Path(__file__).read_text()
    played = source[source.index("\n@environment(tasks=TASKS)") : source.index("\ndef test_")].replace("TASKS", "[]")
    (tmp_path / "played.py").write_text(f"import os\nfrom gym_host import environment\n{played}")
    result = evaluate([tmp_path / "played.py"], tasks=tasks, agent="reference")
    assert result.summary["graded"] == 6 and result.summary["mean_reward"] != os.getpid()


async def test_evaluate_runs_on_a_remote_host():
    async with serve([QUIZ], agent="reference") as url:
        assert (await evaluate_async(url=url, tasks=TASKS, limit=2)).summary["graded"] == 2


def test_failures_are_printed_and_exceeding_max_failure_rate_raises(capsys, tmp_path):
    options = {"tasks": [TASKS[0], {"prompt": "Go.", "fault": "raises"}], "agent": "reference", "eval_workers": 0}
    assert evaluate([QUIZ], **options, max_failure_rate=0.5).summary["failures"] == 1
    assert "1 rollout failed with environment_error: RuntimeError: the grader" in capsys.readouterr().err
    with pytest.raises(EpisodeError, match=r"1 of 2 rollouts failed.*the grader"):
        evaluate([QUIZ], **options, max_failure_rate=0.1, output=tmp_path / "out.jsonl")
    assert len(list(read_rollouts(tmp_path / "out.jsonl"))) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"set": {}}, "did you mean 'settings'"),
        ({"repeats": 0}, "repeats: Input should be greater"),
        ({"task_id": []}, "it lists no task"),
        ({"where": {"level": []}}, "it lists no value"),
        ({"where": {"level": 5}}, "no task has '5' as its level"),
        ({"where": {"level": lambda level: level > 1}}, "not with a function"),
        ({"map": "prompt=question"}, "map is a dict"),
        ({"settings": ["step=2"]}, "settings is a dict"),
        ({"eval_workers": 2}, "eval_workers needs plugins given by name"),
    ],
)
def test_invalid_argument_raises_configuration_error(options, words):
    with pytest.raises(ConfigurationError, match=words):
        evaluate([where_played], agent="reference", **options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_evaluate_works_in_a_notebook(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, client = start_new_kernel(cwd=str(tmp_path))

    def cell(code, interrupt_at=None):
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("ename") or content.get("data", {}).get("text/plain", ""))
            if interrupt_at and interrupt_at in shown[-1]:
                kernel.interrupt_kernel()

        client.execute_interactive(code, output_hook=show, timeout=60, stop_on_error=False)
        return "".join(shown)

    try:
        shown = cell(NOTEBOOK)
        assert "\rgym-host: 1 of 1 done, reward 0.500" in shown and "<Evaluation mean_reward=0.5 " in shown
        assert "mean_reward=0.5" in cell("await gym_host.evaluate_async(mine, agent='reference', limit=1)")
        assert "mean_reward=1.0" in cell("gym_host.evaluate('example_counter', agent='reference')")
        assert "KeyboardInterrupt" in cell("gym_host.evaluate(mine, agent='reference', where={'wait': 100})", "Stay.")
        assert cell("cleaned") == "['Go.', 'Go.', 'Stay.']"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
