"""The description of the routes of a Resources Server."""

from typing import Literal

from gym_host.server.openapi import Body, ErrorBody, Operation, ResponseSpec, describe_error
from gym_host.server.reference import ANSWER, INPUT, RESULT, EpisodeResult, Object


class Seeded(Body):
    """A flat row is answered with `{}`."""

    resources_session_id: str | None = None
    resources_tools: Object | None = None
    """How to reach the session's tools over MCP."""


class Closed(Body):
    resources_session_id: str


class SessionErrorBody(ErrorBody):
    failure_kind: str | None = None
    """If it is the episode that failed."""


class Aggregate(Body):
    group_level_metrics: list[Object]
    """Each task's `mean/reward`, `rollouts` and `passes`."""
    agent_metrics: Object
    """The counts and figures over all tasks."""
    key_metrics: Object
    """The main ones of those."""
    environment_metrics: Object
    """What the environment's `metrics()` returned."""


_TAG = "NeMo Gym"
_SESSION = {"resources_session_id": "s1", "episode_id": {"rollout_id": "r1", "attempt": 0}}
_NOTES = {"resources_session_id": "An id that you choose for the session.", "episode_id": "Your label for its episode."}
_MCP = {"url_path": "/mcp", "transport": "http", "headers": {"Authorization": "Bearer ghe_..."}}
_FAILED = {
    422: ResponseSpec("The body is wrong, or the episode failed for good.", SessionErrorBody),
    503: ResponseSpec("The episode failed or had no room, and another attempt may succeed.", SessionErrorBody),
}
_AGGREGATE = {
    "group_level_metrics": [{"task_id": "add-3", "mean/reward": 1.0, "rollouts": 1, "passes": 1}],
    "agent_metrics": {"episodes": 1, "graded": 1, "masked": 0, "failures": 0, "mean/reward": 1.0},
    "key_metrics": {"mean/reward": 1.0},
    "environment_metrics": {},
}

OPERATIONS = {
    "POST /seed_session": Operation(
        _TAG,
        {
            200: ResponseSpec(
                "The session is open.",
                Seeded,
                {"seeded": {"resources_session_id": "s1", "resources_tools": _MCP}},
                headers={"Set-Cookie": "`gym_host_session`, which the session's other requests need."},
            ),
            404: describe_error("There is no such task."),
            409: describe_error("The id belongs to another session, or to one that has been closed."),
            **_FAILED,
        },
        example={**_SESSION, "task_id": {"taskset": "example_counter", "task_id": "add-3"}},
        notes={**_NOTES, "task_id": "The task to seed.", "task_data": "The task's row."},
    ),
    "POST /verify": Operation(
        _TAG,
        {
            200: ResponseSpec(
                "The request's fields, with the result's.",
                EpisodeResult,
                {"graded": {**RESULT, "responses_create_params": {"input": INPUT}, "response": {"output": [ANSWER]}}},
            ),
            401: describe_error("The request lacks the session's cookie, or the host's API key."),
            410: describe_error("The session has been closed, or is no longer kept."),
            **_FAILED,
        },
        example={"responses_create_params": {"input": INPUT}, "response": {"output": [ANSWER]}},
        notes={"responses_create_params": "What the agent was given.", "response": "What the agent said and called."},
        headers={"Cookie": "The cookie that `/seed_session` set."},
    ),
    "POST /close_session": Operation(
        _TAG,
        {
            200: ResponseSpec(
                "The session is closed, or was already.", Closed, {"closed": {"resources_session_id": "s1"}}
            ),
            409: describe_error("The id, or the cookie, belongs to another session."),
            422: describe_error("The body is wrong."),
            500: describe_error("A cleanup failed. Close the session again."),
        },
        example=_SESSION,
        notes=_NOTES,
    ),
    "GET /reverify_mode": Operation(
        _TAG, {200: ResponseSpec("Always this.", Literal["unsupported"], {"only": "unsupported"})}
    ),
    "POST /aggregate_metrics": Operation(
        _TAG,
        {
            200: ResponseSpec("The figures.", Aggregate, {"one": _AGGREGATE}),
            422: describe_error("The body is wrong."),
            502: describe_error("The outside Resources Server that this host fronts gave no metrics."),
        },
        example={"verify_responses": [{"task_id": "add-3", "reward": 1.0}]},
        notes={"verify_responses": "The results."},
    ),
}
