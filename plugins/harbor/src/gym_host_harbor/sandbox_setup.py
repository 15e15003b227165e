"""Sets up a sandbox for a task, and for each of its steps."""

import asyncio
import posixpath
from pathlib import Path
from shlex import quote
from time import monotonic

from gym_host_harbor.artifacts import ARTIFACTS_DIRECTORY
from gym_host_harbor.config import Environment, Healthcheck
from gym_host_harbor.errors import quote_tail
from gym_host_harbor.plan import filter_shell_variables
from gym_host_harbor.sandbox_spec import CopyAction, RunAction, SandboxSpec
from gym_host_harbor.task_loader import Step, read_script
from gym_host_sandbox import Sandbox

_INSTALLERS = ("apt", "apt-get", "apk", "dnf", "yum", "pip", "pip3")
_INSTALLER_STUBS = "".join(f"{name}() {{ :; }}; " for name in _INSTALLERS)
# The working directory already exists, so a Dockerfile's `mkdir` of it must not fail.
_IDEMPOTENT_MKDIR = 'mkdir() { command mkdir -p "$@"; }; '
_SCRIPT_PATH = "/tmp/.dockerfile-run"
_LOG_DIRECTORIES = f"/logs/agent {ARTIFACTS_DIRECTORY} /logs/verifier"
# A user other than root could not create them.
_CREATE_SHARED_DIRECTORIES = f"mkdir -p {_LOG_DIRECTORIES} /solution && chmod 777 {_LOG_DIRECTORIES} /solution"


class SetupError(Exception):
    """The sandbox could not be set up for a step."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


async def set_up_environment(sandbox: Sandbox, config: Environment, spec: SandboxSpec) -> None:
    """Apply the spec's actions, and wait for the healthcheck."""
    timeout = config.build_timeout_sec
    command = _CREATE_SHARED_DIRECTORIES if spec.is_container else f"mkdir -p {_LOG_DIRECTORIES}"
    await _run_setup_command(sandbox, command, "making /logs", timeout, user="0")
    for action in spec.actions:
        if isinstance(action, CopyAction):
            await _apply_copy(sandbox, action, timeout)
        else:
            await _apply_run(sandbox, action, timeout)
    await _wait_until_healthy(sandbox, config.healthcheck, spec.user)


async def set_up_step(sandbox: Sandbox, step: Step, timeout: float) -> None:
    if step.files is not None:
        await _write_path(sandbox, sandbox.workdir, step.files)
        if (script := step.files / "setup.sh").is_file():
            await _write_path(sandbox, path := posixpath.join(sandbox.workdir, "setup.sh"), read_script(script))
            await _run_setup_command(sandbox, f"bash {quote(path)}", "setup.sh", timeout)
    await _wait_until_healthy(sandbox, step.healthcheck, None)


async def _apply_run(sandbox: Sandbox, action: RunAction, timeout: float) -> None:
    command, directory = action.command, quote(action.workdir)
    if action.is_script:
        await _write_path(sandbox, _SCRIPT_PATH, command.encode())
        command = f"{_SCRIPT_PATH} && rm {_SCRIPT_PATH}"
    await _run_setup_command(
        sandbox,
        f"{_INSTALLER_STUBS}{_IDEMPOTENT_MKDIR}mkdir {directory}; cd {directory}\n{command}",
        f"the Dockerfile's RUN {action.command[:80]!r}",
        timeout,
        env=filter_shell_variables(action.env),
    )


async def _apply_copy(sandbox: Sandbox, copy: CopyAction, timeout: float) -> None:
    target = copy.target
    if copy.source.is_file() and (
        target.endswith("/") or (await sandbox.run(f"[[ -d {quote(target)} ]]")).exit_code == 0
    ):
        target = posixpath.join(target, copy.source.name)
    await _write_path(sandbox, target := posixpath.normpath(posixpath.join(sandbox.workdir, target)), copy.source)
    if copy.mode:
        paths = [f"{target}/{path.name}" for path in copy.source.iterdir()] if copy.source.is_dir() else [target]
        for path in paths:
            await _run_setup_command(
                sandbox, f"chmod -R -- {quote(copy.mode)} {quote(path)}", "the Dockerfile's --chmod", timeout
            )


async def _write_path(sandbox: Sandbox, path: str, content: Path | bytes) -> None:
    try:
        await sandbox.write(path, content, user="0")
    except OSError as error:
        raise SetupError(f"{path!r} could not be written: {error.strerror}") from None


async def _run_setup_command(
    sandbox: Sandbox,
    command: str,
    label: str,
    timeout: float,
    *,
    env: dict[str, str] | None = None,
    user: str | None = None,
) -> None:
    result = await sandbox.run(command, timeout=timeout, env=env, user=user)
    if result.timed_out:
        raise SetupError(f"{label} did not end in {timeout:g} s", timed_out=True)
    if result.exit_code != 0:
        raise SetupError(f"{label} ended with status {result.exit_code}: {quote_tail(result.stdout + result.stderr)}")


async def _wait_until_healthy(sandbox: Sandbox, healthcheck: Healthcheck | None, user: str | None) -> None:
    started, failure_count = monotonic(), 0
    while healthcheck is not None:
        is_starting = monotonic() - started < healthcheck.start_period_sec
        label = f"the healthcheck {healthcheck.command[:80]!r}"
        try:
            await _run_setup_command(sandbox, healthcheck.command, label, healthcheck.timeout_sec, user=user)
            return
        except SetupError as error:
            failure_count += not is_starting
            if not is_starting and failure_count >= healthcheck.retries:
                raise SetupError(str(error), timed_out=True) from None
        await asyncio.sleep(healthcheck.start_interval_sec if is_starting else healthcheck.interval_sec)
