"""Selects a plugin's data files, such as a judge prompt, and excludes the files that a run writes beside them.

Task files, rollouts, databases and binary files are excluded by suffix, and caches and logs by name.
"""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

_TEXT_SUFFIXES = (
    *(".txt", ".md", ".rst", ".xml", ".html", ".yaml", ".yml", ".toml", ".ini", ".sh", ".sql"),
    *(".j2", ".jinja", ".jinja2", ".tmpl", ".template", ".prompt"),
)
_REFERENCED_SUFFIXES = (".json", ".csv", ".tsv")
"""Common formats of a program's output, so such a file counts only if the source refers to it."""
_EXCLUDED_NAME = re.compile(
    r"^(readme|changelog|license|requirements)\b"
    r"|(^|[_.-])(cache|log)s?[\d_-]*(\.\w+)?$"
    r"|^(__pycache__|node_modules|v?env|te?mp|out|runs|debug|(trace|output|result|rollout)s?)[\d_-]*(\.\w+)?$",
    re.IGNORECASE,
)
_STRING_LITERAL = re.compile(r"""(?=["']([\w./*{}-]{1,200})["'])""")
_WRITE_CALL = re.compile(r"""\.write_(text|bytes)\(|FileHandler\(.*|\bopen\((.{0,200}?[,=]\s*)?["'][wax][bt+]*["']""")
_FILE_NAME = re.compile(r"\*?[\w-][\w*.-]*\.\w+")
"""It does not match `*.txt`, which would exclude every prompt with that suffix."""
_ASSIGNMENT_TARGET = re.compile(r"\s*(?:self\.)?(\w+)\s*(?::[^=]*)?=")


def find_package_data_files(package: Path, source: str) -> Iterator[Path]:
    """Yield the data files below the directory `package`, whose modules have the text `source`."""
    patterns, output_names = _find_name_patterns(source), _find_output_names(source)
    for directory, subdirectories, names in package.walk():
        subdirectories[:] = [name for name in subdirectories if not _is_excluded(name, output_names)]
        for name in names:
            is_data = name.endswith(_TEXT_SUFFIXES) or (
                name.endswith(_REFERENCED_SUFFIXES) and _matches_any(name, patterns)
            )
            if is_data and not _is_excluded(name, output_names):
                yield directory / name


def find_module_data_files(directory: Path, source: str) -> Iterator[Path]:
    """Yield the data files in or below `directory` that the text `source` of a single module refers to.

    The directory may hold unrelated files, so only subdirectories that `source` names are searched. All text files
    directly in such a subdirectory count.
    """
    patterns, output_names = _find_name_patterns(source), _find_output_names(source)
    pending = [directory]
    while pending:
        parent = pending.pop()
        _, subdirectories, names = next(parent.walk(), (parent, list[str](), list[str]()))
        pending += [parent / name for name in subdirectories if name in patterns and not _is_excluded(name, ())]
        for name in names:
            is_data = (parent != directory and name.endswith(_TEXT_SUFFIXES)) or (
                name.endswith(_TEXT_SUFFIXES + _REFERENCED_SUFFIXES) and _matches_any(name, patterns)
            )
            if is_data and not _is_excluded(name, output_names):
                yield parent / name


def _find_name_patterns(source: str) -> set[str]:
    """Return each path component in the string literals of `source`, with `*` for an f-string's fields."""
    literals = (re.sub(r"\{[^}]*\}", "*", literal) for literal in _STRING_LITERAL.findall(source))
    return {name for literal in literals for name in literal.split("/") if name.strip("*.")}


def _find_output_names(source: str) -> set[str]:
    """Return the name patterns of the files that `source` writes, directly or through one variable."""
    lines = source.splitlines()
    write_targets = [line[: match.end()] for line in lines if (match := _WRITE_CALL.search(line))]
    variables = set(re.findall(r"\w+", " ".join(write_targets)))
    assignments = [
        line for line in lines if (match := _ASSIGNMENT_TARGET.match(line)) is not None and match[1] in variables
    ]
    return {name for name in _find_name_patterns("\n".join(write_targets + assignments)) if _FILE_NAME.fullmatch(name)}


def _matches_any(name: str, patterns: Collection[str]) -> bool:
    return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns if "*" in pattern)


def _is_excluded(name: str, output_names: Collection[str]) -> bool:
    return name.startswith(".") or _EXCLUDED_NAME.search(name) is not None or _matches_any(name, output_names)
