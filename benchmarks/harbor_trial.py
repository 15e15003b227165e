"""A Harbor task here and under Harbor's own runner: `python benchmarks/harbor_trial.py [TRIALS]`.

It needs root, podman, runc, `plugins/harbor`, and `harbor`, `docker` and `docker-compose` on PATH. Both sides play a
task of one command with a prebuilt image, one trial at a time, on one private Podman service. Harbor's time is from its
result files, so it excludes the start of its process. Ours excludes the task's one-time check.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from gym_host import Host
from gym_host_sandbox.docker.testing import IMAGE, start_podman
from harness import Report, main

sys.path.append(str(Path(__file__).parents[1] / "tests/interop/harbor"))
from harbor_runner import run_harbor

TRIALS = int(sys.argv[1]) if len(sys.argv) > 1 else 7
COMMAND = "echo 42 >/tmp/answer"
FILES = {
    "task.toml": f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/srv"\n',
    "instruction.md": "Write 42 to /tmp/answer.\n",
    "environment/notes.txt": "",
    "solution/solve.sh": f"#!/bin/bash\n{COMMAND}\n",
    "tests/test.sh": "#!/bin/bash\n[[ $(</tmp/answer) == 42 ]]; echo $((!$?)) >/logs/verifier/reward.txt\n",
}


def write_task(directory: Path) -> None:
    for name, content in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


async def time_episode(host: Host) -> float:
    started = time.perf_counter()
    episode = await host.open_episode()
    await episode.call("bash", {"command": COMMAND})
    state = await episode.turn("Done.")
    assert state.result is not None and state.result.reward == 1, state
    return time.perf_counter() - started


def get_seconds(timing: dict[str, str], end_timing: dict[str, str]) -> float:
    end = datetime.fromisoformat(end_timing["finished_at"])
    return (end - datetime.fromisoformat(timing["started_at"])).total_seconds()


async def measure(report: Report) -> None:
    with tempfile.TemporaryDirectory() as name, start_podman() as service:
        directory = Path(name)
        for index in range(TRIALS):
            write_task(directory / f"tasks/task-{index}")
        results = await asyncio.to_thread(run_harbor, service, directory / "tasks", directory, 1)
        assert all(result["verifier_result"]["rewards"] == {"reward": 1} for result in results), results
        async with Host(["harbor"], settings={"tasks_dir": directory / "tasks", "cache_dir": directory / "c"}) as host:
            episode_seconds = statistics.median([await time_episode(host) for _ in range(TRIALS + 1)][1:])
    trial_seconds = statistics.median(get_seconds(result, result) for result in results)
    graded_seconds = statistics.median(get_seconds(result, result["verifier"]) for result in results)
    report.add_result("a Harbor trial", trial_seconds, "s")
    report.add_result("a Harbor trial until its reward, without its teardown", graded_seconds, "s")
    report.add_result("an episode of the harbor plugin, with its teardown", episode_seconds, "s")
    report.add_result("episode / trial", episode_seconds / trial_seconds, "x", at_most=0.5)


if __name__ == "__main__":
    main(measure)
