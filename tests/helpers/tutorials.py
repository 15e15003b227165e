"""Write a page's files and run its commands."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from helpers.commands import GYM_HOST_COMMAND

DOCS = Path(__file__).parents[2] / "docs"
MCP_SECTION = re.compile(r"## An MCP server as an environment\n.*?\n(?=## )", re.DOTALL)
"""The part of the toolset tutorial that needs Node.js."""
PROGRAMS = {"gym-host": GYM_HOST_COMMAND, "python": [sys.executable]}


def run_tutorial(page, directory, model_url=""):
    """Write the titled code blocks of `page` to `directory`, run its shell commands and return their stdout."""
    stdout = ""
    for language, title, text in re.findall(
        r'```(\w+)(?: title="(.+?)")?\n(.*?)```', (DOCS / page).read_text(), re.DOTALL
    ):
        if title:
            (directory / title).write_text(text.replace("http://127.0.0.1:8080/v1", model_url))
        if language != "sh":
            continue
        for line in text.splitlines():
            program, *arguments = shlex.split(line.replace("http://127.0.0.1:8080/v1", model_url))
            process = subprocess.run([*PROGRAMS[program], *arguments], cwd=directory, capture_output=True, text=True)
            assert process.returncode == 0, f"{line}\n{process.stdout}\n{process.stderr}"
            stdout += process.stdout
    return stdout


def read_rewards(file):
    return [json.loads(line)["reward"] for line in file.read_text().splitlines()]
