"""`gym-host new`: scaffold an installable plugin package."""

import os
import re
import shlex
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from urllib.request import url2pathname

import typer

from gym_host.cli.scaffold import get_module_name, render_package_files
from gym_host.distribution import is_host_module
from gym_host.errors import ConfigurationError
from gym_host.plugins.discovery import find_installed_plugins, get_default_entry_points, normalize_name

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_-]{0,62}[A-Za-z0-9])?")


def create_plugin(
    directory: Annotated[Path, typer.Argument(metavar="NAME", help="The plugin's name and directory. May be a path.")],
    toolset: Annotated[bool, typer.Option("--toolset", help="Tools alone, to serve beside any environment.")] = False,
) -> None:
    """Write a new plugin, with its tests, in the directory NAME."""
    name = _get_plugin_name(directory)
    kind = "toolset" if toolset else "environment"
    _write_files(directory, render_package_files(name, kind, _get_host_source()))
    # With "./", no installer can mistake the directory for a package name.
    path = os.path.join(os.curdir, directory)  # noqa: PTH118
    commands = [
        [*_get_install_command(), "-e", f"{path}[test]"],
        [sys.executable, "-m", "pytest", path],
        [sys.executable, "-m", "gym_host", "--plugin", name],
    ]
    typer.echo(f"Wrote the {kind} {name} in {path}. Install, test and serve it:\n")
    for command in commands:
        typer.echo(f"  {shlex.join(command)}")


def _get_plugin_name(directory: Path) -> str:
    base_name = Path(os.path.abspath(directory)).name  # noqa: PTH100  (a link keeps its own name)
    if not _NAME.fullmatch(base_name):
        raise ConfigurationError(
            f"{base_name!r} cannot name a plugin; use up to 64 ASCII letters, digits, '_' and '-', "
            "with a letter or digit at each end."
        )
    name = normalize_name(base_name)
    if is_host_module(get_module_name(name)):
        raise ConfigurationError(f"the package {get_module_name(name)} is part of gym-host; choose another name.")
    allowed_targets = (get_module_name(name), *(point.value for point in get_default_entry_points().values()))
    if any(point.value not in allowed_targets for point in find_installed_plugins().get(name, [])):
        raise ConfigurationError(f"a plugin named {name!r} is already installed; choose another name.")
    return name


def _write_files(directory: Path, files: dict[str, str]) -> None:
    """Write `files` under `directory`, which may exist. Raises `ConfigurationError` rather than overwrite a file."""
    try:
        for path in files:
            if os.path.lexists(directory / path):
                raise ConfigurationError(f"{str(directory / path)!r} exists already; move it, or choose another name.")
        for path in files:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (directory / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigurationError(
            f"cannot write in {str(directory)!r}: {error.strerror}; choose another directory."
        ) from None


def _get_install_command() -> list[str]:
    """Return the command that installs into this virtual environment. One that uv created has no pip."""
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    return ["uv", "pip", "install", "--python", sys.executable]


def _get_host_source() -> str:
    """Return the shell-quoted path or URL that gym-host was installed from, without credentials."""
    origin = distribution("gym-host").origin
    if origin is None:
        return "/path/to/gym-host"
    url = urlsplit(origin.url)
    if vcs := getattr(origin, "vcs_info", None):
        host = url.netloc if url.scheme == "ssh" and not url.password else url.netloc.rpartition("@")[2]
        return shlex.quote(f"{vcs.vcs}+{url.scheme}://{host}{url.path}@{vcs.commit_id}")
    if url.scheme == "file":
        return shlex.quote(url2pathname(url.path))
    return shlex.quote(f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}")
