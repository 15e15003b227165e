"""Ctrl-C during start-up gives status 130 and no traceback."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from helpers.commands import GYM_HOST_COMMAND
from helpers.waiting import wait_until

pytestmark = pytest.mark.slow

INTERRUPT_ON_IMPORT = """
import runpy, signal, sys

module_name = sys.argv.pop(1)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module_name:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
runpy.run_module("gym_host", run_name="__main__")
"""
SLOW_PLUGIN = """
import contextlib, pathlib, time
import gym_host as gh

def block(stage):
    if stage == {stage!r}:
        pathlib.Path("blocked").touch()
        for _ in range(1000):  # a signal just before one long sleep would not interrupt it
            time.sleep(0.1)

block("import")

class Finalized:
    def __del__(self):
        block("finalizer")

Finalized()

class Slow(gh.Environment):
    name = "slow"

    @contextlib.asynccontextmanager
    async def lifespan(self):
        try:
            yield
        finally:
            pathlib.Path("closed").touch()

    def tasks(self):
        block("tasks")
        return [{{"prompt": "Go."}}]

    async def run(self, request, cleanup):
        return gh.Grade(reward=1)

@gh.hookimpl
def gym_environments():
    return [Slow]
"""
SERVE = ("serve", "--port", "0")
EVAL = ("eval", "--agent", "reference")


def restore_default_handler():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def start_command(command, directory):
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": restore_default_handler}
    with subprocess.Popen(command, cwd=directory, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_interrupted(process):
    errors = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and errors in ("", "gym-host: interrupted.\n"), errors


@pytest.mark.parametrize(
    ("module_name", "arguments"),
    [
        ("gym_host.cli.main", ["--version"]),
        ("typer", ["--help"]),
        ("pydantic", ["summary", "rollouts.jsonl"]),
        pytest.param("uvloop", [*EVAL, "--plugin", "example_counter"], marks=pytest.mark.slow),
        pytest.param("fastapi", [*SERVE, "--plugin", "example_counter"], marks=pytest.mark.slow),
    ],
)
def test_interrupt_during_an_import(module_name, arguments, tmp_path):
    with start_command([sys.executable, "-c", INTERRUPT_ON_IMPORT, module_name, *arguments], tmp_path) as process:
        assert_interrupted(process)


@pytest.mark.parametrize(
    ("arguments", "stage"),
    [
        *itertools.product(
            [SERVE, (*SERVE, "--workers", "2"), EVAL, (*EVAL, "--eval-workers", "0"), ("tasks",), ("check",)],
            ["import", "tasks"],
        ),
        (SERVE, "finalizer"),
        (("plugins",), "finalizer"),
    ],
)
async def test_interrupt_while_a_plugin_blocks(arguments, stage, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_PLUGIN.format(stage=stage))
    with start_command([*GYM_HOST_COMMAND, *arguments, "--plugin", "slow.py"], tmp_path) as process:
        await wait_until((tmp_path / "blocked").exists, 60)
        process.send_signal(signal.SIGINT)
        assert_interrupted(process)
    if stage == "tasks" and arguments == SERVE:
        assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("arguments", [(*SERVE, "--workers", "2"), EVAL])
async def test_interrupt_of_workers_that_are_importing(arguments, tmp_path):
    def is_importing(worker):
        return "gym_host.workers.worker" in worker.cmdline() and any(
            "_asyncio" in mapping.path or "pydantic_core" in mapping.path for mapping in worker.memory_maps()
        )

    with start_command([*GYM_HOST_COMMAND, *arguments, "--plugin", "example_counter"], tmp_path) as process:
        parent = psutil.Process(process.pid)
        await wait_until(lambda: any(map(is_importing, parent.children())), 60)
        for target in (parent, *filter(is_importing, parent.children())):
            os.kill(target.pid, signal.SIGINT)
        assert_interrupted(process)
