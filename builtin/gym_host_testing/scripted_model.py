"""A model server that returns scripted replies, on a real loopback socket."""

import inspect
import json
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from typing import Any, Self

from fastapi import Request, Response

from gym_host.models.chat import to_chat, to_items
from gym_host.models.items import Item, build_response_object, function_call, new_id
from gym_host.server.asgi import Receive, Scope, Send
from gym_host.server.listener import bind_socket, serve_app
from gym_host.server.options import format_url

Script = Iterable[Any] | Callable[[dict[str, Any]], Any]


class ScriptedModel:
    """An OpenAI-compatible server for the length of an `async with` block. It speaks both APIs.

    `script` is a list of replies, given out in order, or a function (plain or `async`) from the request's
    body to a reply. A reply is text, `ScriptedModel.call(...)`, a list of those or of Responses items, or
    `ScriptedModel.http(...)`. Once a list runs out, the answer is an error. `/models` reports `context_length`.
    """

    def __init__(self, script: Script, *, context_length: int | None = None) -> None:
        self._context_length = context_length
        self.url = ""
        """The base address, for `--model-url`."""
        self.requests: list[dict[str, Any]] = []
        """The body of every request so far."""
        self._script = script if callable(script) else _build_sequential_script(script)
        self._stack = AsyncExitStack()

    @staticmethod
    def call(name: str, arguments: dict[str, Any] | str | None = None) -> Item:
        """A function call. Arguments given as text are sent as they are."""
        return function_call(name, arguments if isinstance(arguments, str) else json.dumps(arguments or {}))

    @staticmethod
    def http(status: int, body: Any = "", headers: dict[str, str] | None = None) -> object:
        """A raw HTTP answer, such as an outage. A body that is not text is sent as JSON."""
        return Response(body if isinstance(body, str | bytes) else json.dumps(body), status, headers)

    async def __aenter__(self) -> Self:
        listener = self._stack.enter_context(bind_socket("127.0.0.1", 0))
        await self._stack.enter_async_context(serve_app(self._handle_request, [listener]))
        self.url = f"{format_url(*listener.getsockname())}/v1"
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._context_length is not None and (scope["method"], scope["path"]) == ("GET", "/v1/models"):
            models = {"object": "list", "data": [{"id": "scripted", "max_model_len": self._context_length}]}
            await Response(json.dumps(models), media_type="application/json")(scope, receive, send)
            return
        is_chat = scope["path"].endswith("/v1/chat/completions")
        if scope["method"] != "POST" or not (is_chat or scope["path"].endswith("/v1/responses")):
            await Response("no such route", 404)(scope, receive, send)
            return
        body = await Request(scope, receive).json()
        self.requests.append(body)
        reply = self._script(body)
        reply = await reply if inspect.isawaitable(reply) else reply
        if not isinstance(reply, Response):
            parts = reply if isinstance(reply, list) else [reply]
            output = [item for part in parts for item in to_items(part, "assistant")]
            response_body = (_build_chat_completion if is_chat else _build_response)(
                output, body.get("model") or "scripted"
            )
            reply = Response(json.dumps(response_body), media_type="application/json")
        await reply(scope, receive, send)


def _build_sequential_script(replies: Iterable[Any]) -> Callable[[dict[str, Any]], Any]:
    remaining = iter([replies] if isinstance(replies, str) else replies)
    return lambda _: next(remaining, ScriptedModel.http(400, "the script has no more replies"))


def _build_response(output: list[Item], model: str) -> Item:
    usage = {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": 5,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": 15,
    }
    return {**build_response_object(output, [], {"model": model, "usage": usage}), "incomplete_details": None}


def _build_chat_completion(output: list[Item], model: str) -> Item:
    message = (to_chat(output) or [{"role": "assistant", "content": ""}])[-1]
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "tool_calls" if "tool_calls" in message else "stop",
    }
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    fields = {"id": new_id("chatcmpl"), "object": "chat.completion", "created": 0, "model": model}
    return {**fields, "choices": [choice], "usage": usage}
