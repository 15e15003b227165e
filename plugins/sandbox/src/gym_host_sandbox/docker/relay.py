"""Forwards a loopback port in a container to a Unix socket on the host, over the standard streams of one process.

A frame is a connection ID and a length, each four bytes, and then the data. The first frame of a connection opens it,
and an empty frame closes it. The container's side is written twice, since an image may have only Perl or only Python.
"""

import asyncio
import contextlib
import struct
from pathlib import Path

from gym_host import EpisodeError
from gym_host_sandbox.docker.container import DockerContainer
from gym_host_sandbox.docker.engine import Channel, Engine

FIND_INTERPRETER_SCRIPT = (
    "if perl -MIO::Socket::INET -MIO::Select -e 1; then reply=$(type -P perl); else reply=$(type -P python3); fi"
)

_HEADER = struct.Struct(">II")
_MAX_FRAME_BYTES = 1 << 16
_MAX_CONNECTIONS = 64
_RESTART_DELAY = 0.2
_MAX_RESTART_DELAY = 10

_PERL_SCRIPT = r"""
use IO::Socket::INET; use IO::Select; use Socket qw(IPPROTO_TCP TCP_NODELAY);
$SIG{PIPE} = "IGNORE"; $| = 1; binmode STDIN; binmode STDOUT; $0 = "relay";
$listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 128, ReuseAddr => 1) or exit 1;
$selector = IO::Select->new(\*STDIN, $listener);
sub read_exactly { my $data = ""; sysread(STDIN, $data, $_[0] - length $data, length $data) or exit
    while length $data < $_[0]; $data }
sub close_client { my $client = delete $clients{$_[0]} or return; $selector->remove($client); close $client }
print pack "NN", 0, 0;
while (1) { for $source ($selector->can_read) {
    if ($source == $listener) {
        $client = $listener->accept or next;
        setsockopt $client, IPPROTO_TCP, TCP_NODELAY, 1;
        $clients{$ids{fileno $client} = ++$count} = $client; $selector->add($client);
    } elsif ($source == \*STDIN) {
        ($id, $size) = unpack "NN", read_exactly(8); $data = read_exactly($size);
        if (!$size) { close_client($id) } elsif ($clients{$id}) { print {$clients{$id}} $data }
        last;
    } else {
        $id = $ids{fileno $source}; $data = ""; sysread $source, $data, 65536;
        print pack "N N/a*", $id, $data; close_client($id) unless length $data;
    }
} }
"""
_PYTHON_SCRIPT = r"""
import contextlib, itertools, socket, struct, sys, threading
listener, clients, lock = socket.socket(), {}, threading.Lock()
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
listener.bind(("127.0.0.1", int(sys.argv[1])))
listener.listen(128)
def send_frame(client_id, data):
    with lock:
        sys.stdout.buffer.write(struct.pack(">II", client_id, len(data)) + data)
        sys.stdout.buffer.flush()
def forward_requests(client_id):
    with contextlib.suppress(OSError), clients[client_id] as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for data in iter(lambda: client.recv(65536), b""):
            send_frame(client_id, data)
    del clients[client_id]
    send_frame(client_id, b"")
def accept_clients():
    for client_id in itertools.count(1):
        clients[client_id] = listener.accept()[0]
        threading.Thread(target=forward_requests, args=(client_id,), daemon=True).start()
send_frame(0, b"")
threading.Thread(target=accept_clients, daemon=True).start()
while True:
    client_id, size = struct.unpack(">II", sys.stdin.buffer.read(8))
    data = sys.stdin.buffer.read(size)
    with contextlib.suppress(OSError, KeyError):
        clients[client_id].sendall(data) if size else clients[client_id].shutdown(socket.SHUT_RDWR)
"""


async def start_relay(engine: Engine, container: DockerContainer, interpreter: str, port: int, path: Path) -> bool:
    """Forward `port` to the socket `path` until the container stops. Return whether the first attempt listened."""
    script = ["-e", _PERL_SCRIPT] if interpreter.endswith("perl") else ["-IS", "-c", _PYTHON_SCRIPT]
    has_started = asyncio.get_running_loop().create_future()

    def report_start(is_listening: bool) -> None:
        if not has_started.done():
            has_started.set_result(is_listening)

    async def run_with_restarts() -> None:
        """The agent may kill the relay, such as with `pkill python`."""
        delay = _RESTART_DELAY
        while container.is_running:
            with contextlib.suppress(EpisodeError), engine.convert_errors():
                channel = await container.open_process([interpreter, *script, str(port)], "0")
                async with contextlib.aclosing(_Multiplexer(channel, path)) as multiplexer:
                    if await multiplexer.read_frame() == (0, b""):
                        report_start(True)
                        delay = _RESTART_DELAY
                        await multiplexer.forward_requests()
                        continue
            report_start(False)
            await asyncio.sleep(delay := min(2 * delay, _MAX_RESTART_DELAY))

    container.start_task(run_with_restarts()).add_done_callback(lambda _: report_start(False))
    return bool(await has_started)


class _Multiplexer:
    def __init__(self, channel: Channel, path: Path) -> None:
        self._channel = channel
        self._path = path
        self._buffer = bytearray()
        self._writers: dict[int, asyncio.StreamWriter] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def read_frame(self) -> tuple[int, bytes] | None:
        """Return `None` at EOF, or if the frame is invalid."""
        if (header := await self._read_exactly(_HEADER.size)) is None:
            return None
        connection_id, size = _HEADER.unpack(header)
        data = await self._read_exactly(size) if size <= _MAX_FRAME_BYTES else None
        return None if data is None else (connection_id, data)

    async def forward_requests(self) -> None:
        while frame := await self.read_frame():
            connection_id, data = frame
            try:
                if data:
                    writer = self._writers.get(connection_id) or await self._connect(connection_id)
                    writer.write(data)
                    await writer.drain()
                elif connection_id in self._writers:
                    self._writers.pop(connection_id).close()
            except OSError:
                await self._write_frame(connection_id, b"")

    async def aclose(self) -> None:
        for writer in self._writers.values():
            writer.transport.abort()
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    async def _connect(self, connection_id: int) -> asyncio.StreamWriter:
        if len(self._writers) >= _MAX_CONNECTIONS:
            raise ConnectionRefusedError
        reader, self._writers[connection_id] = await asyncio.open_unix_connection(self._path)
        task = asyncio.create_task(self._forward_responses(connection_id, reader))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return self._writers[connection_id]

    async def _forward_responses(self, connection_id: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(_MAX_FRAME_BYTES):
                await self._write_frame(connection_id, data)
        if writer := self._writers.pop(connection_id, None):
            writer.close()
            await self._write_frame(connection_id, b"")

    async def _write_frame(self, connection_id: int, data: bytes) -> None:
        await self._channel.write(_HEADER.pack(connection_id, len(data)) + data)

    async def _read_exactly(self, size: int) -> bytes | None:
        while len(self._buffer) < size:
            if (message := await self._channel.read()) is None:
                return None
            if message.stream == 1:
                self._buffer += message.data
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data
