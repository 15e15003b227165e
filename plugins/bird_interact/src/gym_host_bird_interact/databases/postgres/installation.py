"""Discovery of a PostgreSQL installation, and execution of its programs as an unprivileged account."""

import os
import pwd
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from gym_host import ConfigurationError

_MIN_VERSION = 14
_REQUIRED_PROGRAMS = ("initdb", "pg_ctl", "postgres", "psql")
_SEARCH_PATTERNS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/local/pgsql/bin",
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
)


class PostgresInstallation:
    """The PostgreSQL installation on PATH, or else the newest one that matches `_SEARCH_PATTERNS`."""

    def __init__(self) -> None:
        self.version, self.directory = _find_installation()
        self.account = _find_unprivileged_account() if os.geteuid() == 0 else None
        """The account that runs the server if the host runs as root, which PostgreSQL rejects."""

    def run_as_server(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        """Run a command as the server's account."""
        if self.account is None:
            return self.run(*command)
        return self.run(*command, user=self.account.pw_uid, group=self.account.pw_gid, extra_groups=[])

    def run(self, *command: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a command in a new session with a minimal environment, and with `directory` first on PATH."""
        return subprocess.run(
            command,
            env={"PATH": f"{self.directory}{os.pathsep}{os.defpath}", "LC_ALL": "C", "PGCLIENTENCODING": "UTF8"},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            check=False,
            **options,
        )


def _find_installation() -> tuple[int, Path]:
    on_path = [Path(initdb_path).resolve().parent] if (initdb_path := shutil.which("initdb")) else []
    standard_directories = [directory for pattern in _SEARCH_PATTERNS for directory in Path("/").glob(pattern)]
    for directories in (on_path, standard_directories):
        complete = [
            directory for directory in directories if all((directory / name).exists() for name in _REQUIRED_PROGRAMS)
        ]
        newest = max(((_read_version(directory), directory) for directory in complete), default=None)
        if newest and newest[0] >= _MIN_VERSION:
            return newest
    raise ConfigurationError(
        f"These tasks need PostgreSQL {_MIN_VERSION} or later: install it (apt-get install postgresql) "
        "or put its initdb on PATH, or specify a running server with --set database_url=URL."
    )


def _read_version(directory: Path) -> int:
    banner = subprocess.run([directory / "pg_ctl", "--version"], capture_output=True, text=True, check=False).stdout
    match = re.search(r"\d+", banner)
    return int(match.group()) if match else 0


def _find_unprivileged_account() -> pwd.struct_passwd:
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise ConfigurationError("PostgreSQL does not run as root: add an account named postgres for it to run as.")
