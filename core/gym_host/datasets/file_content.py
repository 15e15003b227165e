"""A task file's bytes and lines. The file is read once, from its start to its end, since it may be a pipe."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gym_host.datasets.decompression import COMPRESSION_SUFFIXES, open_decompressed
from gym_host.errors import ConfigurationError

MAX_UNPACKED_BYTES = 2**30
"""The maximum decompressed size of a file."""

SUPPORTED_FORMATS = "JSON Lines, JSON, CSV, TSV or Parquet"

Lines = Iterator[tuple[int, str]]
"""Pairs of line number and line. Line endings are normalized to `\\n`."""

_ENCODINGS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@contextmanager
def open_task_file(path: Path) -> Iterator[io.BufferedReader]:
    """Open the decompressed content of `path`. A failure to open or read it raises `ConfigurationError`."""
    try:
        with open_decompressed(path, MAX_UNPACKED_BYTES) as stream:
            yield stream
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror or error}.") from None


def get_format_suffix(path: Path) -> str:
    """Return the suffix that names the format, such as `.json` for `tasks.JSON.zst`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSION_SUFFIXES else name.suffix


def is_parquet(stream: io.BufferedReader) -> bool:
    return re.match(rb"PAR1[^\t\n\r -~]", stream.peek()) is not None  # a column may be named PAR1


def read_lines(stream: io.BufferedReader, path: Path) -> Lines:
    """Yield numbered lines, decoded as UTF-8 unless a byte-order mark specifies another encoding."""
    encoding = next((name for bom, name in _ENCODINGS.items() if stream.peek().startswith(bom)), "utf-8")
    line_number = 0
    try:
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            for line_number, line in enumerate(text, start=1):
                if (not line.isascii() and _UNDECODED_BYTE.search(line)) or (line_number == 1 and "\0" in line):
                    raise _build_decode_error(f"{path}, line {line_number}", encoding, is_first_line=line_number == 1)
                yield line_number, line.removeprefix("\ufeff")  # concatenated files have a BOM on later lines
    except UnicodeDecodeError:  # UTF-16 and UTF-32 have errors that surrogateescape cannot represent
        raise _build_decode_error(f"{path}, from line {line_number + 1} on,", encoding, is_first_line=False) from None


def _build_decode_error(location: str, encoding: str, *, is_first_line: bool) -> ConfigurationError:
    message = f"{location} is not {encoding.upper()} text; save the file as UTF-8."
    if is_first_line:
        message += f" Convert a workbook, such as .xlsx, a zip archive or an Arrow file to {SUPPORTED_FORMATS}."
    return ConfigurationError(message)
