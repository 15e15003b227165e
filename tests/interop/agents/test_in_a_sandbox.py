"""Real agent programs run inside plugins/sandbox, and edit a file there with their own tools."""

import json
import re

import pytest

from gym_host import evaluate_async
from gym_host.testing import ScriptedModel
from helpers.sandboxed_programs import CLAUDE, CODEX, MINI, OPENAI_AGENTS, ROOT

REAL_KEY = "sk-real-0123456789abcdefghij"
FIX_COMMAND = "sed -i 's/) - int/) + int/' calc.py"


def parametrize_programs(*programs):
    return pytest.mark.parametrize("program", programs, ids=lambda program: program.script.partition("/")[0])


@pytest.fixture
def fix_calc(tmp_path):
    """Write the environment from docs/command-agents.md, and return its path."""
    [source] = re.findall('title="fix_calc.py"\n(.*?)```', (ROOT / "docs/command-agents.md").read_text(), re.DOTALL)
    (plugin := tmp_path / "fix_calc.py").write_text(source)
    return plugin


@pytest.fixture
def run_program(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", REAL_KEY)

    async def run_program(plugin, program, script, **options):
        """Return the rollout, and the model's requests as JSON."""
        async with ScriptedModel(script) as model:
            flags = {"model_proxy": True, "model": "org/scripted", "model_url": model.url, "model_retries": 0}
            limits = {"retries": 0, "episode_timeout": 90, "progress": False}
            (rollout,) = (await evaluate_async([plugin], **program.flags, **flags, **limits, **options)).rollouts
        assert not any(secret in json.dumps(rollout) for secret in (REAL_KEY, "ghm_", "ghe_"))
        return rollout, json.dumps(model.requests)

    return run_program


def get_shell_commands(rollout, program):
    (conversation,) = rollout["response"]["agent_conversations"]
    calls = [item for item in conversation["items"] if item["type"] == "function_call"]
    return [json.loads(call["arguments"])[program.argument] for call in calls]


@parametrize_programs(MINI, CODEX, CLAUDE, OPENAI_AGENTS)
async def test_program_fixes_a_file_and_cannot_read_the_host(run_program, fix_calc, program):
    inspect_command = f"cat calc.py; cat {fix_calc}; env | grep -c sk-real-"
    rollout, sent = await run_program(
        fix_calc, program, [program.shell(inspect_command), program.shell(FIX_COMMAND), program.answer("Fixed.")]
    )
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (1, "completed"), (
        rollout.get("failure") or sent[-2000:]
    )
    assert rollout["response"]["output"][-1]["content"][0]["text"] == "Fixed."
    assert get_shell_commands(rollout, program)[:2] == [inspect_command, FIX_COMMAND]
    assert rollout["response"]["agent_conversations"][0]["model_calls"] == 3
    assert "int(sys.argv[1])" in sent and "No such file" in sent and "box.verify" not in sent and REAL_KEY not in sent


@parametrize_programs(MINI, CODEX, CLAUDE)
async def test_a_program_that_changes_nothing_scores_0_and_needs_no_tools(run_program, fix_calc, program):
    fix_calc.write_text(fix_calc.read_text().replace("tools=box.tools(), ", ""))
    rollout, _ = await run_program(fix_calc, program, [program.answer("Fixed.")])
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (0, "completed"), rollout.get("failure")


async def test_codexs_shell_has_apply_patch(run_program, fix_calc):
    patch = "*** Begin Patch\n*** Add File: calc.py\n+print(42)\n*** End Patch"
    rollout, _ = await run_program(fix_calc, CODEX, [CODEX.shell(f"rm calc.py; apply_patch '{patch}'"), "Fixed."])
    assert rollout.get("reward") == 1, rollout.get("failure")


async def test_codex_reaches_the_episodes_tools_from_inside(run_program, fix_calc):
    rollout, _ = await run_program(
        fix_calc, CODEX, [ScriptedModel.call("mcp__gym__bash", {"command": FIX_COMMAND}), "Fixed."]
    )
    assert (rollout.get("reward"), [call["name"] for call in rollout["tool_calls"]]) == (1, ["bash"])


@parametrize_programs(MINI, CODEX)
@pytest.mark.parametrize("damage", ["kill -9 -1", "head -c 64M /dev/zero >/tmp/big", "rm -rf /tmp/gym-host-* /work"])
async def test_a_program_whose_model_breaks_the_sandbox_scores_0(run_program, fix_calc, program, damage):
    fix_calc.write_text(fix_calc.read_text().replace("episode.cleanup,", 'episode.cleanup, disk="48MiB",'))
    # Run the destructive command only if the host's files are not visible.
    guarded = f"[ ! -e {fix_calc} ] && {{ {damage}; }}"
    rollout, _ = await run_program(fix_calc, program, [program.shell(guarded), program.answer("Done.")])
    assert rollout.get("reward") == 0, rollout.get("failure")


@pytest.mark.parametrize(("change", "reward"), [("s/^total=1/total=0/; s/total - /total + /", 1), ("s/=1/=0/", 0)])
async def test_mini_swe_agent_runs_a_harbor_sample_task(run_program, tmp_path, change, reward):
    commands = ["cat /app/total.sh; cat /tests/* /solution/*", f"sed -i '{change}' /app/total.sh"]
    script = [*map(MINI.shell, commands), MINI.answer("Fixed.")]
    rollout, sent = await run_program("harbor", MINI, script, task_id="fix-total", settings={"cache_dir": tmp_path})
    assert (rollout.get("reward"), rollout.get("stop_reason")) == (reward, "completed"), rollout.get("failure")
    assert get_shell_commands(rollout, MINI)[:2] == commands
    assert rollout["response"]["agent_conversations"][0]["model_calls"] == 3
    assert "It prints wrong sums" in sent and "total - number" in sent and "reward.txt" not in sent
