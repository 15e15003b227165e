"""Baseline servers to compare gym-host with: `python baselines.py floor|fastapi|model|tokens PORT`.

All run on uvicorn with httptools and uvloop, and with no access log, as gym-host does.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import uvicorn

CITIES = ("Oslo", "Lima", "Hanoi")


def create_json_app(handler: Callable[[Any], Any]) -> Any:
    """Create a minimal ASGI app that reads one JSON body and writes another."""

    async def app(scope: Any, receive: Any, send: Any) -> None:
        message = await receive()
        body = message.get("body", b"")
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        content = json.dumps(handler(json.loads(body)) if body else {}).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    return app


def create_floor_app() -> Any:
    return create_json_app(lambda arguments: {"city": arguments["city"], "sky": "sunny", "temperature_c": 20})


def create_fastapi_app() -> Any:
    from fastapi import FastAPI
    from pydantic import BaseModel

    class City(BaseModel):
        city: str

    app = FastAPI()

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/get_weather")
    async def get_weather(arguments: City) -> dict[str, str | int]:
        return {"city": arguments.city, "sky": "sunny", "temperature_c": 20}

    return app


def create_model_app() -> Any:
    """Create a Responses endpoint that calls `get_weather` for one of `CITIES` per request, then returns text."""

    def respond(request: Any) -> Any:
        step = sum(item.get("type") == "function_call_output" for item in request["input"])
        item: dict[str, Any]
        if step < len(CITIES):
            arguments = json.dumps({"city": CITIES[step]})
            item = {"type": "function_call", "call_id": f"c{step}", "name": "get_weather", "arguments": arguments}
        else:
            content = [{"type": "output_text", "text": "Mild everywhere.", "annotations": []}]
            item = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
        usage = {
            "input_tokens": 10,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": 5,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 15,
        }
        fields = {"id": "r", "object": "response", "created_at": 0, "model": "scripted", "status": "completed"}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return {**fields, **tools, "output": [item], "usage": usage}

    return create_json_app(respond)


def create_tokens_app() -> Any:
    """Create a Chat endpoint that plays like `create_model_app`, with vLLM's token ids if they are requested.

    The first prompt has 200 tokens, an answer 30 and a tool's output 30.
    """

    def respond(request: Any) -> Any:
        step = sum(message["role"] == "tool" for message in request["messages"])
        message: dict[str, Any] = {"role": "assistant", "content": "Mild everywhere."}
        if step < len(CITIES):
            function = {"name": "get_weather", "arguments": json.dumps({"city": CITIES[step]})}
            message.update(content=None, tool_calls=[{"id": f"c{step}", "type": "function", "function": function}])
        ids = [index * 7919 % 150_000 for index in range(230 + 60 * step)]
        choice = {"message": message, "finish_reason": "stop"}
        response = {"id": "r", "choices": [choice], "usage": {"prompt_tokens": len(ids) - 30, "completion_tokens": 30}}
        if request.get("return_token_ids"):
            entries = [
                {"token": "word", "logprob": -token / 70_001, "bytes": list(b"word"), "top_logprobs": []}
                for token in ids[-30:]
            ]
            choice.update(token_ids=ids[-30:], logprobs={"content": entries})
            response["prompt_token_ids"] = ids[:-30]
        return response

    return create_json_app(respond)


APPS = {
    "floor": create_floor_app,
    "fastapi": create_fastapi_app,
    "model": create_model_app,
    "tokens": create_tokens_app,
}

if __name__ == "__main__":
    uvicorn.run(
        APPS[sys.argv[1]](),
        port=int(sys.argv[2]),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
    )
