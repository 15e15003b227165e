"""An error may quote a file, a plugin or a server, and none of them may control the terminal."""

import pytest
import typer

from gym_host.cli.app import build_app

CONTROL_CHARACTERS, ESCAPED = "\x1b]0;title\x07\r\n\x9b", r"\x1b]0;title\x07\r\n\x9b"
MISSING = f"missing{CONTROL_CHARACTERS}.jsonl"
TASKS = ("--plugin", "probe", "--tasks", MISSING)
FATAL = {
    "serve": (*TASKS, "--port", 0),
    "tasks": TASKS,
    "eval": (*TASKS, "--agent", "reference", "--eval-workers", 0),
    "tools": TASKS,
    "suite": (MISSING, "-o", "runs"),
    "summary": (MISSING,),
    "report": (MISSING,),
    "compare": (MISSING, MISSING),
    "view": (MISSING, "--port", 0),
    "replay": (MISSING, "--plugin", "probe"),
    "export": (MISSING, "-o", "train.jsonl"),
    "new": (MISSING,),
    "check": ("--config", MISSING),
    "agent": ("--config", MISSING),
}


@pytest.mark.parametrize("name", sorted(typer.main.get_command(build_app()).commands.keys() - {"plugins"}))
def test_a_fatal_error_is_one_line_with_control_characters_escaped(command, name):
    result = command(name, *FATAL[name])
    assert result.status == 2 and result.err.startswith("gym-host: ") and ESCAPED in result.err
    assert result.err.removesuffix("\n").isprintable()


def test_plugin_load_error_has_control_characters_escaped(command, tmp_path):
    (plugin := tmp_path / "broken.py").write_text(r"raise RuntimeError('\x1b]0;title\x07')")
    result = command("plugins", "--plugin", plugin)
    assert r"\x1b]0;title\x07" in result.out and result.out.replace("\n", "").isprintable()
