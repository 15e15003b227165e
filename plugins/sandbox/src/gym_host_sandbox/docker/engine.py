"""The connection to a container engine, and the classification of its errors."""

import asyncio
import contextlib
import fcntl
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import aiohttp
from aiodocker import Docker, DockerError
from aiodocker.stream import Message, Stream

from gym_host import ConfigurationError, EpisodeError

_DEFAULT_URL = "unix:///var/run/docker.sock"
_CONNECTION_ERROR_STATUS = 900
_RESPONSE_TIMEOUT = 600
_CHUNK_BYTES = 1 << 16
_RETRY_DELAYS = (0.1, 0.5, 2)
_LOCK_POLL_INTERVAL = 0.05
_START_HINT = (
    "Start Docker with `sudo systemctl start docker`, or Podman with `podman system service --time 0 "
    "unix://$XDG_RUNTIME_DIR/podman.sock`, and set DOCKER_HOST to the engine's address"
)


class Engine:
    """A client for one sandbox. Sandboxes share no connection pool, since each holds connections for a long time."""

    _versions: ClassVar[dict[str, dict[str, Any]]] = {}
    """The version of each engine that has answered this process, by URL."""

    def __init__(self, url: str | None = None) -> None:
        self.url = url or os.environ.get("DOCKER_HOST") or _DEFAULT_URL
        try:
            self.client = Docker(self.url, timeout=aiohttp.ClientTimeout(connect=60, sock_read=_RESPONSE_TIMEOUT))
        except (ValueError, ImportError, OSError) as error:
            raise ConfigurationError(f"Cannot use DOCKER_HOST={self.url}: {error}") from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.client.close()

    @property
    def is_local(self) -> bool:
        """Whether its containers share this machine's kernel, unless a virtual machine is behind the socket."""
        return sys.platform == "linux" and self.url.startswith("unix://")

    @property
    def is_podman(self) -> bool:
        return any("Podman" in component["Name"] for component in self._versions[self.url].get("Components", ()))

    @property
    def is_socket_missing(self) -> bool:
        return self.url.startswith("unix://") and not os.path.exists(self.url.removeprefix("unix://"))  # noqa: PTH110

    async def connect(self, *, use_cache: bool = True) -> None:
        if not use_cache or self.url not in self._versions:
            self._versions[self.url] = await self.request("GET", "version", versioned_api=False)
        self.client.api_version = f"v{self._versions[self.url]['ApiVersion']}"

    @contextlib.contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Raise `ConfigurationError` if there is no engine, and otherwise a retryable `EpisodeError`."""
        try:
            yield
        except (DockerError, aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, DockerError) and not is_connection_error(error):
                raise EpisodeError(f"The container engine failed: {error.message}", kind="sandbox_error") from None
            if self.url not in self._versions:
                if self.is_socket_missing:
                    raise ConfigurationError(f"There is no container engine at {self.url}. {_START_HINT}.") from None
                if "Permission denied" in str(error):
                    reason = f"This user may not connect to {self.url}. Join the socket's group, or set DOCKER_HOST."
                    raise ConfigurationError(reason) from None
            reason = f"The container engine at {self.url} does not answer. {_START_HINT}."
            raise EpisodeError(reason, kind="unavailable") from error

    async def request(self, method: str, path: str, **arguments: Any) -> Any:
        """Call an endpoint for which aiodocker has no method."""
        return await self.client._query_json(path, method, **arguments)

    async def upload_archive(self, container_id: str, directory: str, archive: IO[bytes]) -> None:
        """Extract a tar file in the container, keeping its owners."""
        archive.seek(0)
        async with await self._request_archive("PUT", container_id, directory, _read_chunks(archive)):
            pass

    async def download_archive(self, container_id: str, path: str, archive: IO[bytes], max_bytes: int) -> None:
        """Write `path` to `archive` as a tar file, which is truncated beyond `max_bytes`."""
        async with await self._request_archive("GET", container_id, path) as response:
            while archive.tell() < max_bytes and (chunk := await response.content.read(_CHUNK_BYTES)):
                archive.write(chunk)
        archive.seek(0)

    async def _request_archive(
        self, method: str, container_id: str, path: str, body: AsyncIterator[bytes] | None = None
    ) -> aiohttp.ClientResponse:
        return await self.client._do_query(
            f"containers/{container_id}/archive",
            method,
            params={"path": path, "copyUIDGID": "false"},
            data=body,
            headers={"Content-Type": "application/x-tar"},
        )


class Channel:
    """The standard streams of a process in a container. A broken connection reads as EOF."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    @classmethod
    async def open(cls, stream: Stream) -> Channel:
        return cls(await stream.__aenter__())

    async def read(self) -> Message | None:
        try:
            return await self._stream.read_out()
        except aiohttp.ClientError, OSError:
            return None

    async def write(self, data: bytes) -> None:
        # aiodocker asserts that the connection is open.
        with contextlib.suppress(AssertionError, RuntimeError, OSError):
            for offset in range(0, len(data), 2 * _CHUNK_BYTES):
                await self._stream.write_in(data[offset : offset + 2 * _CHUNK_BYTES])

    async def close(self) -> None:
        with contextlib.suppress(AssertionError, RuntimeError, OSError):
            await self._stream.close()


def is_connection_error(error: DockerError) -> bool:
    return error.status == _CONNECTION_ERROR_STATUS


async def call_with_retries(request: Callable[[], Awaitable[object]]) -> None:
    """Repeat an idempotent `request` that conflicts with a container's change of state."""
    for delay in _RETRY_DELAYS:
        try:
            await request()
            return
        except DockerError as error:
            if error.status not in (409, 500):
                raise
        await asyncio.sleep(delay)
    await request()


@contextlib.contextmanager
def ignore_not_found() -> Iterator[None]:
    try:
        yield
    except DockerError as error:
        if error.status != 404:
            raise


@contextlib.asynccontextmanager
async def hold_lock(name: str) -> AsyncIterator[None]:
    """Exclude the other tasks and processes of this user. The kernel releases the lock however the holder exits."""
    path = Path(tempfile.gettempdir(), f"gym-host-{os.getuid()}-{name}.lock")
    while True:
        with open(os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600), "rb") as file:  # noqa: PTH123
            while not _try_lock(file):
                await asyncio.sleep(_LOCK_POLL_INTERVAL)
            if os.fstat(file.fileno()).st_nlink:  # otherwise the previous holder has deleted this file
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _read_chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := file.read(_CHUNK_BYTES):
        yield chunk
