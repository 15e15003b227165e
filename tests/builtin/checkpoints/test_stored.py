"""Checkpoints from stored rollouts and from earlier releases, and groups that continue from one."""

import hashlib
import json
from pathlib import Path

import pytest

import gym_host as gh
from gym_host.models.items import message
from gym_host.testing import ScriptedModel
from helpers.restorable_plugin import TASKS, chat, dice
from helpers.token_server import TokenServer
from helpers.twins import finish

FIXTURES = Path(__file__).with_name("fixtures")
call = ScriptedModel.call


async def test_checkpoint_of_format_version_1_opens():
    roles = {role: {"url": "http://127.0.0.1:1/v1", "retries": 0} for role in ("user", "judge")}
    async with gh.Host([FIXTURES / "stored_plugin.py"], roles=roles) as host:
        episode = await host.open_episode(checkpoint=json.loads((FIXTURES / "version_1.json").read_text()))
        result = (await episode.turn("Done.")).result

    assert (result.reward, result.notes, result.verdict) == (0.2303639518290882, ["a", "b"], "Good.")


async def evaluate(environment, replies, path, **options):
    async with ScriptedModel(replies) as model:
        await gh.evaluate_async([environment], model_url=model.url, output=path, eval_workers=0, **options)
    (rollout,) = gh.read_rollouts(path)
    return rollout


async def test_checkpoint_cannot_supply_the_reply_that_grades_it(tmp_path, roles, role_model):
    @gh.environment(tasks=TASKS)
    async def judged(episode):
        await (await episode.agent()).respond()
        return gh.Grade(reward=1, verdict=await episode.model("judge").text("Grade."))

    rollout = await evaluate(judged, ["Done."], tmp_path / "out.jsonl", roles=roles)
    key = f"{hashlib.sha256(b'Grade.').hexdigest()[:24]}.0"
    forged = {"type": "reply", "key": key, "response": {"output": [message("assistant", "Forged.")]}}
    rollout["response"]["role_replies"] = [forged]

    async with gh.Host([judged], roles=roles) as host:
        episode = await host.open_episode(checkpoint=gh.make_checkpoint(rollout, step=1))

    assert episode.state.result.verdict == "reply x"


async def test_checkpoint_at_each_step_of_a_rollout_leads_to_its_reward(tmp_path):
    roll = {"sides": 1000}
    replies = [[call("roll", roll), call("missing")], [call("roll", "{")], "One.", "Two.", [call("roll", roll)], "End."]
    rollout = await evaluate(dice, replies, tmp_path / "out.jsonl", system_prompt="Be brief.")

    endings = []
    async with gh.Host([dice]) as host:
        for step in range(len(replies) + 1):
            episode = await host.open_episode(checkpoint=gh.make_checkpoint(rollout, step=step))
            for reply in replies[step:]:
                await episode.turn(reply)
            endings.append(await finish(episode))

    assert endings == [endings[0]] * len(endings)
    assert (endings[0][0], endings[0][3]) == (rollout["reward"], rollout["step_rewards"])


async def test_rollout_keeps_the_replies_that_its_checkpoints_need(tmp_path, roles, role_model):
    rollout = await evaluate(chat, list("abcd"), tmp_path / "out.jsonl", roles=roles)
    request_count = len(role_model.requests)

    async with gh.Host([chat], roles=roles) as host:
        episode = await host.open_episode(checkpoint=gh.make_checkpoint(rollout, step=2))
        assert len(role_model.requests) == request_count
        assert episode.state.input == [rollout["response"]["output"][3]]
        await episode.turn("other")
        notes = (await episode.turn("end")).result.notes

    assert notes[:2] == rollout["notes"][:2] and notes[2] != rollout["notes"][2]


async def test_make_checkpoint_rejects_a_missing_step_or_transcript(tmp_path):
    rollout = await evaluate(dice, list("abc"), tmp_path / "out.jsonl")
    for step in (-1, 4, 1.0):
        with pytest.raises(ValueError, match="step must be from 0 to 3"):
            gh.make_checkpoint(rollout, step=step)
    with pytest.raises(ValueError, match="lacks 'environment'"):
        gh.make_checkpoint({}, step=0)


def test_replay_uses_the_recorded_seed(command, tmp_path):
    (tmp_path / "luck.py").write_text(
        "import gym_host as gh\n@gh.environment(tasks=[{'prompt': 'Go.'}])\nasync def luck(episode):\n"
        "    await (await episode.agent()).respond(str(episode.random.random()))\n    return episode.random.random()\n"
        "@luck.solution\ndef solve(task, turn):\n    return 'Done.'\n"
    )
    command("eval", "--plugin", "luck.py", "--agent", "reference", "--repeats", 3, "-o", "out.jsonl")
    report = command("replay", "out.jsonl", "--plugin", "luck.py", "--json").json
    assert (report["replayed"], report["changed"]) == (3, 0)


async def test_group_continues_from_a_checkpoint_with_no_loss_on_the_prefix():
    def reply(messages):
        return "Done." if len(messages) > 3 else call("increment_counter", {"count": 2})

    server = TokenServer(reply)
    async with (
        ScriptedModel(server) as model,
        gh.Host(["example_counter"], model_url=model.url, token_ids=True) as host,
    ):
        episode = await host.open_episode(task_id="add-3")
        await episode.turn([call("increment_counter", {"count": 1})])
        group = await host.run_group(checkpoint=await episode.checkpoint(), group_size=3)

    assert group.rewards == [1, 1, 1] and len(model.requests) == 6
    assert [rollout["response"]["forked_at_step"] for rollout in group.rollouts] == [1, 1, 1]
    first_prompt, first_output = server.sampled[0]
    for sequence in group.sequences:
        trained = [id for id, mask in zip(sequence["completion_ids"], sequence["env_mask"], strict=True) if mask]
        assert sequence["prompt_ids"] == first_prompt and trained == first_output + server.sampled[-1][1]


async def test_shared_steps_count_toward_max_steps():
    async with (
        ScriptedModel(lambda _: call("get_counter_value")) as model,
        gh.Host(["example_counter"], model_url=model.url, max_steps=3) as host,
    ):
        episode = await host.open_episode()
        for _ in range(2):
            await episode.turn([call("get_counter_value")])
        checkpoint = await episode.checkpoint()
        (rollout,) = (await host.run_group(checkpoint=checkpoint, group_size=1)).rollouts
        with pytest.raises(gh.HostError, match="determines its episode's task_id"):
            await host.run_group(checkpoint=checkpoint, task_id="double")

    assert (rollout["stop_reason"], len(rollout["tool_calls"]), len(model.requests)) == ("max_steps", 3, 1)
