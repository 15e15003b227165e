"""`fork()` and `checkpoint()`, on a `Host` and over HTTP."""

import asyncio
import json
import random

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from helpers import restorable_plugin
from helpers.restorable_plugin import TASKS, Tickets

call = ScriptedModel.call


@pytest.fixture
async def host(roles):
    async with gh.Host([restorable_plugin, "example_counter"], roles=roles) as host:
        yield host


@pytest.fixture(params=["fork", "checkpoint"])
def copy_episode(request, host):
    async def copy_episode(episode):
        if request.param == "fork":
            return await episode.fork()
        return await host.open_episode(checkpoint=json.loads(json.dumps(await episode.checkpoint())))

    return copy_episode


async def test_fork_is_independent_of_its_parent(host, copy_episode):
    episode = await host.open_episode(environment="example_counter", task_id="add-3")
    await episode.call("increment_counter", {"count": 1})
    await episode.turn([call("increment_counter", {"count": 1})])

    fork = await copy_episode(episode)

    assert fork.id != episode.id and fork.state.input == episode.state.input
    assert [message["role"] for message in fork.messages] == ["user", "assistant", "tool"]
    assert (await fork.call("increment_counter", {"count": 1})).output == 6
    assert (await episode.call("get_counter_value")).output == 5
    result = (await fork.turn("done")).result
    assert (result.reward, len(result.tool_calls), result.response["forked_at_step"]) == (1, 3, 1)
    assert (await episode.turn("done")).result.reward == 0


async def test_fork_draws_the_same_random_values(host, copy_episode):
    episode = await host.open_episode(environment="dice")
    await episode.turn([call("roll", {"sides": 1000})])
    await episode.turn("next")
    fork = await copy_episode(await copy_episode(episode))

    results = []
    for twin in (episode, fork):
        for output in ([call("roll", {"sides": 1000})], "next", "done"):
            state = await twin.turn(output)
        results.append(state.result)

    assert results[0].reward == results[1].reward and results[0].step_rewards == results[1].step_rewards
    assert results[0].response["random_seed"] == results[1].response["random_seed"]


async def test_episodes_have_different_seeds(host):
    episodes = [await host.open_episode(environment="dice", episode_id="same") for _ in range(8)]
    assert len({episode.input[0]["content"] for episode in episodes}) > 1


async def test_restoring_calls_no_model(host, copy_episode, role_model):
    episode = await host.open_episode(environment="chat")
    await episode.turn("first")
    await episode.turn("second")
    request_count = len(role_model.requests)

    fork = await copy_episode(await copy_episode(episode))

    assert len(role_model.requests) == request_count and fork.state.input == episode.state.input
    original, forked = [(await twin.turn("third", stop=True)).result for twin in (episode, fork)]
    assert forked.notes == original.notes and len(forked.notes) == 2
    assert forked.response["role_usage"] == original.response["role_usage"]


async def test_toolset_is_restored_from_snapshots_without_running_its_calls(host, copy_episode):
    episode = await host.open_episode(environment="tickets")
    issued = [(await episode.call("issue")).output]
    await episode.turn("next")
    issued += [(await episode.turn([call("issue")])).input[0]["output"], (await episode.call("issue")).output]
    run_count = Tickets.run_count

    fork = await copy_episode(await copy_episode(episode))

    assert Tickets.run_count == run_count
    await episode.call("issue")
    result = (await fork.turn("done")).result
    assert (result.counts, result.issued) == ([1, 3], issued)
    assert [record["output"] for record in result.tool_calls] == issued


async def test_other_tool_reads_the_restored_state_of_a_toolset(host, copy_episode):
    episode = await host.open_episode(environment="submitted")
    for name in ("issue", "submit", "issue", "issue", "submit", "submit", "issue"):
        await episode.call(name)
    run_count = Tickets.run_count

    fork = await copy_episode(await copy_episode(episode))

    assert Tickets.run_count == run_count
    assert (await fork.checkpoint())["events"] == (await episode.checkpoint())["events"]
    assert (await fork.turn("done")).result.counts == [1, 3, 3]


async def test_snapshot_covers_the_random_draws_and_step_rewards_of_skipped_calls():
    @gh.environment(tasks=TASKS)
    async def drawing(episode):
        class Drawing(Tickets):
            @gh.episode_tool
            async def draw(self) -> float:
                """Draw a reward."""
                episode.add_reward(value := episode.random.random())
                return value

        await (await episode.agent(tools=Drawing())).respond()
        return episode.random.random()

    async with gh.Host([drawing]) as host:
        episode = await host.open_episode()
        await episode.turn([call("draw")])
        fork = await host.open_episode(checkpoint=await episode.checkpoint())
        assert fork.state.step_reward == episode.state.step_reward > 0
        original, forked = [(await twin.turn("Done.")).result for twin in (episode, fork)]

    assert (forked.reward, forked.step_rewards) == (original.reward, original.step_rewards)


async def test_calls_run_again_if_other_code_has_read_their_state():
    class Log:
        def __init__(self):
            self.lines, self.access_count = [], 0

        @gh.episode_tool
        async def write(self, line: str) -> int:
            """Append a line."""
            writes.append(line)
            self.lines.append(line)
            return len(self.lines)

        def count_lines(self):
            self.access_count += 1
            return len(self.lines)

        async def snapshot(self):
            return "\n".join(self.lines).encode()

        async def restore(self, snapshot):
            self.lines = snapshot.decode().splitlines()

    @gh.environment(tasks=TASKS)
    async def logged(episode):
        log = Log()
        agent = await episode.agent(tools=[log.write])
        await agent.respond()
        first_count = log.count_lines()
        await agent.respond("Go on.")
        return 10 * first_count + log.count_lines()

    writes = []
    async with gh.Host([logged]) as host:
        episode = await host.open_episode()
        await episode.call("write", {"line": "a"})
        await episode.turn("next")
        await episode.call("write", {"line": "b"})
        fork = await host.open_episode(checkpoint=await episode.checkpoint())

        assert writes == ["a", "b", "a"]
        assert (await fork.turn("done")).result.reward == 12


async def test_different_tool_output_is_refused_with_its_step(host, copy_episode):
    episode = await host.open_episode(environment="unrepeatable")
    await episode.turn([call("ping")])
    await episode.turn([call("draw")])

    with pytest.raises(gh.EpisodeError, match=r"replay_diverged at step 2: call 2 \(draw\)") as raised:
        await copy_episode(episode)

    assert raised.value.kind == "replay_diverged"
    assert (await episode.turn("done")).result.reward == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [("input", "input of turn 2"), ("return", "returned, but the record continues"), ("model", "not in the record")],
)
async def test_different_course_of_run_is_refused_even_if_it_catches_the_error(change, expected, roles):
    run_indexes = iter(range(2))

    @gh.environment(tasks=TASKS)
    async def changing(episode):
        active_change = change if next(run_indexes) else None
        agent = await episode.agent()
        await agent.respond()
        try:
            if active_change == "model":
                await episode.model("judge").text("New question.")
            if active_change != "return":
                await agent.respond(f"Second turn, {active_change == 'input'}.")
        except gh.EpisodeError:
            pass
        return 1

    async with gh.Host([changing], roles=roles) as host:
        episode = await host.open_episode()
        await episode.turn("first")
        with pytest.raises(gh.EpisodeError, match=f"replay_diverged at step 1: .*{expected}"):
            await episode.fork()


async def test_concurrent_and_failed_model_calls_get_their_own_replies():
    async def reply(body):
        question = body["messages"][0]["content"]
        await asyncio.sleep(0.02 if question == "slow" else 0)
        return ScriptedModel.http(400, "refused") if question == "bad" else question.upper()

    @gh.environment(tasks=TASKS)
    async def asking(episode):
        questions = map(episode.model("judge").text, ("slow", "bad", "fast"))
        replies = await asyncio.gather(*questions, return_exceptions=True)
        await (await episode.agent()).respond(repr(replies))
        return 1

    async with ScriptedModel(reply) as model, gh.Host([asking], roles={"judge": {"url": model.url}}) as host:
        episode = await host.open_episode()
        assert (await episode.fork()).input == episode.input and len(model.requests) == 3


async def test_fork_continues_after_a_stopped_conversation():
    @gh.environment(tasks=TASKS)
    async def two_parts(episode):
        agent = await episode.agent()
        first = await agent.respond()
        await agent.respond("Second part.", new_conversation=True)
        return gh.Grade(reward=1, first_reason=first.stop_reason)

    async with gh.Host([two_parts]) as host:
        episode = await host.open_episode()
        await episode.turn("cut", stop="max_output_tokens")
        fork = await episode.fork()

        assert fork.state.new_conversation and fork.input == episode.state.input
        assert (await fork.turn("done")).result.first_reason == "max_output_tokens"


async def test_unrestorable_environment_is_refused_by_name(host, copy_episode):
    with pytest.raises(gh.HostError, match="'outside' declares restorable=False"):
        await copy_episode(await host.open_episode(environment="outside"))


async def test_unrestorable_toolset_and_failing_snapshot_are_refused():
    class Remote(Tickets):
        restorable = False

    class Broken(Tickets):
        async def snapshot(self):
            raise OSError("too large")

    @gh.environment(tasks=[{"task_id": "Remote"}, {"task_id": "Broken"}])
    async def refusing(episode):
        await (await episode.agent(tools={"Remote": Remote, "Broken": Broken}[episode.task.task_id]())).respond("Go.")
        return 1

    async with gh.Host([refusing]) as host:
        for task_id, expected in (("Remote", "'issue' declares restorable=False"), ("Broken", "too large")):
            episode = await host.open_episode(task_id=task_id)
            with pytest.raises(gh.HostError, match=expected):
                await episode.fork()
            assert (await episode.turn("done")).result.reward == 1


async def test_ended_episode_is_refused(host, copy_episode):
    episode = await host.open_episode(environment="example_counter")
    await episode.turn("done")
    with pytest.raises(gh.HostError, match="has ended"):
        await copy_episode(episode)


async def test_prefix_has_no_token_ids(host, copy_episode):
    ids = {"prompt_token_ids": [1], "generation_token_ids": [2], "generation_log_probs": [-1.0]}
    episode = await host.open_episode(environment="example_counter")
    await episode.turn([{**call("get_counter_value"), **ids}])
    fork = await copy_episode(episode)

    last_ids = {**ids, "prompt_token_ids": [1, 2, 3], "generation_token_ids": [4]}
    result = (await fork.turn([{"type": "message", "role": "assistant", "content": "done", **last_ids}])).result

    (sequence,) = gh.training_sequences(result)
    assert (sequence["prompt_ids"], sequence["completion_ids"], sequence["env_mask"]) == ([1, 2, 3], [4], [1])


async def test_any_change_to_a_checkpoint_is_refused(host):
    episode = await host.open_episode(environment="dice")
    await episode.turn([call("roll", {"sides": 6})])
    text, generator = json.dumps(await episode.checkpoint()), random.Random(0)
    indexes = [index for index, character in enumerate(text) if character.isalnum()]

    for index in generator.sample(indexes, 100):
        try:
            changed = json.loads(text[:index] + ("7" if text[index] != "7" else "8") + text[index + 1 :])
        except ValueError:
            continue
        with pytest.raises(gh.HostError) as raised:
            await host.open_episode(checkpoint=changed)
        assert raised.value.status == 422


@pytest.mark.parametrize("value", ["text", [], {}, 0, {"format_version": 2, "checksum": ""}])
async def test_other_values_are_not_checkpoints(host, value):
    with pytest.raises(gh.HostError, match=r"not a checkpoint|format_version 2"):
        await host.open_episode(checkpoint=value)


async def test_oversized_checkpoint_is_refused(host):
    episode = await host.open_episode(environment="example_counter")
    await episode.turn([call("get_counter_value", {"padding": "x" * 5000})])
    async with gh.Host(["example_counter"], max_body_bytes=4000) as small_host:
        with pytest.raises(gh.HostError, match="max_body_bytes"):
            await small_host.open_episode(checkpoint=await episode.checkpoint())


async def test_checkpoint_is_refused_by_another_environment_or_version(host, tmp_path):
    source = (
        "import gym_host as gh, pydantic\n"
        "class Settings(pydantic.BaseModel):\n    level: int = 1\n"
        "@gh.environment(tasks=[{'prompt': 'Go.'}], settings=Settings)\n"
        "async def versioned(episode):\n    await (await episode.agent()).respond()\n    return 1\n"
    )
    paths = [tmp_path / "first.py", tmp_path / "second.py"]
    paths[0].write_text(source)
    paths[1].write_text(source.replace("return 1", "return 0"))
    async with gh.Host([paths[0]]) as first:
        checkpoint = await (await first.open_episode()).checkpoint()

    with pytest.raises(gh.HostError, match="of the environment 'versioned', but this host serves"):
        await host.open_episode(checkpoint=checkpoint)
    for path, settings, expected in ((paths[1], {}, "its source"), (paths[0], {"level": 2}, "versioned.level")):
        async with gh.Host([path], settings=settings) as other:
            with pytest.raises(gh.HostError, match=f"another version .*{expected} has changed"):
                await other.open_episode(checkpoint=checkpoint)
