"""One command in a container.

The engine starts a wrapper shell, which prints its PID and reads the rest from stdin, so that `pkill -f` matches no
script. After the command, it writes a trailer with the exit code to both streams. It stays until no background process
holds them, since the engine would otherwise close them, and the next write would raise SIGPIPE.
"""

import asyncio
import secrets

from gym_host_sandbox.backend import Command
from gym_host_sandbox.docker.engine import Channel
from gym_host_sandbox.output import OutputBuffer

WRAPPER_ARGUMENTS = ("--norc", "-pc", 'echo $$; IFS= read -rd "" script && eval "$script"')

_MAX_ERROR_BYTES = 4096
_STATUS_BYTES = 4
_THROTTLE_BYTES = 1 << 20
_THROTTLE_DELAY = 0.03

_WRAPPER_SCRIPT = r"""
exec 3>&2 2>/dev/null
{prelude}
trap : HUP INT QUIT TERM
trap '' XFSZ
echo 1000 >/proc/self/oom_score_adj
"$BASH" --norc -c 'IFS= read -rd "" __script || exit; {close_input}eval "unset __script; $__script"' bash \
    {redirect_input} 2>&3 3>&-
status=$?
has_writers() {{
    for path in /proc/[0-9]*/fd/[12]; do
        [[ $path != /proc/$$/* && ( $path -ef /proc/$$/fd/1 || $path -ef /proc/$$/fd/3 ) ]] && return
    done
}}
has_writers && writers=1 || writers=0
printf '\000{token}%03d%d' $status $writers >&3
printf '\000{token}%03d%d' $status $writers
while read -rN 65536 -t 5 || {{ (($? > 128)) && has_writers; }}; do :; done
"""


class Execution:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unthrottled_bytes = 0
        self.error_output = b""
        """What the runtime or bash printed if the wrapper did not start."""
        self.has_background_writers = False

    async def read_pid(self) -> int | None:
        """Wait for the wrapper to start. Return `None` if it does not."""
        line = b""
        while b"\n" not in line and len(line) < _MAX_ERROR_BYTES and (message := await self._channel.read()):
            self.error_output = (self.error_output + message.data)[:_MAX_ERROR_BYTES]
            line += message.data if message.stream == 1 else b""
        return int(line) if line.strip().isdigit() and len(line) < 16 else None

    async def run(self, command: Command, prelude: str) -> int | None:
        """Return the exit code, or `None` if the connection closes first. `prelude` runs in the wrapper."""
        token = secrets.token_hex(8)
        payload = b"".join((command.script, b"\0", command.input))
        # `head` provides the EOF, since a TLS connection cannot be half-closed.
        read_input = f"< <(PATH=/usr/bin:/bin:$PATH exec head -c {len(payload)} 3>&-)"
        script = _WRAPPER_SCRIPT.format(
            prelude=prelude,
            token=token,
            close_input="" if command.input else "exec </dev/null; ",
            redirect_input=read_input if command.input else "",
        )
        marker = f"\0{token}".encode()
        stdout, stderr = _TrailerParser(command.stdout, marker), _TrailerParser(command.stderr, marker)
        writer = asyncio.create_task(self._channel.write(b"".join((script.encode(), b"\0", payload))))
        try:
            while not (stdout.status and stderr.status):
                if (message := await self._channel.read()) is None:
                    return None
                parser = stdout if message.stream == 1 else stderr
                parser.feed(message.data)
                if parser.buffer.dropped_bytes or parser.status:
                    await self._throttle(len(message.data))
        finally:
            writer.cancel()
            stdout.flush()
            stderr.flush()
        self.has_background_writers = stdout.status.endswith(b"1")
        return int(stdout.status[:-1]) if stdout.status.isdigit() else None

    async def discard_output(self) -> None:
        """Read what background processes write, until they have all exited."""
        try:
            while message := await self._channel.read():
                await self._throttle(len(message.data))
        finally:
            await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def _throttle(self, byte_count: int) -> None:
        self._unthrottled_bytes += max(byte_count, _THROTTLE_BYTES // 256)
        if self._unthrottled_bytes >= _THROTTLE_BYTES:
            self._unthrottled_bytes = 0
            await asyncio.sleep(_THROTTLE_DELAY)


class _TrailerParser:
    """Copies a stream to `buffer` up to `marker`, and keeps the status that follows it."""

    def __init__(self, buffer: OutputBuffer, marker: bytes) -> None:
        self.buffer = buffer
        self.status = b""
        self._marker = marker
        self._pending = b""

    def feed(self, data: bytes) -> None:
        if self.status:
            return
        data, trailer_bytes = self._pending + data, len(self._marker) + _STATUS_BYTES
        output, _, rest = data.partition(self._marker)
        if len(rest) >= _STATUS_BYTES:
            self.status, self._pending = rest[:_STATUS_BYTES], b""
        else:
            output, self._pending = data[:-trailer_bytes], data[-trailer_bytes:]
        self.buffer.write(output)

    def flush(self) -> None:
        self.buffer.write(self._pending)
        self._pending = b""
