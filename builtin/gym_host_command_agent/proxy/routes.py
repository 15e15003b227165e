"""The proxy's routes, in plain ASGI. A stream consists of keep-alive events, and then the complete answer."""

import asyncio
import functools
import os

from pydantic_core import from_json

from gym_host.agents.model import create_agent_model
from gym_host.agents.options import AgentOptions
from gym_host.episodes.credentials import Credentials
from gym_host.episodes.pool import EpisodePool
from gym_host.episodes.sampling import Sampling
from gym_host.models.items import Item
from gym_host.serialization import decode_lenient, encode
from gym_host.server.asgi import (
    END_OF_BODY,
    JSON,
    App,
    Headers,
    Receive,
    Scope,
    Send,
    get_bearer_token,
    read_body,
    try_write_response,
)
from gym_host.server.options import format_url
from gym_host.server.routing import Router
from gym_host_command_agent.proxy.access import EpisodeAccess
from gym_host_command_agent.proxy.calls import Api, ProxyError, Stream
from gym_host_command_agent.proxy.chat_api import CHAT
from gym_host_command_agent.proxy.messages_api import MESSAGES
from gym_host_command_agent.proxy.responses_api import RESPONSES
from gym_host_command_agent.proxy.token_count import estimate_tokens
from gym_host_command_agent.proxy.turn_result import build_turn_over_error
from gym_host_command_agent.proxy.upstream import Upstream
from gym_host_command_agent.proxy.variables import PATH

KEY_PREFIX = "ghm_"
KEEP_ALIVE_SECONDS = 3

_APIS = {f"{PATH}/v1/chat/completions": CHAT, f"{PATH}/v1/responses": RESPONSES, f"{PATH}/v1/messages": MESSAGES}
_MODELS_PATH = f"{PATH}/v1/models"
_COUNT_TOKENS_PATH = f"{PATH}/v1/messages/count_tokens"
_EVENT_STREAM = (b"content-type", b"text/event-stream")
_NO_BUFFERING = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_NO_RETRY = (b"x-should-retry", b"false")


class ModelProxy:
    """Middleware for requests without an episode token. A request with a model key reaches no other route."""

    def __init__(self, options: AgentOptions, pool: EpisodePool, router: Router) -> None:
        self.model = create_agent_model(options)
        self._upstream = Upstream(self.model, options, Sampling(pool.sampling.parameters), pool.limits.max_record_bytes)
        self._limits = pool.limits
        self._router = router
        self._keys = Credentials(pool.secret, KEY_PREFIX)
        # The worker's own port: a request that another worker forwards is buffered, and gets no keep-alive events.
        self._url = format_url(router.address.host or router.address.local_host, router.address.port)
        self._accesses: dict[str, EpisodeAccess] = {}

    def open(self) -> EpisodeAccess:
        key = self._keys.issue(os.urandom(6).hex(), self._router.owner)
        access = self._accesses[key] = EpisodeAccess(
            self._upstream, self._url, key, lambda: self._accesses.pop(key, None)
        )
        return access

    async def dispatch(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        candidates = (value.decode("latin-1") for value in (get_bearer_token(headers), headers.get(b"x-api-key", b"")))
        key = next((candidate for candidate in candidates if candidate.startswith(KEY_PREFIX)), "")
        if not key and not scope["path"].startswith(f"{PATH}/"):
            return await app(scope, receive, send)
        serve_locally = functools.partial(self._serve, key, headers)
        owner = None if key in self._accesses else self._router.get_owner(self._keys, key)
        return await self._router.dispatch(owner, serve_locally, scope, receive, send)

    async def _serve(self, key: str, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
        path, method = scope["path"], scope["method"]
        api = _APIS.get(path.removesuffix("/count_tokens"), CHAT)
        try:
            if (access := self._accesses.get(key)) is None:
                if self._keys.read(key):
                    raise ProxyError(410, "episode_ended", "This key's episode has ended.")
                raise ProxyError(401, "invalid_api_key", "A model call needs the key that its episode's command got.")
            if method == "POST" and path in _APIS:
                return await self._handle_call(access, api, headers, receive, send)
            if (method, path) == ("GET", _MODELS_PATH):
                model = {"id": self._upstream.name, "object": "model", "created": 0, "owned_by": "gym-host"}
                return await _send(send, 200, encode({"object": "list", "data": [model]}))
            if (method, path) == ("POST", _COUNT_TOKENS_PATH):
                data = self._check_body_size(await read_body(headers, receive, self._limits.max_body_bytes))
                return await _send(send, 200, encode({"input_tokens": _count_tokens(data)}))
            raise ProxyError(404, "not_found", "This key opens only POST chat/completions, responses and messages.")
        except ProxyError as proxy_error:
            retry_headers = [_NO_RETRY] if proxy_error.status < 500 else []
            return await _send(send, proxy_error.status, encode(api.error(proxy_error)), [JSON, *retry_headers])

    async def _handle_call(
        self, access: EpisodeAccess, api: Api, headers: Headers, receive: Receive, send: Send
    ) -> None:
        data, body = await read_body(headers, receive, self._limits.max_body_bytes), dict[str, object]()

        def read() -> Item:
            if not isinstance(value := _parse_json(self._check_body_size(data)), dict):
                raise ValueError("the body must be a JSON object")
            body.update(value)
            return value

        call = access.start_call(api, read)
        # Cancel on disconnect, or an undelivered answer would be recorded as received by the agent.
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: access.handle_disconnect(call))
        try:
            if body.get("stream"):
                return await _send_stream(access, api, Stream(body), call, send)
            await asyncio.wait([call])
            return await _send(send, 200, encode(_get_answer(call)))
        finally:
            disconnect.cancel()  # its callback also cancels a call that is still in flight

    def _check_body_size(self, data: bytes | None) -> bytes:
        if data is None:  # the error that a model server returns for a history that is too long
            limit = self._limits.max_body_bytes
            raise ProxyError(413, "context_length_exceeded", f"The body is longer than the limit of {limit} bytes.")
        return data


def _count_tokens(data: bytes) -> int:
    try:
        return estimate_tokens(_parse_json(data), len(data))
    except ValueError as error:
        raise ProxyError(400, "invalid_request", f"The request is wrong: {error}.") from None


def _parse_json(data: bytes) -> object:
    """Parse `data` without the checks of `decode`, which take twice as long. Recorded data is checked later."""
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError:
        return decode_lenient(data)


def _get_answer(call: asyncio.Task[Item]) -> Item:
    """Return the result of a finished call, or raise its `ProxyError`."""
    if call.cancelled():
        raise build_turn_over_error()
    return call.result()


async def _send_stream(access: EpisodeAccess, api: Api, stream: Stream, call: asyncio.Task[Item], send: Send) -> None:
    """The stream starts only with the first keep-alive event, so that an earlier error has an HTTP status."""
    await asyncio.wait([call], timeout=KEEP_ALIVE_SECONDS)
    if call.done():
        return await _send(send, 200, b"".join(api.events(_get_answer(call), stream)), [_EVENT_STREAM])
    await send({"type": "http.response.start", "status": 200, "headers": [_EVENT_STREAM, *_NO_BUFFERING]})
    while True:
        await send({"type": "http.response.body", "body": api.keep_alive(stream), "more_body": True})
        await asyncio.wait([call], timeout=KEEP_ALIVE_SECONDS)
        if call.done():
            break
    try:
        answer = _get_answer(call)
    except ProxyError as proxy_error:
        return await send({"type": "http.response.body", "body": api.error_events(proxy_error, stream)})
    if stream.response_id is not None:
        answer = access.rename_answer(answer, stream.response_id)
    return await send({"type": "http.response.body", "body": b"".join(api.events(answer, stream))})


async def _send(send: Send, status: int, body: bytes, headers: list[tuple[bytes, bytes]] | None = None) -> None:
    headers = headers or [JSON]
    if status == 200 and try_write_response(send, headers[0][1], body):
        return await send(END_OF_BODY)
    all_headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": all_headers})
    return await send({"type": "http.response.body", "body": body})
