"""Completing the OpenAPI document. Routes read and write their own JSON, so FastAPI knows little of them."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, TypeAdapter

JSON, TEXT = "application/json", "text/plain"
_SCHEMA_PREFIX = "#/components/schemas/"
_SECURITY_SCHEMES = {
    "apiKey": "The host's `GYM_HOST_API_KEY`. A host that was started without one needs none.",
    "episodeToken": "The episode's token, `ghe_...`, from its `tool_accesses`.",
}


class Body(BaseModel):
    """Documents a response body. It is never instantiated."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class ErrorBody(Body):
    detail: str
    """What is wrong, in one sentence."""


class ResponseSpec(NamedTuple):
    """One response of a route. `body` is a type, and `examples` maps names to values."""

    description: str
    body: Any = ErrorBody
    examples: Mapping[str, Any] = {}
    media_types: tuple[str, ...] = (JSON,)
    headers: Mapping[str, str] = {}


@dataclass(frozen=True)
class Operation:
    """What is added to FastAPI's description of a route."""

    tag: str
    replies: Mapping[int, ResponseSpec]
    example: Any = None
    """An example request body."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The meaning of each parameter and each field of the body."""
    headers: Mapping[str, str] = field(default_factory=dict)
    credential: str | None = "apiKey"
    base: Mapping[str, Any] | None = None
    """OpenAPI fields that FastAPI cannot generate, such as those of a route that the gateway serves."""


def describe_error(description: str, example: str | None = None) -> ResponseSpec:
    return ResponseSpec(description, examples={"refused": {"detail": example}} if example else {})


_NO_KEY = describe_error("The host has an API key, and the request lacks it.")
_TOO_LONG = describe_error("The body is longer than `--max-body-bytes`.")
_INVALID = describe_error("The request is wrong.")


def complete_document(generated: dict[str, Any], references: Iterable[str]) -> dict[str, Any]:
    """Merge the `OPERATIONS` of the `references` modules into `generated`, and add the host's errors to each route."""
    document = copy.deepcopy(generated)
    paths, components = document["paths"], document.setdefault("components", {})
    schemas = components.setdefault("schemas", {})
    operations: dict[str, Operation] = {
        route: operation for name in references for route, operation in import_module(name).OPERATIONS.items()
    }
    for route, operation in operations.items():
        if operation.base is not None:
            method, path = route.split()
            paths.setdefault(path, {}).setdefault(method.lower(), {"responses": {}}).update(
                copy.deepcopy(operation.base)
            )
    for path, methods in paths.items():
        for method, spec in methods.items():
            if f"{_SCHEMA_PREFIX}HTTPValidationError" in str(
                spec["responses"].get("422")
            ):  # the host has its own format
                spec["responses"]["422"] = _build_response(_INVALID, schemas)
            _complete_operation(spec, operations.get(f"{method.upper()} {path}", Operation("", {})), schemas)
    for unused in ("HTTPValidationError", "ValidationError"):
        if f"'{_SCHEMA_PREFIX}{unused}'" not in str(document):
            schemas.pop(unused, None)
    components.setdefault("securitySchemes", {}).update(
        {name: {"type": "http", "scheme": "bearer", "description": text} for name, text in _SECURITY_SCHEMES.items()}
    )
    return document


def _complete_operation(spec: dict[str, Any], operation: Operation, schemas: dict[str, Any]) -> None:
    body = spec.get("requestBody", {}).get("content", {}).get(JSON, {})
    replies = dict(operation.replies)
    if replies:
        spec.update(tags=[operation.tag], responses={})
    if operation.credential == "apiKey":
        replies = {401: _NO_KEY, **({413: _TOO_LONG} if body else {}), **replies}
    responses = {str(status): _build_response(reply, schemas) for status, reply in replies.items()}
    spec["responses"] = dict(sorted({**responses, **spec["responses"]}.items()))
    if operation.credential:
        spec.setdefault("security", [{operation.credential: []}])
    if operation.example is not None:
        body["example"] = operation.example
    inputs = {parameter["name"]: parameter for parameter in spec.get("parameters", ())} | body.get("schema", {}).get(
        "properties", {}
    )
    for name, note in operation.notes.items():
        inputs[name]["description"] = note
    for name, note in operation.headers.items():
        spec.setdefault("parameters", []).append({"name": name, "in": "header", **_build_header(note)})


def _build_response(reply: ResponseSpec, schemas: dict[str, Any]) -> dict[str, Any]:
    """Also add the models that it uses to `schemas`, with a prefix that avoids collisions with a plugin's models."""
    response: dict[str, Any] = {"description": reply.description}
    if reply.headers:
        response["headers"] = {name: _build_header(note) for name, note in reply.headers.items()}
    if reply.media_types:
        schema = TypeAdapter(list[reply.body]).json_schema(ref_template=_SCHEMA_PREFIX + "gym_host.{model}")  # type: ignore[name-defined]
        schemas.update({f"gym_host.{name}": model for name, model in schema.get("$defs", {}).items()})
        first, *others = reply.media_types
        examples = {"examples": {name: {"value": value} for name, value in reply.examples.items()}}
        response["content"] = {
            first: {"schema": schema["items"], **(examples if reply.examples else {})},
            **{other: {"schema": {"type": "string"}} for other in others},
        }
    return response


def _build_header(note: str) -> dict[str, Any]:
    return {"description": note, "schema": {"type": "string"}}
