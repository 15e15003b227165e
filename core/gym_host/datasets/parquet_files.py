"""Discovery of the Parquet files of one dataset, in a directory or by a pattern such as `test-*.parquet`."""

import glob
import logging
import os
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from urllib.parse import unquote

from gym_host.errors import ConfigurationError

log = logging.getLogger(__name__)

_SUFFIXES = (".parquet", ".parq", ".pq")
_OTHER_DATA = re.compile(r".*\.(jsonl|ndjson|csv|tsv|arrow|gz)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation|set|mini)?(?![a-z])")
_SHARD = re.compile(r"(?P<name>.*)-\d+-of-(?P<count>\d+)\b")


def is_pattern(path: Path) -> bool:
    return "*" in str(path) and not os.path.exists(path)  # noqa: PTH110, since Path.exists may raise


def find_parquet_files(path: Path) -> list[tuple[Path, dict[str, str | None]]]:
    """Return the files in natural order, each with its Hive partition columns, such as `level=easy/`."""
    if is_pattern(path):
        directory = next(parent for parent in path.parents if "*" not in str(parent))
        pattern = glob.escape(str(path.relative_to(directory))).replace("[*]", "*")
        paths = [Path(name) for name in glob.glob(pattern, root_dir=directory, recursive=True)]  # noqa: PTH207
    else:
        directory, paths = path, _list_files(path)
    paths.sort(key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
    files = [file for file in paths if file.suffix.lower() in _SUFFIXES]
    other_files = [file for file in paths if _OTHER_DATA.fullmatch(file.name)]
    if not files:
        example = f", such as {directory / other_files[0]}" if other_files else ""
        raise ConfigurationError(f"{path} has no .parquet files; in any other format, give one file{example}.")
    _reject_mixed_groups(directory, files, "splits", lambda file: frozenset(_SPLIT.findall(str(file).lower())))
    if directory == path:
        _reject_mixed_groups(
            directory, files, "splits", lambda file: (shard := _SHARD.match(file.name)) and shard["name"]
        )
        _reject_mixed_groups(
            directory, files, "subsets", lambda file: tuple(p for p in file.parent.parts if "=" not in p)
        )
        _reject_missing_shards(directory, files)
    if other_files:
        log.warning("Only the Parquet files of %s are read, and not %s.", path, ", ".join(map(str, other_files[:3])))
    return [(directory / file, _parse_partition(file)) for file in files]


def _list_files(directory: Path) -> list[Path]:
    """Return relative paths recursively, excluding hidden and metadata entries such as `.cache` and `_SUCCESS`."""

    def raise_read_error(error: OSError) -> None:
        raise ConfigurationError(f"cannot read {error.filename}: {error.strerror}.")

    files: list[Path] = []
    for parent, directories, names in os.walk(directory, onerror=raise_read_error, followlinks=True):
        directories[:] = [name for name in directories if not name.startswith((".", "_"))]
        files += [Path(parent, name).relative_to(directory) for name in names if not name.startswith((".", "_"))]
    return files


def _reject_mixed_groups(
    directory: Path, files: list[Path], group_name: str, get_group: Callable[[Path], Hashable]
) -> None:
    examples = list({get_group(file): file for file in reversed(files)}.values())[::-1]
    if len(examples) > 1:
        example = next((file for file in examples if "test" in str(file).lower()), examples[0])
        pattern = directory / example.with_name(re.sub(r"\d+-of-\d.*(?=\.)|\d+(?=\.)", "*", example.name))
        raise ConfigurationError(
            f"{directory} holds several {group_name}, such as {examples[0]} and {examples[1]}; "
            f"give the file, the folder or the pattern of one, such as '{pattern}'."
        )


def _reject_missing_shards(directory: Path, files: list[Path]) -> None:
    for parent in dict.fromkeys(file.parent for file in files):
        counts = [int(shard["count"]) for file in files if file.parent == parent and (shard := _SHARD.match(file.name))]
        if expected_count := next((count for count in counts if count != len(counts)), None):
            raise ConfigurationError(
                f"{directory / parent} has {len(counts)} of the files of a set of {expected_count}; "
                f"download the set again, or give '{directory / parent / '*.parquet'}' to read these."
            )


def _parse_partition(file: Path) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in file.parent.parts if "=" in part)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}
