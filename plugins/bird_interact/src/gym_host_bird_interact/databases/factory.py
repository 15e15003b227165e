"""Selection and startup of the database engine for a dataset."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from gym_host_bird_interact.data.dataset import Dataset
from gym_host_bird_interact.databases.base import Engine
from gym_host_bird_interact.databases.sqlite.engine import open_sqlite
from gym_host_bird_interact.databases.states import Databases
from gym_host_bird_interact.settings import Settings


@asynccontextmanager
async def open_databases(dataset: Dataset, settings: Settings) -> AsyncIterator[Databases]:
    """Use the server at `database_url` if set, else a private server if the dataset has dumps, else SQLite."""
    async with AsyncExitStack() as stack:
        if dataset.database_docs and (settings.database_url is not None or dataset.dump_directory.is_dir()):
            engine = await _open_postgres(dataset, settings, stack)
        else:
            engine = await stack.enter_async_context(open_sqlite(dataset.find_sqlite_files(), settings.limits))
        databases = Databases(engine)
        stack.push_async_callback(databases.close)
        yield databases


async def _open_postgres(dataset: Dataset, settings: Settings, stack: AsyncExitStack) -> Engine:
    from gym_host_bird_interact.databases.postgres.engine import ExternalServer, PostgresEngine, Server
    from gym_host_bird_interact.databases.postgres.server import PrivateServer, get_default_server_directory

    server: Server
    if settings.database_url is not None:
        server = ExternalServer(settings.database_url.get_secret_value())
        required_databases = list(dataset.database_docs)
    else:
        server = private = PrivateServer(
            settings.server_dir or get_default_server_directory(), dataset.dump_directory, dataset.database_docs
        )
        stack.push_async_callback(asyncio.to_thread, private.release)
        required_databases = []
    engine = PostgresEngine(server, settings.limits)
    await engine.open(required_databases)
    stack.push_async_callback(engine.close)
    return engine
