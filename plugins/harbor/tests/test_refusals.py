"""A task that cannot work in the sandbox is refused with a reason, and gets no grade."""

from pathlib import Path

import pytest

import gym_host as gh
from gym_host_harbor import validation

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
IMAGE = "FROM debian\nWORKDIR /app\n"

STATIC_REFUSALS = {
    "needs compose": {"environment/docker-compose.yaml": ""},
    "needs a GPU": {"task.toml": "[environment]\ngpus = 1"},
    "needs a TPU": {"task.toml": '[environment.tpu]\ntype = "v4"'},
    "needs MCP servers": {"task.toml": '[[environment.mcp_servers]]\nname = "a"'},
    "needs another system ('windows')": {"task.toml": '[environment]\nos = "windows"'},
    "needs another user ('app')": {"task.toml": '[agent]\nuser = "app"'},
    "needs another user ('1000')": {"task.toml": "[verifier]\nuser = 1000"},
    "compose, which": {"task.toml": 'artifacts = [{source = "/data", service = "db"}]'},
    "Terminal-Bench 1's format": {"task.toml": None, "instruction.md": None, "task.yaml": ""},
    "the host's variable 'HOME'": {"task.toml": '[verifier.env]\nA = "${HOME}"'},
    "task.toml is not valid TOML": {"task.toml": "[agent"},
    "task.toml cannot be read": {"task.toml": None},
    "invalid 'agent.timeout_sec'": {"task.toml": '[agent]\ntimeout_sec = "soon"'},
    "invalid 'steps.0.name'": {"task.toml": '[[steps]]\nname = ".."'},
    "memory and memory_mb disagree": {"task.toml": '[environment]\nmemory = "1G"\nmemory_mb = 100'},
    "instruction.md is not UTF-8": {"instruction.md": "Hello".encode("utf-16")},
    "instruction.md is empty": {"instruction.md": "\n"},
    "no tests/test.sh": {"tests/test.sh": None},
    "no solution to verify that it works without the network": {"task.toml": "", "solution/solve.sh": None},
    "no solution to verify that it works without its own image": {
        "environment/Dockerfile": IMAGE,
        "solution/solve.sh": None,
    },
}
VALIDATION_REFUSALS = {
    "after its own solution, the tests wrote no reward": {"tests/test.sh": "true"},
    "with nothing done, the tests wrote no reward": {"tests/test.sh": "true", "solution/solve.sh": None},
    "/solution/word: No such file": {
        "solution/word": "1",
        "tests/test.sh": "cat /solution/word >/logs/verifier/reward.txt",
    },
    "doing nothing earns 1, as much as its own solution": {
        "task.toml": "",
        "tests/test.sh": "no-such-program | cat; echo $((!$?)) >/logs/verifier/reward.txt",
    },
    "do not fit": {"task.toml": f"{OFFLINE}storage_mb = 1", "tests/data": bytes(2 << 20)},
    "the tests did not end in 0.1 s": {
        "task.toml": f"{OFFLINE}[verifier]\ntimeout_sec = 0.1",
        "tests/test.sh": "sleep 60",
    },
    "no-such-program: command not found": {"environment/Dockerfile": IMAGE, "solution/solve.sh": "no-such-program"},
    "the Dockerfile's RUN 'false' ended with status 1": {"environment/Dockerfile": f"{IMAGE}RUN false"},
    "'/usr/bin/tool' could not be written": {
        "environment/Dockerfile": f"{IMAGE}COPY tool /usr/bin",
        "environment/tool": "",
    },
    "working directory '/usr/src/app'": {"environment/Dockerfile": "FROM debian\nWORKDIR /usr/src/app"},
    "the healthcheck 'false'": {"task.toml": OFFLINE + 'healthcheck = {command = "false", interval_sec = 0}'},
}


@pytest.mark.parametrize("cases", [STATIC_REFUSALS, VALIDATION_REFUSALS], ids=["static", "validation"])
async def test_refusal_reason_names_the_cause(write_task, harbor, get_refusal_reason, cases):
    for index, files in enumerate(cases.values()):
        write_task(files, str(index))
    async with harbor(root="/") as host:
        for index, message in enumerate(cases):
            assert message in await get_refusal_reason(host, str(index))


async def test_escaping_and_dangling_symlinks_are_refused(write_task, harbor, get_refusal_reason):
    (write_task() / "tests/expected").symlink_to("../instruction.md")
    steps = {"task.toml": OFFLINE + '[[steps]]\nname = "a"', "steps/a/instruction.md": "Go.", "steps/a/tests/x": ""}
    (write_task(steps, "steps") / "steps/a/tests/gone").symlink_to("nothing")
    async with harbor() as host:
        assert "'tests/expected' is a symlink that points outside its directory" in await get_refusal_reason(host)
        assert "'steps/a/tests/gone' cannot be read" in await get_refusal_reason(host, "steps")


def test_refused_tasks_do_not_stop_the_run_or_lower_the_mean(write_task, command):
    for index in range(21):
        write_task(STATIC_REFUSALS["needs a GPU"], f"gpu-{index}")
    write_task({"solution/solve.sh": "true"}, "unsolved")
    write_task(name="works")
    arguments = ("--plugin", "harbor", "--set", "tasks_dir=tasks", "--agent", "reference", "--json", "-o", "out.jsonl")
    assert command("eval", *arguments).json["mean_reward"] == 1
    assert [each["failure"]["failure_kind"] for each in gh.read_rollouts("out.jsonl") if "reward" not in each] == [
        "task_refused"
    ] * 22


async def test_min_solution_reward_admits_a_solution_that_scores_below_1(
    write_task, harbor, get_refusal_reason, run_episode
):
    write_task({"tests/test.sh": "echo 0.8 >/logs/verifier/reward.txt"})
    async with harbor() as host:
        assert "the reward is 0.8" in await get_refusal_reason(host)
    async with harbor(min_solution_reward=0.8) as host:
        assert (await run_episode(host, None))[0].result.reward == 0.8


@pytest.mark.parametrize("inside", ["tasks", "cache"])
async def test_a_root_that_holds_the_tasks_or_the_cache_stops_the_run(write_task, harbor, tmp_path, inside):
    write_task()
    (tmp_path / inside).mkdir(exist_ok=True)
    with pytest.raises(gh.ConfigurationError, match="An agent could read"):
        async with harbor(root=tmp_path / inside):
            pass


def test_tests_in_a_system_directory_stop_the_run(write_task, command):
    path = write_task({"task.toml": OFFLINE + '[[steps]]\nname = "a"', "steps/a/instruction.md": "Go."})
    (path / "steps/a/tests").symlink_to(
        next(each for each in sorted(Path("/usr/share/doc").iterdir()) if each.is_dir())
    )
    completed = command(
        "eval", "--plugin", "harbor", "--set", "tasks_dir=tasks", "--agent", "reference", "-o", "out.jsonl"
    )
    assert completed.status == 2 and "An agent could read /usr/share" in " ".join(completed.err.split())


@pytest.mark.parametrize("bound", ["tasks", "cache"])
def test_agent_bind_of_the_tasks_or_the_cache_stops_the_run(write_task, command, tmp_path, bound):
    write_task()
    (tmp_path / bound).mkdir(exist_ok=True)
    agent = ("--agent", "command", "--agent-command", "true", "--agent-bind", tmp_path / bound)
    completed = command("eval", "--plugin", "harbor", "--set", "tasks_dir=tasks", *agent, "-o", "out.jsonl")
    assert completed.status == 2 and "An agent could read" in " ".join(completed.err.split())


@pytest.mark.parametrize("solution", ["python9 solve.py", "env python9 solve.py", "sh -c python9"])
async def test_refusal_begins_with_the_missing_program(write_task, harbor, get_refusal_reason, solution):
    write_task({"task.toml": "", "solution/solve.sh": solution})
    async with harbor() as host:
        assert "is refused: its solution needs the program 'python9'" in await get_refusal_reason(host)


@pytest.mark.parametrize(
    "files",
    [
        {"task.toml": f"{OFFLINE}[verifier]\ntimeout_sec = 0.1", "tests/test.sh": "sleep 60"},
        {"task.toml": f"{OFFLINE}[agent]\ntimeout_sec = 0.1", "solution/solve.sh": "sleep 60"},
        {"task.toml": f"{OFFLINE}build_timeout_sec = 0.1", "environment/Dockerfile": f"{IMAGE}RUN sleep 60"},
    ],
    ids=["tests", "solution", "setup"],
)
async def test_timeout_in_the_check_is_not_cached(write_task, harbor, get_refusal_reason, cache, files):
    write_task(files)
    async with harbor(root="/") as host:
        assert "The next episode checks it again" in await get_refusal_reason(host)
    assert not list(cache.glob("checks/*.json"))


async def test_failed_check_on_an_overloaded_machine_is_repeated(
    write_task, harbor, get_refusal_reason, run_episode, monkeypatch
):
    monkeypatch.setattr(validation, "_is_machine_overloaded", lambda: True)
    write_task({"solution/solve.sh": "true"})
    async with harbor() as host:
        await get_refusal_reason(host)
        write_task()
        assert (await run_episode(host, None))[0].result.reward == 0
