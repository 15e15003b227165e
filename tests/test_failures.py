"""The failure model, with exceptions that real libraries raise against real sockets."""

import asyncio
import gzip
import io
import multiprocessing
import socket
import sqlite3
import urllib.error
import urllib.request

import aiohttp
import anyio
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gym_host import ConfigurationError, EpisodeError, Failure, Host, ToolArgumentsError, environment
from gym_host.failures import classify_error, classify_tool_error, get_stop_reason, read_failure, set_cause
from gym_host.tools.names import ToolNameError


@pytest.mark.parametrize(
    ("error", "cause", "is_retryable", "counts_in_floor"),
    [
        (KeyError("x"), "unknown", False, True),
        (FileNotFoundError(), "unknown", True, True),
        (ConnectionResetError(), "outage", True, True),
        (httpx.ConnectError("refused"), "outage", True, True),
        (EpisodeError("down", kind="plugin_kind"), "outage", True, True),
        (EpisodeError("full", kind="context_length_exceeded", terminal=True), "unknown", False, True),
        (EpisodeError("late", kind="starved"), "neighbour", True, False),
        (EpisodeError("401", kind="model_auth", terminal=True), "operator", True, False),
        (set_cause(EpisodeError("403", kind="model_auth", terminal=True), "unknown"), "unknown", True, True),
        (ConfigurationError("no key"), "operator", True, False),
        (ExceptionGroup("", [KeyError(), ConfigurationError("no key")]), "operator", True, False),
        (ToolNameError("taken"), "unknown", False, True),
    ],
)
def test_classification_survives_json_and_reraising(error, cause, is_retryable, counts_in_floor):
    failure = classify_error(error, "agent")
    assert (failure.cause, failure.is_retryable, failure.counts_in_floor) == (cause, is_retryable, counts_in_floor)
    assert read_failure(failure.to_dict()) == failure == classify_error(failure.to_error(), "agent")
    assert set(failure.to_dict(include_cause=False)) <= {"failure_reason", "terminal", "stage", "failure_kind"}


def test_only_an_error_that_the_agent_caused_has_a_stop_reason():
    assert get_stop_reason(ExceptionGroup("", [EpisodeError("", kind="content_filter")])) == "content_filter"
    assert get_stop_reason(EpisodeError("", kind="model_timeout")) is None


JSON_VALUES = st.none() | st.booleans() | st.integers() | st.text() | st.lists(st.integers())


@given(st.dictionaries(st.sampled_from(list(Failure.model_fields)), JSON_VALUES))
def test_any_stored_failure_is_readable(stored):
    assert read_failure(stored).cause in ("outage", "unknown")


@pytest.fixture
def closed_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        yield listener.getsockname()[1]


async def connect_with_httpx(port):
    async with httpx.AsyncClient(trust_env=False) as client:
        await client.get(f"http://127.0.0.1:{port}")


async def connect_with_aiohttp(port):
    async with aiohttp.ClientSession() as session:
        await session.get(f"http://127.0.0.1:{port}")


async def connect_with_urllib(port):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}")


async def connect_with_psycopg(port):
    pytest.importorskip("psycopg").connect(host="127.0.0.1", port=port, connect_timeout=2)


async def connect_in_task_group(port):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.open_connection("127.0.0.1", port))


async def wrap_connection_error(port):
    try:
        await asyncio.open_connection("127.0.0.1", port)
    except OSError as error:
        raise RuntimeError("the search failed") from error


async def send_to_closed_anyio_stream(port):
    sender, receiver = anyio.create_memory_object_stream()
    with sender:
        receiver.close()
        await sender.send(1)


async def read_from_ended_asyncio_stream(port):
    reader = asyncio.StreamReader()
    reader.feed_eof()
    await reader.readexactly(1)


async def receive_from_closed_pipe(port):
    ours, theirs = multiprocessing.Pipe()
    with ours:
        theirs.close()
        ours.recv()


async def write_to_closed_file(port):
    stream = io.BytesIO()
    stream.close()
    stream.write(b"x")


async def send_on_closed_socket(port):
    with socket.socket() as closed:
        pass
    closed.send(b"x")


def raise_for_status(status):
    httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1")).raise_for_status()


async def receive_bad_gateway(port):
    raise_for_status(502)


@pytest.mark.parametrize(
    "operation",
    [
        *(connect_with_httpx, connect_with_aiohttp, connect_with_urllib, connect_with_psycopg, connect_in_task_group),
        *(wrap_connection_error, send_to_closed_anyio_stream, read_from_ended_asyncio_stream, receive_from_closed_pipe),
        *(write_to_closed_file, send_on_closed_socket, receive_bad_gateway),
    ],
)
async def test_connection_error_in_a_tool_is_an_outage(operation, closed_port):
    with pytest.raises(Exception) as raised:
        await operation(closed_port)
    assert classify_error(classify_tool_error(raised.value, "search")).cause == "outage"


def test_write_to_a_closed_uvloop_transport_is_an_outage():
    async def write_after_close():
        ours, theirs = socket.socketpair()
        with theirs:
            _, writer = await asyncio.open_connection(sock=ours)
            writer.close()
            await writer.wait_closed()
            writer.write(b"x")

    with pytest.raises(RuntimeError) as raised:
        pytest.importorskip("uvloop").run(write_after_close())
    assert classify_tool_error(raised.value, "search") is not None


def test_closed_mcp_connection_is_an_outage():
    from mcp import MCPError

    assert classify_tool_error(MCPError(-32000, "Connection closed"), "search") is not None
    assert classify_tool_error(MCPError(-32602, "Connection closed"), "search") is None


def test_message_that_repeats_the_arguments_is_not_an_outage():
    message = "I/O operation on closed file."
    assert classify_tool_error(ValueError(message), "search", {"query": message}) is None


class AccountClosedError(Exception):
    pass


def suppress_connection_error():
    try:
        raise ConnectionRefusedError
    except OSError:
        raise ValueError("no such host") from None


@pytest.mark.parametrize(
    "operation",
    [
        lambda: int("I/O operation on closed file"),
        lambda: open("/connection refused"),  # noqa: PTH123, SIM115
        lambda: gzip.decompress(gzip.compress(b"text")[:-9]),
        lambda: raise_for_status(404),
        lambda: httpx.get("connection refused", trust_env=False),
        suppress_connection_error,
    ],
)
def test_other_exception_in_a_tool_does_not_fail_the_episode(operation):
    with pytest.raises(Exception) as raised:
        operation()
    assert classify_tool_error(raised.value, "search") is None


@pytest.mark.parametrize("error", [AccountClosedError(), sqlite3.OperationalError("no such table"), TimeoutError()])
def test_exception_is_not_classified_by_a_similar_name(error):
    assert classify_tool_error(error, "search") is None


@pytest.mark.parametrize(("tool", "status"), [("search", "failed"), ("fetch", "finished")])
async def test_tool_can_report_a_connection_error_as_the_agents_mistake(tool, status):
    async def search() -> None:
        """Its back end is down."""
        raise ConnectionRefusedError

    async def fetch() -> None:
        """The agent chose the address."""
        try:
            await search()
        except OSError as error:
            raise ToolArgumentsError("that address does not answer") from error

    @environment(tasks=[{"prompt": "Go."}])
    async def browsing(episode):
        await (await episode.agent([search, fetch])).respond()
        return 0

    async with Host([browsing]) as host:
        episode = await host.open_episode()
        assert (await episode.call(tool, {})).is_error
        state = await episode.turn("Done.")
    assert state.status == status and (state.failure is None or state.failure.cause == "outage")


@pytest.mark.parametrize(
    ("message", "is_outage"),
    [("the connection is closed", True), ("sending query failed: another command is already in progress", False)],
)
def test_psycopg_error_without_sqlstate(message, is_outage):
    """The messages are psycopg 3's, after `pg_terminate_backend()` and after `execute("COPY ... TO STDOUT")`."""
    error_type = type("OperationalError", (Exception,), {"__module__": "psycopg", "sqlstate": None})
    assert (classify_tool_error(error_type(message), "query") is not None) == is_outage
