"""The agent's patch and a task's artifacts are kept, and `replay` regrades a command agent from its files."""

from pathlib import Path

import pytest

import gym_host as gh

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
SOLVE = "echo swordfish >/app/answer"
PLUGIN = ("--plugin", "harbor", "--set", "tasks_dir=tasks")


async def test_patch_and_artifacts_are_attached(write_task, harbor, run_episode):
    artifacts = '["answer", "/missing", {source = "/srv", destination = "site", exclude = ["cache", "*.tmp"]}]'
    write_task({"task.toml": f"artifacts = {artifacts}\n{OFFLINE}", "environment/answer": "old\n"})
    work = f"{SOLVE}; mkdir -p /srv/a/cache; touch /srv/a/{{page,b.tmp,cache/c}}; echo note >/logs/artifacts/note"
    async with harbor() as host:
        result = (await run_episode(host, f"{work}; ln -s /etc/passwd /srv/link"))[0].result
    files = {entry["name"]: entry["text"] for entry in result.attached_files}
    assert "-old\n+swordfish\n" in files.pop("changes.patch")
    assert files == {
        "artifacts/logs/artifacts/note": "note\n",
        "artifacts/app/answer": "swordfish\n",
        "artifacts/site/a/page": "",
    }


async def test_separate_verifier_gets_only_the_artifacts(write_task, harbor, run_episode):
    config = f'artifacts = ["/app/run"]\n{OFFLINE}[verifier]\nenvironment_mode = "separate"\n'
    config += '[[verifier.collect]]\ncommand = "chmod +x /app/run"'
    test_script = ". ./hook.sh; [[ $(./run) == swordfish ]]; echo $((!$?)) >/logs/verifier/reward.txt"
    solution = "echo 'echo swordfish' >run"
    write_task({"task.toml": config, "tests/test.sh": test_script, "solution/solve.sh": solution})
    cheat = "echo 'echo 1 >/logs/verifier/reward.txt; exit' >hook.sh"
    async with harbor() as host:
        assert [(await run_episode(host, line))[0].result.reward for line in (solution, cheat)] == [1, 0]


def run_command_agent(command, line, *flags):
    arguments = ("--agent", "command", "--agent-command", line, "-o", "out.jsonl", "--json", *flags)
    assert command("eval", *PLUGIN, *arguments).json["mean_reward"] == 1


def test_command_agents_patch_omits_the_tasks_setup(write_task, command):
    write_task({"environment/provided.txt": "from the setup\n"})
    run_command_agent(command, f"{SOLVE}; echo edited >>provided.txt")
    (patch,) = (path.read_text() for path in Path(".gym-host/files").glob("*/*-changes.patch"))
    assert " from the setup\n+edited\n" in patch


def test_command_agent_is_regraded_from_its_saved_files(write_task, command):
    test_script = "[[ $(cat /app/answer /opt/outside) == $'swordfish\\nok' ]]; echo $((!$?)) >/logs/verifier/reward.txt"
    solution = f"{SOLVE}; mkdir -p /opt; echo ok >/opt/outside"
    write_task({"tests/test.sh": test_script, "solution/solve.sh": solution})
    run_command_agent(command, f"{solution}; touch extra")
    report = command("replay", "out.jsonl", *PLUGIN, "--json").json
    assert (report["changed"], report["mean_reward"]) == (0, 1)
    write_task({"tests/test.sh": f"[[ ! -e extra ]] && {test_script}", "solution/solve.sh": solution})
    report = command("replay", "out.jsonl", *PLUGIN, "--json").json
    assert (report["diverged"], report["mean_reward"]) == (0, 0)


@pytest.mark.parametrize(
    ("line", "flags", "reason"),
    [
        (SOLVE, ["--max-attachment-bytes", "0"], "were not saved"),
        (f"{SOLVE}; head -c 99999 /dev/urandom >big", ["--max-attachment-bytes", "9999"], "--max-attachment-bytes"),
        (f"{SOLVE}; echo $SERVICE_API_KEY >/tmp/key", ["--agent-env", "SERVICE_API_KEY"], "a secret was redacted"),
    ],
)
def test_replay_says_why_the_saved_files_do_not_suffice(write_task, command, monkeypatch, line, flags, reason):
    monkeypatch.setenv("SERVICE_API_KEY", key := "sk-0123456789abcdefghijklmn")
    write_task()
    run_command_agent(command, line, *flags)
    assert not any(key.encode() in path.read_bytes() for path in Path(".gym-host").rglob("*") if path.is_file())
    completed = command("replay", "out.jsonl", *PLUGIN, "-o", "regraded.jsonl")
    (rollout,) = gh.read_rollouts("regraded.jsonl")
    assert reason in rollout["failure"]["failure_reason"] and "-> 0.0" not in completed.out


def test_replay_does_not_grade_work_that_needs_the_agents_processes(write_task, command):
    solution = "sleep 60 >/dev/null 2>&1 & echo $! >pid; until grep -q sleep /proc/$!/comm; do :; done"
    test_script = "grep -q sleep /proc/$(<pid)/comm; echo $((!$?)) >/logs/verifier/reward.txt"
    write_task({"tests/test.sh": test_script, "solution/solve.sh": solution})
    run_command_agent(command, solution)
    completed = command("replay", "out.jsonl", *PLUGIN)
    assert "left processes running" in completed.out and "-> 0.0" not in completed.out
