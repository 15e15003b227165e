import json
import os
import shutil
import socket
import sqlite3
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psycopg
import pytest
from hypothesis import settings

from gym_host import Host
from gym_host_bird_interact.databases.postgres.installation import PostgresInstallation
from helpers.commands import command  # noqa: F401
from helpers.fake_clock import clock  # noqa: F401

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# These tables fail to load in alphabetical order.
SHOP = {
    "shelves": "CREATE TABLE shelves (id int PRIMARY KEY, code char(6));INSERT INTO shelves VALUES (1, 'A'), (2, 'B');",
    "items": """
        CREATE TABLE items (id int PRIMARY KEY, shelf int REFERENCES shelves, name varchar(20), price numeric);
        INSERT INTO items VALUES (1, 1, 'nail', 0.125), (2, 1, 'saw', 19.449), (3, 2, 'glue', 4.5), (4, 2, 'tape', 4.5);
    """,
}
KNOWLEDGE = [
    {"id": 0, "knowledge": "Bargain", "description": "Cheap.", "definition": "Under 5 euros.", "type": "domain"},
    {
        "id": 1,
        "knowledge": "Bargain Shelf",
        "description": "",
        "definition": "Has a Bargain.",
        "children_knowledge": [0],
    },
]


@pytest.fixture(autouse=True)
def clear_credentials(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GYM_HOST_", "OPENAI_", "BIRD_USER_", "PG")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("BIRD_DATA") or Path(__file__).parents[4] / "shared" / "bird")
    if not (directory / "verdicts.jsonl").exists():
        pytest.skip("the real data is not at BIRD_DATA")
    return directory.resolve()


@pytest.fixture(scope="session")
def open_folder():
    """A temporary directory that PostgreSQL's account can access, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="bird-tests-", dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture(scope="session")
def database_url(open_folder):
    """Start a server like the official container: TCP, a password, a superuser named root, and `shop_template`."""
    installation, server_directory = PostgresInstallation(), open_folder / "given"
    server_directory.mkdir()
    (server_directory / "password").write_text("open-sesame")
    if installation.account:
        shutil.chown(server_directory, installation.account.pw_uid)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"-p {port} -h 127.0.0.1 -k '' -F -N 100 -c max_prepared_transactions=2 -c lc_messages=C"
    ulimit_prefix = (
        "sh",
        "-c",
        'ulimit -d 2097152; ulimit -f 1048576; exec "$@"',
        "sh",
    )  # limits memory and file size
    for arguments in (
        (
            "initdb",
            "-U",
            "root",
            "-A",
            "scram-sha-256",
            "--pwfile",
            server_directory / "password",
            "-E",
            "UTF8",
            "--no-sync",
        ),
        (*ulimit_prefix, "pg_ctl", "start", "-l", server_directory / "log", "-o", options),
    ):
        process = installation.run_as_server(*arguments, "-D", server_directory / "data")
        assert process.returncode == 0, process.stderr
    url = f"postgresql://root:open-sesame@127.0.0.1:{port}/postgres"
    try:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE DATABASE shop_template")
        with psycopg.connect(url, dbname="shop_template") as connection:
            connection.execute("".join(SHOP.values()))
        yield url
    finally:
        installation.run_as_server("pg_ctl", "stop", "-D", server_directory / "data", "--mode=immediate")


@pytest.fixture
def run_as_superuser(database_url):
    """Return a function that runs a statement on the `database_url` server and returns its rows."""

    def run(sql, **parameters):
        with psycopg.connect(database_url, autocommit=True, **parameters) as connection:
            cursor = connection.execute(sql)
            return None if cursor.description is None else cursor.fetchall()

    return run


@pytest.fixture
def download(tmp_path):
    """Return a function that writes a `shop` dataset. Each task overrides a default, and is named t0, t1 and so on."""

    def write(*tasks, stored_as="sqlite"):
        directory = Path(tempfile.mkdtemp(prefix="a download ", dir=tmp_path))
        (directory / "shop").mkdir()
        (directory / "shop/shop_schema.txt").write_text("CREATE TABLE items (...);\n")
        meanings = {"Store|Items|Price": "In euros.", "Store|Items|Name": {"column_meaning": "Its name."}}
        (directory / "shop/shop_column_meaning_base.json").write_text(json.dumps(meanings))
        (directory / "shop/shop_kb.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in KNOWLEDGE))
        default = {
            "selected_database": "shop",
            "amb_user_query": "Count them.",
            "sol_sql": "SELECT count(*) FROM items",
        }
        rows = ({"instance_id": f"t{index}", **default, **task} for index, task in enumerate(tasks or [{}]))
        (directory / "bird_interact_data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        if stored_as == "sqlite":
            connection = sqlite3.connect(directory / "shop/shop.sqlite")
            connection.executescript("".join(SHOP.values()))
            connection.close()
        elif stored_as == "dumps":
            (dumps := directory / "postgre_table_dumps/shop_template").mkdir(parents=True)
            for table, sql in SHOP.items():
                (dumps / f"{table}.sql").write_text(sql)
        return directory

    return write


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def engine(request):
    return request.param


@pytest.fixture
def open_shop_host(request, download):
    """Return a factory of hosts for tasks on the `shop` database, using the test's `engine` or else SQLite."""

    @asynccontextmanager
    async def open_host(*tasks, limits=None, **settings):
        if "engine" in request.fixturenames and request.getfixturevalue("engine") == "PostgreSQL":
            settings["database_url"] = request.getfixturevalue("database_url")
        settings["data_dir"] = download(*tasks)
        async with Host(["bird_interact"], settings=settings, **(limits or {})) as started_host:
            yield started_host

    return open_host


@pytest.fixture
def run_episode():
    """Return a function that submits each script in a new a-interact episode and returns the result."""

    async def submit_all(host, *submissions, task_id=None):
        episode = await host.open_episode(task_id=task_id)
        for sql in submissions:
            await episode.call("submit_sql", {"sql": sql})
        state = await episode.turn("Done.")
        assert state.result, state.failure
        return state.result

    return submit_all
