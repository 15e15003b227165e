"""Creation and removal of this worker's databases and roles.

Every name starts with a per-worker prefix, which is also the `application_name` of the worker's control connection.
Objects whose prefix has no such connection are orphans of a dead worker, and any worker may drop them.
"""

import asyncio
import hashlib
import hmac
import itertools
import logging
import os
import secrets
import signal
from base64 import b64encode
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

import psycopg
from psycopg.sql import SQL, Composed, Identifier

from gym_host_bird_interact.databases.base import DatabaseOutageError, Limits, Row
from gym_host_bird_interact.databases.cpu_delay import POLL_INTERVAL_SECONDS, read_cpu_delay
from gym_host_bird_interact.databases.postgres.connection import BoundedConnection
from gym_host_bird_interact.databases.postgres.usage import UsageMonitor

logger = logging.getLogger(__name__)

Connection = psycopg.AsyncConnection[Row]

MAX_CONCURRENT_DROPS = 12

_CONNECTION_COUNT = 3
_CONNECT_TIMEOUT_SECONDS = 10
_SLOT_TIMEOUT_SECONDS = 60
_TERMINATE_GRACE_SECONDS = 1
_TERMINATE_TIMEOUT_SECONDS = 60
_SERVER_FULL_MESSAGES = ("too many clients", "connection slots")
_SHARED_OPTIONS = "-c synchronous_commit=off -c jit=off -c idle_session_timeout=0 -c client_min_messages=error"
_LIST_PLUGIN_OBJECTS = """
    SELECT kind, name FROM (
        SELECT 'DATABASE', datname::text FROM pg_database UNION ALL SELECT 'ROLE', rolname::text FROM pg_roles
    ) AS everything (kind, name)
    WHERE name ~ '^gymbird_[0-9a-f]{12}_'
"""
_LIST_LIVE_PREFIXES = """
    SELECT application_name FROM pg_stat_activity JOIN pg_roles ON pg_roles.oid = usesysid WHERE rolsuper
"""


class Login(NamedTuple):
    """The credentials of a role that is used by one connection."""

    role: str
    password: str


class Admin:
    """Superuser connections to the server. They never run an agent's SQL or any object that it defined."""

    def __init__(self, url: str, limits: Limits, *, is_private: bool) -> None:
        self.prefix = f"gymbird_{secrets.token_hex(6)}"
        self.limits = limits
        self._url = url
        self._is_private = is_private
        self._name_counter = itertools.count()
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._connections: list[Connection] = []
        self._drop_semaphore = asyncio.Semaphore(MAX_CONCURRENT_DROPS)

    async def open(self) -> None:
        """Open the control, creator and watcher connections.

        Creating a database is slow and dropping a role may block on a lock, so running SQL is monitored on a third
        connection.
        """
        for _ in range(_CONNECTION_COUNT):
            self._connections.append(await self._connect_as_admin())
        self._control, self._creator, self._watcher = self._connections
        self._monitor = UsageMonitor(
            self.prefix, lambda command: self.start_background_task(self._query_usage(command))
        )

    async def start_monitor(self) -> None:
        """Start the usage monitor. This requires a superuser."""
        await self._monitor.start()

    @property
    def is_disconnected(self) -> bool:
        """Whether any of the superuser connections is closed."""
        return any(connection.closed for connection in self._connections)

    async def execute(self, command: str, *names: str) -> list[Row]:
        """Run a short command on the control connection. Each `{}` is replaced by an identifier from `names`."""
        return await execute(self._control, command, *names)

    async def check_server(self) -> None:
        """Raise `DatabaseOutageError` if the server has stopped or restarted."""
        await self.execute("SELECT 1")

    def generate_name(self, purpose: str) -> str:
        """Return a unique name for a database or role."""
        return f"{self.prefix}_{purpose}{next(self._name_counter)}"

    async def create_login(self, purpose: str, attributes: str = "", *names: str) -> Login:
        """Create an unprivileged role that allows one connection."""
        login = Login(self.generate_name(purpose), secrets.token_urlsafe(32))
        await self.execute(
            f"CREATE ROLE {login.role} LOGIN CONNECTION LIMIT 1 "
            f"PASSWORD '{_make_scram_verifier(login.password)}' {attributes};"
            f"ALTER ROLE {login.role} SET temp_file_limit = {self.limits.temp_bytes // 1024};"
            f"ALTER ROLE {login.role} SET pg_stat_statements.track = 'none'",
            *names,
        )
        return login

    async def create_database(self, purpose: str, template: str) -> str:
        """Clone `template` into a database to which no unprivileged role can connect yet."""
        name = self.generate_name(purpose)
        await execute(self._creator, "CREATE DATABASE {} TEMPLATE {}", name, template)
        await self.execute("REVOKE ALL ON DATABASE {} FROM PUBLIC", name)
        return name

    async def drop(self, kind: str, name: str) -> None:
        """Drop a `DATABASE` or a `ROLE`."""
        if kind == "DATABASE":
            # Each drop waits for a checkpoint. Concurrent drops on separate connections can share one.
            async with self._drop_semaphore, await self._connect_as_admin() as connection:
                await execute(connection, "DROP DATABASE IF EXISTS {} WITH (FORCE)", name)
        else:
            await self.execute("DROP ROLE IF EXISTS {}", name)

    @asynccontextmanager
    async def connect_as_superuser(self, database: str) -> AsyncIterator[Connection]:
        """Open a superuser connection to one of this worker's databases."""
        connection = await self._connect_as_admin(dbname=database)
        try:
            yield connection
        finally:
            await connection.close()

    async def connect(self, login: Login, database: str) -> BoundedConnection:
        """Open an unprivileged connection to `database` as `login`."""
        # The host enforces the timeout. These settings are a fallback in case the host is killed.
        fallback_options = f"-c statement_timeout={round((self.limits.timeout_seconds + 5) * 1000)}"
        if self._monitor.is_available:  # statement_timeout would count CPU delay, which is exempt
            fallback_options = "-c statement_timeout=0 -c client_connection_check_interval=1000"
        options = f"{_SHARED_OPTIONS} -c search_path=public {fallback_options} -c DateStyle=ISO"
        connection = await self._connect(user=login.role, password=login.password, dbname=database, options=options)
        return BoundedConnection(connection, self.limits, self._monitor)

    async def disconnect(self, connection: BoundedConnection, login: Login) -> None:
        """Close `connection` and terminate any SQL still running on it. Unlike a cancel, SQL cannot catch this."""
        is_running = not connection.is_synchronized
        connection.close()
        if is_running:
            await self.terminate_backend(connection, login)

    async def terminate_backend(self, connection: BoundedConnection, login: Login) -> None:
        """Terminate the server process of `connection`."""
        await execute(
            self._watcher,
            f"SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity({connection.pid})"
            f" WHERE pg_get_userbyid(usesysid) = '{login.role}'",
        )
        if self._is_private:
            await self._interrupt_functions(login)

    def start_background_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `coroutine` as a task. If it fails unawaited, the next `remove_orphans` drops what it created."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    async def remove_orphans(self, *, own: bool = False) -> None:
        """Drop the databases and roles of dead workers, or, if `own` is true, those of this worker."""
        # List names first: a worker connects before it creates objects, so one that starts in between counts as live.
        names = await self.execute(_LIST_PLUGIN_OBJECTS)
        live_prefixes = {prefix for (prefix,) in await self.execute(_LIST_LIVE_PREFIXES)}
        prefix_length = len(self.prefix)
        orphans = [
            (kind, name)
            for kind, name in names
            if (name[:prefix_length] == self.prefix if own else name[:prefix_length] not in live_prefixes)
        ]
        for current_kind in ("DATABASE", "ROLE"):
            await asyncio.gather(*(self._try_drop(kind, name) for kind, name in orphans if kind == current_kind))

    async def close(self) -> None:
        """Wait for background tasks, drop this worker's databases and roles, and disconnect."""
        try:
            while self._background_tasks:
                await asyncio.wait(self._background_tasks)
            if len(self._connections) == _CONNECTION_COUNT:
                with suppress(DatabaseOutageError):
                    await self.remove_orphans(own=True)
        finally:
            for connection in self._connections:
                await connection.close()

    async def _interrupt_functions(self, login: Login) -> None:
        """Signal backends that ignore termination because they are inside a function such as ltrim.

        SIGKILL would restart the whole server. SIGFPE raises an error at the current instruction, after which the
        backend exits. That is unsafe during other operations, so it is sent only to a backend that stays CPU-bound.
        """
        processes = (
            "SELECT pid, wait_event IS NULL FROM pg_stat_get_activity(NULL)"
            f" WHERE pg_get_userbyid(usesysid) = '{login.role}'"
        )
        deadline = monotonic() + _TERMINATE_TIMEOUT_SECONDS
        busy_since: dict[int, float] = {}
        while monotonic() < deadline and (rows := await execute(self._watcher, processes)):
            previous_busy_since, busy_since = busy_since, {}
            for pid in (pid for pid, is_computing in rows if is_computing):
                now = monotonic() - await read_cpu_delay(pid)
                if now - previous_busy_since.get(pid, now) < _TERMINATE_GRACE_SECONDS:
                    busy_since[pid] = previous_busy_since.get(pid, now)
                else:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGFPE)
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _query_usage(self, command: str) -> list[Row]:
        try:
            return await execute(self._watcher, command)
        except DatabaseOutageError as error:  # for example, a process exited during the read
            logger.debug("Could not measure the server's processes: %s", error)
            return []

    async def _try_drop(self, kind: str, name: str) -> None:
        try:
            await self.drop(kind, name)
        except DatabaseOutageError as error:  # another worker may be dropping it concurrently
            logger.info("Could not remove %s: %s", name, error)

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._background_tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self.is_disconnected:
            logger.warning("A background database task failed: %s", error)

    async def _connect_as_admin(self, **parameters: str) -> Connection:
        options = f"{_SHARED_OPTIONS} -c search_path=pg_catalog -c statement_timeout=0"
        return await self._connect(application_name=self.prefix, options=options, **parameters)

    async def _connect(self, **parameters: Any) -> Connection:
        """Connect, retrying for up to `_SLOT_TIMEOUT_SECONDS` while the server has no free connection slot."""
        deadline = asyncio.get_running_loop().time() + _SLOT_TIMEOUT_SECONDS
        parameters |= {"client_encoding": "UTF8", "connect_timeout": _CONNECT_TIMEOUT_SECONDS}
        while True:
            try:
                return await Connection.connect(self._url, autocommit=True, prepare_threshold=None, **parameters)
            except psycopg.OperationalError as error:
                is_full = any(message in str(error) for message in _SERVER_FULL_MESSAGES)
                if not is_full or asyncio.get_running_loop().time() > deadline:
                    if len(self._connections) == _CONNECTION_COUNT:
                        await self.check_server()  # detects a restart, so that the engine reconnects
                    raise _make_outage_error(error) from error
            await asyncio.sleep(0.1)


async def execute(connection: Connection, command: str, *names: str) -> list[Row]:
    """Run the plugin's own SQL. A failure raises `DatabaseOutageError`, since an agent cannot cause it."""
    query: SQL | Composed = SQL(command).format(*map(Identifier, names)) if names else SQL(command)
    try:
        cursor = await connection.execute(query)
        return await cursor.fetchall() if cursor.description else []
    except psycopg.Error as error:
        raise _make_outage_error(error) from error


def _make_outage_error(error: psycopg.Error) -> DatabaseOutageError:
    return DatabaseOutageError(" ".join(str(error).split()))


def _make_scram_verifier(password: str) -> str:
    """Return the SCRAM verifier of a random password. One iteration is enough for it, and keeps logins fast."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(b64encode(part).decode() for part in (salt, stored_key, server_key)))
