import asyncio
import subprocess
import sys

import pytest

from gym_host import Client, ConfigurationError, Host
from gym_host_bird_interact.databases.postgres.dumps import compute_load_order
from gym_host_bird_interact.databases.postgres.installation import PostgresInstallation
from helpers.waiting import wait_until

LIST_PLUGIN_OBJECTS = """
    SELECT datname FROM pg_database WHERE datname LIKE 'gymbird%'
    UNION SELECT rolname FROM pg_roles WHERE rolname LIKE 'gymbird%'
"""


@pytest.mark.slow
async def test_a_private_server_is_shared_kept_reloaded_and_stopped(download, open_folder, run_episode, caplog):
    caplog.set_level("INFO")
    server_directory = open_folder / "a private one"
    settings = {"data_dir": download(stored_as="dumps"), "server_dir": server_directory}

    async def run_on_new_host(count):
        async with Host(["bird_interact"], settings=settings) as host:
            return (await run_episode(host, f"SELECT {count}")).reward

    async with Host(["bird_interact"], settings=settings) as first:
        await first.open_episode()
        assert "Loading" not in caplog.text
        assert await asyncio.gather(run_on_new_host(4), run_on_new_host(4)) == [0.7, 0.7]
        assert (await run_episode(first, "SELECT 4")).reward == 0.7
    assert not list(server_directory.glob("**/postmaster.pid"))
    assert await run_on_new_host(4) == 0.7
    assert caplog.text.count("Loading") == 1

    with (settings["data_dir"] / "postgre_table_dumps/shop_template/items.sql").open("a") as dump:
        dump.write("SELECT nope; DELETE FROM items WHERE id = 1;")
    assert [await run_on_new_host(3), await run_on_new_host(3)] == [0.7, 0.7]
    assert (caplog.text.count("Loading"), caplog.text.count("1 statements failed")) == (2, 2)


@pytest.mark.slow
async def test_a_crash_of_the_private_server_is_a_retryable_failure_and_the_next_episode_works(
    download, open_folder, run_episode
):
    server_directory = open_folder / "crashing"
    async with Host(
        ["bird_interact"], settings={"data_dir": download(stored_as="dumps"), "server_dir": server_directory}
    ) as host:
        assert (await run_episode(host, "SELECT 4")).reward == 0.7
        (data,) = server_directory.glob("*/server/data")
        assert PostgresInstallation().run_as_server("pg_ctl", "stop", "-D", data, "--mode=immediate").returncode == 0
        episode = await host.open_episode()
        await episode.call("submit_sql", {"sql": "SELECT 4"})
        failure = (await episode.refresh()).failure
        assert (failure.failure_kind, failure.terminal) == ("database_outage", False)
        assert (await run_episode(host, "SELECT 4")).reward == 0.7


async def test_startup_drops_databases_of_killed_hosts_only(download, database_url, run_as_superuser, run_episode):
    settings = {"data_dir": download(stored_as=None), "database_url": database_url}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    command = [sys.executable, "-u", "-m", "gym_host", "--plugin", "bird_interact", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(line for line in process.stdout if " at http://" in line).split()[-1]
            async with Client(url) as client:
                await run_episode(client, "DELETE FROM items", "SELECT 4")
                async with Host(["bird_interact"], settings=settings):
                    assert (await run_episode(client, "SELECT 4")).reward == 0.7
        finally:
            process.kill()
    await wait_until(
        lambda: not run_as_superuser("SELECT FROM pg_stat_activity WHERE application_name LIKE 'gymbird%'"), timeout=20
    )
    orphans = set(run_as_superuser(LIST_PLUGIN_OBJECTS))
    async with Host(["bird_interact"], settings=settings):
        assert orphans and orphans.isdisjoint(run_as_superuser(LIST_PLUGIN_OBJECTS))


async def test_unusable_server_fails_startup_without_leaking_password(download, database_url, run_as_superuser):
    run_as_superuser("CREATE ROLE plain LOGIN PASSWORD 'open-sesame'")
    other = download({"selected_database": "mall"})
    (other / "mall").mkdir()
    for path in (other / "shop").iterdir():
        path.rename(other / "mall" / path.name.replace("shop", "mall"))
    for directory, url, message in [
        (download(), "root:open-sesame", "must look like postgresql://"),
        (download(), database_url.replace("sesame", "sesame2"), "password authentication failed"),
        (download(), database_url.replace("root", "plain"), "must log in as a superuser"),
        (other, database_url, "has no mall_template"),
    ]:
        with pytest.raises(ConfigurationError, match=message) as raised:
            await Host(["bird_interact"], settings={"data_dir": directory, "database_url": url}).__aenter__()
        assert "sesame" not in str(raised.value)


async def test_a_template_in_the_form_of_pg_dump_can_be_altered_by_a_submission(download, open_folder, run_episode):
    alter = """ALTER TYPE mood ADD VALUE 'glad'; ALTER TABLE "A note" ADD size int;
        DROP VIEW moods; DROP FUNCTION one(); INSERT INTO "A note" (mood) VALUES ('sad') RETURNING id"""
    directory = download({"sol_sql": "SELECT 2"}, stored_as="dumps")
    dumps = directory / "postgre_table_dumps/shop_template"
    (dumps / "z_types.sql").write_text("CREATE TYPE public.mood AS ENUM ('sad'); CREATE TYPE pair AS (a int, b int);")
    (dumps / "a.sql").write_bytes(
        b"\xef\xbb\xbfSELECT pg_catalog.set_config('search_path', '', false);\r\n"
        b'CREATE TABLE public."A note" (id serial, mood public.mood, item int);\r\n'
        b'ALTER TABLE public."A note" OWNER TO root;\r\n'
        b'COPY public."A note" (mood, item) FROM stdin;\r\nsad\t1\r\n\\.\r\n'
        b'ALTER TABLE ONLY public."A note" ADD FOREIGN KEY (item) REFERENCES public.items(id);\r\n'
        b'CREATE VIEW public.moods AS SELECT mood FROM public."A note";\r\n'
        b"CREATE FUNCTION public.one() RETURNS int RETURN 1;"
    )
    assert compute_load_order(dumps)[-1].name == "a.sql"
    async with Host(
        ["bird_interact"], settings={"data_dir": directory, "server_dir": open_folder, "grading": "exact"}
    ) as host:
        result = await run_episode(host, alter)
    assert result.phase1_passed, result.tool_calls


def test_load_order_handles_cyclic_and_redundant_dumps(tmp_path):
    one, two = "CREATE TABLE one (a int REFERENCES two);", "CREATE TABLE two (a int REFERENCES one);"
    for name, sql in {"one": one, "two": two, "all": one + two, "._one": "junk"}.items():
        (tmp_path / f"{name}.sql").write_text(sql)
    assert sorted(path.stem for path in compute_load_order(tmp_path)) == ["one", "two"]
