"""Finds, pulls and builds images. A built image is tagged with its context's digest, which serves as the cache."""

import asyncio
import functools
import hashlib
import os
import posixpath
import tarfile
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from aiodocker import DockerError

from gym_host import EpisodeError
from gym_host_sandbox.docker.archives import reset_owner
from gym_host_sandbox.docker.engine import Engine, hold_lock, ignore_not_found, is_connection_error
from gym_host_sandbox.options import Options

_BUILD_REPOSITORY = "localhost/gym-host-build"
_LOG_LINES = 12
_MAX_LOG_CHARACTERS = 1200
_FAILURE_CACHE_SECONDS = 30
_TRANSIENT_FRAGMENTS = (
    *("dial tcp", "timeout", "connection re", "toomanyrequests", "temporary failure", "service unavailable"),
    *("bad gateway", "unexpected eof", "no space left"),
)

_recent_failures: dict[tuple[str, str], tuple[float, str]] = {}
"""The expiry time and reason by engine and image, so that waiting episodes do not each repeat a failing build."""


@dataclass(frozen=True, slots=True)
class Image:
    id: str
    workdir: str | None
    user: str | None
    entrypoint: list[str]
    volumes: list[str]
    sets_home: bool


async def load_image(engine: Engine, name: str | None, context: Path | None) -> Image:
    """Return the image built from `context`, or else the image `name`. Build or pull it if the engine lacks it."""
    with engine.convert_errors():
        await engine.connect()
        return await _load_image(engine, name, context)


async def _load_image(engine: Engine, name: str | None, context: Path | None) -> Image:
    if context is not None:
        name = f"{_BUILD_REPOSITORY}:{await asyncio.to_thread(_hash_context, context)}"
    assert name is not None
    if image := await _find_image(engine, name):
        return image
    async with hold_lock(hashlib.sha256(f"{engine.url} {name}".encode()).hexdigest()[:32]):
        if image := await _find_image(engine, name):
            return image
        expiry_time, reason = _recent_failures.get((engine.url, name), (0, ""))
        if time.monotonic() >= expiry_time:
            log = await (_pull_image(engine, name) if context is None else _build_image(engine, name, context))
            if image := await _find_image(engine, name):
                return image
            action = f"pull the image {name}" if context is None else f"build the image in {context}"
            reason = f"Cannot {action}: {log}"
            _recent_failures[engine.url, name] = time.monotonic() + _FAILURE_CACHE_SECONDS, reason
    is_transient = any(fragment in reason.lower() for fragment in _TRANSIENT_FRAGMENTS)
    raise EpisodeError(reason, kind="image_error", terminal=not is_transient)


def make_image_error(options: Options, predicate: str) -> EpisodeError:
    """Return an error for this task alone, since other tasks may have other images."""
    return EpisodeError(f"The image {options.image or options.build} {predicate}.", kind="image_error", terminal=True)


async def _find_image(engine: Engine, name: str) -> Image | None:
    with ignore_not_found():
        details = await engine.client.images.inspect(name)
        config = details.get("Config") or {}
        return Image(
            id=details["Id"],
            workdir=config.get("WorkingDir") or None,
            user=config.get("User") or None,
            entrypoint=config.get("Entrypoint") or [],
            volumes=sorted(map(posixpath.normpath, config.get("Volumes") or ())),
            sets_home=any(variable.startswith("HOME=") for variable in config.get("Env") or ()),
        )
    return None


async def _pull_image(engine: Engine, name: str) -> str:
    return await _collect_log(engine.client.images.pull(name, stream=True))


async def _build_image(engine: Engine, name: str, context: Path) -> str:
    with tempfile.TemporaryFile() as archive:
        await asyncio.to_thread(_write_context, context, archive)
        return await _collect_log(
            engine.client.images.build(fileobj=archive, encoding="identity", tag=name, forcerm=True, stream=True)
        )


async def _collect_log(events: AsyncIterator[dict[str, Any]]) -> str:
    """Wait for a pull or a build to end, and return its last messages."""
    lines = deque[str](maxlen=_LOG_LINES)
    try:
        async for event in events:
            lines.append(event.get("stream", ""))
    except DockerError as error:
        if is_connection_error(error):
            raise
        lines.append(error.message)
    return "".join(lines).strip()[-_MAX_LOG_CHARACTERS:]


def _write_context(context: Path, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path in _list_context(context):
            archive.add(context / path, path, recursive=False, filter=reset_owner)
    file.seek(0)


def _hash_context(context: Path) -> str:
    if not (context / "Dockerfile").is_file():
        raise EpisodeError(f"Cannot build an image: {context} has no Dockerfile.", kind="image_error", terminal=True)
    digest = hashlib.sha256()
    for name in _list_context(context):
        status = (path := context / name).lstat()
        content = ""
        if path.is_symlink():
            content = str(path.readlink())
        elif path.is_file():
            content = _hash_file(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        digest.update(os.fsencode(f"{name}\0{status.st_mode}\0{content}\0"))
    return digest.hexdigest()[:32]


@functools.lru_cache(maxsize=1 << 16)
def _hash_file(path: Path, _version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _list_context(context: Path) -> Iterator[str]:
    """Yield the relative paths that `.dockerignore` does not exclude. With Docker, the client must apply that file."""
    ignore_file = context / ".dockerignore"
    lines = ignore_file.read_text(errors="replace").splitlines() if ignore_file.is_file() else []
    rules = [
        (line.startswith("!"), posixpath.normpath(line.removeprefix("!").strip()).lstrip("/"))
        for line in map(str.strip, lines)
        if line and not line.startswith("#")
    ]
    for path in sorted(context.rglob("*")):
        relative_path = PurePosixPath(path.relative_to(context))
        candidates = [relative_path, *relative_path.parents[:-1]]
        matches = [is_exception for is_exception, glob in rules if any(part.full_match(glob) for part in candidates)]
        if not matches or matches[-1] or str(relative_path) in ("Dockerfile", ".dockerignore"):
            yield str(relative_path)
