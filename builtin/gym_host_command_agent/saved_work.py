"""Attaches what a command did in its sandbox to the episode, for the viewer and for `replay`."""

import logging
from collections import Counter

from gym_host.concurrency.context import current_episode
from gym_host.episodes.agent_sandbox import AgentSandbox
from gym_host.episodes.attachments import attach
from gym_host.episodes.sandbox_snapshots import (
    PATCH_NAME,
    RestorableSandbox,
    format_process_list_name,
    format_snapshot_name,
)
from gym_host.errors import ConfigurationError, EpisodeError

log = logging.getLogger(__name__)

_LIST_TIMEOUT = 60
# The name of each process, except for zombies.
_LIST_PROCESSES = (
    'for path in /proc/[0-9]*/stat; do read -r line <"$path" && [[ ${line##*) } != Z* ]] && '
    'line=${line#*(} && echo "${line%)*}"; done 2>/dev/null'
)


class WorkRecorder:
    """It saves nothing if the sandbox has no snapshots, or with `--max-attachment-bytes 0`."""

    def __init__(self, sandbox: AgentSandbox) -> None:
        episode = current_episode.get()
        self._sandbox = sandbox
        self._is_enabled = episode is not None and episode.max_attachment_bytes > 0
        self._initial_processes = Counter[str]()

    async def start(self) -> None:
        """Call it before the first turn."""
        if isinstance(self._sandbox, RestorableSandbox):
            await self._sandbox.begin_agent_access()
            if self._is_enabled:
                self._initial_processes = await self._list_processes()

    async def save_turn(self, turn_number: int) -> None:
        if not (self._is_enabled and isinstance(sandbox := self._sandbox, RestorableSandbox)):
            return
        if processes := await self._list_processes() - self._initial_processes:
            attach(format_process_list_name(turn_number), "".join(f"{name}\n" for name in processes.elements()))
        for name, read in ((PATCH_NAME, sandbox.diff), (format_snapshot_name(turn_number), sandbox.snapshot)):
            try:
                if isinstance(content := await read(), str | bytes):  # a checkpoint also accepts a JSON snapshot
                    attach(name, content)
            except (OSError, ConfigurationError, EpisodeError) as error:  # a failed sandbox raises again later
                log.info("%s is not saved: %s", name, error)

    async def _list_processes(self) -> Counter[str]:
        result = await self._sandbox.run(_LIST_PROCESSES, input="", env={}, timeout=_LIST_TIMEOUT)
        return Counter(result.stdout.splitlines())
