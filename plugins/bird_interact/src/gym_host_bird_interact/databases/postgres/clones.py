"""Disposable databases: each is cloned from a private base, has a dedicated owner role, and is dropped after use."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from gym_host_bird_interact.databases.postgres import scripts
from gym_host_bird_interact.databases.postgres.admin import MAX_CONCURRENT_DROPS, Admin, Login, execute
from gym_host_bird_interact.databases.postgres.connection import BoundedConnection

_SPARE_COUNT = 3
_MAX_PENDING_DROPS = 2 * MAX_CONCURRENT_DROPS
_BATCH_SECONDS = 2
# DROP DATABASE sleeps for 0.1 s if a connection is still closing.
_CLOSE_DELAY_SECONDS = 0.01


@dataclass(frozen=True)
class Clone:
    """A database and the role that owns its objects. The superuser owns the database itself."""

    name: str
    login: Login


class ClonePool:
    """Creates spare clones in advance and drops used ones in the background."""

    def __init__(self, admin: Admin, base_owner: str, load: Callable[[str], None]) -> None:
        self._load = load
        self._admin = admin
        self._base_owner = base_owner
        self._bases: dict[str, str] = {}
        self._base_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._spares: defaultdict[str, deque[asyncio.Task[Clone]]] = defaultdict(deque)
        self._drop_tasks: set[asyncio.Task[None]] = set()
        self._batch: list[Clone] = []
        self._batch_timer: asyncio.TimerHandle | None = None

    async def acquire(self, database: str, *, replenish: bool) -> Clone:
        """Return an unused clone of `<database>_template`. If `replenish` is true, also start creating spares."""
        spares = self._spares[database]
        while spares and spares[0].done() and spares[0].exception():
            spares.popleft()
        for _ in range((_SPARE_COUNT if replenish else 0) + 1 - len(spares)):
            spares.append(self._admin.start_background_task(self._create_clone(database)))
        create_task = spares.popleft()
        try:
            return await asyncio.shield(create_task)
        except asyncio.CancelledError:
            spares.appendleft(create_task)
            raise

    def drop(self, clone: Clone, connection: BoundedConnection | None = None) -> None:
        """Close `connection`, and schedule the removal of `clone` and its role.

        Clones are dropped in batches: each drop forces a checkpoint, which would write all other clones to disk.
        """
        if connection is not None:
            self._admin.start_background_task(self._admin.disconnect(connection, clone.login))
        self._batch.append(clone)
        if len(self._batch) >= MAX_CONCURRENT_DROPS:
            self.drop_batch()
        elif self._batch_timer is None:
            self._batch_timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.drop_batch)

    def drop_batch(self) -> None:
        """Start dropping the clones in the pending batch."""
        if self._batch_timer is not None:
            self._batch_timer.cancel()
        batch, self._batch, self._batch_timer = self._batch, [], None
        for clone in batch:
            drop_task = self._admin.start_background_task(self._drop(clone))
            self._drop_tasks.add(drop_task)
            drop_task.add_done_callback(self._drop_tasks.discard)

    async def _create_clone(self, database: str) -> Clone:
        while len(self._drop_tasks) >= _MAX_PENDING_DROPS:
            await asyncio.wait(self._drop_tasks, return_when=asyncio.FIRST_COMPLETED)
        name = await self._admin.create_database("copy", await self._ensure_base(database))
        # Row security would let a submission hide rows from its tests.
        login = await self._admin.create_login("owner", "BYPASSRLS")
        await self._admin.execute("GRANT ALL ON DATABASE {} TO {}", name, login.role)
        async with self._admin.connect_as_superuser(name) as connection:
            await execute(connection, "REASSIGN OWNED BY {} TO {}", self._base_owner, login.role)
        return Clone(name, login)

    async def _ensure_base(self, database: str) -> str:
        async with self._base_locks[database]:
            if database not in self._bases:
                await asyncio.to_thread(self._load, database)
                name = await self._admin.create_database("base", f"{database}_template")
                async with self._admin.connect_as_superuser(name) as connection:
                    await execute(connection, scripts.build_prepare_base_sql(self._base_owner))
                # A database cannot be cloned while any client, such as a monitoring tool, is connected to it.
                await self._admin.execute("ALTER DATABASE {} ALLOW_CONNECTIONS false", name)
                self._bases[database] = name
            return self._bases[database]

    async def _drop(self, clone: Clone) -> None:
        await asyncio.sleep(_CLOSE_DELAY_SECONDS)
        await self._admin.drop("DATABASE", clone.name)
        await self._admin.drop("ROLE", clone.login.role)
