"""Dependency ordering of the SQL dump files in a directory."""

import hashlib
import re
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

_NAME = r'(?:"[^"]+"|\w+)'
_QUALIFIED = rf"(?:{_NAME}\.)?({_NAME})"
_CREATES = re.compile(
    r"\bCREATE\s+(?:OR\s+REPLACE\s+|UNLOGGED\s+|MATERIALIZED\s+)?(TABLE|VIEW|TYPE|DOMAIN|SEQUENCE|FUNCTION|SCHEMA)"
    rf"\s+(?:IF\s+NOT\s+EXISTS\s+)?{_QUALIFIED}",
    re.IGNORECASE,
)
_USES_TABLE = re.compile(
    rf"\b(?:REFERENCES|COPY|INSERT\s+INTO|ALTER\s+TABLE|FROM|JOIN|ON|PARTITION\s+OF)\s+(?:ONLY\s+)?{_QUALIFIED}",
    re.IGNORECASE,
)
_WORD = re.compile(r"\w+")
_COPY_FROM_STDIN = re.compile(r"COPY\b.*\bFROM\s+stdin", re.IGNORECASE)
_INSERT_VALUES = re.compile(r"(INSERT\s+INTO\b.*?)\bVALUES\b", re.IGNORECASE)


@dataclass(frozen=True)
class _Dump:
    path: Path
    tables: frozenset[str]
    other_objects: frozenset[str]
    """The types, sequences, functions and schemas that it creates."""
    used_tables: frozenset[str]
    words: frozenset[str]

    def depends_on(self, other: _Dump) -> bool:
        return bool(
            other.tables & (self.used_tables - self.tables) or other.other_objects & (self.words - self.other_objects)
        )


def list_dump_files(directory: Path) -> list[Path]:
    """Return the dump files in `directory`, excluding the hidden files that macOS archives add."""
    return sorted(path for path in directory.glob("*.sql") if not path.name.startswith("."))


def compute_fingerprint(directory: Path) -> str:
    """Return a hash of the names, sizes and modification times of the dump files."""
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in list_dump_files(directory)]
    return hashlib.sha256(repr(files).encode()).hexdigest()


def compute_load_order(directory: Path) -> list[Path]:
    """Return the dump files in `directory`, each after the files that it depends on."""
    dumps = _remove_redundant_dumps([_scan_dump(path) for path in list_dump_files(directory)])
    dependencies = {dump.path: [other.path for other in dumps if dump.depends_on(other)] for dump in dumps}
    while True:
        try:
            return list(TopologicalSorter(dependencies).static_order())
        except CycleError as error:
            # Break the cycle. One foreign key will fail to load, and the error is reported.
            dependency, dependent = error.args[1][:2]
            dependencies[dependent].remove(dependency)


def _remove_redundant_dumps(dumps: list[_Dump]) -> list[_Dump]:
    """Exclude a whole-database dump if its tables also have individual dumps, since its rows would load twice."""
    single_dump_tables = frozenset().union(*(dump.tables for dump in dumps if len(dump.tables) == 1))
    return [dump for dump in dumps if len(dump.tables) < 2 or not dump.tables <= single_dump_tables]


def _scan_dump(path: Path) -> _Dump:
    text = _read_ddl(path)
    created = [(kind.upper() in ("TABLE", "VIEW"), _normalize_name(name)) for kind, name in _CREATES.findall(text)]
    return _Dump(
        path,
        tables=frozenset(name for is_table, name in created if is_table),
        other_objects=frozenset(name for is_table, name in created if not is_table),
        used_tables=frozenset(map(_normalize_name, _USES_TABLE.findall(text))),
        words=frozenset(_WORD.findall(text.lower())),
    )


def _read_ddl(path: Path) -> str:
    ddl_lines = []
    in_data = False
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            if in_data:
                in_data = not line.startswith("\\.")
            elif insert := _INSERT_VALUES.match(line):
                ddl_lines.append(insert.group(1))
            elif not line.startswith("--"):
                ddl_lines.append(line)
                in_data = bool(_COPY_FROM_STDIN.match(line))
    return "".join(ddl_lines)


def _normalize_name(name: str) -> str:
    return name.strip('"').lower()
