"""Removes what a host leaves in the engine, however it exits.

Everything is labelled with its owner, the host process. Each owner starts a reaper process, which removes it all when
its stdin closes. If the reaper is killed too, containers still stop, since PID 1 exits when its connection closes, and
the next reaper removes them.
"""

import asyncio
import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, get_args

from gym_host import EpisodeError
from gym_host_sandbox.docker.engine import Engine, call_with_retries, ignore_not_found

Kind = Literal["containers", "images", "networks"]
"""In the order of removal."""

TEMPORARY_REPOSITORY = "localhost/gym-host-temporary"
OWNER_LABEL = "gym-host.owner"
SANDBOX_LABEL = "gym-host.sandbox"
_MACHINE_LABEL = "gym-host.machine"
_PID_LABEL = "gym-host.pid"

_STALE_SECONDS = 24 * 3600
"""The age after which another machine's resources are removed, if none of their owner's containers is running."""
_RETRY_INTERVAL = 3
_MAX_ATTEMPTS = 200
_MAIN_SCRIPT = f"import asyncio, sys, {__name__} as reaper; asyncio.run(reaper.run_reaper(*sys.argv[1:]))"

_pipes: dict[tuple[int, str], int] = {}
"""The write end of each reaper's stdin, by the owner's PID and the engine's URL."""


def get_owner_labels() -> dict[str, str]:
    return _create_owner_labels(os.getpid())


def start_reaper(url: str) -> None:
    """Start this process's reaper for the engine at `url`, unless it has one."""
    if (key := (os.getpid(), url)) in _pipes:
        return
    read_fd, write_fd = os.pipe()
    try:
        command = [sys.executable, "-P", "-c", _MAIN_SCRIPT, url, get_owner_labels()[OWNER_LABEL]]
        subprocess.run(  # the shell exits at once, so killing the owner's process tree spares the reaper
            ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- >/dev/null 2>&1 &', "sh", *command],
            stdin=read_fd,
            start_new_session=True,
            check=True,
        )
    finally:
        os.close(read_fd)
    os.set_blocking(write_fd, False)
    _pipes[key] = write_fd


def schedule_removal(url: str, sandbox_id: str) -> None:
    """Have the reaper remove a sandbox's resources once the engine answers."""
    with contextlib.suppress(OSError):
        os.write(_pipes[os.getpid(), url], f"{sandbox_id}\n".encode())


async def remove_resource(engine: Engine, kind: Kind, resource_id: str) -> None:
    parameters = {"containers": {"force": True, "v": True}, "images": {"noprune": True}}.get(kind)
    with ignore_not_found():
        await call_with_retries(lambda: engine.request("DELETE", f"{kind}/{resource_id}", params=parameters))


async def run_reaper(url: str, owner: str) -> None:
    async with Engine(url) as engine:
        with contextlib.suppress(EpisodeError), engine.convert_errors():
            await engine.connect(use_cache=False)
            await _remove_abandoned(engine)
        while line := await asyncio.to_thread(sys.stdin.readline):
            await _remove_with_retries(engine, f"{SANDBOX_LABEL}={line.strip()}")
        await _remove_with_retries(engine, f"{OWNER_LABEL}={owner}")
        await asyncio.sleep(_RETRY_INTERVAL)  # the engine may have been creating something when the owner died
        await _remove_with_retries(engine, f"{OWNER_LABEL}={owner}")


@functools.cache
def _create_owner_labels(pid: int) -> dict[str, str]:
    return {OWNER_LABEL: secrets.token_hex(8), _MACHINE_LABEL: _get_machine_id(), _PID_LABEL: str(pid)}


def _get_machine_id() -> str:
    """Return an ID that two processes share only if they see the same PIDs."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}-{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return socket.gethostname()


async def _list_resources(engine: Engine, kind: Kind, label: str) -> list[dict[str, Any]]:
    """Return the newest first, so that an image precedes its parent."""
    path = kind if kind == "networks" else f"{kind}/json"
    resources = await engine.request("GET", path, params={"all": True, "filters": json.dumps({"label": [label]})})
    return sorted(filter(_is_temporary, resources or ()), key=_get_creation_time, reverse=True)


def _is_temporary(resource: dict[str, Any]) -> bool:
    """An image that a user has committed from a sandbox also has its labels."""
    return all(tag.startswith((f"{TEMPORARY_REPOSITORY}:", "<none>")) for tag in resource.get("RepoTags") or ())


def _get_creation_time(resource: dict[str, Any]) -> float:
    created = resource["Created"]
    return datetime.fromisoformat(created).timestamp() if isinstance(created, str) else float(created)


async def _remove_labelled(engine: Engine, label: str) -> bool:
    """Return whether everything with `label` was removed."""
    is_complete = True
    for kind in get_args(Kind):
        for resource in await _list_resources(engine, kind, label):
            try:
                with engine.convert_errors():
                    await remove_resource(engine, kind, resource["Id"])
            except EpisodeError:
                is_complete = False
    return is_complete


async def _remove_with_retries(engine: Engine, label: str) -> None:
    for _ in range(_MAX_ATTEMPTS):
        if engine.is_socket_missing:
            return
        with contextlib.suppress(EpisodeError), engine.convert_errors():
            if await _remove_labelled(engine, label):
                return
        await asyncio.sleep(_RETRY_INTERVAL)


async def _remove_abandoned(engine: Engine) -> None:
    resources_by_owner = defaultdict[str, list[dict[str, Any]]](list)
    for kind in get_args(Kind):
        for resource in await _list_resources(engine, kind, OWNER_LABEL):
            resources_by_owner[resource["Labels"][OWNER_LABEL]].append(resource)
    for owner, resources in resources_by_owner.items():
        if _is_owner_dead(resources):
            await _remove_labelled(engine, f"{OWNER_LABEL}={owner}")


def _is_owner_dead(resources: list[dict[str, Any]]) -> bool:
    labels = resources[0]["Labels"]
    if labels.get(_MACHINE_LABEL) != _get_machine_id():
        is_running = any(resource.get("State") == "running" for resource in resources)
        return not is_running and time.time() - max(map(_get_creation_time, resources)) > _STALE_SECONDS
    try:
        os.kill(int(labels[_PID_LABEL]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
