"""One episode of `--agent command` in the environment's sandbox. It writes nothing to the host's disk."""

import shlex
from collections.abc import Mapping

from gym_host.concurrency.context import waiting
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.errors import ConfigurationError
from gym_host_command_agent.binds import Binds
from gym_host_command_agent.process import SHELL, CommandResult, get_program_name
from gym_host_command_agent.saved_work import WorkRecorder

BIND_ADVICE = "give --agent-bind PATH for the program and for what it needs, such as its venv or node_modules"

_NOT_FOUND = 127
_NOT_STARTED = 1


class SandboxedCommand:
    """Runs a command once per turn, as `CommandProcesses` does. Its processes end with the sandbox."""

    def __init__(self, sandbox: AgentSandbox, binds: Binds, command: str, environment: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._command = binds.make_paths_absolute(command)
        path_suffix = shlex.quote("".join(f":{entry}" for entry in binds.search_path))
        self._export_path = f'export PATH="$PATH"{path_suffix}'
        directory = f"/tmp/gym-host-{environment['GYM_HOST_TRACE_ID'][:8]}"
        self._history_path = f"{directory}/history.txt"
        self._environment = {
            **environment,
            "GYM_HOST_EPISODE_DIR": f"{directory}/episode",
            "GYM_HOST_HISTORY": self._history_path,
            "GYM_HOST_SANDBOX": "1",
        }
        self._turn = 0
        self._recorder = WorkRecorder(sandbox)

    async def run(self, input: str, history: str) -> CommandResult:
        self._turn += 1
        if self._turn == 1:
            await self._prepare()
            await self._recorder.start()
        try:
            return await self._run_turn(input, history)
        finally:  # a turn that timed out is graded too
            with waiting():
                await self._recorder.save_turn(self._turn)

    async def _run_turn(self, input: str, history: str) -> CommandResult:
        try:
            await self._sandbox.write(self._history_path, history)
        except OSError as error:
            if self._turn == 1:
                raise
            return CommandResult(_NOT_STARTED, "", f"The history cannot be written in the sandbox: {error}")
        return await self._run(f"exec {SHELL} -c {shlex.quote(self._command)}", input)

    async def close(self) -> None:
        """Do nothing, since the environment closes the sandbox."""

    async def _prepare(self) -> None:
        """Create the episode directory. A program that is missing before the agent has run is a configuration error."""
        program = get_program_name(self._command)
        program_check = f"command -v -- {shlex.quote(program)} || exit {_NOT_FOUND}" if program else ":"
        result = await self._run(f'mkdir -p "$GYM_HOST_EPISODE_DIR"; {program_check}', "")
        if program and result.status == _NOT_FOUND:
            raise ConfigurationError(f"--agent-command runs {program!r}, which is not in the sandbox: {BIND_ADVICE}.")

    async def _run(self, script: str, input: str) -> CommandResult:
        variables = {**self._environment, "GYM_HOST_TURN": str(self._turn)}
        result = await self._sandbox.run(f"{self._export_path}; {script}", input=input, env=variables, timeout=None)
        return CommandResult(result.exit_code, result.stdout, result.stderr)
