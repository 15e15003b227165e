"""Creates and removes one sandbox's containers, images and network."""

import asyncio
import contextlib
import secrets
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from gym_host import EpisodeError
from gym_host_sandbox.docker import reaper
from gym_host_sandbox.docker.engine import Engine, hold_lock, ignore_not_found
from gym_host_sandbox.options import Options

_CPU_PERIOD = 100_000
_MIN_CPU_QUOTA = 1000
_RESERVED_PROCESSES = 16
"""Allowed beyond `processes`, for PID 1, the relay and the threads with which the runtime starts a command."""


class Resources:
    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine = engine
        self._options = options
        self._sandbox_id = secrets.token_hex(8)
        self._labels = {**reaper.get_owner_labels(), reaper.SANDBOX_LABEL: self._sandbox_id}
        self._resources: list[tuple[reaper.Kind, str]] = []
        self._pending_creations: set[asyncio.Task[str]] = set()
        self._network_id: str | None = None

    async def create_container(
        self,
        image_id: str,
        command: Sequence[str],
        mounts: Sequence[Mapping[str, Any]] = (),
        network_mode: str = "none",
        **overrides: Any,
    ) -> str:
        """Create a container with the sandbox's limits. `command` runs as root."""
        options = self._options
        host_config = {
            "NetworkMode": network_mode,
            "Mounts": mounts,
            "Memory": int(options.memory),
            "MemorySwap": int(options.memory),
            "ShmSize": min(options.memory // 2, options.disk),
            "PidsLimit": options.processes + _RESERVED_PROCESSES,
            "CapDrop": ["NET_RAW", "MKNOD"],
            "LogConfig": {"Type": "none"},
            "Runtime": options.runtime or "",
        }
        if options.cpus is not None:  # unlike NanoCpus, a quota may exceed the machine's cores
            host_config |= {"CpuPeriod": _CPU_PERIOD, "CpuQuota": max(int(options.cpus * _CPU_PERIOD), _MIN_CPU_QUOTA)}
        config = {
            "Image": image_id,
            "Entrypoint": command[:1],
            "Cmd": command[1:],
            "User": "0",
            "WorkingDir": "/",
            "Hostname": "" if network_mode.startswith("container:") else "sandbox",
            "OpenStdin": True,
            "StdinOnce": True,
            "StopSignal": "SIGKILL",
            "StopTimeout": 0,
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": self._labels,
            "HostConfig": host_config,
            **overrides,
        }
        return await self._create("containers", "containers/create", data=config)

    async def commit_container(self, container_id: str) -> str:
        """Save a container's files as an image, which inherits its labels."""
        # Without a tag, Podman would prune it together with a child image.
        name = {"repo": reaper.TEMPORARY_REPOSITORY, "tag": secrets.token_hex(8)}
        return await self._create(
            "images", "commit", params={"container": container_id, "pause": True, **name}, data={}
        )

    async def get_network_id(self) -> str:
        """Return a network from which a container cannot reach another sandbox. The first call creates it."""
        self._network_id = self._network_id or await self._create_network()
        return self._network_id

    async def _create_network(self) -> str:
        if self._engine.is_podman:
            config = {"Name": f"gym-host-{self._sandbox_id}", "Labels": self._labels, "Options": {"isolate": "true"}}
            return await self._create("networks", "networks/create", data=config)
        # Docker has addresses for only about 30 networks, so a process's sandboxes share one that forwards nothing.
        labels = reaper.get_owner_labels()
        name = f"gym-host-{labels[reaper.OWNER_LABEL]}"
        async with hold_lock(name):
            with ignore_not_found():
                return str((await self._engine.client.networks.get(name)).id)
            config = {"Name": name, "Labels": labels, "Options": {"com.docker.network.bridge.enable_icc": "false"}}
            reaper.start_reaper(self._engine.url)
            return str((await self._engine.client.networks.create(config)).id)

    async def remove(self, resource_id: str) -> None:
        resource = next(resource for resource in self._resources if resource[1] == resource_id)
        await reaper.remove_resource(self._engine, *resource)
        self._resources.remove(resource)

    async def remove_all(self) -> None:
        """If the engine fails, leave the rest to the reaper."""
        await asyncio.gather(*self._pending_creations, return_exceptions=True)
        try:
            with contextlib.suppress(EpisodeError), self._engine.convert_errors():
                newest_first = self._resources[::-1]
                for _, resource_id in sorted(newest_first, key=lambda resource: resource[0] != "containers"):
                    await self.remove(resource_id)
        finally:
            if self._resources:
                reaper.schedule_removal(self._engine.url, self._sandbox_id)
                self._resources.clear()

    async def _create(self, kind: reaper.Kind, path: str, **arguments: Any) -> str:
        """Finish the request even if the caller is cancelled, so that `remove_all()` knows the ID."""

        async def record_id(request: Coroutine[Any, Any, Any]) -> str:
            resource_id: str = (await request)["Id"]
            if kind == "images" and ":" not in resource_id:  # Podman omits the algorithm, but may then require it
                resource_id = f"sha256:{resource_id}"
            self._resources.append((kind, resource_id))
            return resource_id

        reaper.start_reaper(self._engine.url)
        task = asyncio.create_task(record_id(self._engine.request("POST", path, **arguments)))
        self._pending_creations.add(task)
        await asyncio.wait([task])
        self._pending_creations.discard(task)
        return task.result()
