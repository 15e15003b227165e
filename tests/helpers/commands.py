"""Run `gym-host` in a subprocess or in this process."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

import pytest

GYM_HOST_COMMAND = [sys.executable, "-m", "gym_host"]


def run_gym_host(*arguments, env=None, **options):
    """Run `gym-host ARGUMENTS` in a subprocess and wait for it to exit."""
    return subprocess.run(
        [*GYM_HOST_COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=100,
        env={**os.environ, **(env or {})},
        **options,
    )


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run `gym-host ARGUMENTS` and its episodes in this process, to avoid start-up time, with `tmp_path` as cwd."""
    monkeypatch.chdir(tmp_path)
    main = entry_points(group="console_scripts")["gym-host"].load()

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["gym-host", *map(str, arguments)])
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setenv("GYM_HOST_EVAL_WORKERS", "0")
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run


@dataclass
class RunningHost:
    process: subprocess.Popen
    url: str
    log: Path

    @property
    def output(self):
        return self.log.read_text()


@pytest.fixture
def start_host(tmp_path):
    """Start `gym-host ARGUMENTS` on a free port, and wait until it prints its URL."""
    processes = []

    def start(*arguments, env=None, **options):
        log = tmp_path / f"host-{len(processes)}.log"
        port = [] if "--port" in arguments else ["--port", "0"]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*GYM_HOST_COMMAND, *map(str, arguments), *port],
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**os.environ, **(env or {})},
                **options,
            )
        processes.append(process)
        deadline = time.monotonic() + 60
        while not (match := re.search(r" at (http://\S+)\n", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        return RunningHost(process, match[1], log)

    yield start
    for process in processes:
        process.kill()
        process.wait()
