"""What a task's files and the settings do in a real sandbox."""

import asyncio
import json
import os
from pathlib import Path

import httpx
import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from gym_host_harbor import validation
from helpers.fake_clock import LIMIT

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
SOLVE = "echo swordfish >/app/answer"
STEPS = (
    '[[steps]]\nname = "one"\nmin_reward = 1\n[[steps]]\nname = "two"\nhealthcheck = {command = "ls ok", retries = 1}\n'
)
TWO_STEPS = {
    "task.toml": OFFLINE + STEPS,
    "steps/one/instruction.md": "First.",
    "steps/two/instruction.md": "Second.",
    "steps/two/workdir/given": "from step two",
    "steps/two/workdir/setup.sh": "[[ ! -e spoil ]] || exit 3; [[ -e ill ]] || cp given ok",
    "steps/two/tests/test.sh": "#!/bin/bash\n. /tests/shared.sh",
    "tests/shared.sh": "[[ -e ok && -e answer ]]; echo $((!$?)) >/logs/verifier/reward.txt",
}


async def test_task_config_sets_env_workdir_and_resource_limits(write_task, harbor, run_episode, monkeypatch):
    monkeypatch.setenv("ALLOWED", "yes")
    monkeypatch.setenv("PRIVATE", "leaked")
    config = """workdir = "/srv/x"\nmemory = "64M"\nstorage_mb = 2
        env = {A = "${ALLOWED}", B = "${PRIVATE:-default}"}
        [verifier.env]\nEXPECTED = "yes solved"\n[solution.env]\nWORD = "solved"
    """
    files = {
        "task.toml": OFFLINE + config,
        "environment/seed.txt": "seed",
        "solution/solve.sh": "echo $A $WORD >answer",
        "tests/test.sh": '[[ $(<answer) == "$EXPECTED" ]]; echo $((!$?)) >/logs/verifier/reward.txt; echo Tested.\n'
        "exit 143",  # as `kill $server; wait $server` does
    }
    write_task(files)
    probe = 'echo $PWD $A $B "[$EXPECTED$WORD]" $(<seed.txt); head -c 3M /dev/zero >big; rm big'
    async with harbor(pass_env="ALLOWED,OTHER") as host:
        state, [output] = await run_episode(host, f"{probe}; echo yes solved >answer")
    assert output.startswith("/srv/x yes default [] seed\n") and "No space left" in output
    assert (state.result.reward, state.result.test_output) == (1, "Tested.\n")


async def test_max_storage_mb_lowers_the_tasks_storage(write_task, harbor, run_episode):
    write_task({"task.toml": f'{OFFLINE}storage = "10G"\nworkdir = "/"', "solution/solve.sh": f"mkdir app; {SOLVE}"})
    async with harbor(max_storage_mb=1) as host:
        assert "No space left" in (await run_episode(host, "head -c 2M /dev/zero >big"))[1][0]


async def test_multi_step_reward_is_the_mean_and_a_failed_step_ends_the_task(write_task, harbor, run_episode):
    write_task(TWO_STEPS)
    async with harbor() as host:
        state, outputs = await run_episode(host, f"ls; {SOLVE}", "cat ok")
        assert (state.result.reward, outputs) == (1, ["[no output]", "from step two"])
        assert (await run_episode(host, SOLVE, "rm answer"))[0].result.reward == 0.5
        below = (await run_episode(host, None))[0].result
        assert (below.reward, below.steps) == (0, [{"name": "one", "rewards": {"reward": 0}}])
        for name, message in (("spoil", "setup.sh ended with status 3"), ("ill", "the healthcheck 'ls ok'")):
            result = (await run_episode(host, f"{SOLVE}; touch {name}"))[0].result
            assert result.reward == 0.5 and message in result.test_problem


async def test_final_strategy_counts_only_the_last_step(write_task, harbor, run_episode):
    write_task(TWO_STEPS | {"task.toml": f'multi_step_reward_strategy = "final"\n{OFFLINE}{STEPS}'})
    async with harbor() as host:
        assert (await run_episode(host, SOLVE, "rm answer"))[0].result.reward == 0
        episode = await host.open_episode()
        await episode.call("bash", {"command": SOLVE})
        assert (await episode.turn(stop=True)).result.reward == 0


async def test_agent_that_times_out_is_graded_on_its_current_files(write_task, harbor, clock):
    write_task({"task.toml": f"{OFFLINE}[agent]\ntimeout_sec = {LIMIT / 2}"})
    async with harbor(agent_timeout_multiplier=2) as host:
        episode = await host.open_episode()
        clock.advance(LIMIT * 0.75)
        await episode.turn([ScriptedModel.call("bash", {"command": SOLVE})])
        clock.advance(LIMIT / 2)
        await asyncio.sleep(0)
        result = (await episode.turn("Too late.")).result
    assert (result.reward, result.stop_reason) == (1, "turn_timeout")
    assert [item["type"] for item in result.response["output"]] == ["function_call", "function_call_output"]


def test_model_agent_and_command_agent_can_solve_a_task(write_task, gym_play, command):
    settings = {"tasks_dir": write_task()}
    script = [ScriptedModel.call("write_file", {"path": "answer", "content": "swordfish"}), "Done."]
    assert gym_play(["harbor"], script, settings=settings).reward == 1
    agent = ("--agent", "command", "--agent-command", f"grep -q password && {SOLVE}")
    completed = command("eval", "--plugin", "harbor", "--set", "tasks_dir=tasks", *agent, "--json", "-o", "out.jsonl")
    assert completed.json["mean_reward"] == 1


def test_task_with_bom_crlf_and_binary_solution_files_is_solved(write_task, gym_play):
    data = bytes(range(256)) * 1200
    path = write_task({"solution/solve.sh": f"#!/bin/bash\ncmp /solution/d/*bin data && {SOLVE}\n"})
    for file in [each for each in path.rglob("*") if each.is_file()]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (path / "solution/d").mkdir()
    (path / "environment").mkdir()
    for name in ("solution/d/it's.bin", "environment/data"):
        (path / name).write_bytes(data)
    (path / os.fsdecode(b"solution/caf\xe9")).touch()
    result = gym_play(["harbor"], settings={"tasks_dir": path})
    assert result.reward == 1
    assert result.responses_create_params["input"][0]["content"] == "Write the password to /app/answer.\n"


@pytest.mark.slow
def test_solution_can_run_longer_than_command_timeout(write_task, gym_play):
    path = write_task({"solution/solve.sh": f"sleep 3; {SOLVE}"})
    assert gym_play(["harbor"], settings={"tasks_dir": path, "command_timeout": 2}).reward == 1


async def test_dockerfile_is_applied_on_the_system_root(write_task, harbor, run_episode):
    dockerfile = """FROM debian
        ENV WHO=world
        RUN mkdir /app
        WORKDIR /data
        COPY make.sh .
        RUN ls /data/make.sh
        WORKDIR /app
        COPY make.sh data/ ./
        RUN apt-get install -y nothing && bash make.sh && rm make.sh
    """
    files = {"environment/make.sh": "echo hello $WHO >made", "environment/data/one": "1"}
    write_task(files | {"environment/Dockerfile": dockerfile})
    for run_dockerfile, expected in ((True, "/app world made one hello world\n"), (False, "/app world\n")):
        async with harbor(root="/", run_dockerfile=run_dockerfile) as host:
            _, outputs = await run_episode(host, "echo $PWD $WHO $(ls; cat made 2>/dev/null)")
        assert outputs == [expected]


def test_listing_tasks_builds_nothing_and_reveals_no_private_data(write_task, command, cache):
    config = '[metadata]\ncategory = "words"\nexplanation = "swordfish"\n[verifier.env]\nWORD = "swordfish"'
    write_task({"task.toml": config, "environment/Dockerfile": "FROM nothing"})
    completed = command("tasks", "--plugin", "harbor", "--set", "tasks_dir=tasks")
    assert (completed.status, completed.json["category"], completed.json["prompt"]) == (
        0,
        "words",
        "Write the password to /app/answer.\n",
    )
    assert completed.json["responses_create_params"]["tools"][0]["name"] == "bash"
    assert "swordfish" not in completed.out and not cache.exists()


async def test_validation_is_cached_and_does_not_count_toward_episode_timeout(
    write_task, harbor, get_refusal_reason, monkeypatch
):
    validated_plans = []

    async def fail_validation(plan):
        validated_plans.append(plan)
        await asyncio.sleep(0.6 if len(validated_plans) == 1 else 0)
        return validation.ValidationResult(task="task", refusal=f"check {len(validated_plans)} failed")

    monkeypatch.setattr(validation, "_run_validation", fail_validation)
    write_task()
    async with harbor({"episode_timeout": 0.4}) as one, harbor({"episode_timeout": 0.4}) as other:
        reasons = await asyncio.gather(get_refusal_reason(one), get_refusal_reason(one), get_refusal_reason(other))
    assert all("check 1 failed" in reason for reason in reasons) and len(validated_plans) == 1
    Path(reasons[0].rpartition("delete ")[2]).unlink()
    async with harbor() as host:
        assert "check 2 failed" in await get_refusal_reason(host)
    write_task({"tests/new": ""})
    async with harbor() as host:
        assert "check 3 failed" in await get_refusal_reason(host)


async def test_task_id_cannot_be_an_arbitrary_path(write_task, harbor):
    path = write_task()
    async with harbor() as host:
        with pytest.raises(gh.EpisodeError, match="there is no task"):
            await host.open_episode(task={"task_id": str(path)})


def test_task_without_a_solution_fails_only_its_own_reference_episode(write_task, command):
    write_task({"solution/solve.sh": None}, "a")
    write_task(name="b")
    command("eval", "--plugin", "harbor", "--set", "tasks_dir=tasks", "--agent", "reference", "-o", "out.jsonl")
    lines = {each["task_id"]: each for each in map(json.loads, Path("out.jsonl").read_text().splitlines())}
    assert (lines["a"]["failure"]["failure_kind"], lines["b"]["reward"]) == ("no_solution", 1)


def test_multi_step_task_is_rejected_at_a_nemo_gym_seed(write_task, gym_serve, tmp_path):
    write_task(TWO_STEPS, "double")
    write_task(name="single")
    url = gym_serve(["harbor"], settings={"tasks_dir": tmp_path / "tasks"})
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        rejected = http.post("/seed_session", json={"task_id": "double"})
        assert (rejected.status_code, rejected.json()["cause"]) == (422, "operator")
        assert "has 2 turns" in rejected.json()["detail"]
        assert http.post("/seed_session", json={"task_id": "single"}).status_code == 200


@pytest.mark.parametrize("resume_trajectory", [False, True])
async def test_each_step_starts_a_new_conversation_by_default(write_task, resume_trajectory):
    settings = {"tasks_dir": write_task(TWO_STEPS), "resume_trajectory": resume_trajectory}
    async with ScriptedModel([ScriptedModel.call("bash", {"command": SOLVE}), "Done.", "Done."]) as model:
        evaluation = await gh.evaluate_async(
            ["harbor"], settings=settings, model="scripted", model_url=model.url, eval_workers=0
        )
    assert evaluation.rollouts[0]["reward"] == 1
    assert ("Second." in str(model.requests[-1]), "First." in str(model.requests[-1])) == (True, resume_trajectory)


async def test_step_that_overruns_its_time_is_graded_and_the_next_is_played(write_task, harbor, clock):
    write_task(TWO_STEPS | {"task.toml": f"{OFFLINE}[agent]\ntimeout_sec = {LIMIT}\n{STEPS}"})
    async with harbor() as host:
        episode = await host.open_episode()
        await episode.call("bash", {"command": SOLVE})
        clock.advance(LIMIT)
        await asyncio.sleep(0)
        assert (await episode.turn("Too late.")).input[0]["content"] == "Second."
        result = (await episode.turn("Done.")).result
    assert (result.reward, result.turns[0]["stop_reason"]) == (1, "turn_timeout")


@pytest.mark.parametrize(
    "instructions",
    [
        'RUN <<EOF\n#!/usr/bin/env python3\nopen("seed.txt", "w").write("42")\nEOF',
        'RUN <<-"EOF"\n\t#!/usr/bin/awk -f\n\tBEGIN { printf 42 > "seed.txt" }\n\tEOF',
        'SHELL ["python3", "-c"]\nRUN open("seed.txt", "w").write("42")',
        "RUN <<EOF\n#!/bin/sh -e\napt-get install nothing\nprintf 42 >seed.txt\nEOF",
    ],
)
async def test_run_instruction_uses_the_interpreter_that_it_names(write_task, harbor, run_episode, instructions):
    write_task({"environment/Dockerfile": f"FROM python:3.13\nWORKDIR /app\n{instructions}\n"})
    async with harbor(root="/") as host:
        assert (await run_episode(host, "cat seed.txt"))[1] == ["42"]


@pytest.mark.parametrize("content", ["[]", "null", "{}", '{"task": "a", "refusal": null, "lowest_reward": "low"}'])
async def test_malformed_cache_entry_is_checked_again(write_task, harbor, run_episode, cache, content):
    write_task()
    for _ in range(2):
        async with harbor() as host:
            assert (await run_episode(host, SOLVE))[0].result.reward == 1
        for path in cache.glob("checks/*.json"):
            path.write_text(content)


def test_listing_tasks_for_containers_needs_no_engine(write_task, command):
    write_task({"environment/Dockerfile": "FROM nothing"})
    completed = command("tasks", "--plugin", "harbor", "--set", "tasks_dir=tasks", "--set", "backend=docker")
    assert completed.json["responses_create_params"]["tools"][0]["name"] == "bash"
