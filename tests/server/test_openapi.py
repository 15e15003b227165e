"""The bodies and statuses in `/v1/openapi.json`, compared with a real host's responses."""

import jsonschema
import pytest
from fastapi import APIRouter

from gym_host import hookimpl
from helpers.servers import http_host, open_episode

PATH_PARAMS = {"id": "wrong", "tool": "increment_counter"}
MCP = {"Accept": "application/json, text/event-stream"}


class ValidatingClient:
    """Makes requests, and fails unless the document describes the response."""

    def __init__(self, http, document):
        self.http, self.document, self.seen = http, document, set()
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, methods in document["paths"].items()
            for method, operation in methods.items()
        }
        # The document allows further fields, since releases add some. Here each must be described.
        for name, schema in document["components"]["schemas"].items():
            if name != "gym_host.FlatRun":
                schema["additionalProperties"] = False

    def validate(self, value, schema):
        jsonschema.validate(value, {**schema, "components": self.document["components"]})

    async def request(self, route, status, path_params=PATH_PARAMS, **options):
        method, path = route.split()
        operation = self.operations[route]
        if "requestBody" in operation and not {"json", "content"} & set(options):
            options["json"] = operation["requestBody"]["content"]["application/json"]["example"]
        response = await self.http.request(method, path.format(**path_params), **options)
        assert response.status_code == status, response.text
        response_spec = operation["responses"][str(status)]
        self.seen.add((route, status))
        if not response.content:
            assert "content" not in response_spec
            return None
        media_type = response.headers["content-type"].partition(";")[0]
        value = response.json() if media_type == "application/json" else response.text
        self.validate(value, response_spec["content"][media_type]["schema"])
        return value

    def example(self, route, status=200):
        content = self.operations[route]["responses"][str(status)]["content"]
        return next(iter(next(iter(content.values()))["examples"].values()))["value"]


@pytest.fixture
async def api():
    async with http_host("example_counter", agent="reference", max_calls=3) as http:
        yield ValidatingClient(http, (await http.get("/v1/openapi.json")).json())


def assert_is_subset(example, actual, path=""):
    """An example may be shortened, but has no key, and no type, that a real response lacks."""
    if isinstance(example, dict):
        for key, value in example.items():
            assert_is_subset(value, actual[key], f"{path}.{key}")
    elif isinstance(example, list):
        assert len(example) <= len(actual), path
        for value, other in zip(example, actual, strict=False):
            assert_is_subset(value, other, path)
    else:
        assert example == actual or type(example) is type(actual), path


async def test_example_requests_return_responses_matching_examples(api):
    async def check_example(route, status=200, **options):
        actual = await api.request(route, status, **options)
        assert_is_subset(api.example(route, status), actual, route)
        return actual

    state = await check_example("POST /v1/episodes", 201)
    path_params, token = {**PATH_PARAMS, "id": state["id"]}, state["tool_accesses"][0]["headers"]
    await check_example("GET /v1/episodes/{id}", path_params=path_params)
    await check_example("POST /v1/episodes/{id}/fork", 201, path_params=path_params)
    await check_example("GET /v1/episodes/{id}/checkpoint", path_params=path_params)
    assert await check_example("POST /{tool}", headers=token) == 6
    await check_example("GET /v1/episodes/{id}/progress", path_params=path_params)
    assert (await check_example("POST /v1/episodes/{id}/turns", path_params=path_params))["result"]["reward"] == 1
    state, token = await open_episode(api.http)
    await check_example("POST /mcp", headers=token | MCP)
    await check_example("DELETE /v1/episodes/{id}", path_params=state)
    await check_example("POST /seed_session")
    await api.request("POST /{tool}", 200)  # by the session's cookie
    assert (await check_example("POST /verify"))["reward"] == 1
    await check_example("POST /close_session")
    api.http.cookies.clear()
    for route in api.operations.keys() - {route for route, _ in api.seen}:
        if route != "POST /run":
            await check_example(route)
    actual = await api.request("POST /run", 200)
    assert actual["result"]["reward"] == 1 and actual.keys() == api.example("POST /run").keys()


async def test_examples_validate_against_their_schemas(api):
    for route, operation in api.operations.items():
        assert operation["tags"] and operation["description"], route
        bodies = [operation.get("requestBody", {}), *operation["responses"].values()]
        for content in (content for body in bodies for content in body.get("content", {}).values()):
            examples = [entry["value"] for entry in content.get("examples", {}).values()]
            for example in [content["example"]] if "example" in content else examples:
                api.validate(example, content["schema"])


async def test_other_states_and_errors_match_their_schemas(api):
    state, token = await open_episode(api.http)
    episode_routes = [route for route in api.operations if "{id}" in route]
    for route in episode_routes:
        assert await api.request(route, 404) == api.example(route, 404)
    progress = await api.request("GET /v1/episodes/{id}/progress", 200, state)
    await api.request("GET /v1/episodes/{id}/progress", 200, state, params={"known": progress["revision"]})
    call = {"type": "function_call", "call_id": "1", "name": "get_counter_value", "arguments": "{}"}
    await api.request("POST /v1/episodes/{id}/turns", 200, state, json={"output": [call]})
    await api.request("POST /v1/episodes/{id}/turns", 422, state, json={"other": 1})
    for status in (422, 422, 429):
        await api.request("POST /{tool}", status, headers=token, json={})
    await api.request("POST /{tool}", 404, {"tool": "other"}, headers=token)
    await api.request(
        "POST /mcp", 202, headers=token | MCP, json={"jsonrpc": "2.0", "method": "notifications/initialized"}
    )
    await api.request("POST /mcp", 400, headers=token | MCP, content="{")
    await api.http.delete(f"/v1/episodes/{state['id']}")
    for route in episode_routes:
        await api.request(route, 409 if route.endswith(("/fork", "/checkpoint")) else 200, state)
    assert await api.request("POST /{tool}", 410, headers=token) == api.example("POST /{tool}", 410)
    await api.request("POST /mcp", 410, headers=token)
    for route in ("POST /{tool}", "POST /mcp", "POST /verify"):
        await api.request(route, 401)
    await api.request("POST /v1/episodes", 404, json={"task_id": "other"})
    await api.request("POST /v1/episodes", 201, headers={"Idempotency-Key": "k"})
    await api.request("POST /v1/episodes", 409, headers={"Idempotency-Key": "k"}, json={})
    await api.request("GET /v1/tasks", 422, params={"limit": 0})
    await api.request("POST /run", 200, json={"task_id": "add-3"})
    for route, operation in api.operations.items():
        if "requestBody" in operation and operation["security"] == [{"apiKey": []}]:
            await api.request(route, 422, state, content="{")


async def test_routes_that_require_api_key_declare_security(monkeypatch):
    monkeypatch.setenv("GYM_HOST_API_KEY", "the-key")
    async with http_host("example_counter") as http:
        document = (await http.get("/v1/openapi.json", headers={"Authorization": "Bearer the-key"})).json()
        api = ValidatingClient(http, document)
        for route, operation in api.operations.items():
            await api.request(route, 401 if "security" in operation else 200)


async def test_plugin_route_keeps_its_schema_and_gains_host_error_responses():
    class Plugin:
        name = "sums"

        @hookimpl
        def gym_routes(self):
            router = APIRouter()

            @router.get("/double")
            def double(number: int) -> int:
                return 2 * number

            return router

    async with http_host("example_counter", Plugin(), disable=["mcp", "nemo_gym"]) as http:
        api = ValidatingClient(http, (await http.get("/v1/openapi.json")).json())
        assert await api.request("GET /v1/plugins/sums/double", 200, params={"number": 2}) == 4
        await api.request("GET /v1/plugins/sums/double", 422)
        assert not {"POST /mcp", "POST /verify"} & set(api.operations)
