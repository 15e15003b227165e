"""A real rollout of each example program on a Harbor task. The programs must be on PATH; the model is scripted."""

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from gym_host import evaluate_async
from gym_host.testing import ScriptedModel
from helpers.playground import click_button
from helpers.sandboxed_programs import CLAUDE, CODEX, MINI, OPENAI_AGENTS, ROOT

SAMPLES = ROOT / "plugins/harbor/src/gym_host_harbor/samples"
"""Not the installed copy, since one program's sandbox has this venv bound into it."""
COMMANDS = (
    "cat /app/total.sh",
    r"""printf 'Traceback (most recent call last):\n  File "<stdin>", line 1, in <%s>\n' module; false""",
    "sed -i 's/^total=1/total=0/; s/total - /total + /' /app/total.sh",
)


async def record_rollout(program, path):
    async with ScriptedModel([*map(program.shell, COMMANDS), program.answer("Fixed.")]) as model:
        flags = {"model_proxy": True, "model": "org/scripted", "model_url": model.url, "model_retries": 0}
        settings = {"tasks_dir": SAMPLES, "cache_dir": path.parent / "cache"}
        options = {"task_id": "fix-total", "settings": settings, "output": path}
        (rollout,) = (await evaluate_async(["harbor"], **program.flags, **flags, **options, progress=False)).rollouts
        assert rollout.get("reward") == 1, rollout.get("failure")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "program", [MINI, CODEX, CLAUDE, OPENAI_AGENTS], ids=lambda program: program.script.partition("/")[0]
)
def test_rollout_shows_commands_outputs_and_patch(page, serve_viewer, tmp_path, check_layouts, program):
    with start_blocking_portal() as portal:
        portal.call(record_rollout, program, tmp_path / "out.jsonl")
    page.goto(serve_viewer(tmp_path / "out.jsonl"))
    call_count = len(COMMANDS) + (program is MINI)  # mini-swe-agent answers with a command
    expect(page.locator("tr[data-row] td").nth(3)).to_have_text(str(call_count))
    expect(page.locator("tr[data-row] td").nth(4)).to_have_text("1")
    expect(page.locator(".outcome")).to_contain_text(f"{call_count} calls")
    expect(page.locator(".outcome")).to_contain_text("The tests passed.")
    expect(page.locator(".diff .added")).to_contain_text(["+total=0", "total + "])
    failed_call = page.locator(".conversation .call.failed")
    expect(failed_call.locator(".badge")).to_have_text("exit code 1")
    assert 'last):\n  File "<stdin>", line 1, in <module>' in failed_call.locator(".output").inner_text()
    name = program.script.partition("/")[0]
    check_layouts(f"viewer-{name}")
    page.get_by_label("Search the transcripts").fill("in <MODULE>")
    expect(page.locator("tr[data-row]")).to_contain_text("in <module>")
    expect(failed_call).to_be_in_viewport()
    click_button(page, "Hide list")
    check_layouts(f"viewer-{name}-match")
