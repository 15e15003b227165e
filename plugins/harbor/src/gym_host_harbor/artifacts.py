"""Collects the agent's work: its patch, and the paths that a task lists as `artifacts`."""

import asyncio
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from shlex import quote

from gym_host import ConfigurationError, attach
from gym_host_harbor.config import Artifact
from gym_host_harbor.task_loader import Step
from gym_host_sandbox import Sandbox

ARTIFACTS_DIRECTORY = "/logs/artifacts"
"""It is collected even if the task does not list it."""

_MAX_ARTIFACT_BYTES = 256 << 20
_MAX_ATTACHED_FILES = 1000
# Prints 0 for a path with nothing to collect, 2 for an executable file, and otherwise 1. Root copies the path, so
# another user's symlink in it is not followed: it could lead to a file that the agent cannot read.
_CLASSIFY_FUNCTION = (
    "shopt -s nullglob dotglob; classify() { local path=$1; while [[ $path ]]; do "
    '[[ -L $path && $(stat -c %u -- "$path") != 0 ]] && { echo 0; return; }; path=${path%/*}; done; '
    'if [[ -d $1 ]]; then entries=("$1"/*); echo $((${#entries[@]} > 0)); '
    "elif [[ -x $1 ]]; then echo 2; elif [[ -e $1 ]]; then echo 1; else echo 0; fi; }; "
)


@dataclass(frozen=True, slots=True)
class CollectedArtifact:
    source: str
    """The absolute path in the sandbox."""
    name: str
    path: Path
    """The copy on the host. It does not exist after an `error`."""
    error: str | None = None


async def collect_artifacts(sandbox: Sandbox, step: Step, directory: Path) -> list[CollectedArtifact]:
    """Copy the step's artifacts into `directory`. As in Harbor, a missing one is no error."""
    artifacts = {
        posixpath.normpath(posixpath.join(sandbox.workdir, artifact.source)): artifact
        for artifact in (Artifact(source=ARTIFACTS_DIRECTORY), *step.artifacts)
    }
    probes = "; ".join(f"classify {quote(source)}" for source in artifacts)
    kinds = (await sandbox.run(_CLASSIFY_FUNCTION + probes, user="0")).stdout.split()
    collected = []
    for index, ((source, artifact), kind) in enumerate(zip(artifacts.items(), kinds, strict=False)):
        if kind == "0":
            continue
        path, error_message = directory / str(index), None
        try:
            patterns = [pattern.removeprefix("./").rstrip("/") for pattern in artifact.exclude]
            await sandbox.download(source, path, max_bytes=_MAX_ARTIFACT_BYTES, exclude=patterns)
            if kind == "2":
                path.chmod(0o755)
        except OSError as error:
            error_message = f"{source} cannot be copied: {error.strerror}"
        collected.append(CollectedArtifact(source, (artifact.destination or source).strip("/"), path, error_message))
    return collected


async def attach_work(sandbox: Sandbox, step: Step, artifacts: list[CollectedArtifact]) -> None:
    """Attach the patch and `artifacts` to the episode, with a list of those that could not be read."""
    prefix = f"steps/{step.name}/" if step.name else ""
    errors = [artifact.error for artifact in artifacts if artifact.error]
    try:
        attach("changes.patch", await sandbox.diff())
    except OSError as error:
        errors.append(f"changes.patch cannot be made: {error.strerror}")
    except ConfigurationError as error:  # the host has no git, which grading does not need
        errors.append(f"changes.patch cannot be made: {error}")
    files = await asyncio.to_thread(lambda: list(islice(_iter_files(artifacts), _MAX_ATTACHED_FILES + 1)))
    for name, path in files[:_MAX_ATTACHED_FILES]:
        attach(f"{prefix}artifacts/{name}", await asyncio.to_thread(path.read_bytes))
    if len(files) > _MAX_ATTACHED_FILES:
        errors.append(f"only the first {_MAX_ATTACHED_FILES} files of the artifacts are kept")
    if errors:
        attach(f"{prefix}omitted.txt", "".join(f"{error}\n" for error in errors))


def _iter_files(artifacts: list[CollectedArtifact]) -> Iterator[tuple[str, Path]]:
    for artifact in artifacts:
        for path in [artifact.path, *sorted(artifact.path.rglob("*"))]:
            if path.is_file():
                name = posixpath.normpath(posixpath.join(artifact.name, path.relative_to(artifact.path)))
                yield name.encode(errors="backslashreplace").decode(), path
