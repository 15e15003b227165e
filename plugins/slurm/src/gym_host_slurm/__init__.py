"""`gym-host suite --executor slurm`: runs a suite's shards as a Slurm job array."""

import asyncio
import logging
import os
import secrets
import shlex
import shutil
import subprocess
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gym_host import ConfigurationError, ShardJob

log = logging.getLogger(__name__)

_RESERVED_OPTIONS = frozenset(
    {"array", "chdir", "clusters", "error", "export", "job-name", "output", "requeue", "test-only", "wait", "wrap"}
)
_TERMINAL_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
_ORDINARY_PENDING_REASONS = frozenset({"None", "Priority", "Resources", "JobArrayTaskLimit"})
# These would filter the jobs that squeue lists and scancel cancels, or make sbatch block.
_IGNORED_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT")
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1.0, 15.0
_CANCEL_TIMEOUT = 40
"""Exceeds Slurm's default `KillWait` of 30 s."""


class SlurmExecutor:
    """Each key of `table`, except `max_parallel`, is a long option of `sbatch`."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        options = {key.replace("_", "-"): value for key, value in table.items()}
        max_parallel = options.pop("max-parallel", None)
        if max_parallel is not None and (type(max_parallel) is not int or max_parallel < 1):
            raise ConfigurationError(f"max_parallel in [slurm] must be a positive integer, not {max_parallel!r}")
        self._array_suffix = f"%{max_parallel}" if max_parallel else ""
        self._options = [_format_option(name, value) for name, value in options.items() if value is not False]
        for program in ("sbatch", "squeue", "scancel"):
            if shutil.which(program) is None:
                raise ConfigurationError(f"{program} is not on PATH; run the suite on a login node of the cluster")

    async def run(self, jobs: Sequence[ShardJob]) -> AsyncGenerator[ShardJob]:
        # The name identifies the array even if sbatch fails after the controller has accepted it.
        array = _JobArray(f"gym-host-{secrets.token_hex(6)}")
        remaining, delay = {job.index: job for job in jobs}, _MIN_POLL_SECONDS
        try:
            array_id = array.submit(jobs, self._options, self._array_suffix)
            while remaining:
                await asyncio.sleep(delay)
                delay = min(delay * 1.2, _MAX_POLL_SECONDS)
                if (states := await array.fetch_states()) is None:
                    continue
                for index in [index for index in remaining if index not in states or states[index] in _TERMINAL_STATES]:
                    job = remaining.pop(index)
                    with job.log_path.open("a", encoding="utf-8") as file:
                        print(f"Slurm job {array_id}_{index} ended: {states.get(index, 'state unknown')}", file=file)
                    yield job
        finally:
            if remaining:
                await array.cancel()


class _JobArray:
    """`sbatch` and `scancel` block the event loop, so that a cancellation cannot interrupt them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warnings: set[str] = set()

    def submit(self, jobs: Sequence[ShardJob], options: Sequence[str], array_suffix: str) -> str:
        """Return the array's job id."""
        branches = (
            f"{job.index}) exec {shlex.join(job.command)} >>{shlex.quote(str(job.log_path))} 2>&1;;" for job in jobs
        )
        script = "\n".join(["#!/bin/sh", 'case "$SLURM_ARRAY_TASK_ID" in', *branches, "esac\n"])
        indices = ",".join(str(job.index) for job in jobs)
        # --no-requeue: the host resubmits, and a job that Slurm also requeued would compete for the shard's files.
        fixed_options = ("--parsable", "--no-requeue", "--export=ALL", f"--output={os.devnull}")
        array_options = (f"--job-name={self._name}", f"--array={indices}{array_suffix}")
        return _run_command("sbatch", *options, *fixed_options, *array_options, stdin=script).strip()

    async def fetch_states(self) -> dict[int, str] | None:
        """Return the state by index of each job that the controller still lists, or `None` if it does not respond."""
        filters = ("--me", "--all", "--states=all", f"--name={self._name}")
        try:
            output = await asyncio.to_thread(
                _run_command, "squeue", *filters, "--array", "--noheader", "--format=%K|%T|%r"
            )
        except ConfigurationError as error:
            self._warn_once(f"{error}; retrying.")
            return None
        states = {}
        for index, state, reason in (line.split("|", 2) for line in output.splitlines()):
            if index.isdecimal():  # a record of jobs that were cancelled while pending may have no index
                states[int(index)] = state
            if state == "PENDING" and reason not in _ORDINARY_PENDING_REASONS:
                self._warn_once(f"The Slurm job {self._name} is pending: {reason}")
        return states

    async def cancel(self) -> None:
        """Cancel the jobs, and wait until they have ended, since a running one locks its shard's files."""
        try:
            _run_command("scancel", f"--user={os.getuid()}", f"--name={self._name}")
        except ConfigurationError as error:
            log.error("%s; cancel the jobs with scancel --name=%s.", error, self._name)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                while (states := await self.fetch_states()) and not _TERMINAL_STATES.issuperset(states.values()):
                    await asyncio.sleep(_MIN_POLL_SECONDS)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def _format_option(name: str, value: object) -> str:
    if name in _RESERVED_OPTIONS:
        raise ConfigurationError(f"[slurm] cannot set {name}, since the executor controls that option of sbatch")
    if isinstance(value, dict | list):
        raise ConfigurationError(f"{name} in [slurm] must be a string, a number or a boolean, not {value!r}")
    return f"--{name}" if value is True else f"--{name}={value}"


def _run_command(*command: str, stdin: str = "") -> str:
    """Return the command's stdout. It runs in a new session, so that a terminal's Ctrl-C does not reach it."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED_VARIABLE_PREFIXES)}
    result = subprocess.run(
        command, input=stdin, env=variables, capture_output=True, errors="surrogateescape", start_new_session=True
    )
    if result.returncode:
        raise ConfigurationError(f"{command[0]} exited with {result.returncode}: {' '.join(result.stderr.split())}")
    return result.stdout
