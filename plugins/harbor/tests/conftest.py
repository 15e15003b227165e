from pathlib import Path

import pytest
from hypothesis import settings

import gym_host as gh
from helpers.commands import command  # noqa: F401
from helpers.fake_clock import clock  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
TASK = {
    "task.toml": OFFLINE,
    "instruction.md": "Write the password to /app/answer.\n",
    "solution/solve.sh": "#!/bin/bash\necho swordfish >/app/answer\n",
    "tests/test.sh": (
        "#!/bin/bash\n[[ $(cat /app/answer) == swordfish ]] && reward=1\necho ${reward:-0} >/logs/verifier/reward.txt\n"
    ),
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/gym-host/harbor"


@pytest.fixture(autouse=True)
def docker_host(tmp_path, monkeypatch):
    """No engine listens here, so tasks run on bubblewrap. The tests of containers override this fixture."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/missing.sock")
    monkeypatch.delenv("GYM_HOST_SANDBOX_BACKEND", raising=False)


@pytest.fixture
def write_task(tmp_path):
    """Writes `TASK` with these files changed, and without those that are `None`. Returns its directory."""

    def write(files=None, name="task") -> Path:
        for path, content in (TASK | (files or {})).items():
            if content is not None:
                (file := tmp_path / "tasks" / name / path).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "tasks" / name

    return write


@pytest.fixture
def harbor(tmp_path):
    """A `Host` on the tasks that `write_task` has written."""

    def create_host(limits=None, **overrides):
        return gh.Host(["harbor"], settings={"tasks_dir": tmp_path / "tasks", **overrides}, **limits or {})

    return create_host


@pytest.fixture(scope="session")
def run_episode():
    """Runs one command in each turn, or none for `None`. Returns the last state, and the commands' outputs."""

    async def run_episode(host, *commands, task_id=None):
        episode, outputs = await host.open_episode(task_id=task_id), []
        for line in commands:
            if line is not None:
                outputs.append((await episode.call("bash", {"command": line})).text)
            state = await episode.turn("Done.")
        return state, outputs

    return run_episode


@pytest.fixture(scope="session")
def get_refusal_reason():
    """Asserts that a task is refused, and returns the reason."""

    async def get_refusal_reason(host, task_id="task"):
        with pytest.raises(gh.EpisodeError) as raised:
            await host.open_episode(task_id=task_id)
        assert (raised.value.kind, raised.value.terminal) == ("task_refused", True)
        assert f"the task {task_id!r} is refused: " in raised.value.reason
        return raised.value.reason

    return get_refusal_reason
