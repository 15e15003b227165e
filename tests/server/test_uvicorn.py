"""`server/asgi.py` writes through uvicorn's private objects. These guard the bound on its version."""

import re
from importlib.metadata import requires

from gym_host.server.asgi import END_OF_BODY, try_write_response
from gym_host.server.listener import bind_socket, serve_app
from helpers.servers import create_http_client


def test_uvicorn_requirement_has_upper_bound():
    assert any(re.match("uvicorn.*<", requirement) for requirement in requires("gym-host"))


async def test_single_write_response_equals_asgi_response_and_keeps_connection_alive(caplog):
    write_results, ports = [], set()

    async def app(scope, receive, send):
        ports.add(scope["client"][1])
        if scope["path"] == "/whole":
            write_results.append(try_write_response(send, b"text/plain", b"hello"))
            return await send(END_OF_BODY)
        headers = [(b"content-type", b"text/plain"), (b"content-length", b"5")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": b"hello"})

    with bind_socket("127.0.0.1", 0) as bound:
        async with serve_app(app, [bound]), create_http_client(f"http://127.0.0.1:{bound.getsockname()[1]}") as http:
            responses = [await http.get(path) for path in ("/whole", "/parts", "/whole")]
    assert (write_results, len(ports), caplog.text) == ([True, True], 1, "")
    assert len({(response.status_code, response.content, *response.headers.keys()) for response in responses}) == 1
