"""Restoring an episode whose calls contain the absolute path of `${EPISODE_DIR}`."""

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel
from gym_host_mcp.client.directory import EpisodeDirectory
from helpers.mcp_configs import SERVER_COMMAND

PLUGIN = f"""
import gym_host as gh

@gh.environment(tasks=[{{"prompt": "Write a file in each directory."}}])
async def files(episode):
    toolsets = [gh.MCPToolset({SERVER_COMMAND!r}, cwd="${{EPISODE_DIR}}", prefix=prefix) for prefix in ("a_", "b_")]
    await (await episode.agent(tools=toolsets)).respond()
    return all((toolset.directory / "file").exists() for toolset in toolsets)
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "files.py").write_text(PLUGIN)
    return path


def write_files(body):
    outputs = [message["content"] for message in body["messages"] if message["role"] == "tool"]
    if len(outputs) == 4:
        return "Done."
    prefix = "b_" if len(outputs) < 2 else "a_"
    if len(outputs) % 2:
        return ScriptedModel.call(f"{prefix}touch", {"path": f"{outputs[-1]}/file"})
    return ScriptedModel.call(f"{prefix}get_cwd")


def test_interrupted_eval_continues_and_replays(plugin, tmp_path, gym_model, command):
    requests = []

    def reply(body):
        requests.append(body)
        return ScriptedModel.http(402) if len(requests) == 3 else write_files(body)

    options = {"model": "m", "model_url": gym_model(reply).url, "output": tmp_path / "out.jsonl", "eval_workers": 0}
    with pytest.raises(gh.ConfigurationError, match="the run stopped"):
        gh.evaluate([plugin], **options)
    assert gh.evaluate([plugin], **options).summary["mean_reward"] == 1
    assert len(requests) == 6  # five replies, and the rejected request
    assert command("replay", "out.jsonl", "--plugin", plugin, "-o", "replayed.jsonl").status == 0
    assert [rollout["reward"] for rollout in gh.read_rollouts(tmp_path / "replayed.jsonl")] == [1]


async def test_checkpoint_is_restored_only_after_its_episode_has_ended(plugin):
    async with gh.Host([plugin]) as host:
        episode = await host.open_episode()
        directory = (await episode.call("a_get_cwd")).text
        checkpoint = await episode.checkpoint()
        with pytest.raises(gh.EpisodeError, match="replay_diverged"):
            await episode.fork()
        await episode.close()
        restored = await host.open_episode(checkpoint=checkpoint)
        assert (await restored.call("a_get_cwd")).text == directory


async def test_fork_cannot_write_to_the_directory_of_its_parent():
    toolsets = []

    @gh.environment(tasks=[{"prompt": "Go."}])
    async def files(episode):
        toolsets.append(gh.MCPToolset(SERVER_COMMAND, cwd="${EPISODE_DIR}"))
        await (await episode.agent(tools=toolsets[-1:])).respond()
        return 0

    async with gh.Host([files]) as host:
        episode = await host.open_episode()
        path = toolsets[0].directory / "file"
        await episode.call("touch", {"path": str(path)})
        path.unlink()
        with pytest.raises(gh.EpisodeError, match="another episode is using"):
            await episode.fork()
        assert not path.exists()


def test_read_only_subdirectory_is_removed():
    directory = EpisodeDirectory("files")
    (subdirectory := directory.path / "read_only").mkdir()
    (subdirectory / "file").touch()
    subdirectory.chmod(0o500)
    directory.remove()
    assert not directory.path.exists()
