"""An episode in a sandbox that is forked and killed at random steps ends as its uninterrupted twin does."""

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from gym_host_sandbox import open_sandbox
from gym_host_sandbox.conformance.fixtures import COUNT_SLEEPS
from helpers.commands import start_host  # noqa: F401
from helpers.twins import RestartableHost, check_twins

PLUGIN = """
import gym_host as gh
from gym_host_sandbox import open_sandbox

@gh.environment(tasks=[{"prompt": "Write files."}])
async def files(episode):
    box = await open_sandbox(episode.cleanup, files={"seed.txt": "seed\\n"})
    agent = await episode.agent(tools=box.tools())
    await agent.respond()
    await agent.respond("There are these files: " + (await box.run("ls")).stdout)
    return len((await box.verify("cat *.txt")).stdout)
"""


@pytest.mark.slow
async def test_twins(start_host, tmp_path):  # noqa: F811
    def draw_steps(generator, task):
        commands = ["echo $NAME >> a.txt; cat a.txt", "export NAME=x$NAME", "rm -f seed.txt", "cat *.txt > b; ls"]
        steps = [("bash", {"command": command}) for command in generator.choices(commands, k=5)]
        steps = [generator.choice([step, [ScriptedModel.call(*step)]]) for step in steps]
        steps.insert(generator.randint(0, len(steps)), "Next.")
        return steps

    (tmp_path / "files.py").write_text(PLUGIN)
    host = RestartableHost(start_host, tmp_path / "state", "--plugin", tmp_path / "files.py")
    assert len(set(await check_twins(host, draw_steps))) > 1


async def test_fork_has_files_that_cannot_be_recomputed():
    @gh.environment(tasks=[{"prompt": "Write a file."}])
    async def noise(episode):
        box = await open_sandbox(episode.cleanup)
        await (await episode.agent(tools=box.tools())).respond()
        return gh.Grade(reward=1, content=await box.read("noise"))

    async with gh.Host([noise]) as host:
        episode = await host.open_episode()
        written = await episode.call("bash", {"command": "cat /proc/sys/kernel/random/uuid | tee noise"})
        fork = await host.open_episode(checkpoint=await episode.checkpoint())
        await episode.call("bash", {"command": "echo other > noise"})

        assert (await fork.turn("Done.")).result.content == written.output


@pytest.mark.parametrize(("command", "request_count"), [("touch started", 3), ("sleep 60 & touch started", 4)])
async def test_interrupted_rollout_is_not_graded_without_its_processes(tmp_path, command, request_count):
    @gh.environment(tasks=[{"prompt": "Start a process."}])
    async def processes(episode):
        box = await open_sandbox(episode.cleanup)
        await (await episode.agent(tools=box.tools())).respond()
        return int((await box.run(COUNT_SLEEPS)).stdout)

    def reply(body):
        if len(model.requests) == 2:
            return ScriptedModel.http(402)
        return "Done." if len(body["messages"]) > 1 else ScriptedModel.call("bash", {"command": command})

    async with ScriptedModel(reply) as model:
        options = {"model_url": model.url, "output": tmp_path / "out.jsonl", "eval_workers": 0}
        with pytest.raises(gh.ConfigurationError, match="the run stopped"):
            await gh.evaluate_async([processes], **options)
        evaluation = await gh.evaluate_async([processes], **options)

    assert (evaluation.summary["mean_reward_floor"], len(model.requests)) == (command.count("sleep"), request_count)
