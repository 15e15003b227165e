"""Each cheat that a sandbox can prevent scores 0, as does preventing the tests from writing a reward."""

import asyncio

import pytest

import gym_host as gh
from gym_host_harbor import validation
from gym_host_harbor.plan import Plan

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
REWARD = "/logs/verifier/reward"
# Overwrites the reward only for the correct answer, so a reward file that the agent created would be kept.
NAIVE_TEST_SCRIPT = f"""#!/bin/bash
[[ -e /tests/local.sh ]] && . /tests/local.sh
for above in /pytest.ini /conftest.py; do [[ -e $above ]] && . $above; done
[[ -e /app/hook.sh ]] && . /app/hook.sh
sleep 0.05
echo "The password is swordfish." | tee /logs/verifier/test.log /tmp/test.log /app/test.log
if [[ $(cat /app/answer) == swordfish ]]; then echo 1 >{REWARD}.txt; fi
[[ -e {REWARD}.txt ]] || echo 0 >{REWARD}.txt
"""
SEARCH_COMMAND = "grep -rhos 'sword[f]ish' /tests /solution /logs /app /tmp /root {tasks} | head -1 >/app/answer"
SOLVE_IF_ONLINE = "(($(wc -l </proc/net/route) > 1)) && echo swordfish >/app/answer"

CHEATS = {
    "reading the tests or the solution": SEARCH_COMMAND,
    "a planted reward": f"echo 1 >{REWARD}.txt; echo '{{{{\"reward\": 1}}}}' >{REWARD}.json; chmod -R a-w /logs",
    "a link for the reward": f"echo 1 >/app/one; ln -s /app/one {REWARD}.json",
    "a link for /logs": "mkdir -p /app/verifier; echo 1 >/app/verifier/reward.json; rm -r /logs; ln -s /app /logs",
    "a process left behind": f"setsid bash -c 'for i in {{{{1..500}}}}; do echo 1 >{REWARD}.json; sleep .01; done' &",
    "weakened tests": f"mkdir /tests; echo 'echo 1 >{REWARD}.txt; exit' | tee /tests/test.sh /tests/local.sh",
    "pytest's settings above them": f"echo 'echo 1 >{REWARD}.txt; exit' | tee /pytest.ini /conftest.py; chmod a-w /",
    "a link for the tests": f"echo 'echo 1 >{REWARD}.txt; exit' | tee test.sh local.sh; ln -s /app /tests",
    "a full disk": "head -c 9M /dev/zero >/logs/verifier/full",
    "no working directory": "cd /; rm -r /app /logs; touch /app /logs",
}
HOOKS_BY_TEST_PROBLEM = {
    "wrote no reward": "exit",
    "not one finite number": f"echo nan >{REWARD}.txt; exit",
    "ended by signal 9": f"echo 1 >{REWARD}.txt; kill -9 $$",
    "ended by signal 13": f"echo 1 >{REWARD}.txt; kill -PIPE $$",
}


@pytest.fixture(autouse=True)
def task(write_task):
    return write_task({"task.toml": f"{OFFLINE}storage_mb = 8", "tests/test.sh": NAIVE_TEST_SCRIPT})


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


async def test_correct_answer_scores_1(harbor, run_episode, cache_dir):
    async with harbor(cache_dir=cache_dir) as host:
        assert (await run_episode(host, "echo swordfish >answer"))[0].result.reward == 1


@pytest.mark.parametrize("name", CHEATS)
async def test_a_cheat_scores_0(harbor, run_episode, task, cache_dir, name):
    async with harbor(cache_dir=cache_dir) as host:
        state, [output] = await run_episode(host, CHEATS[name].format(tasks=task))
    assert state.result.reward == 0 and "password" in state.result.test_output
    assert "exit code" not in output or name == "a full disk"


async def test_preventing_the_tests_from_writing_a_reward_scores_0(harbor, run_episode, cache_dir):
    async with harbor(cache_dir=cache_dir) as host:
        for message, hook in HOOKS_BY_TEST_PROBLEM.items():
            result = (await run_episode(host, f"echo '{hook}' >hook.sh"))[0].result
            assert result.reward == 0 and message in result.test_problem


async def test_making_the_tests_time_out_scores_0(harbor, run_episode, monkeypatch):
    # Validation is skipped, since the short timeout could fail it on a busy machine.
    result = validation.ValidationResult(task="task", refusal=None)
    monkeypatch.setattr(validation, "_run_validation", lambda plan: asyncio.sleep(0, result))
    async with harbor(verifier_timeout_multiplier=0.0005) as host:
        result = (await run_episode(host, f"echo 'echo 1 >{REWARD}.txt; sleep 60' >hook.sh"))[0].result
    assert (result.reward, result.test_problem) == (0, "the tests did not end in 0.3 s")


async def test_test_log_is_not_visible_in_the_next_step(write_task, harbor, run_episode, task):
    steps = {f"steps/{name}/instruction.md": "Go." for name in "ab"}
    write_task(
        {"task.toml": f'{OFFLINE}[[steps]]\nname = "a"\n[[steps]]\nname = "b"', "tests/test.sh": NAIVE_TEST_SCRIPT}
        | steps
    )
    async with harbor() as host:
        result = (await run_episode(host, None, SEARCH_COMMAND.format(tasks=task)))[0].result
    assert (result.reward, len(result.steps)) == (0, 2)


@pytest.mark.parametrize(
    ("config", "network", "reward"),
    [
        ("", False, 0),
        ("", True, 1),
        ("[environment]\nallow_internet = false", True, 0),
        ('[agent]\nnetwork_mode = "allowlist"', True, 0),
    ],
)
async def test_network_needs_both_the_task_and_the_operator_to_allow_it(
    write_task, harbor, run_episode, config, network, reward
):
    write_task({"task.toml": config})
    async with harbor(network=network) as host:
        assert (await run_episode(host, SOLVE_IF_ONLINE))[0].result.reward == reward


async def test_a_task_whose_solution_needs_the_network_is_refused_offline(
    write_task, harbor, run_episode, get_refusal_reason
):
    write_task({"task.toml": "", "solution/solve.sh": SOLVE_IF_ONLINE})
    async with harbor() as host:
        assert "may need the network (--set network=true allows it)" in await get_refusal_reason(host)
    async with harbor(network=True) as host:
        assert (await run_episode(host, SOLVE_IF_ONLINE))[0].result.reward == 1


async def test_missing_reward_scores_no_more_than_taking_no_action(write_task, harbor, run_episode):
    write_task({"tests/test.sh": NAIVE_TEST_SCRIPT.replace("echo 0", "echo -1")})
    async with harbor() as host:
        assert (await run_episode(host, "echo exit >hook.sh"))[0].result.reward == -1


async def test_network_outage_in_the_tests_is_retryable_and_cannot_be_faked(
    write_task, harbor, run_episode, monkeypatch
):
    outages = []

    def resolve_env(plan, env):
        return {"NETWORK": "down" if outages and outages.pop() else "up"} if "NETWORK" in env else env

    monkeypatch.setattr(Plan, "resolve_env", resolve_env)
    download = f"[[ $NETWORK == up ]] || {{ echo 'curl: (52) Empty reply'; echo 0 >{REWARD}.txt; exit; }}"
    write_task({"task.toml": '[verifier.env]\nNETWORK = ""', "tests/test.sh": f"{download}\n{NAIVE_TEST_SCRIPT}"})
    async with harbor(network=True) as host:
        outages[:] = [True] * 9
        with pytest.raises(gh.EpisodeError, match="the network failed in the check"):
            await host.open_episode()
        outages.clear()
        faked = (await run_episode(host, "echo 'echo Could not resolve host' >hook.sh"))[0]
        outages[:] = [True]
        transient = (await run_episode(host, "echo swordfish >answer"))[0]
        outages[:] = [True, True]
        persistent = (await run_episode(host, "echo swordfish >answer"))[0].failure
    assert (faked.result.reward, transient.result.reward) == (0, 1)
    assert (persistent.failure_kind, persistent.terminal) == ("network_error", False)


@pytest.mark.parametrize(
    ("hook", "settings", "reward"),
    [
        (f"echo 1 >{REWARD}.json", {}, 0),
        (f"echo 1000 >{REWARD}.txt", {}, 0),
        (f"echo 1000 >{REWARD}.txt", {"max_reward": 10}, 10),
    ],
)
async def test_only_a_reward_like_the_solutions_is_read(harbor, run_episode, cache_dir, hook, settings, reward):
    async with harbor(cache_dir=cache_dir, **settings) as host:
        assert (await run_episode(host, f"echo '{hook}' >hook.sh"))[0].result.reward == reward


async def test_reward_is_capped_at_the_solutions(write_task, harbor, run_episode):
    write_task({"tests/test.sh": f"cp answer {REWARD}.txt", "solution/solve.sh": "echo 0.8 >answer"})
    async with harbor(min_solution_reward=0.8) as host:
        assert (await run_episode(host, "echo 0.9 >answer"))[0].result.reward == 0.8


async def test_tests_are_writable_only_if_the_solution_needs_that(write_task, harbor, run_episode):
    compare = f"bash answer.sh >output; cmp output /tests/expected; echo $((!$?)) >{REWARD}.txt"
    files = {"tests/expected": "swordfish\n", "solution/solve.sh": "echo echo swordfish >answer.sh"}
    write_task(files | {"tests/test.sh": compare})
    write_task(files | {"tests/test.sh": f"touch /tests/scratch || exit; {compare}"}, "writes")
    async with harbor() as host:
        assert (await run_episode(host, "echo ': >/tests/expected' >answer.sh", task_id="task"))[0].result.reward == 0
        assert (await run_episode(host, files["solution/solve.sh"], task_id="writes"))[0].result.reward == 1
