"""Builds a task's image once: in a container engine, or as a cached root filesystem for bubblewrap."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from gym_host import ConfigurationError, EpisodeError
from gym_host_harbor.cache import compute_key, lock_entry
from gym_host_harbor.errors import TaskRefusedError, quote_tail
from gym_host_harbor.extraction import extract_image
from gym_host_harbor.requirements import check_user
from gym_host_harbor.sandbox_spec import DOCKER, SandboxSpec
from gym_host_harbor.settings import HarborSettings
from gym_host_harbor.task_loader import EnvironmentDefinition
from gym_host_sandbox import prepare_image

log = logging.getLogger(__name__)

_BUILDERS = ("buildah", "podman", "docker")
_REMOVAL_TIMEOUT = 60


async def load_container_spec(
    environment: EnvironmentDefinition, settings: HarborSettings, backend: str
) -> SandboxSpec:
    """Build or pull the image ahead of the first sandbox. A third-party back end does that by itself."""
    name = _get_image_name(environment, settings)
    context = None if name else environment.context
    if backend != DOCKER:
        return SandboxSpec(workdir=None, backend=backend, image=name, build=context)
    try:
        async with _limit_build_time(environment):
            image = await prepare_image(image=name, build=context)
    except EpisodeError as error:
        if not error.terminal:
            raise
        raise TaskRefusedError(f"its image is not available. {error.reason.rstrip('.')}") from None
    workdir, user = image.workdir or "/", image.user or "0"
    return SandboxSpec(
        workdir=workdir, has_entrypoint=bool(image.entrypoint), backend=DOCKER, image=image.id, user=user
    )


async def load_root_spec(environment: EnvironmentDefinition, settings: HarborSettings) -> SandboxSpec:
    """Return the spec of the image's unpacked files, building it if necessary."""
    image = _get_image_name(environment, settings)
    key = await asyncio.to_thread(compute_key, None if image else environment.context, image)
    async with lock_entry(entry := settings.cache / "roots" / key):
        if not entry.exists():
            await _build_image(environment, image, _find_builder(environment, settings), entry)
    config = json.loads((entry / "config.json").read_bytes())
    check_user(config.get("User") or "")
    env = {name: value for name, _, value in (assignment.partition("=") for assignment in config.get("Env") or ())}
    return SandboxSpec(
        entry / "root", config.get("WorkingDir") or "/", env, has_entrypoint=bool(config.get("Entrypoint"))
    )


def _get_image_name(environment: EnvironmentDefinition, settings: HarborSettings) -> str | None:
    """Return `None` if the Dockerfile is to be built. As in Harbor, `docker_image` takes precedence."""
    return None if settings.force_build and environment.dockerfile else environment.config.docker_image


@contextlib.asynccontextmanager
async def _limit_build_time(environment: EnvironmentDefinition) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout := environment.config.build_timeout_sec):
            yield
    except TimeoutError:
        raise TaskRefusedError(f"its image was not built in {timeout:g} s", is_cacheable=False) from None


def _find_builder(environment: EnvironmentDefinition, settings: HarborSettings) -> str:
    names = [settings.builder] if settings.builder else _BUILDERS
    if builder := next(filter(shutil.which, names), None):
        return builder
    raise ConfigurationError(
        f"The task {environment.context.parent.name!r} has an image, and there is no {' or '.join(names)} on PATH to "
        "build it: start a container engine, or use an existing root filesystem with --set root=DIR "
        "(/ for the system's own)."
    )


async def _build_image(environment: EnvironmentDefinition, image: str | None, builder: str, entry: Path) -> None:
    """Build the image, and create the cache directory `entry` atomically."""
    for stale_directory in entry.parent.glob(f"{entry.name}-*"):  # left by a killed process
        await asyncio.to_thread(shutil.rmtree, stale_directory, ignore_errors=True)
    build_directory = Path(tempfile.mkdtemp(prefix=f"{entry.name}-", dir=entry.parent))
    archive, staged_entry = build_directory / "root.tar", build_directory / "made"
    log.warning("Building the image of %r with %s, which is done once.", environment.context.parent.name, builder)
    try:
        context = environment.context
        if image:
            (context := build_directory / "context").mkdir()
            (context / "Dockerfile").write_text(f"FROM {image}\n")
        async with _limit_build_time(environment):
            config = await _export_image(builder, context, archive)
        staged_entry.mkdir()
        (staged_entry / "config.json").write_text(json.dumps(config))
        await asyncio.to_thread(extract_image, archive, staged_entry / "root")
        staged_entry.rename(entry)
    finally:
        await asyncio.to_thread(shutil.rmtree, build_directory, ignore_errors=True)


async def _export_image(builder: str, context: Path, archive: Path) -> dict[str, Any]:
    """Write the image's files to `archive` and return its configuration. The image is then removed from the builder."""
    name = f"gym-host-harbor-{os.urandom(8).hex()}"
    tag = f"localhost/{name}"
    build_command = (builder, "build", "-f", context / "Dockerfile", "-t", tag)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(_run_cleanup_command, builder, "rmi", tag)
        if builder == "buildah":
            await _run_builder(*build_command, "--output", f"type=tar,dest={archive}", context)
            image_info = json.loads(await _run_builder(builder, "inspect", "--type", "image", tag))
            return dict(image_info["OCIv1"].get("config") or {})
        await _run_builder(*build_command, "--force-rm", context)
        await _run_builder(builder, "create", "--name", name, tag, "true")
        stack.push_async_callback(_run_cleanup_command, builder, "rm", "-v", name)
        await _run_builder(builder, "export", "-o", archive, name)
        return dict(json.loads(await _run_builder(builder, "image", "inspect", tag))[0].get("Config") or {})


async def _run_cleanup_command(*command: str) -> None:
    with contextlib.suppress(TaskRefusedError, TimeoutError):
        await asyncio.wait_for(_run_builder(*command), _REMOVAL_TIMEOUT)


async def _run_builder(*command: str | Path) -> bytes:
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            await process.wait()
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        output.seek(0)
        errors.seek(0)
        if process.returncode == 0:
            return output.read()
        message = (errors.read() or output.read()).decode(errors="replace")
        raise TaskRefusedError(
            f"its image does not build: `{command[0]} {command[1]}` printed {quote_tail(message, 1000)}"
        )
