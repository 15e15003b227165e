"""A small OpenEnv server on loopback, with a few environments, for the tests of `openenv_remote`."""

import asyncio
import inspect
import json
import threading
from contextlib import contextmanager, suppress

from aiohttp import WSMsgType, web

METADATA = {"metadata": {"type": "object", "additionalProperties": True}}


def make_action_schema(fields, **extra_fields):
    properties = {**METADATA, **fields}
    return {
        "type": "object",
        "additionalProperties": False,
        "properties": properties,
        "required": [*fields],
        **extra_fields,
    }


def make_observation(observation=None, reward=None, done=False):
    return {"type": "observation", "data": {"observation": observation or {}, "reward": reward, "done": done}}


def make_error(code, message, **extra_fields):
    return {"type": "error", "data": {"code": code, "message": message, **extra_fields}}


def make_tool_reply(name, *content, reward=None, done=False, **result):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    result = {"content": parts, "structured_content": None, "data": None, "is_error": False, **result}
    return make_observation({"tool_name": name, "result": result, "error": None, "metadata": {}}, reward, done)


class WalkEnvironment:
    """Plain actions. A step costs 0.25, and reaching position 2 earns 1."""

    description = "Walk to position 2."
    action = make_action_schema(
        {"move": {"$ref": "#/$defs/Move"}},
        description="One move.",
        **{"$defs": {"Move": {"type": "string", "enum": ["left", "right"]}}},
    )

    def reset(self, start=0, **_):
        self.position = start
        return self.observe(0.5)

    def step(self, action):
        self.position += 1 if action["move"] == "right" else -1
        return self.observe(1 if self.position == 2 else -0.25, self.position == 2)

    def observe(self, reward, done=False):
        fields = {"position": self.position, "note": "", "correct_answer": "right", "info": {"goal": 2}}
        return make_observation({**fields, "metadata": {"goal": 2}}, reward, done)


class AdditionEnvironment:
    """Tools, with the task in the first observation's metadata."""

    action = make_action_schema({"type": {"const": "call_tool"}, "tool_name": {"type": "string"}, "arguments": {}})
    names = ("add", "submit")

    def reset(self, **_):
        return make_observation({"metadata": {"question": "What is 2 + 3?", "ground_truth": 5}}, 0.0)

    def step(self, action):
        if action["type"] == "list_tools":
            schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
            tools = [{"name": name, "description": f"Does {name}.", "input_schema": schema} for name in self.names]
            return make_observation({"tools": tools})
        return self.call(action["tool_name"], **action["arguments"])

    def call(self, name, a=0, b=0):
        if name == "submit":
            return make_observation({"metadata": {"truth": 5}}, a == 5, True)
        return make_tool_reply(name, str(a + b))


class WordGameEnvironment:
    """A text game that repeats its whole history, as TextArena's do."""

    action = make_action_schema({"message": {"type": "string"}})

    def reset(self, **_):
        self.history = "[GAME] Guess my word."
        return self.observe()

    def step(self, action):
        won = action["message"] == "pear"
        self.history += f"\n[Player] {action['message']}\n[GAME] {'Yes' if won else 'No'}."
        return self.observe(float(won), won)

    def observe(self, *ending):
        return make_observation(
            {"prompt": "Guess my word.", "messages": [{"sender_id": -1, "content": self.history}]}, *ending
        )


def make_scripted_environment(*replies, base=WalkEnvironment):
    """Return an environment class whose steps return `replies` in order. A coroutine function gets the socket."""

    class Scripted(base):
        def __init__(self):
            self.replies = iter(replies)

        def step(self, action):
            return super().step(action) if action.get("type") == "list_tools" else next(self.replies)

    return Scripted


class FakeServer:
    """Like OpenEnv's server, it allows one session by default, and rejects further ones with an error message."""

    def __init__(self, environment, *, sessions=1, intercept=None, heartbeat=None, ssl=None):
        self.environment, self.sessions, self.intercept, self.heartbeat, self.ssl = (
            environment,
            sessions,
            intercept,
            heartbeat,
            ssl,
        )
        self.received, self.headers = [], []
        self.open_count = self.max_open_count = self.admitted_count = self.rejected_count = 0

    def get_sent_data(self, kind):
        return [message["data"] for message in self.received if message["type"] == kind]

    async def start(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.ssl).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self.ssl else 'http'}://127.0.0.1:{self.port}/env"

    async def _handle(self, request):
        self.headers.append(request.headers)
        if self.intercept and (response := self.intercept(request)) is not None:
            return response
        match request.path:
            case "/env/schema":
                return web.json_response({"action": self.environment.action, "observation": {}, "state": {}})
            case "/env/metadata":
                description = getattr(self.environment, "description", "Fake environment")
                return web.json_response({"name": "Fake", "description": description})
            case "/env/ws":
                return await self._handle_websocket(request)
        return web.Response(status=404)

    async def _handle_websocket(self, request):
        socket = web.WebSocketResponse(heartbeat=self.heartbeat)
        await socket.prepare(request)
        if self.open_count >= self.sessions:
            self.rejected_count += 1
            await socket.send_json(
                make_error("CAPACITY_REACHED", f"Server at capacity: {self.open_count} sessions active.")
            )
        else:
            self.open_count, self.admitted_count = self.open_count + 1, self.admitted_count + 1
            self.max_open_count = max(self.max_open_count, self.open_count)
            try:
                with suppress(ConnectionError):
                    await self._serve_session(socket, self.environment())
            finally:
                self.open_count -= 1
        await socket.close()
        return socket

    async def _serve_session(self, socket, environment):
        async for frame in socket:
            if frame.type != WSMsgType.TEXT:
                return
            self.received.append(message := json.loads(frame.data))
            match message["type"]:
                case "close":
                    return
                case "state":
                    reply = {"type": "state", "data": {"step_count": 0}}
                case "reset":
                    reply = environment.reset(**message["data"])
                case _:
                    reply = environment.step(message["data"])
            if inspect.iscoroutinefunction(reply):
                reply = await reply(socket)
            if reply is not None:
                await socket.send_str(reply if isinstance(reply, str) else json.dumps(reply))


@contextmanager
def run_fake_server(environment, **options):
    """Run a `FakeServer` in a separate thread, since some tests' hosts run their own event loops."""
    server, started, stop = FakeServer(environment, **options), threading.Event(), threading.Event()

    async def run():
        await server.start()
        started.set()
        await asyncio.to_thread(stop.wait)
        await server._runner.cleanup()

    thread = threading.Thread(target=asyncio.run, args=(run(),))
    thread.start()
    try:
        assert started.wait(10)
        yield server
    finally:
        stop.set()
        thread.join()
