"""Runs Harbor's own command line against a private Podman service, inside its network namespace."""

import json
import os
import shutil
import subprocess
from pathlib import Path


def run_harbor(service, tasks_directory: Path, work_directory: Path, concurrency: int) -> list[dict]:
    """Run each task's solution, and return the trials' results. `harbor`, `docker` and `docker-compose` are on PATH."""
    (plugins := work_directory / ".docker/cli-plugins").mkdir(parents=True)
    (plugins / "docker-compose").symlink_to(shutil.which("docker-compose"))
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(work_directory),
        "DOCKER_HOST": service.url,
        "DOCKER_BUILDKIT": "0",  # Podman has only the classic build API
        "HARBOR_TELEMETRY": "off",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    jobs_directory = work_directory / "jobs"
    options = ["--path", tasks_directory, "--agent", "oracle", "--jobs-dir", jobs_directory, "-n", str(concurrency)]
    command = [*service.command_prefix, "harbor", "run", *options, "--quiet"]
    completed = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    results = [json.loads(path.read_bytes()) for path in jobs_directory.glob("*/*/result.json")]
    assert results, completed.stdout + completed.stderr
    return results
