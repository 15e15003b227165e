"""A private PostgreSQL server, shared by all workers and hosts of one account that serve the same dumps.

Two file locks coordinate them. `change.lock` is held to start, load or stop. Each user holds a shared lock on
`users.lock`, so a user that can lock it exclusively is the last, and stops the server. The kernel releases both locks
when a host is killed, and the next host reuses the running server.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, TextIO

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.sql import SQL, Identifier

from gym_host import ConfigurationError
from gym_host_bird_interact.databases.base import DatabaseOutageError
from gym_host_bird_interact.databases.postgres.dumps import compute_fingerprint, compute_load_order, list_dump_files
from gym_host_bird_interact.databases.postgres.installation import PostgresInstallation

logger = logging.getLogger(__name__)

# The official dumps name this owner, and the official server uses this time zone.
_SUPERUSER = "root"
_CONFIGURATION = """
timezone = 'Asia/Hong_Kong'
listen_addresses = ''
port = 5432
max_connections = 300
shared_buffers = 128MB
lc_messages = 'C'
log_min_messages = fatal
log_min_error_statement = panic
# Everything here can be loaded again, and is if the server was not shut down cleanly.
fsync = off
full_page_writes = off
wal_level = minimal
max_wal_senders = 0
"""
# In order of preference. The first matches the official server's collation.
_LOCALES = (
    ("--locale=en_US.UTF-8",),
    ("--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=en-US"),
    ("--locale=C.UTF-8",),
    ("--locale=C",),
)
_PROCESS_MEMORY_KIB = 2 << 20
_STAGING_DATABASE = "loading"
_MAX_REPORTED_ERRORS = 3


def get_default_server_directory() -> Path:
    """Return the default `server_dir`. The server's account cannot access root's home directory."""
    if os.geteuid() == 0:
        return Path("/var/tmp/gym-host-bird-interact")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gym-host-bird-interact"


class PrivateServer:
    """Listens on a Unix socket in a directory that only its owner can access. Every method blocks."""

    is_private: ClassVar[bool] = True

    def __init__(self, server_dir: Path, dump_directory: Path, databases: Iterable[str]) -> None:
        for database in databases:
            if not list_dump_files(directory := dump_directory / f"{database}_template"):
                raise ConfigurationError(f"There are no .sql files in {directory}: download the dumps again.")
        self._dump_directory = dump_directory
        self._users_lock: TextIO | None = None
        self._installation = PostgresInstallation()
        key = hashlib.sha256(os.fsencode(dump_directory.resolve())).hexdigest()[:12]
        self._root_directory = server_dir.resolve() / f"postgresql-{self._installation.version}-{key}"
        self._data_directory = self._root_directory / "server" / "data"
        self._log_file = self._root_directory / "server" / "log"
        self._pid_file = self._data_directory / "postmaster.pid"

    def get_url(self) -> str:
        """Start the server if it is not running, and return its connection string."""
        self._create_root_directory()
        with self._lock_for_change():
            if self._users_lock is None:
                self._users_lock = (self._root_directory / "users.lock").open("w")
                fcntl.flock(self._users_lock, fcntl.LOCK_SH)
            if not self._is_running():
                self._start()
            return self._build_url()

    def load(self, database: str) -> None:
        """Load `database` from its dumps, unless its template is up to date."""
        try:
            with self._lock_for_change(), psycopg.connect(url := self._build_url(), autocommit=True) as connection:
                self._load(connection, url, f"{database}_template", self._dump_directory / f"{database}_template")
        except psycopg.Error as error:
            raise DatabaseOutageError(f"Cannot load the database {database}: {error}") from error

    def release(self) -> None:
        """Release the lock on `users.lock`, and stop the server if no other process uses it."""
        if self._users_lock is None:
            return
        with self._lock_for_change(), self._users_lock:
            try:
                fcntl.flock(self._users_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if self._is_running():
                socket_directory = self._get_socket_directory()
                # Some functions, such as ltrim on long strings, ignore a fast shutdown.
                if self._installation.run_as_server(
                    "pg_ctl", "stop", "-D", self._data_directory, "-m", "fast", "-t", "10"
                ).returncode:
                    self._installation.run_as_server("pg_ctl", "stop", "-D", self._data_directory, "-m", "immediate")
                shutil.rmtree(socket_directory, ignore_errors=True)

    @contextmanager
    def _lock_for_change(self) -> Iterator[None]:
        with (self._root_directory / "change.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _create_root_directory(self) -> None:
        advice = "choose another directory with --set server_dir=DIRECTORY"
        try:
            for directory in (self._root_directory.parent, self._root_directory):
                if not directory.is_dir():
                    directory.mkdir(parents=True, exist_ok=True)
                    directory.chmod(0o755)
                # Another account may have created it first under a shared directory such as /var/tmp.
                if directory.stat().st_uid not in (0, os.geteuid()):
                    raise ConfigurationError(f"{directory} belongs to another account: {advice}.")
            self._data_directory.parent.mkdir(mode=0o700, exist_ok=True)
            self._chown_to_server(self._data_directory.parent)
        except OSError as error:
            raise ConfigurationError(
                f"Cannot create the PostgreSQL server directory {self._root_directory} ({error}): {advice}."
            ) from None
        if self._installation.run_as_server("test", "-w", self._data_directory.parent).returncode:
            raise ConfigurationError(
                f"PostgreSQL runs as a non-root account, which cannot access {self._root_directory}: {advice}."
            )

    def _chown_to_server(self, directory: Path) -> None:
        if account := self._installation.account:
            os.chown(directory, account.pw_uid, account.pw_gid)

    def _is_running(self) -> bool:
        return (
            self._pid_file.exists()
            and not self._installation.run_as_server("pg_ctl", "status", "-D", self._data_directory).returncode
        )

    def _build_url(self) -> str:
        return make_conninfo(host=str(self._get_socket_directory()), port=5432, user=_SUPERUSER, dbname="postgres")

    def _get_socket_directory(self) -> Path:
        return Path(self._pid_file.read_text().splitlines()[4])

    def _start(self) -> None:
        if self._pid_file.exists() or not self._data_directory.exists():
            self._initialize_cluster()
        # Not under the root directory, since a socket path is limited to about 100 bytes.
        socket_directory = Path(tempfile.mkdtemp(prefix="gym-host-bird-", dir="/tmp"))
        self._chown_to_server(socket_directory)
        self._log_file.unlink(missing_ok=True)
        # With the memory limit, an oversized query fails before the OOM killer stops the whole server.
        ulimit_prefix = ("sh", "-c", f'ulimit -d {_PROCESS_MEMORY_KIB}; exec "$@"', "sh")
        result = self._installation.run_as_server(
            *ulimit_prefix,
            "pg_ctl",
            "start",
            "-D",
            self._data_directory,
            "-l",
            self._log_file,
            "-o",
            f"-k {socket_directory}",
        )
        if result.returncode:
            shutil.rmtree(socket_directory)
            raise ConfigurationError(
                f"PostgreSQL did not start: read {self._log_file}, or delete {self._root_directory}."
            )

    def _initialize_cluster(self) -> None:
        staging_directory = self._data_directory.with_name("draft")
        for directory in (self._data_directory, staging_directory):
            shutil.rmtree(directory, ignore_errors=True)
        for locale in _LOCALES:
            result = self._installation.run_as_server(
                "initdb",
                "-D",
                staging_directory,
                "-U",
                _SUPERUSER,
                "--auth=trust",
                "--encoding=UTF8",
                "--no-sync",
                *locale,
            )
            if not result.returncode:
                with (staging_directory / "postgresql.conf").open("a") as configuration:
                    configuration.write(_CONFIGURATION)
                staging_directory.rename(self._data_directory)
                return
        raise ConfigurationError(f"initdb failed, so fix that or set database_url: {' '.join(result.stderr.split())}")

    def _load(
        self, connection: psycopg.Connection[tuple[object, ...]], url: str, template: str, directory: Path
    ) -> None:
        """Load `template` unless it is up to date. It is renamed last, so a partial load is never used."""
        version = compute_fingerprint(directory)
        cursor = connection.execute(
            "SELECT shobj_description(oid, 'pg_database') FROM pg_database WHERE datname = %s", [template]
        )
        stored_version, _, warning = str((cursor.fetchone() or [""])[0]).partition("\n")
        if stored_version != version:
            warning = self._reload(connection, url, template, directory, version)
        if warning:
            logger.warning("%s", warning)

    def _reload(
        self, connection: psycopg.Connection[tuple[object, ...]], url: str, template: str, directory: Path, version: str
    ) -> str:
        """Return a warning about failed statements, or "". The template's comment stores it for later runs."""
        logger.info("Loading %s into the private PostgreSQL server", directory)
        names = {"loading": Identifier(_STAGING_DATABASE), "template": Identifier(template)}
        for command in ("DROP DATABASE IF EXISTS {loading} WITH (FORCE)", "CREATE DATABASE {loading}"):
            connection.execute(SQL(command).format(**names))
        warning = self._run_dumps(make_conninfo(url, dbname=_STAGING_DATABASE), directory)
        for command in (
            "COMMENT ON DATABASE {loading} IS {comment}",
            "DROP DATABASE IF EXISTS {template} WITH (FORCE)",
            "ALTER DATABASE {loading} RENAME TO {template}",
        ):
            connection.execute(SQL(command).format(**names, comment=f"{version}\n{warning}"))
        return warning

    def _run_dumps(self, url: str, directory: Path) -> str:
        """Run the dumps, continuing after errors as the official loader does: the gold SQL assumes its result."""
        errors = []
        for path in compute_load_order(directory):
            result = self._installation.run("psql", "--no-psqlrc", "--quiet", "-d", url, "-f", path.resolve())
            errors += [line for line in result.stderr.splitlines() if "error:" in line.lower()]
        error_summary = " ".join(errors[:_MAX_REPORTED_ERRORS])
        with psycopg.connect(url, autocommit=True) as connection:
            if not connection.execute("SELECT FROM pg_stat_user_tables").rowcount:
                raise ConfigurationError(
                    f"No table was loaded from {directory}, so download the dumps again. {error_summary}".strip()
                )
            connection.execute("VACUUM (FREEZE, ANALYZE)")
        return f"{len(errors)} statements failed while loading {directory}: {error_summary}" if errors else ""
