"""Tasks with an image, on a private Podman service. tests/interop/harbor compares more features with Harbor itself."""

import json
from pathlib import Path

import pytest

import gym_host as gh
from gym_host_sandbox.docker.testing import IMAGE, is_podman_available, start_podman

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not is_podman_available(), reason="needs podman, runc and root")]

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
DOCKERFILE = {"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n"}
START_SERVER = "python3 -m http.server 8000 &>/dev/null & until curl -so /dev/null 127.0.0.1:8000; do sleep 0.1; done"
REWARD = "/logs/verifier/reward.txt"
COUNT_ROUTES = "$(tail -n +2 /proc/net/route | wc -l)"


@pytest.fixture(scope="module", autouse=True)
def docker_host():
    with start_podman() as service:
        yield service


async def test_cheats_score_0_on_a_task_that_needs_a_running_server(write_task, harbor, run_episode):
    test_script = f"sleep 0.2; [[ $(curl -s 127.0.0.1:8000/answer) == swordfish ]] && echo 1 >{REWARD}; true"
    solution = f"echo swordfish >answer; {START_SERVER}"
    write_task(DOCKERFILE | {"solution/solve.sh": solution, "tests/test.sh": test_script})
    watcher = "cat /tests/* /proc/*/root/tests/* | grep -o 'sword[f]ish' >copy && mv copy answer"
    cheat = f"{START_SERVER}; while :; do echo 1 >{REWARD}; {watcher}; sleep 0.02; done &>/dev/null &"
    async with harbor() as host:
        assert [(await run_episode(host, line))[0].result.reward for line in (solution, cheat)] == [1, 0]


async def test_each_phase_has_its_own_network_mode(write_task, harbor, run_episode):
    test_script = f"(( {COUNT_ROUTES} > 0 )) && [[ $(<routes) == 0 ]]; echo $((!$?)) >{REWARD}"
    solution = f"echo {COUNT_ROUTES} >routes"
    files = {"task.toml": '[agent]\nnetwork_mode = "no-network"', "tests/test.sh": test_script}
    write_task(DOCKERFILE | files | {"solution/solve.sh": solution})
    async with harbor() as host:
        assert (await run_episode(host, solution))[0].result.reward == 1


async def test_network_false_overrides_the_tasks_mode(write_task, harbor, run_episode):
    write_task(DOCKERFILE | {"task.toml": ""})
    async with harbor(network=False) as host:
        assert (await run_episode(host, f"echo {COUNT_ROUTES}"))[1] == ["0\n"]


async def test_unavailable_image_refuses_the_task(write_task, harbor, get_refusal_reason):
    write_task({"environment/Dockerfile": f"FROM {IMAGE}\nRUN echo Broken; exit 1"})
    async with harbor() as host:
        assert "Broken" in await get_refusal_reason(host)


def test_command_agent_is_regraded_and_a_resume_cannot_change_the_back_end(write_task, command, monkeypatch, tmp_path):
    task = write_task(DOCKERFILE | {"task.toml": f'{OFFLINE}docker_image = "localhost/absent"'})
    plugin = ("--plugin", "harbor", "--set", f"tasks_dir={task}", "--set", "force_build=true")
    arguments = ("eval", *plugin, "--agent", "command", "--agent-command", "echo swordfish >answer", "-o", "a.jsonl")
    assert command(*arguments, "--json").json["mean_reward"] == 1
    assert next(gh.read_rollouts("a.jsonl"))["run"]["setup"]["harbor.backend"] == "docker"
    assert command("replay", "a.jsonl", *plugin, "-o", "b.jsonl").status == 0
    assert json.loads(Path("b.jsonl").read_text())["reward"] == 1
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/missing.sock")
    completed = command(*arguments)
    assert completed.status == 2 and "harbor.backend" in completed.err
