"""The example agent programs, with the flags that run them in a sandbox and the model replies that drive them."""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from gym_host.testing import ScriptedModel

ROOT = Path(__file__).parents[2]


@dataclass
class Program:
    script: str
    shell_tool: str
    argument: str = "command"
    name: str | None = None
    """Its executable name on PATH, in a venv or in node_modules. `None` for a library in this venv."""

    @property
    def flags(self):
        path = ROOT / "examples" / self.script
        command = [sys.executable, path] if path.suffix == ".py" else [path]
        prefix = Path(shutil.which(self.name)).parents[1] if self.name else sys.prefix
        binds = [path.parent, prefix]
        if self is CODEX and not (node := Path(shutil.which("node")).resolve()).is_relative_to("/usr"):
            binds.append(node)
        return {"agent": "command", "agent_command": shlex.join(map(str, command)), "agent_bind": binds}

    def shell(self, command):
        return ScriptedModel.call(self.shell_tool, {self.argument: command})

    def answer(self, text):
        return self.shell(f"echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; echo {text}") if self is MINI else text


MINI = Program("mini_swe_agent/play.sh", "bash", name="mini")
CODEX = Program("codex/play.sh", "exec_command", "cmd", "codex")
CLAUDE = Program("claude_code/play.sh", "Bash", name="claude")
OPENAI_AGENTS = Program("openai_agents/play.py", "bash")
