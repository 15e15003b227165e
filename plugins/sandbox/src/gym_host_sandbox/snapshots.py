"""The format of a snapshot: a JSON header line, then its parts. They are uncompressed, to be searchable."""

import io
import json
import zlib

from gym_host_sandbox.backend import MAX_SNAPSHOT_BYTES

_MAX_HEADER_BYTES = 1 << 16

# A back end's own processes have no parent in the container, or are subshells of PID 1. A zombie has no arguments.
CHECK_ALL_SAVED_SCRIPT = rb"""
shopt -s dotglob nullglob
for _ in /dev/shm/*; do exit 1; done
mapfile -td '' init_arguments </proc/1/cmdline
for process in /proc/[0-9]*; do
    stat=; IFS= read -rd '' stat <"$process/stat"; fields=(${stat##*) })
    mapfile -td '' arguments <"$process/cmdline" || continue
    [[ $process == "/proc/$$" || ${fields[1]} == 0 || ${#arguments[@]} == 0 ]] && continue
    [[ ${arguments[*]} == "${init_arguments[*]}" ]] || exit 1
done
exit 0
"""
"""Succeeds unless the container has what a snapshot omits: a background process, or a file in /dev/shm."""


def encode_snapshot(backend: str, files: bytes, shell_states: list[bytes]) -> bytes:
    parts = [files, *shell_states]
    header = {"backend": backend, "parts": [(len(part), zlib.crc32(part)) for part in parts]}
    return b"".join((json.dumps(header).encode(), b"\n", *parts))


def decode_snapshot(backend: str, snapshot: bytes) -> tuple[bytes, list[bytes]]:
    """Return the files and the shell states. Raise `ValueError` if `snapshot` is unusable."""
    try:
        header = json.loads((reader := io.BytesIO(snapshot)).readline(_MAX_HEADER_BYTES))
        if header["backend"] != backend:
            raise ValueError(f"it is from the back end {header['backend']!r}, and this one is {backend!r}")
        files, *shell_states = parts = [reader.read(size) for size, _ in header["parts"]]
        if [[len(part), zlib.crc32(part)] for part in parts] != header["parts"]:
            raise ValueError("it is truncated or corrupt")
        if len(files) > 2 * MAX_SNAPSHOT_BYTES:  # a back end may add its own headers to the files
            raise ValueError(f"it exceeds {MAX_SNAPSHOT_BYTES} bytes")
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the sandbox's snapshot cannot be restored: {error}") from None
    return files, shell_states
