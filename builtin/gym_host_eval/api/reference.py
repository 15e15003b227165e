"""The OpenAPI description of the route and the fields that this plugin adds."""

from gym_host.server.episodes_api.bodies import ServedEnvironment
from gym_host.server.episodes_api.reference import ENVIRONMENT_EXAMPLE, ENVIRONMENT_NOTE, ENVIRONMENTS_TAG
from gym_host.server.openapi import Body, Operation, ResponseSpec, describe_error
from gym_host.server.reference import Object


class EnvironmentWithSetup(ServedEnvironment):
    setup: Object
    """The settings that determine its rewards. Text settings are hashed, because they may hold secrets."""
    task_digests: dict[str, str] | None = None
    """With `?task_digests=true`: by task id, the digest of the task's own files."""


class Environments(Body):
    environments: list[EnvironmentWithSetup]


class Metrics(Body):
    metrics: Object
    """Empty if the environment has no `metrics()`."""


_EXAMPLE = {"environments": [{**ENVIRONMENT_EXAMPLE, "setup": {"max_calls": 10000}}]}
_TASK_DIGESTS = {"name": "task_digests", "in": "query", "schema": {"type": "boolean", "default": False}}

OPERATIONS = {
    "GET /v1/environments": Operation(
        ENVIRONMENTS_TAG,
        {
            200: ResponseSpec("The environments.", Environments, {"one": _EXAMPLE}),
            422: describe_error("A parameter is invalid."),
        },
        notes={"task_digests": "Whether to include the digests of the tasks' own files."},
        base={"parameters": [_TASK_DIGESTS]},
    ),
    "POST /v1/environments/metrics": Operation(
        ENVIRONMENTS_TAG,
        {
            200: ResponseSpec("What the environment's `metrics()` returned.", Metrics, {"none": {"metrics": {}}}),
            422: describe_error("The body is invalid, or names no environment that is served."),
        },
        example={"rollouts": [{"task_id": "add-3", "reward": 1.0}]},
        notes={"environment": ENVIRONMENT_NOTE, "rollouts": "Lines of a rollouts file."},
    ),
}
