"""Digests of the code, the data files and the task files that produced a grade.

A digest depends only on relative names and contents: not on the install path, modification times, bytecode, line
endings or the Python version. Changing what is hashed makes every existing rollouts file refuse to resume.
"""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gym_host.distribution import is_host_module
from gym_host.plugins.discovery import find_installed_plugins
from gym_host.plugins.loading import Plugin, wrap_plugin_errors
from gym_host.runtime.catalog import LoadedEnvironment
from gym_host_eval.rollouts.data_files import find_module_data_files, find_package_data_files
from gym_host_eval.rollouts.script_sources import ScriptSources

_SOURCE_SUFFIXES = (".py", ".sh", ".sql", ".jinja", ".j2")
_IMPORT = re.compile(rb"(?:^|[;:])[ \t]*(?:from[ \t]+(\w+)[\w.]*[ \t]+import\b|import[ \t]+([\w., \t]+))", re.MULTILINE)
_DYNAMIC_IMPORT = re.compile(rb"""(?:import_module|__import__)\(\s*["'](\w+)|["'](\w+)\.py["']""")
_MAX_HASHED_BYTES = 16 << 20
"""A larger file contributes its size and this many leading bytes."""


class PluginDigests(NamedTuple):
    """Both are `None` for a built-in plugin, and for code that has no readable source."""

    source: str | None
    data_files: str | None


_plugin_digests: WeakKeyDictionary[Plugin, dict[type, PluginDigests]] = WeakKeyDictionary()


def get_plugin_digests(plugin: Plugin, component: type) -> PluginDigests:
    """Return the digests of `plugin` and its `component` class, as of the first call."""
    digests = _plugin_digests.setdefault(plugin, {})
    if component not in digests:
        digests[component] = _compute_plugin_digests(plugin, component)
    return digests[component]


class TaskFiles:
    """The files that `get_task_files()` lists for one task, and their digest."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = [Path(path).absolute() for path in paths]
        self._metadata_digest = b""
        self.digest = ""
        self.refresh_digest()

    def refresh_digest(self) -> str:
        """Return the current digest. The contents are read again only if a file's name, size or times have changed."""
        metadata = hashlib.sha256()
        for name, file in (entry for path in self._paths for entry in _list_files(path, is_source=False)):
            with suppress(OSError):
                stat = file.stat()
                metadata.update(b"%b\0%d %d %d\0" % (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        if metadata.digest() != self._metadata_digest:
            files = (entry for path in self._paths for entry in _list_files(path, is_source=False))
            self.digest = _combine_digests(_hash_file(name, _read_content(file)) for name, file in files)
            self._metadata_digest = metadata.digest()
        return self.digest


def collect_task_files(loaded: LoadedEnvironment) -> dict[str, TaskFiles]:
    """Return each task's files, by task id. A task without files has no entry."""
    with wrap_plugin_errors(f"get_task_files() of environment {loaded.name!r} failed"):
        return {
            task_id: TaskFiles(paths)
            for task_id, task in loaded.tasks.items()
            if (paths := list(loaded.environment.get_task_files(task)))
        }


def compute_task_digests(loaded: LoadedEnvironment) -> dict[str, str]:
    """Return the digest of each task's files, by task id. A task without files has no entry."""
    return {task_id: files.digest for task_id, files in collect_task_files(loaded).items()}


def _compute_plugin_digests(plugin: Plugin, component: type) -> PluginDigests:
    modules = [sys.modules.get(cls.__module__) for cls in component.__mro__]
    if isinstance(plugin.namespace, ModuleType):
        modules.append(plugin.namespace)
    roots = set(_find_roots(filter(None, modules)))
    source_hashes, data_hashes = set[bytes](), set[bytes]()
    if (script := sys.modules.get("__main__")) is not None and script in modules:
        sources = ScriptSources(component, script)
        source_hashes.update(hashlib.sha256(text.encode(errors="backslashreplace")).digest() for text in sources.texts)
        roots |= {root for root in _find_roots(sources.modules) if _is_script_module(root, script)}
        directory = Path(script_file).parent if (script_file := getattr(script, "__file__", None)) else Path.cwd()
        data_hashes.update(_hash_data_files(directory, find_module_data_files(directory, "\n".join(sources.texts))))
    for root in roots:
        for path, files in _read_with_local_imports(root, plugin):
            source_hashes.update(_hash_file(name, content) for name, content in files)
            source = b"\n".join(content for _, content in files).decode(errors="replace")
            if path.is_dir():
                data_hashes.update(_hash_data_files(path, find_package_data_files(path, source)))
            else:
                data_hashes.update(_hash_data_files(path.parent, find_module_data_files(path.parent, source)))
    return PluginDigests(
        *(_combine_digests(sorted(hashes)) if hashes else None for hashes in (source_hashes, data_hashes))
    )


def _is_host_or_stdlib(module_name: str) -> bool:
    return is_host_module(module_name) or module_name.partition(".")[0] in sys.stdlib_module_names


def _find_top_level_path(file: Path, module: ModuleType) -> Path:
    """Return the outermost regular package that `module` was imported from, or else its `file`."""
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    return next((parent for parent in reversed(file.parents[:depth]) if (parent / "__init__.py").is_file()), file)


def _read_with_local_imports(root: Path, plugin: Plugin) -> Iterator[tuple[Path, list[tuple[bytes, bytes]]]]:
    """Yield the path and the source files of `root`, and of each module or package of its project that it imports."""
    pending, seen_paths, seen_names = [root], {root}, set[str]()
    while pending:
        current = pending.pop()
        files = [(name, _read_content(file)) for name, file in _list_files(current, is_source=True)]
        yield current, files
        for module_name in {name for _, content in files for name in _find_imported_names(content)} - seen_names:
            seen_names.add(module_name)
            paths = {path for path in _locate_module(module_name, root.parent) if _is_local(path, root, plugin)}
            pending += paths - seen_paths
            seen_paths |= paths


def _find_imported_names(source: bytes) -> Iterator[str]:
    """Yield the top-level name of each absolute import and of each quoted `.py` file name, without parsing `source`."""
    for package, names in _IMPORT.findall(source) + _DYNAMIC_IMPORT.findall(source):
        for words in map(bytes.split, (package or names).replace(b".", b" ").split(b",")):
            if words and not _is_host_or_stdlib(name := words[0].decode()):
                yield name


def _locate_module(name: str, directory: Path) -> list[Path]:
    """Return where `name` is imported from, without importing it. A plugin may add `directory` to `sys.path` later."""
    try:
        spec = importlib.util.find_spec(name)
    except ImportError, ValueError:
        spec = None
    if spec is None:
        return [path for path in (directory / f"{name}.py", directory / name) if path.exists()]
    locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(location).resolve() for location in locations]


def _is_local(path: Path, root: Path, plugin: Plugin) -> bool:
    """Return whether the module or package at `path` is in the project of `root`, and is not a dependency."""
    if not (path.is_relative_to(root.parent) or root.is_relative_to(path)):
        return False
    if not any(path.parent.glob("*.dist-info")):
        return True
    distributions = [point.dist for point in find_installed_plugins().get(plugin.name, ()) if point.dist]
    return any(file.parts[0] == path.name for distribution in distributions for file in distribution.files or ())


def _is_script_module(root: Path, script: ModuleType) -> bool:
    """Return whether the module or package at `root` is in the project of `script`. A notebook has no `__file__`."""
    file = getattr(script, "__file__", None)
    is_installed = any(root.parent.glob("*.dist-info"))
    return not is_installed and (file is None or root.is_relative_to(Path(file).resolve().parent))


def _find_roots(modules: Iterable[ModuleType]) -> Iterator[Path]:
    for module in modules:
        is_excluded = module.__name__ == "__main__" or _is_host_or_stdlib(module.__name__)
        if not is_excluded and (file := getattr(module, "__file__", None)):
            yield _find_top_level_path(Path(file).resolve(), module)


def _hash_file(name: bytes, content: bytes) -> bytes:
    return hashlib.sha256(name + b"\0" + content).digest()


def _hash_data_files(directory: Path, files: Iterable[Path]) -> Iterator[bytes]:
    return (_hash_file(os.fsencode(file.relative_to(directory).as_posix()), _read_content(file)) for file in files)


def _list_files(path: Path, *, is_source: bool) -> Iterator[tuple[bytes, Path]]:
    """Yield the relative name and the path of each file at or below `path`, in a fixed order."""
    if not path.is_dir():
        yield b"", path
    for directory, subdirectories, names in os.walk(path):
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if name not in ("__pycache__", ".git") and (name.isidentifier() or not is_source)
        )
        for name in sorted(names):
            if not is_source or (name.endswith(_SOURCE_SUFFIXES) and not name.startswith(".")):
                file = Path(directory, name)
                yield os.fsencode(file.relative_to(path).as_posix()), file


def _read_content(path: Path) -> bytes:
    """Return the bytes to hash. A missing, unreadable or special file counts as empty."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                content = file.read(_MAX_HASHED_BYTES).replace(b"\r\n", b"\n")
                return content + b"%d" % path.stat().st_size if file.read(1) else content
    return b""


def _combine_digests(parts: Iterable[bytes]) -> str:
    return f"sha256:{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}"
