"""Classification of failures, and connecting to the server: URLs, credentials and proxies."""

import asyncio
import contextlib
import datetime
import json
import socket
import ssl

import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import gym_host as gh
from gym_host.testing import ScriptedModel

from .remote_helpers import LEFT, PLUGINS, RIGHT, WALK_SETTINGS, make_host, open_remote_episode, play_moves
from .remote_server import (
    AdditionEnvironment,
    WalkEnvironment,
    WordGameEnvironment,
    make_error,
    make_observation,
    make_scripted_environment,
    make_tool_reply,
    run_fake_server,
)

KEY = "k3y-0f-the-s3rver-9f8e7d"
WINNING_REPLY = make_observation(None, 1, True)


async def wait_for_end(episode):
    while (state := await episode.refresh()).status == "waiting":
        await asyncio.sleep(0.01)
    return state


def make_tool_error(kind):
    return make_observation(
        {"tool_name": "add", "result": None, "error": {"error_type": kind, "message": "It went wrong."}}
    )


def make_socket_closer(code, reply=None):
    async def close(socket):
        if reply:
            await socket.send_json(reply)
        await socket.close(code=code)

    return close


def make_delayed_reply(seconds, reply):
    async def reply_after_delay(socket):
        await asyncio.sleep(seconds)
        return reply

    return reply_after_delay


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (make_error("VALIDATION_ERROR", "Invalid message", errors=[{"loc": ["a"], "msg": "Too big"}]), "a: Too big"),
        (make_error("EXECUTION_ERROR", "list index out of range"), "out of range"),
        (make_tool_error("invalid_args"), "It went wrong."),
        (make_tool_error("execution_error"), "It went wrong."),
        (make_tool_reply("add", "No such row.", is_error=True), "No such row."),
    ],
)
async def test_an_invalid_action_goes_back_to_the_agent(reply, message):
    async with open_remote_episode(make_scripted_environment(reply, base=AdditionEnvironment)) as (episode, _):
        output = await episode.call("add", {})
        assert output.is_error
        assert message in output.text
        result = (await episode.turn("I give up.")).result
        assert (result.reward, result.mask_sample, result.errors) == (0, False, 1)


async def test_a_refused_reply_goes_back_to_the_agent_and_counts_as_a_step():
    async with open_remote_episode(
        make_scripted_environment(*[make_error("EXECUTION_ERROR", "no move")] * 2, base=WordGameEnvironment),
        max_steps=2,
    ) as (episode, _):
        assert (await episode.turn("?")).messages[0]["content"] == "The action failed: no move"
        assert (await episode.turn("?")).result.ending == "step_limit"


@pytest.mark.parametrize(
    "reply",
    [
        make_socket_closer(1009),
        make_socket_closer(1000, make_error("SESSION_ERROR", "Unable to serialize unknown type: <class 'ValueError'>")),
    ],
)
async def test_an_action_that_ends_the_session_is_graded(reply):
    state, outputs = await play_moves(
        make_scripted_environment(make_observation(None, -1), reply), LEFT, LEFT, unfinished_reward=-2
    )
    assert outputs[1].is_error
    assert (state.result.reward, state.result.ending) == (-2, "session_ended")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (make_socket_closer(1012), "resources_unreachable"),
        (make_error("SESSION_ERROR", "The sandbox is gone."), "openenv_error"),
        (make_error("CAPACITY_REACHED", "Full."), "unavailable"),
        (make_error("EXECUTION_ERROR", "The judge is down.", failure={"terminal": False}), "openenv_error"),
        (make_tool_error("timeout"), "openenv_timeout"),
        (make_tool_error("transport_error"), "openenv_error"),
        (None, "openenv_timeout"),
        ("<html>", "openenv_error"),
        (make_observation(None, "1", True), "openenv_error"),
        (make_observation(None, float("nan"), True), "openenv_error"),
    ],
)
async def test_an_outage_is_a_retryable_failure_and_nothing_reconnects(reply, kind):
    async with open_remote_episode(
        make_scripted_environment(reply, WINNING_REPLY, base=AdditionEnvironment), timeout=60 if reply else 0.5
    ) as (episode, server):
        await episode.call("add", {})
        with contextlib.suppress(gh.HostError):
            await episode.call("add", {})
        state = await wait_for_end(episode)
    assert (state.failure.failure_kind, state.failure.terminal, state.failure.cause) == (kind, False, "outage")
    assert (server.admitted_count, len(server.get_sent_data("step"))) == (1, 2)


async def test_a_socket_that_broke_between_replies_is_a_failure():
    async def answer_and_close(socket):
        await make_socket_closer(1001, make_observation({"prompt": "No."}, 0))(socket)

    async with open_remote_episode(make_scripted_environment(answer_and_close, base=WordGameEnvironment)) as (
        episode,
        server,
    ):
        await episode.turn("plum")
        failure = (await episode.turn("pear")).failure
    assert (failure.failure_kind, failure.terminal, server.admitted_count) == ("resources_unreachable", False, 1)


async def test_step_exceeding_tool_timeout_keeps_its_reward():
    environment = make_scripted_environment(
        make_delayed_reply(0.15, make_observation({"first": 1}, 2)), make_observation({"second": 1}, 3)
    )
    async with open_remote_episode(environment, reward="sum", limits={"tool_timeout": 0.05}) as (episode, _):
        assert "time limit" in (await episode.call("take_action", LEFT)).text
        await asyncio.sleep(0.2)
        assert "first" not in (await episode.call("take_action", LEFT)).text
        assert (await episode.turn("Done.")).result.reward == 5


async def test_pings_are_answered_while_the_agent_thinks():
    async with open_remote_episode(WalkEnvironment, server={"heartbeat": 0.4}) as (episode, _):
        await asyncio.sleep(1.2)
        assert (await episode.call("take_action", RIGHT)).output == "position: 1"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"reset": lambda self, **_: make_error("EXECUTION_ERROR", "no such level")},
            "refused the reset: no such level",
        ),
        ({"reset": lambda self, **_: make_observation({"error": "no level"}, 0, True)}, "at its reset.*no level"),
        (
            {"step": lambda self, _: make_observation({"tools": [], "metadata": {"error": "down"}})},
            "list its tools: down",
        ),
    ],
)
async def test_an_episode_that_does_not_start_is_a_failure(overrides, message):
    with pytest.raises(gh.EpisodeError, match=message):
        await play_moves(type("Broken", (AdditionEnvironment,), overrides))


@pytest.mark.parametrize(("server_sessions", "limit"), [(1, None), (3, None), (9, 2)])
async def test_evaluation_queues_episodes_at_session_limit(server_sessions, limit):
    async with ScriptedModel(lambda body: ScriptedModel.call("take_action", RIGHT)) as model:
        with run_fake_server(WalkEnvironment, sessions=server_sessions) as server:
            settings = {"url": server.url, "sessions": limit, **WALK_SETTINGS}
            evaluation = await gh.evaluate_async(
                PLUGINS, settings=settings, model="m", model_url=model.url, eval_workers=0, retries=0, progress=False
            )
    assert [rollout["reward"] for rollout in evaluation.rollouts] == [1] * 10
    assert (server.admitted_count, server.max_open_count, server.open_count) == (10, limit or server_sessions, 0)
    assert bool(server.rejected_count) == (limit is None)
    assert '"done": 1.0, "rewarded": 1.0' in json.dumps(evaluation.summary)


@pytest.mark.parametrize(
    "options",
    [{"sessions": 0}, {"intercept": lambda request: web.Response(status=429) if "/ws" in request.path else None}],
)
async def test_a_server_that_stays_full_is_a_retryable_failure(options):
    with pytest.raises(gh.EpisodeError, match="is full") as caught:
        await play_moves(WalkEnvironment, server=options, wait=0.1)
    assert (caught.value.kind, caught.value.terminal) == ("unavailable", False)


async def test_queued_episode_times_out_behind_open_episode():
    with run_fake_server(WalkEnvironment) as server:
        async with make_host(server, wait=0.1) as host:
            async with await host.open_episode():
                with pytest.raises(gh.EpisodeError, match="is full"):
                    await host.open_episode()
            await (await host.open_episode()).close()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1", "must be an address"),
        ("http://127.0.0.1:port", "must be an address"),
        (f"http://me:{KEY}@127.0.0.1", "login or a query"),
        (f"http://127.0.0.1?key={KEY}", "login or a query"),
    ],
)
async def test_invalid_url_is_rejected_without_leaking_credentials(url, message):
    with pytest.raises(gh.ConfigurationError, match=message) as caught:
        async with gh.Host(PLUGINS, settings={"url": url}):
            pass
    assert KEY not in str(caught.value)


def test_hugging_face_space_page_url_is_rejected():
    from gym_host_openenv.remote.settings import RemoteSettings

    with pytest.raises(ValueError, match=r"OWNER-NAME\.hf\.space"):
        RemoteSettings(url="https://huggingface.co/spaces/owner/name")


async def test_unreachable_server_fails_at_startup():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(gh.ConfigurationError, match=r"cannot be reached.*check --set url"):
            async with gh.Host(PLUGINS, settings={"url": f"127.0.0.1:{unused.getsockname()[1]}"}):
                pass


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"status": 404}, "/env/schema answered 404; check --set url"),
        ({"status": 401}, "answered 401; set OPENENV_API_KEY"),
        ({"text": "<html>"}, "not the schema of an OpenEnv server"),
        ({"status": 302, "headers": {"Location": "/login?state=1"}}, "redirects to /login;"),
    ],
)
async def test_non_openenv_server_fails_at_startup(response, message):
    with run_fake_server(WalkEnvironment, intercept=lambda _: web.Response(**response)) as server:
        with pytest.raises(gh.ConfigurationError, match=message):
            async with make_host(server):
                pass
        assert len(server.headers) == 1


async def test_a_refused_websocket_stops_the_run():
    with (
        run_fake_server(
            WalkEnvironment, intercept=lambda request: web.Response(status=403) if "/ws" in request.path else None
        ) as server,
        pytest.raises(gh.ConfigurationError, match="refused the WebSocket with 403"),
    ):
        settings = {"url": server.url}
        await gh.evaluate_async(PLUGINS, settings=settings, model="m", model_url=server.url, eval_workers=0, limit=1)


async def test_websocket_url_is_accepted():
    with run_fake_server(WalkEnvironment) as server:
        async with make_host(server, url=f"ws://127.0.0.1:{server.port}/env/ws/") as host:
            assert (await host.open_episode()).tools


async def test_credentials_are_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("OPENENV_API_KEY", f"{KEY}\n")
    replies = make_observation({"echo": f"Bearer {KEY}"}), make_error("SESSION_ERROR", f"{KEY} of team-7 has expired")
    async with open_remote_episode(make_scripted_environment(*replies), **{"headers.X-Team": "team-7"}) as (
        episode,
        server,
    ):
        assert (await episode.call("take_action", LEFT)).output == "[secret]"
        await episode.call("take_action", LEFT)
        state = await wait_for_end(episode)
    assert state.failure.failure_reason.endswith("[secret] of [secret] has expired")
    assert [(headers["Authorization"], headers["X-Team"]) for headers in server.headers] == [
        (f"Bearer {KEY}", "team-7")
    ] * 3


@pytest.mark.parametrize("setting", [{"api_key": f"{KEY}\nX: y"}, {"headers": {"A B": KEY}}, {"headers": {"A": "é"}}])
async def test_invalid_header_is_rejected_without_leaking_its_value(setting):
    with pytest.raises(gh.ConfigurationError, match="header") as caught:
        await play_moves(WalkEnvironment, **setting)
    assert KEY not in str(caught.value)


@pytest.fixture
def tls_context(tmp_path):
    """A server's context for the name openenv.test, whose certificate is in `tmp_path`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=openenv.test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("openenv.test")]), critical=False)
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    return context


@pytest.fixture
def clear_proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextlib.asynccontextmanager
async def run_connect_proxy(port):
    """Run a proxy that tunnels each CONNECT to `port`. Yields its own port and the request headers it received."""
    request_headers, tunnels = [], []

    async def copy_stream(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def handle_connect(reader, writer):
        tunnels.append(asyncio.current_task())
        request_headers.append((await reader.readuntil(b"\r\n\r\n")).decode())
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))

    async with await asyncio.start_server(handle_connect, "127.0.0.1") as proxy:
        yield proxy.sockets[0].getsockname()[1], request_headers
        await asyncio.gather(*tunnels)


async def test_https_connects_through_proxy_without_leaking_credentials(
    tls_context, tmp_path, monkeypatch, clear_proxy_variables
):
    with run_fake_server(WalkEnvironment, ssl=tls_context) as server:
        async with run_connect_proxy(server.port) as (port, request_headers):
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:hunter22@127.0.0.1:{port}")
            with pytest.raises(gh.ConfigurationError, match=r"through the proxy.*certificate") as caught:
                async with make_host(server, url="https://openenv.test/env"):
                    pass
            assert "hunter22" not in str(caught.value)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
            async with make_host(server, url="https://openenv.test/env", api_key=KEY, **WALK_SETTINGS) as host:
                assert (await (await host.open_episode()).call("take_action", RIGHT)).output == "position: 1"
    assert all(
        request_header.startswith("CONNECT openenv.test:443") and "Proxy-Authorization" in request_header
        for request_header in request_headers
    )
    assert KEY not in "".join(request_headers)


async def test_loopback_needs_no_proxy_and_socks_is_refused(monkeypatch, clear_proxy_variables):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:9")
    assert (await play_moves(WalkEnvironment, RIGHT, RIGHT))[0].result.reward == 1
    with pytest.raises(gh.ConfigurationError, match="ALL_PROXY must name an HTTP proxy"):
        await play_moves(WalkEnvironment, url="http://openenv.test")


@pytest.mark.parametrize("cause", ["operator", "neighbour", "outage", "unknown"])
async def test_a_remote_hosts_failure_keeps_its_cause(cause):
    reply = make_error("EXECUTION_ERROR", "The episode failed.", failure={"terminal": False, "cause": cause})
    async with open_remote_episode(make_scripted_environment(reply, base=WordGameEnvironment)) as (episode, _):
        failure = (await episode.turn("plum")).failure
    assert (failure.failure_kind, failure.cause) == ("openenv_error", cause)
