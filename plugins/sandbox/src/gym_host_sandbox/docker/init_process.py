"""A container's PID 1: a shell that evaluates the host's requests.

It cannot be killed from inside, and its builtins need no new process, so it also works at the process limit. It exits
when its connection to the host closes, which stops the container.
"""

import asyncio
import itertools

from gym_host_sandbox.docker.engine import Channel

DISCONNECTED_EXIT_CODE = 75
INIT_ARGUMENTS = (
    *("--norc", "-pc"),
    f'while IFS= read -rd "" request; do eval "$request"; done; exit {DISCONNECTED_EXIT_CODE}',
)

_REQUEST_TIMEOUT = 120
_MAX_LINE_BYTES = 4096

# The cgroup files have one path on cgroups v2 and another on v1.
_FUNCTIONS = r"""
exec 2>/dev/null
trap '' {1..15}
PATH=/usr/bin:/bin:$PATH
LC_ALL=C
kill_tree() {
    local list child children
    kill -STOP "$1"
    for list in /proc/"$1"/task/*/children; do
        children=(); read -ra children <"$list"
        for child in "${children[@]}"; do kill_tree "$child"; done
    done
    kill -KILL "$1"
}
read_counter() {
    local name
    while read -r name value; do
        [[ $name == "$2" ]] && return
        [[ $2 ]] || { value=$name; return; }
    done <"/sys/fs/cgroup/$1"
    value=; return 1
}
sample_cpu() {
    local path line name mask count=0
    for path in /proc/[0-9]*/task/*/stat; do
        [[ $path != /proc/1/* ]] && read -r line <"$path" && [[ ${line##*) } == R* ]] && ((++count >= $1)) && break
    done
    while read -r name mask && [[ $name != Cpus_allowed: ]]; do :; done </proc/1/status
    if read_counter cpu.stat usage_usec; then value+=000; else read_counter cpuacct/cpuacct.usage; fi
    reply="$count $value ${mask//,}"
}
is_near_limit() {
    local usage
    read_counter "$1" && usage=$value && read_counter "$2" && [[ $value != max ]] && ((usage >= value - ($3)))
}
is_at_process_limit() {
    is_near_limit pids.current pids.max 12 || is_near_limit pids/pids.current pids/pids.max 12
}
is_killed_by_machine() {
    if read_counter memory.events oom_kill; then
        ((value)) && read_counter memory.events oom && ((!value))
    else
        read_counter memory/memory.oom_control oom_kill && ((value)) &&
            ! is_near_limit memory/memory.max_usage_in_bytes memory/memory.limit_in_bytes 'value / 4'
    fi
}
reply=$BASH
"""


class InitProcess:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._request_ids = itertools.count(1)
        self._replies: dict[bytes, asyncio.Future[str | None]] = {}
        self._write_lock = asyncio.Lock()
        self._reader = asyncio.create_task(self._read_replies())
        self.error_output = b""
        """What bash or the runtime printed before the first request."""

    @property
    def is_connected(self) -> bool:
        return not self._reader.done()

    async def initialize(self) -> str | None:
        """Return the path of bash, or `None` if it did not start."""
        return await self.request(_FUNCTIONS)

    async def request(self, script: str) -> str | None:
        """Run `script`, and return the value that it gives `reply`. Return `None` if PID 1 is gone or unresponsive."""
        if not self.is_connected:
            return None
        request_id = str(next(self._request_ids))
        reply = self._replies[request_id.encode()] = asyncio.Future[str | None]()
        message = f'reply=; {{ {script}\n}} </dev/null >/dev/null; echo "{request_id} $reply"\0'
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT):
                async with self._write_lock:
                    await self._channel.write(message.encode(errors="surrogateescape"))
                return await reply
        except TimeoutError:
            await self.close()
            return None
        finally:
            del self._replies[request_id.encode()]

    async def check(self, condition: str) -> bool:
        """Return whether the command `condition` succeeds."""
        return await self.request(f"{{ {condition}\n}} && reply=yes") == "yes"

    async def close(self) -> None:
        self._reader.cancel()
        await self._channel.close()
        await asyncio.wait([self._reader])

    async def _read_replies(self) -> None:
        pending = b""
        try:
            while message := await self._channel.read():
                if message.stream != 1:
                    self.error_output = (self.error_output + message.data)[:_MAX_LINE_BYTES]
                    continue
                *lines, pending = (pending[-_MAX_LINE_BYTES:] + message.data).split(b"\n")
                for line in lines:
                    request_id, _, value = line.partition(b" ")
                    if (reply := self._replies.get(request_id)) and not reply.done():
                        reply.set_result(value.decode(errors="replace"))
        finally:
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_result(None)
