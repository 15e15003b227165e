"""The reference filesystem and memory servers, which npm has installed in `MCP_SERVERS_DIRECTORY`."""

import os
from pathlib import Path

import pytest

import gym_host as gh
from gym_host.testing import ScriptedModel, check_plugin
from helpers.mcp_configs import write_mcp_config
from helpers.tutorials import DOCS, MCP_SECTION, read_rewards, run_tutorial

NODE_MODULES = Path(os.environ["MCP_SERVERS_DIRECTORY"], "node_modules")
FILESYSTEM = {"command": str(NODE_MODULES / ".bin/mcp-server-filesystem"), "args": ["${EPISODE_DIR}"]}
MEMORY = {"command": str(NODE_MODULES / ".bin/mcp-server-memory"), "env": {"MEMORY_FILE_PATH": "${EPISODE_DIR}/graph"}}
ENTITY = {"name": "Ada", "entityType": "person", "observations": ["wrote a program"]}


async def test_filesystem_server_returns_text_images_and_errors():
    image = gh.Image(b"\x89PNG\r\n\x1a\n pixels", "image/png")
    async with gh.MCPToolset([FILESYSTEM["command"], "${EPISODE_DIR}"]) as files:
        (files.directory / "a.png").write_bytes(image.data)
        assert (await files.call("read_media_file", {"path": "a.png"})).output == [image]
        assert not (await files.call("write_file", {"path": "a.txt", "content": "[1]\n"})).is_error
        assert (await files.call("read_text_file", {"path": "a.txt"})).output == "[1]\n"
        assert (await files.call("read_text_file", {"path": "missing.txt"})).is_error


async def test_servers_with_the_same_tool_names_keep_separate_state(tmp_path):
    config = write_mcp_config(tmp_path, files=FILESYSTEM, mine=MEMORY, theirs=MEMORY)
    async with gh.Host([], mcp_config=config, toolset={"theirs.prefix": "their_"}) as host:
        first, second = await host.open_episode(), await host.open_episode()
        await first.call("create_entities", {"entities": [ENTITY]})
        assert (await first.call("read_graph")).output["entities"] == [ENTITY]
        assert (await first.call("their_read_graph")).output["entities"] == []
        assert (await second.call("read_graph")).output["entities"] == []


def test_check_passes_only_if_the_state_is_in_the_episode_directory(tmp_path):
    report = check_plugin([], mcp_config=write_mcp_config(tmp_path, memory=MEMORY))
    assert "ok    probe: tool names and schemas" in report and "FAIL" not in report
    leaking = MEMORY | {"env": {"MEMORY_FILE_PATH": str(tmp_path / "graph")}}
    with pytest.raises(AssertionError, match="FAIL  probe: toolsets keep no state"):
        check_plugin([], mcp_config=write_mcp_config(tmp_path, memory=leaking))


def test_tutorial_grades_the_file_and_serves_two_filesystem_servers(tmp_path, gym_model):
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)  # so npx downloads nothing
    (tmp_path / "page.md").write_text(MCP_SECTION.search((DOCS / "tutorial-toolset.md").read_text())[0])
    model = gym_model([ScriptedModel.call("write_file", {"path": "capital.txt", "content": "Paris\n"}), "Done."])
    stdout = run_tutorial(tmp_path / "page.md", tmp_path, model.url)
    assert "  read_file (notes)" in stdout and "  drafts_read_file (drafts)" in stdout
    assert read_rewards(tmp_path / "notes.jsonl") == [1]


def test_rollout_with_absolute_paths_replays(tmp_path, gym_model, command):
    def reply(body):
        outputs = [message["content"] for message in body["messages"] if message["role"] == "tool"]
        if len(outputs) == 1:
            return ScriptedModel.call("write_file", {"path": f"{outputs[0].splitlines()[-1]}/a.txt", "content": "A"})
        return "Done." if outputs else ScriptedModel.call("list_allowed_directories")

    config, output = write_mcp_config(tmp_path, files=FILESYSTEM), tmp_path / "out.jsonl"
    tasks = [{"prompt": "Write a.txt.", "expected_answer": "Done."}]
    gh.evaluate(
        mcp_config=config, tasks=tasks, model="m", model_url=gym_model(reply).url, output=output, eval_workers=0
    )
    (rollout,) = gh.read_rollouts(output)
    assert [call["is_error"] for call in rollout["tool_calls"]] == [False, False]
    assert command("replay", output, "--mcp-config", config).status == 0
