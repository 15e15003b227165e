"""The PostgreSQL engine. Snapshots are read through a shared pool, and each copy has a dedicated connection."""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar, Protocol

from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ProgrammingError

from gym_host import ConfigurationError
from gym_host_bird_interact.databases.base import Copy, DatabaseOutageError, Limits, Result, Snapshot, SqlError
from gym_host_bird_interact.databases.postgres import scripts
from gym_host_bird_interact.databases.postgres.admin import Admin, execute
from gym_host_bird_interact.databases.postgres.clones import Clone, ClonePool
from gym_host_bird_interact.databases.postgres.connection import BoundedConnection, ConnectionLostError
from gym_host_bird_interact.databases.postgres.readers import ReaderPool
from gym_host_bird_interact.sql.tokens import Dialect, tokenize

_DISK_POLL_INTERVAL_SECONDS = 0.25


class Server(Protocol):
    """A server that holds the template databases. Both methods block."""

    is_private: ClassVar[bool]
    """Whether the plugin started the server, and may therefore signal its processes."""

    def get_url(self) -> str:
        """Return the superuser's connection string. Called again after an outage."""

    def load(self, database: str) -> None:
        """Ensure that `<database>_template` exists."""


@dataclass(frozen=True)
class ExternalServer:
    """The operator's server at `database_url`."""

    is_private: ClassVar[bool] = False
    url: str = field(repr=False)

    def get_url(self) -> str:
        return self.url

    def load(self, database: str) -> None:
        """Do nothing: the operator loads the templates."""


@dataclass(frozen=True)
class _WorkerResources:
    """This worker's connections, roles and clones. All are recreated after a server restart."""

    admin: Admin
    readers: ReaderPool
    clones: ClonePool

    async def close(self) -> None:
        self.readers.close_idle()
        self.clones.drop_batch()
        await self.admin.close()


class PostgresEngine:
    """Serves the `<database>_template` databases of one server, without ever connecting to them."""

    dialect: Dialect = "PostgreSQL"

    def __init__(self, server: Server, limits: Limits) -> None:
        self._server = server
        self._limits = limits
        self._generation = 0
        self._recovery_lock = asyncio.Lock()

    async def open(self, databases: Iterable[str]) -> None:
        """Connect, drop the orphans of killed hosts, and check that a template exists for each of `databases`."""
        try:
            self._resources = await self._create_resources()
        except ProgrammingError:  # its message would contain the password
            raise ConfigurationError(
                "database_url must look like postgresql://USER:PASSWORD@HOST:PORT/postgres."
            ) from None
        except DatabaseOutageError as error:
            raise ConfigurationError(f"Cannot use the PostgreSQL server, so check database_url: {error}") from None
        existing_databases = {
            name for (name,) in await self._resources.admin.execute("SELECT datname FROM pg_database")
        }
        if missing := sorted({f"{database}_template" for database in databases} - existing_databases):
            await self.close()
            raise ConfigurationError(
                f"The server at database_url has no {', '.join(missing)}: load the dumps that go with data_dir, "
                "or omit database_url to load them into a private server."
            )

    async def close(self) -> None:
        """Remove this worker's databases and roles."""
        await self._resources.close()

    async def refresh_generation(self) -> int:
        """Recreate the worker's resources if the server has restarted, and return the generation number."""
        if self._resources.admin.is_disconnected:
            async with self._recovery_lock:
                if self._resources.admin.is_disconnected:
                    await self._resources.close()
                    self._resources = await self._create_resources()
                    self._generation += 1
        return self._generation

    async def open_original(self, database: str) -> Snapshot:
        """Return a read-only clone of the template."""
        resources = self._resources
        clone = await resources.clones.acquire(database, replenish=False)
        try:
            return await _freeze(resources, clone)
        except BaseException:
            resources.clones.drop(clone)
            raise

    async def copy(self, database: str) -> Copy:
        """Return a writable clone of the template."""
        resources = self._resources
        clone = await resources.clones.acquire(database, replenish=True)
        try:
            return _Copy(resources, clone, await resources.admin.connect(clone.login, clone.name))
        except BaseException:
            resources.clones.drop(clone)
            raise

    async def _create_resources(self) -> _WorkerResources:
        url = await asyncio.to_thread(self._server.get_url)
        conninfo_to_dict(url)
        admin = Admin(url, self._limits, is_private=self._server.is_private)
        try:
            await admin.open()
            if await admin.execute("SHOW is_superuser") != [("on",)]:
                raise ConfigurationError("database_url must log in as a superuser, such as the official root.")
            await admin.start_monitor()
            await admin.remove_orphans()
            readers, base_owner = admin.generate_name("readers"), admin.generate_name("base_owner")
            await admin.execute("CREATE ROLE {}; CREATE ROLE {}", readers, base_owner)
        except BaseException:
            await admin.close()
            raise
        return _WorkerResources(admin, ReaderPool(admin, readers), ClonePool(admin, base_owner, self._server.load))


async def _freeze(resources: _WorkerResources, clone: Clone) -> Snapshot:
    await resources.admin.execute(
        "ALTER ROLE {} NOLOGIN; GRANT CONNECT ON DATABASE {} TO {}",
        clone.login.role,
        clone.name,
        resources.readers.group,
    )
    async with resources.admin.connect_as_superuser(clone.name) as connection:
        await execute(connection, scripts.FREEZE)
    return _Snapshot(resources, clone)


@dataclass(frozen=True)
class _Snapshot:
    resources: _WorkerResources
    clone: Clone

    async def read(self, statement: str, row_limit: int | None = None) -> Result:
        return await self.resources.readers.read(self.clone.name, statement, row_limit)

    def discard(self) -> None:
        self.resources.readers.close_idle(self.clone.name)
        self.resources.clones.drop(self.clone)


class _Copy:
    dialect: Dialect = "PostgreSQL"

    def __init__(self, resources: _WorkerResources, clone: Clone, connection: BoundedConnection) -> None:
        self._resources = resources
        self._admin = resources.admin
        self._clone = clone
        self._connection = connection
        self._is_frozen = False
        self._exceeded_disk_limit = False

    async def run(self, script: str, row_limit: int | None = None) -> Result:
        if _has_prepare_transaction(script):
            raise SqlError("PREPARE TRANSACTION is not available.")
        return await self._run(script, row_limit)

    async def reset_session(self) -> None:
        await self._run("DISCARD ALL", transaction=False)

    async def drop_shadowing_objects(self, routines: Sequence[str], keep_temporary: bool) -> None:
        if (await self._run(scripts.MAY_HAVE_SHADOWS, transaction=False)).rows != [(False,)]:
            await self._run(scripts.build_drop_shadowing_sql(routines) + ("" if keep_temporary else "; DISCARD TEMP"))

    async def list_objects(self) -> list[tuple[str, str]]:
        return [(kind, name) for kind, name in (await self._run(scripts.OBJECTS)).rows or []]

    async def freeze(self) -> Snapshot:
        await self._admin.disconnect(self._connection, self._clone.login)
        snapshot = await _freeze(self._resources, self._clone)
        self._is_frozen = True
        return snapshot

    def discard(self) -> None:
        if not self._is_frozen:
            self._resources.clones.drop(self._clone, self._connection)

    async def _run(self, script: str, row_limit: int | None = None, *, transaction: bool = True) -> Result:
        finished = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(
            _DISK_POLL_INTERVAL_SECONDS, lambda: self._admin.start_background_task(self._watch_disk(finished))
        )
        try:
            return await self._connection.run(script, row_limit, transaction=transaction)
        except ConnectionLostError:
            if self._exceeded_disk_limit:
                raise SqlError(f"The SQL wrote more than {self._admin.limits.disk_bytes:,} bytes.") from None
            await self._admin.check_server()
            raise
        finally:
            timer.cancel()
            finished.set()

    async def _watch_disk(self, finished: asyncio.Event) -> None:
        """Poll the database size during a long script, since PostgreSQL has no disk quotas."""
        max_size = await self._get_size() + self._admin.limits.disk_bytes
        while not finished.is_set():
            if await self._get_size() > max_size:
                self._exceeded_disk_limit = True
                await self._admin.terminate_backend(self._connection, self._clone.login)
                return
            await asyncio.sleep(_DISK_POLL_INTERVAL_SECONDS)

    async def _get_size(self) -> int:
        rows = await self._admin.execute(
            f"SELECT pg_database_size(oid) FROM pg_database WHERE datname = '{self._clone.name}'"
        )
        return sum(size or 0 for (size,) in rows)


def _has_prepare_transaction(script: str) -> bool:
    """Detect PREPARE TRANSACTION, which would outlive its connection and block DROP DATABASE."""
    if "prepare" not in script.lower():
        return False
    return ("prepare", "transaction") in pairwise(token.text for token in tokenize(script, "PostgreSQL"))
