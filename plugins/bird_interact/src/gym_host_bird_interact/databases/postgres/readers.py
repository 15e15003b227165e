"""A small pool of read-only connections, shared by all episodes and all snapshots.

Each connection has a dedicated role, because sessions of one role can read and cancel each other's queries.
"""

import asyncio
from dataclasses import dataclass
from functools import partial

from gym_host_bird_interact.databases.base import Result
from gym_host_bird_interact.databases.postgres.admin import Admin, Login
from gym_host_bird_interact.databases.postgres.connection import BoundedConnection, ConnectionLostError
from gym_host_bird_interact.databases.slots import create_reader_slots
from gym_host_bird_interact.databases.time_accounting import track_wait

_MAX_CONNECTIONS = 16
# Close idle connections early, so that other workers can connect to a server at `max_connections`.
_IDLE_TIMEOUT_SECONDS = 10


@dataclass(eq=False)
class _Reader:
    database: str
    login: Login
    connection: BoundedConnection


class ReaderPool:
    """Runs single read-only statements."""

    def __init__(self, admin: Admin, group: str) -> None:
        self.group = group
        """The group role that grants readers access to snapshots."""
        self._admin = admin
        self._slots = create_reader_slots(_MAX_CONNECTIONS)
        self._busy_count = 0
        self._idle: dict[_Reader, asyncio.TimerHandle] = {}

    async def read(self, database: str, statement: str, row_limit: int | None) -> Result:
        """Run `statement` on a snapshot's database."""
        return await self._slots.run(partial(self._read, database, statement, row_limit))

    async def _read(self, database: str, statement: str, row_limit: int | None) -> Result:
        async with self._slots.hold():
            self._busy_count += 1
            try:
                if (reader := self._acquire_idle(database)) is None:
                    with track_wait():
                        reader = await self._connect(database)
                return await self._run_statement(reader, statement, row_limit)
            finally:
                self._busy_count -= 1

    def close_idle(self, database: str | None = None) -> None:
        """Close the idle connections to `database`, or all of them."""
        for reader in list(self._idle):
            if database in (None, reader.database):
                self._close_reader(reader)

    async def _run_statement(self, reader: _Reader, statement: str, row_limit: int | None) -> Result:
        try:
            return await reader.connection.read(statement, row_limit)
        except ConnectionLostError:
            await self._admin.check_server()
            raise
        finally:
            if reader.connection.is_synchronized:
                self._idle[reader] = asyncio.get_running_loop().call_later(
                    _IDLE_TIMEOUT_SECONDS, self._close_reader, reader
                )
            else:
                self._close_reader(reader)

    def _acquire_idle(self, database: str) -> _Reader | None:
        for reader in reversed(list(self._idle)):
            if reader.database == database:
                if reader.connection.is_healthy:
                    self._idle.pop(reader).cancel()
                    return reader
                self._close_reader(reader)
        return None

    async def _connect(self, database: str) -> _Reader:
        if self._idle and self._busy_count + len(self._idle) > _MAX_CONNECTIONS:
            self._close_reader(next(iter(self._idle)))
        # The official service reads as a superuser, which also bypasses row security.
        login = await self._admin.create_login("reader", "BYPASSRLS IN ROLE {}", self.group)
        try:
            return _Reader(database, login, await self._admin.connect(login, database))
        except BaseException:
            self._admin.start_background_task(self._admin.drop("ROLE", login.role))
            raise

    def _close_reader(self, reader: _Reader) -> None:
        if timer := self._idle.pop(reader, None):
            timer.cancel()
        self._admin.start_background_task(self._remove(reader))

    async def _remove(self, reader: _Reader) -> None:
        await self._admin.disconnect(reader.connection, reader.login)
        await self._admin.drop("ROLE", reader.login.role)
